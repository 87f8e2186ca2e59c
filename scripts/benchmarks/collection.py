"""A collection with its queries, and the indexes and exact scores that are derived from it."""

import itertools
import shutil
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, cast, override

import numpy as np

from colbert_pyserini import BM25Searcher, ColBERTEncoder, ColBERTIndex, build_index, index_info
from colbert_pyserini.encoder import EncodedPassages
from colbert_pyserini.store.snapshot import Store
from scripts.benchmarks.metrics import Run, compute_ndcg, rank_by_score


def build_once(path: Path, write: Callable[[Path], object]) -> Path:
    """Return `path`, after creating it atomically with `write` if it does not exist."""
    if not path.exists():
        print(f"  Building {path}", file=sys.stderr)
        temp_path = path.parent / "incomplete" / path.name
        temp_path.parent.mkdir(parents=True, exist_ok=True)
        shutil.rmtree(temp_path, ignore_errors=True)
        write(temp_path)
        temp_path.rename(path)
    return path


class ReplayEncoder(ColBERTEncoder):
    """Returns passages' vectors from an fp16 index of truncated passages, so that a collection is encoded once."""

    def __init__(self, index: Path, passages: Mapping[str, str]) -> None:
        self._store = Store(index)
        encoding = self._store.manifest.encoding
        assert encoding.checkpoint
        super().__init__(encoding.checkpoint, precision=encoding.precision, passage_length=encoding.passage_length)
        self._rows = dict(zip(passages.values(), self._store.get_rows(list(passages)).tolist(), strict=True))

    @override
    def encode_windows(self, texts: Iterable[str], long_passages: str = "cut") -> EncodedPassages:
        (segment,), rows = self._store.segments, [self._rows[text] for text in texts]
        spans = [slice(*segment["window_starts"][row : row + 2]) for row in rows]
        vectors = np.concatenate([segment["vectors"][span] for span in spans], dtype=np.float32)
        token_ids = np.concatenate([segment["token_ids"][span] for span in spans])
        lengths = np.array([span.stop - span.start for span in spans], np.int32)
        return EncodedPassages(vectors, token_ids, lengths, np.ones_like(lengths), 0)


@dataclass(frozen=True)
class Collection:
    """Passages, queries and judgments by id, for one checkpoint. As in published work, long passages are truncated."""

    name: str
    passages: dict[str, str]
    topics: dict[str, str]
    qrels: dict[str, dict[str, int]]
    checkpoint: str
    passage_length: int | None
    query_length: int | None
    directory: Path
    """The cache for everything that is derived from it."""

    @cached_property
    def docids(self) -> list[str]:
        return list(self.passages)

    @cached_property
    def queries(self) -> list[str]:
        return list(self.topics.values())

    @cached_property
    def query_vectors(self) -> list[np.ndarray]:
        encoder = ColBERTEncoder(self.checkpoint, device="cpu", precision="fp32", query_length=self.query_length)
        return encoder.encode_queries(self.queries)

    def build(self, name: str, encoder: Any = None, **settings: Any) -> Path:
        """Return the directory of the index `name`. If it is missing, build it, by default from the fp16 vectors."""
        if not (self.directory / name / "manifest.json").exists():  # An interrupted build resumes.
            encoder = encoder or self.replay_encoder
            build_index(self.passages, self.directory / name, encoder=encoder, long_passages="cut", **settings)
        return self.directory / name

    @cached_property
    def fp16_path(self) -> Path:
        return self.build("fp16", self.checkpoint, passage_length=self.passage_length, code_bytes=0, bm25=False)

    @cached_property
    def vector_count(self) -> int:
        return index_info(self.fp16_path).vectors

    @cached_property
    def replay_encoder(self) -> ReplayEncoder:
        return ReplayEncoder(self.fp16_path, self.passages)

    @cached_property
    def index_path(self) -> Path:
        """The index with default settings."""
        return self.build("default")

    @cached_property
    def index(self) -> ColBERTIndex:
        return ColBERTIndex(self.index_path, query_length=self.query_length)

    def open_store(self, path: Path, encoder: ColBERTEncoder | None = None) -> ColBERTIndex:
        """Open another index of these passages, with the BM25 and query encoder of the default index."""
        return ColBERTIndex(path, encoder=encoder or self.index.encoder, searcher=self.index_path / "lucene")

    def build_variant(self, code_bytes: int = 16, **settings: int) -> Path:
        """Return the directory of an index of the same vectors with other settings, and no Lucene index."""
        if code_bytes == 0:
            return self.fp16_path
        name = "-".join(f"{key}={value}" for key, value in {"code_bytes": code_bytes, **settings}.items())
        return self.build(name, bm25=False, code_bytes=code_bytes, **settings)

    @cached_property
    def vectors_path(self) -> Path:
        """The fp16 vectors in the collection's order, as NumPy files from which the baselines build their indexes."""

        def export_vectors(directory: Path) -> None:
            encoded = self.replay_encoder.encode_windows(self.passages.values())
            directory.mkdir()
            np.save(directory / "vectors.npy", encoded.vectors.astype(np.float16))
            np.save(directory / "token_ids.npy", encoded.token_ids.astype(np.int64))
            np.save(directory / "doclens.npy", encoded.window_lengths)
            (directory / "docids.txt").write_text("\n".join(self.docids))

        return build_once(self.directory / "vectors", export_vectors)

    @cached_property
    def exact_scores(self) -> np.ndarray:
        """MaxSim of `query_vectors` with the uncompressed vectors, of shape [queries, passages]."""

        def score_batch(texts: Sequence[str]) -> np.ndarray:
            encoded = self.replay_encoder.encode_windows(texts)
            starts = encoded.window_lengths.cumsum() - encoded.window_lengths
            return np.maximum.reduceat(np.array(self.query_vectors) @ encoded.vectors.T, starts, axis=2).sum(axis=1)

        batches = map(score_batch, itertools.batched(self.passages.values(), 128))
        return np.load(build_once(self.directory / "exact.npy", lambda path: np.save(path, np.hstack(list(batches)))))

    @cached_property
    def exact_run(self) -> Run:
        return {qid: rank_by_score(self.docids, row) for qid, row in zip(self.topics, self.exact_scores, strict=True)}

    @cached_property
    def bm25_run(self) -> Run:
        return self.search(BM25Searcher(self.index), 1000)

    @cached_property
    def candidates(self) -> list[list[str]]:
        return list(map(list, self.bm25_run.values()))

    @cached_property
    def exact_candidate_run(self) -> Run:
        return self.rank_candidates(map(np.take, self.exact_scores, self.candidate_rows))

    @cached_property
    def candidate_rows(self) -> list[np.ndarray]:
        """Each query's BM25 top 1,000, as positions in the collection."""
        rows = {docid: row for row, docid in enumerate(self.docids)}
        return [np.array([rows[docid] for docid in ranking], np.int64) for ranking in self.bm25_run.values()]

    def search(self, searcher: Any, k: int = 10) -> Run:
        """Return the searcher's top `k` for every topic."""
        results = searcher.batch_search(self.queries, list(self.topics), k)
        return {qid: {hit.docid: hit.score for hit in hits} for qid, hits in results.items()}

    def to_run(self, outputs: Iterable[Iterable[str | int]]) -> Run:
        """Convert each topic's docids or positions in the collection, best first, to a run."""
        return {
            qid: {hit if isinstance(hit, str) else self.docids[hit]: -float(rank) for rank, hit in enumerate(hits)}
            for qid, hits in zip(self.topics, outputs, strict=True)
        }

    def rank_candidates(self, score_lists: Iterable[np.ndarray]) -> Run:
        """Convert scores of each topic's BM25 candidates, in BM25's order, to a run."""
        pairs = zip(self.topics, score_lists, strict=True)
        return {qid: rank_by_score(list(self.bm25_run[qid]), scores) for qid, scores in pairs}

    def compare(self, runs: Mapping[str, Run], **options: Any) -> Any:
        """Return the result of `compare_runs` on this collection's topics."""
        from colbert_pyserini import compare_runs

        return compare_runs({qid: self.qrels[qid] for qid in self.topics}, cast(Any, runs), **options)

    def evaluate(self, searcher: Any) -> float:
        """Return the searcher's nDCG@10."""
        return compute_ndcg(self.search(searcher), self.qrels)
