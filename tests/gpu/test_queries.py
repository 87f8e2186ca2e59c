"""Query texts through the GPU's encoder and scorer, against the CPU's encoder and the reference kernel."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

from colbert_pyserini import ColBERTHybridSearcher, ColBERTIndex, ColBERTReranker, ColBERTSearcher, Hit
from colbert_pyserini.errors import SetupError
from colbert_pyserini.gpu.queries import DeviceQueries
from colbert_pyserini.gpu.stream import Stream

QUERIES = ["blue sky", "why do birds fly south, and when?", "cold water " * 25, "", "red apple tree"]
CANDIDATES = [["d1", "long2", "added0", "twin1"], ["d5"], ["added1", "d9", "d2"], [], ["d3", "added0"]]
TWINS = [f"twin{number}" for number in (4, 2, 5, 0, 3, 1)]
FIRST_STAGE = SimpleNamespace(search=lambda text, k: [Hit("d1", 2), Hit("d2", 1)])

pytestmark = pytest.mark.usefixtures("triton_kernel")


def assert_same_hits(runs, expected_runs):
    assert [[hit.docid for hit in hits] for hits in runs] == [[hit.docid for hit in hits] for hits in expected_runs]
    scores = [hit.score for hits in runs for hit in hits]
    assert scores == pytest.approx([hit.score for hits in expected_runs for hit in hits], abs=0.02)


@pytest.fixture(scope="module")
def reference_index(store_directory, tiny_encoder):
    return ColBERTIndex(store_directory, encoder=tiny_encoder, device="cpu", kernel="reference", searcher=FIRST_STAGE)


@pytest.fixture(scope="module")
def expected_runs(reference_index):
    return list(ColBERTReranker(reference_index).rerank_stream(QUERIES, CANDIDATES))


def test_rerank_uses_one_encoder_graph_per_query_shape(open_reranker, expected_runs, kernel, placement, caplog):
    reranker = open_reranker(kernel=kernel)
    assert_same_hits(list(map(reranker.rerank, QUERIES, CANDIDATES)), expected_runs)
    assert len(reranker.encoder.gpu_backend.graphs) == 2
    assert reranker.index.scorer.name == f"{kernel}, {placement}" and not caplog.text


@pytest.mark.parametrize("k", [0, 2, None])
def test_rerank_stream_matches_the_reference_in_batches(open_reranker, expected_runs, kernel, placement, k):
    runs = list(open_reranker(kernel=kernel).rerank_stream(QUERIES, CANDIDATES, k, batch_size=3))
    assert_same_hits(runs, [hits[:k] for hits in expected_runs])


def test_dense_search_with_candidate_expansion_matches_the_cpu(open_reranker, reference_index):
    index = open_reranker(kernel="torch").index
    assert_same_hits(
        *(list(ColBERTSearcher(searched_index).stream(QUERIES[:2], 3)) for searched_index in (index, reference_index))
    )


@pytest.mark.parametrize(
    ("searcher_class", "options"),
    [(ColBERTSearcher, {"candidates": 200}), (ColBERTHybridSearcher, {"fusion": "weighted"})],
)
def test_dense_and_hybrid_batches_use_one_graph_and_one_scoring_call(
    open_reranker, reference_index, searcher_class, options
):
    index, launches = open_reranker(kernel="torch", searcher=FIRST_STAGE).index, []
    index.scorer.prepare()
    launch = index.scorer.score_pairs
    index.scorer.score_pairs = lambda *arguments: launches.append(launch(*arguments))
    runs = [
        list(searcher_class(searched_index, **options).stream(QUERIES[:2], 3))
        for searched_index in (index, reference_index)
    ]
    assert_same_hits(*runs)
    assert (len(index.encoder.gpu_backend.graphs), len(launches)) == (1, 1)


def test_rerank_stream_accepts_interleaved_texts_and_vectors(open_reranker, expected_runs, tiny_encoder):
    queries = [QUERIES[0], *tiny_encoder.encode_queries(QUERIES[1:3]), *QUERIES[3:]]
    assert_same_hits(
        list(open_reranker(kernel="triton").rerank_stream(queries, CANDIDATES, batch_size=2)), expected_runs
    )


def test_rerank_orders_ties_by_docid_for_any_k(open_reranker):
    reranker = open_reranker(kernel="triton")
    for k in (1, 3, 6):
        assert [hit.docid for hit in reranker.rerank("blue sky", TWINS, k)] == sorted(TWINS)[:k]


def test_rerank_fuses_bm25_before_selecting_the_top_k(open_reranker):
    hits = [Hit("twin0", 0), Hit("d1", 500), Hit("d2", 1)]
    runs = [open_reranker(kernel=name, bm25_weight=0.5).rerank("blue sky", hits, 1) for name in ("triton", "reference")]
    assert_same_hits(runs[:1], runs[1:])


def test_stream_overlaps_the_first_stage_with_encoding_and_waits_once_per_query(open_reranker, monkeypatch):
    events, fetch = [], Stream.fetch
    searcher = SimpleNamespace(search=lambda text, k: events.append("search") or FIRST_STAGE.search(text, k))
    reranker = open_reranker(kernel="triton", searcher=searcher)
    reranker.search(QUERIES[0])
    launch = reranker.encoder.launch_queries

    def record_fetch(stream, tensor):
        wait = fetch(stream, tensor)
        events.append("score")
        return lambda: events.append("wait") or wait()

    monkeypatch.setattr(Stream, "fetch", record_fetch)
    monkeypatch.setattr(reranker.encoder, "launch_queries", lambda texts: events.append("encode") or launch(texts))
    events.clear()
    assert [len(hits) for hits in reranker.stream(QUERIES[:2], batch_size=1)] == [2, 2]
    assert events == ["encode", "search", "score"] * 2 + ["wait"] * 2


def test_rerank_with_the_packed_encoder_uses_two_graphs_and_no_host_copy(
    open_reranker, open_encoder, expected_runs, monkeypatch, caplog
):
    monkeypatch.delattr(DeviceQueries, "copy_to_host")
    reranker = open_reranker(kernel="triton", encoder=open_encoder("fp16", "packed"))
    assert_same_hits(
        [reranker.rerank(QUERIES[index], CANDIDATES[index]) for index in (0, 1, 4)],
        [*expected_runs[:2], expected_runs[4]],
    )
    assert (len(reranker.encoder.gpu_backend.graphs), len(reranker.index.scorer.graphs), caplog.text) == (1, 1, "")


def test_scorer_captures_no_graph_for_eagerly_encoded_queries(open_reranker, reference_index):
    reranker = open_reranker(kernel="triton")
    reranker.encoder.gpu_backend.max_graph_tokens = 0
    assert_same_hits(
        [reranker.rerank(QUERIES[2], ["d1"])], [ColBERTReranker(reference_index).rerank(QUERIES[2], ["d1"])]
    )
    assert not len(reranker.index.scorer.graphs)


def test_rerank_stream_scores_a_multi_window_query_as_one(open_reranker, reference_index):
    queries, candidates = ["blue sky", "cold water " * 300, "red apple"], [["d1", "d2"]] * 3
    rerankers = open_reranker(kernel="torch"), ColBERTReranker(reference_index)
    assert_same_hits(*(list(reranker.rerank_stream(queries, candidates)) for reranker in rerankers))


def test_rerank_names_the_query_with_non_finite_vectors(open_reranker, kernel):
    reranker = open_reranker(kernel=kernel)
    reranker.encoder.gpu_backend.graphs.is_capture_enabled = False
    reranker.encoder.gpu_backend.model.module.register_forward_hook(lambda module, inputs, vectors: vectors * torch.nan)
    with pytest.raises(SetupError, match="not finite for the query 'blue sky'"):
        reranker.rerank("blue sky", ["d1"])


def test_rerank_is_thread_safe(open_reranker, expected_runs):
    reranker = open_reranker(kernel="triton")
    with ThreadPoolExecutor(4) as pool:
        assert_same_hits(list(pool.map(reranker.rerank, QUERIES * 3, CANDIDATES * 3)), expected_runs * 3)


def test_rerank_is_unaffected_by_the_callers_torch_modes(open_reranker, expected_runs, device):
    reranker = open_reranker(kernel="triton")
    with torch.inference_mode(), torch.autocast(device):
        first = reranker.rerank(QUERIES[0], CANDIDATES[0])
    assert first == reranker.rerank(QUERIES[0], CANDIDATES[0])
    assert_same_hits([first], expected_runs[:1])


def test_rerank_after_close_uploads_the_store_again(open_reranker, expected_runs):
    with open_reranker(kernel="triton") as reranker:
        reranker.rerank(QUERIES[1], CANDIDATES[1])
    assert_same_hits([reranker.rerank(QUERIES[0], CANDIDATES[0])], expected_runs[:1])
