"""Ranking quality with default settings, on the judged collections."""

import itertools
import statistics
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, override

import numpy as np

from colbert_pyserini import (
    BM25Searcher,
    ColBERTHybridSearcher,
    ColBERTIndex,
    ColBERTReranker,
    ColBERTSearcher,
    index_info,
    measure_recall,
    read_run,
)
from colbert_pyserini.config import Fusion
from colbert_pyserini.encoder import EncodedPassages
from colbert_pyserini.search.fusion import fuse
from scripts.benchmarks.collection import Collection, ReplayEncoder
from scripts.benchmarks.metrics import Run, compute_ndcg, compute_overlap, compute_score_error
from scripts.benchmarks.registry import register
from scripts.benchmarks.results import Row
from scripts.benchmarks.workload import DEMO, PASSAGE_LENGTHS, POOL, Workload

SEARCHERS = {"Re-ranker": ColBERTReranker, "Dense": ColBERTSearcher, "Hybrid": ColBERTHybridSearcher}
# Only the fusions that are invariant to the scale of either list's scores.
FUSIONS = {"rrf": Fusion("rrf")} | {f"{step / 20}": Fusion("convex", step / 20, True) for step in range(1, 13)}


def _evaluate_searchers(collection: Collection, index: ColBERTIndex) -> dict[str, float]:
    return {name: collection.evaluate(searcher_class(index)) for name, searcher_class in SEARCHERS.items()}


@register("searchers")
def measure_searchers(workload: Workload) -> Iterator[Row]:
    """Measure each searcher's nDCG@10."""
    for collection in map(workload.load_collection, PASSAGE_LENGTHS):
        figures = {"nDCG@10": collection.name, "BM25": collection.evaluate(BM25Searcher(collection.index))}
        fp16_index = collection.open_store(collection.fp16_path)
        fp16_figures = {
            "Re-ranker, fp16 store": collection.evaluate(ColBERTReranker(fp16_index)),
            "Exhaustive, fp16 store": collection.evaluate(ColBERTSearcher(fp16_index)),
        }
        yield Row(figures | _evaluate_searchers(collection, collection.index) | fp16_figures)


def _read_reference(workload: Workload, name: str) -> Run:
    run = read_run(workload.get_data_path(f"reference/{name}"))
    return {qid: {hit.docid: hit.score for hit in hits} for qid, hits in run.items()}


@register("fidelity")
def measure_fidelity(workload: Workload) -> Iterator[Row]:
    """Compare each store's re-ranking, and dense search, with colbert-ai's exact fp32 scores."""
    pool = workload.pool
    exact = pool.exact_candidate_run if workload.is_smoke else _read_reference(workload, "dl19-rerank.trec")
    if any(exact[qid].keys() != ranking.keys() for qid, ranking in pool.bm25_run.items()):
        raise RuntimeError("BM25's candidates differ from those of reference/dl19-rerank.trec.")
    yield Row({"Store": "Exact", "nDCG@10": compute_ndcg(exact, pool.qrels)})
    stores = {
        "Default": pool.index_path,
        "Default, codec trained on a tenth": pool.build_variant(sample_size=len(pool.docids) // 10),
        **{f"`--code-bytes {size}`": pool.build_variant(size) for size in (8, 32, 0)},
    }
    for name, path in stores.items():
        run = pool.search(ColBERTReranker(pool.open_store(path)), 1000)
        figures = {"Store": name, "nDCG@10": compute_ndcg(run, pool.qrels)}
        figures |= {"Score error": compute_score_error(run, exact), "Top-10 overlap": compute_overlap(run, exact)}
        yield Row(figures | {"Bytes per vector": index_info(path).bytes_per_vector})
    exact = pool.exact_run if workload.is_smoke else _read_reference(workload, "dl19-exhaustive.trec")
    yield Row({"Search": "Exact", "nDCG@10": compute_ndcg(exact, pool.qrels)}, "dense")
    for name, exhaustive in (("Default", False), ("Exhaustive", True)):
        top, deep = (pool.search(ColBERTSearcher(pool.index, exhaustive=exhaustive), k) for k in (10, 1000))
        figures = {"nDCG@10": compute_ndcg(top, pool.qrels), "Top-10 overlap": compute_overlap(top, exact)}
        figures["Exact top 100 in the top 1,000"] = compute_overlap(deep, exact, 100, 1000)
        yield Row({"Search": name} | figures, "dense")


class NarrowConeEncoder(ReplayEncoder):
    """Multiplies every 1 - cosine by `scale`, so that the exact ranking is the same for any scale.

    The cone's axis replaces the direction in which the vectors vary least.
    """

    def __init__(self, collection: Collection, scale: float) -> None:
        super().__init__(collection.fp16_path, collection.passages)
        sample = super().encode_windows(itertools.islice(collection.passages.values(), 1000)).vectors
        self._basis, self._scale = np.linalg.eigh(sample.T @ sample)[1][:, 1:], scale
        self._rotation = np.linalg.qr(np.random.default_rng(0).standard_normal((self.dim, self.dim)))[0]

    def _transform(self, vectors: np.ndarray) -> np.ndarray:
        radial = vectors @ self._basis
        radial *= self._scale**0.5 / np.linalg.norm(radial, axis=1, keepdims=True)
        axial = np.full((len(vectors), 1), (1 - self._scale) ** 0.5)
        return (np.hstack([radial, axial]) @ self._rotation).astype(np.float32)

    @override
    def encode_windows(self, texts: Iterable[str], long_passages: str = "cut") -> EncodedPassages:
        encoded = super().encode_windows(texts)
        return replace(encoded, vectors=self._transform(encoded.vectors))

    @override
    def encode_queries(self, texts: Iterable[str]) -> list[np.ndarray]:
        return list(map(self._transform, super().encode_queries(texts)))


@register("checkpoints")
def measure_checkpoints(
    workload: Workload, *, collection: str = DEMO, checkpoints: str = "granite,granite-cone,e5"
) -> Iterator[Row]:
    """Measure each searcher's nDCG@10 with the default's vectors in a narrow cone, and with other checkpoints."""
    default, cases = workload.load_collection(collection), {}
    for scale in (1, 0.09, 0.05):
        encoder = NarrowConeEncoder(default, scale)
        path = default.build(f"cone-{scale}", encoder, bm25=False)
        cases[f"colbertv2, times {scale}"] = default, default.open_store(path, encoder)
    for name in checkpoints.split(","):
        other = workload.load_collection(collection, name)
        cases[name] = other, other.index
    for name, (source, index) in cases.items():
        recall = measure_recall(ColBERTSearcher(index), source.queries).recall
        yield Row({"Vectors": name} | _evaluate_searchers(source, index) | {"Dense recall": recall})


def _evaluate_fusions(collection: Collection) -> dict[str, float]:
    runs = {"BM25": collection.bm25_run, "Dense": collection.search(ColBERTSearcher(collection.index), 1000)}
    store = collection.index.store
    lists = {
        qid: [(store.get_rows(list(run[qid])), np.array(list(run[qid].values()))) for run in runs.values()]
        for qid in collection.topics
    }
    for name, fusion in FUSIONS.items():
        fused = {qid: fuse(pair, fusion) for qid, pair in lists.items()}
        runs[name] = {
            qid: dict(zip(store.docids(rows), scores.tolist(), strict=True)) for qid, (rows, scores) in fused.items()
        }
    return {name: compute_ndcg(run, collection.qrels) for name, run in runs.items()}


@register("fusion")
def measure_fusions(workload: Workload, *, checkpoints: str = "granite,e5") -> Iterator[Row]:
    """Choose the hybrid's best fusion, with one collection and one checkpoint held out at a time."""
    pairs = [(name, "") for name in (*PASSAGE_LENGTHS, DEMO)]
    pairs += itertools.product(("cranfield", DEMO), checkpoints.split(","))  # These two are quick to encode.
    ndcgs = {pair: _evaluate_fusions(workload.load_collection(*pair)) for pair in pairs}

    def choose_fusion(training_pairs: list[tuple[str, str]]) -> str:
        return max(FUSIONS, key=lambda fusion: sum(ndcgs[pair][fusion] for pair in training_pairs))

    default, rows = choose_fusion(pairs), []
    for (name, checkpoint), ndcg in ndcgs.items():
        choice = choose_fusion(
            [pair for pair in pairs if pair[0] != name and (pair[1] != checkpoint or not checkpoints)]
        )
        columns = {"BM25": "BM25", "Dense": "Dense", "Held out": choice, "The default": default}
        rows.append({column: ndcg[system] for column, system in columns.items()})
        labels = {"Collection": name, "Checkpoint": checkpoint or "colbertv2", "Chosen on the others": choice}
        yield Row(labels | rows[-1])
    yield Row({"Collection": "Mean"} | {column: statistics.mean(row[column] for row in rows) for column in rows[0]})
    for fusion in FUSIONS:
        yield Row({"Fusion": fusion, "Mean nDCG@10": statistics.mean(ndcg[fusion] for ndcg in ndcgs.values())}, "means")


@register("feedback-gains")
def measure_feedback_gains(workload: Workload) -> Iterator[Row]:
    """Measure nDCG@10 and AP, without and with pseudo-relevance feedback."""
    for collection, name in itertools.product(map(workload.load_collection, PASSAGE_LENGTHS), ("Re-ranker", "Dense")):
        searchers = {"without": SEARCHERS[name](collection.index), "with": SEARCHERS[name](collection.index, prf=True)}
        runs = {run: collection.search(searcher, 1000) for run, searcher in searchers.items()}
        level = 2 if collection.name == POOL else 1
        comparison = collection.compare(runs, measures=["nDCG@10", "AP"], relevance_level=level)
        figures: dict[str, Any] = {"Collection": collection.name, "Searcher": name}
        for label, measure in zip(("nDCG@10", "AP"), comparison.requested_measures, strict=True):
            figures |= {f"{label} {run}": comparison.means[run][measure] for run in runs}
            figures[f"{label} p"] = comparison.differences["with"][measure].p_t
        yield Row(figures)
