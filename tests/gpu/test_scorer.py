"""The GPU scorer's choice of kernel and placement, and its fallback after each injected fault."""

import json
import shutil
import sys

import numpy as np
import pytest
import torch
from corpora import make_unit_vectors

import colbert_pyserini.gpu
from colbert_pyserini import ColBERTIndex, ColBERTReranker, add_passages, delete_passages
from colbert_pyserini.errors import SetupError
from colbert_pyserini.gpu import scorer, torch_kernel
from colbert_pyserini.gpu.scorer import RESERVED_BYTES, GPUScorer
from colbert_pyserini.gpu.segment import GPUSegment
from colbert_pyserini.gpu.stream import Stream
from colbert_pyserini.kernels.scorer import NumbaScorer
from colbert_pyserini.store.snapshot import Store

OPEN_SCORER = "colbert_pyserini.search.engine.open_scorer"


@pytest.fixture
def store(store_directory):
    return Store(store_directory)


@pytest.fixture
def auto_scorer(triton_kernel, store, device):
    return GPUScorer(store, "auto", device, "the CPU")


def assert_matches_cpu(scorer):
    store, queries = scorer.store, list(make_unit_vectors(np.random.default_rng(0), 64, 32).reshape(2, 32, 32))
    rows = [store.get_rows(["added1", "long3", "d7", "twin0"]), store.get_rows(["d8", "d9", "added0", "d10"])]
    np.testing.assert_allclose(list(scorer.score(queries, rows)), NumbaScorer(store).score(queries, rows), atol=0.02)


def get_fallbacks(caplog):
    return [line.rpartition("Using ")[2].removesuffix(" instead.") for line in caplog.messages]


def raise_compiler_error(*_):
    raise RuntimeError("Failed to find C compiler.")


def test_scorer_auto_selects_triton(auto_scorer, caplog):
    assert_matches_cpu(auto_scorer)
    assert (auto_scorer.name, get_fallbacks(caplog)) == ("triton, resident", [])


def test_scorer_auto_selects_torch_before_sm_80(store, monkeypatch):
    monkeypatch.setattr(scorer, "open_stream", lambda *_: None)
    for capability, kernel in (((7, 5), "torch"), ((8, 0), "triton")):
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _, result=capability: result)
        assert GPUScorer(store, "auto", "cuda", None).kernel == kernel


@pytest.fixture(params=["not installed", "no compiler", "wrong scores", "no scores", "one window"])
def broken_triton(request, triton_kernel, monkeypatch):
    if request.param == "not installed":
        monkeypatch.setitem(sys.modules, "triton", None)
        monkeypatch.delitem(sys.modules, triton_kernel.__name__)
        monkeypatch.delattr(colbert_pyserini.gpu, "triton_kernel")
    else:

        def score_one_window(queries, pairs, segments, scores):
            """Be wrong only for multi-window passages, which are neither first nor last."""
            torch_kernel.score_pairs(queries, pairs, segments, scores)
            window_counts = torch.cat([passages.passage_starts.diff() for passages in segments])
            scores -= window_counts[pairs.rows] > 1

        faults = {
            "one window": score_one_window,
            "no compiler": raise_compiler_error,
            "wrong scores": lambda queries, pairs, segments, scores: scores.fill_(1),
            "no scores": lambda *_: None,
        }
        monkeypatch.setattr(triton_kernel, "score_pairs", faults[request.param])


def test_scorer_falls_back_to_torch_unless_triton_was_requested(broken_triton, auto_scorer, store, device, caplog):
    assert_matches_cpu(auto_scorer)
    assert (auto_scorer.name, get_fallbacks(caplog)) == ("torch, resident", ["the torch kernel"])
    with pytest.raises(SetupError, match="Triton kernel"):
        assert_matches_cpu(GPUScorer(store, "triton", device, "the CPU"))


def test_scorer_falls_back_to_the_cpu_unless_a_gpu_was_requested(
    auto_scorer, triton_kernel, store, device, monkeypatch, caplog
):
    for module in (triton_kernel, torch_kernel):
        monkeypatch.setattr(module, "score_pairs", raise_compiler_error)
    assert_matches_cpu(auto_scorer)
    assert (auto_scorer.name, get_fallbacks(caplog)) == ("numba", ["the torch kernel", "the CPU"])
    scorer_without_fallback = GPUScorer(store, "auto", device, None)
    for _ in range(2):
        with pytest.raises(SetupError, match="failed its check"):
            assert_matches_cpu(scorer_without_fallback)


def test_encoder_uses_the_cpu_after_a_kernel_corrupts_the_cuda_context(
    triton_kernel, store_directory, device, monkeypatch
):
    def corrupt_cuda_context(*_):
        for module, name in ((torch_kernel, "score_pairs"), (colbert_pyserini.gpu.device, "_run_test_matmul")):
            monkeypatch.setattr(module, name, raise_compiler_error)
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    for name, value in {"count_gpus": lambda: 1, "_run_test_matmul": lambda _: None, "_failed_devices": set()}.items():
        monkeypatch.setattr(colbert_pyserini.gpu.device, name, value)
    monkeypatch.setattr(OPEN_SCORER, lambda store, *_: GPUScorer(store, "auto", device, "the CPU"))
    monkeypatch.setattr(triton_kernel, "score_pairs", corrupt_cuda_context)
    reranker = ColBERTReranker(store_directory)
    assert reranker.rerank("blue sky", ["d1", "twin0"])[0].docid == "twin0"
    assert (reranker.index.device, reranker.index.scorer.name, reranker.encoder.device) == ("cuda", "numba", "cpu")


def test_scorer_falls_back_to_one_query_at_a_time(auto_scorer, triton_kernel, monkeypatch, caplog):
    score = triton_kernel.score_pairs
    monkeypatch.setattr(
        triton_kernel,
        "score_pairs",
        lambda queries, pairs, *rest: score(queries, pairs._replace(query_indexes=pairs.query_indexes * 0), *rest),
    )
    assert_matches_cpu(auto_scorer)
    assert get_fallbacks(caplog) == ["one query at a time"]


@pytest.mark.parametrize(
    ("array", "name", "fallback"),
    [("codes", "triton, streamed", "a streamed store"), ("centroids", "numba", "the CPU")],
)
def test_upload_detects_a_flipped_bit(auto_scorer, store, monkeypatch, caplog, array, name, fallback):
    staged, sent = Stream.copy_to_pinned, store.segments[0][array]

    def stage_with_bit_flip(stream, source):
        host = staged(stream, source)
        if (len(source), source.dtype) == (len(sent), sent.dtype):
            host.view(-1)[source.size // 2] ^= 1
        return host

    monkeypatch.setattr(Stream, "copy_to_pinned", stage_with_bit_flip)
    assert_matches_cpu(auto_scorer)
    assert (auto_scorer.name, get_fallbacks(caplog)) == (name, [fallback])


def test_scorer_streams_the_store_if_the_upload_runs_out_of_memory(auto_scorer, monkeypatch):
    def raise_out_of_memory(segment):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(GPUSegment, "upload_passages", raise_out_of_memory)
    assert_matches_cpu(auto_scorer)
    assert auto_scorer.name == "triton, streamed"


def test_triton_kernel_on_a_cpu_requires_the_interpreter(store_directory, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setattr("colbert_pyserini.gpu.tiles.is_interpreted", lambda: False)
    with pytest.raises(SetupError, match="TRITON_INTERPRET=1"):
        assert_matches_cpu(ColBERTIndex(store_directory, kernel="triton", device="cpu").scorer)


@pytest.mark.parametrize(("missing_bytes", "name"), [(0, "torch, resident"), (1, "torch, streamed")])
def test_scorer_keeps_the_store_resident_if_it_fits(store, device, monkeypatch, missing_bytes, name):
    arrays = ("passage_starts", "window_starts", "heads", "codes", "vectors")
    size = sum(array.nbytes for segment in store.segments for name, array in segment.arrays.items() if name in arrays)
    monkeypatch.setattr(Stream, "get_free_bytes", lambda stream: size + RESERVED_BYTES - missing_bytes)
    assert GPUScorer(store, "torch", device, None).name == name


def test_upload_after_a_commit_sends_only_new_segments_and_blocks_no_query(
    store_directory, tmp_path, tiny_encoder, device, monkeypatch
):
    directory, sent, upload = shutil.copytree(store_directory, tmp_path / "index"), [], GPUSegment._upload
    before = GPUScorer(Store(directory), "torch", device, None)
    assert_matches_cpu(before)
    delete_passages(directory, ["d1"])
    add_passages(directory, [("later", "green leaf")], encoder=tiny_encoder)

    def record_upload(segment, array):
        assert not before.stream._lock._is_owned()
        sent.append(segment.segment)
        return upload(segment, array)

    monkeypatch.setattr(GPUSegment, "_upload", record_upload)
    assert_matches_cpu(after := GPUScorer(Store(directory), "torch", device, None))
    assert sent and all(segment is after.store.segments[-1] for segment in sent) and after.is_resident
    before.close()
    assert_matches_cpu(after)


def test_info_shows_the_kernel_and_placement_without_uploading(placement, cli, store_directory, device, monkeypatch):
    monkeypatch.delattr(GPUSegment, "_upload")
    monkeypatch.setattr(OPEN_SCORER, lambda store, *_: GPUScorer(store, "auto", device, None))
    assert json.loads(cli("info", "--index", store_directory, "--format", "json"))["kernel"] == f"triton, {placement}"
