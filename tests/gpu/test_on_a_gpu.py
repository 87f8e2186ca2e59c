"""Tests that need a real GPU. The other tests in this directory also use one if it is present."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from corpora import make_passages, make_unit_vectors

from colbert_pyserini import ColBERTEncoder, ColBERTReranker
from colbert_pyserini.gpu.segment import CodecTensors, PairTensors, PassageTensors, QueryTensors
from colbert_pyserini.kernels.maxsim_reference import maxsim

pytestmark = pytest.mark.gpu

DOCIDS = [f"d{number}" for number in range(1_000)]


def get_scores(hits):
    return {hit.docid: hit.score for hit in hits}


def test_reranker_defaults_use_the_fast_path_and_match_the_cpu(store_directory):
    on_gpu, on_cpu = ColBERTReranker(store_directory), ColBERTReranker(store_directory, device="cpu", precision="fp32")
    for query in ("blue sky", "red apple tree"):
        expected = get_scores(on_cpu.rerank(query, DOCIDS))
        assert get_scores(on_gpu.rerank(query, DOCIDS)) == pytest.approx(expected, abs=0.02)
    assert (on_gpu.index.scorer.name, on_gpu.encoder.precision) == ("triton, resident", "fp16")
    assert len(on_gpu.encoder.gpu_backend.graphs) == 1 and on_gpu.encoder.path.startswith("packed")


def test_rerank_launches_two_graphs_and_synchronizes_once(store_directory):
    reranker = ColBERTReranker(store_directory)
    reranker.rerank("blue sky", DOCIDS)
    activities = [torch.profiler.ProfilerActivity.CPU, torch.profiler.ProfilerActivity.CUDA]
    with torch.profiler.profile(activities=activities) as profile:
        reranker.rerank("cold water", DOCIDS)
    calls = [event.name for event in profile.events() if event.name.startswith("cu")]
    assert [sum(part in call for call in calls) for part in ("GraphLaunch", "EventSynchronize")] == [2, 1]
    assert not [call for call in calls if "StreamSynchronize" in call]


def test_graphs_are_captured_while_other_threads_use_the_gpu(store_directory, tiny_checkpoint, caplog):
    encoder = ColBERTEncoder(tiny_checkpoint, precision="fp32")
    rerankers = [ColBERTReranker(store_directory, encoder=encoder) for _ in range(2)]
    texts = [text for _, text in make_passages(200, lengths=(3, 40, 60, 90, 200))]

    def rerank_text_and_vectors(number):
        reranker, (vectors,) = rerankers[number % 2], encoder.encode_queries([texts[number]])
        return [get_scores(reranker.rerank(query, DOCIDS[number:])) for query in (texts[number], vectors)]

    with ThreadPoolExecutor(8) as pool:
        for from_text, from_vectors in pool.map(rerank_text_and_vectors, range(len(texts))):
            assert from_text == pytest.approx(from_vectors, abs=0.02)
    assert "failed its check" not in caplog.text


def test_close_does_not_affect_another_searchers_store(store_directory):
    first, second = ColBERTReranker(store_directory), ColBERTReranker(store_directory)
    expected = first.rerank("blue sky", DOCIDS)
    assert second.rerank("blue sky", DOCIDS) == expected
    for closed, other in ((first, second), (second, first)):
        closed.close()
        torch.cuda.empty_cache()
        assert other.rerank("blue sky", DOCIDS) == expected


def test_triton_kernel_scores_a_passage_past_two_billion_vectors(triton_kernel):
    count, random = (1 << 31) + 40, np.random.default_rng(0)
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 13 * count:
        pytest.skip("needs 26 GiB on the GPU")
    with torch.device("cuda"):
        heads, codes = torch.zeros(count, dtype=torch.int32), torch.zeros(count, 8, dtype=torch.uint8)
        codes[-40:] = torch.randint(256, (40, 8))
        codewords, centroids = torch.randn(8, 256, 4).half() / 6, torch.zeros(1, 8, 4, dtype=torch.int8)
        tables = CodecTensors(centroids, codewords, torch.ones(128), torch.ones(16), 4)
        passages = PassageTensors(0, tables, torch.arange(3), torch.tensor([0, count - 40, count]), heads, codes)
        query, scores = make_unit_vectors(random, 32, 32), torch.zeros(1)
        queries = QueryTensors(torch.tensor(query), torch.tensor([0, 32]))
        triton_kernel.score_pairs(queries, PairTensors(torch.tensor([0]), torch.tensor([1])), [passages], scores)
        vectors = codewords[torch.arange(8), codes[-40:].long()].flatten(1).float().cpu().numpy()
    assert scores.item() == pytest.approx(maxsim(query, vectors), abs=0.02)
