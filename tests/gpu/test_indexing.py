import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from corpora import make_unit_vectors

from colbert_pyserini import add_passages, build_index
from colbert_pyserini.errors import InputError, SetupError
from colbert_pyserini.gpu import compression
from colbert_pyserini.gpu.stream import GPUMemoryError, open_stream
from colbert_pyserini.indexing import plan, worker
from colbert_pyserini.indexing.workspace import Workspace
from colbert_pyserini.store import codec
from colbert_pyserini.store.backend import CPU
from colbert_pyserini.store.snapshot import Store
from colbert_pyserini.store.training import Compressor, extend_codec, train_codec

pytestmark = pytest.mark.usefixtures("triton_kernel")


@pytest.fixture
def fast_kernel(device, monkeypatch):
    """With no GPU, the CPU's searches replace the interpreted kernel, for tests of the many launches around it."""
    for name in ("find_nearest_centres", "find_nearest_codewords") if device == "cpu" else ():

        def search(*tensors, name=name):
            return torch.from_numpy(getattr(CPU, name)(*(tensor.contiguous().numpy() for tensor in tensors))).long()

        monkeypatch.setattr(f"colbert_pyserini.gpu.nearest_kernel.{name}", search)


@pytest.fixture
def backend(device):
    with (stream := open_stream(device, "compression")).acquire():
        yield compression.TorchArrayBackend(stream)


def make_token_vectors(count, dim, noise=1.0, seed=0):
    """Vectors around 20 senses for each token. A small `noise` narrows the cone."""
    random = np.random.default_rng(seed)
    tokens = random.zipf(1.5, count).clip(0, 500).astype(np.int32)
    senses = make_unit_vectors(random, 501 * 20, dim)[tokens * 20 + random.integers(0, 20, count)]
    vectors = (1 - noise) / dim**0.5 + noise * (senses + 0.5 * make_unit_vectors(random, count, dim))
    return (vectors / np.linalg.norm(vectors, axis=1, keepdims=True)).astype(np.float16), tokens


def compress_and_decode(trained, backend, vectors, tokens):
    heads, codes, new_centroids = Compressor(trained, backend).compress(vectors, tokens)
    assert (heads.dtype, codes.dtype) == (np.uint32, np.uint8)
    centroids = np.concatenate([trained.centroids, new_centroids])
    return codec.decode_vectors(heads, codes, centroids, trained.codewords, trained.scale)[:, : vectors.shape[1]]


def measure_loss(trained, vectors, tokens, backend=CPU):
    return np.linalg.norm(compress_and_decode(trained, backend, vectors, tokens) - vectors, axis=1).mean()


@pytest.mark.parametrize(("dim", "code_bytes", "noise"), [(48, 32, 1), (100, 8, 1), (128, 16, 0.05)])
def test_compressor_on_the_gpu_matches_the_cpu(backend, dim, code_bytes, noise):
    vectors, tokens = make_token_vectors(1_000, dim, noise)
    trained, backend.block_size = train_codec(vectors[:800], tokens[:800], code_bytes, 3_000), 600
    seen = np.isin(tokens, tokens[:800])
    actual, expected = (
        compress_and_decode(trained, array_backend, vectors, tokens) for array_backend in (backend, CPU)
    )
    assert (actual == expected)[seen].mean() > 0.995  # Rounding decides near ties.
    unseen = vectors[:64], np.full(64, 999, np.int32)  # These get new centroids, from a different random seeding.
    assert measure_loss(trained, *unseen, backend) < 1.05 * measure_loss(trained, *unseen)


@pytest.mark.parametrize("noise", [1, 0.05])
def test_train_codec_on_the_gpu_is_deterministic_and_matches_the_cpu_loss(backend, fast_kernel, noise):
    vectors, tokens = make_token_vectors(6_000, 32, noise)
    sample, held_out = (vectors[:4_000], tokens[:4_000]), (vectors[4_000:], tokens[4_000:])
    first, second, expected = (
        train_codec(*sample, 8, 8_000, array_backend) for array_backend in (backend, backend, CPU)
    )
    assert measure_loss(first, *held_out) < 1.03 * measure_loss(expected, *held_out)
    assert np.array_equal(first.centroid_groups, expected.centroid_groups) and first.scale == expected.scale
    assert all(map(np.array_equal, first.to_arrays().values(), second.to_arrays().values()))


def test_extend_codec_on_the_gpu_matches_the_cpu_loss(backend, fast_kernel):
    base_codec, added = train_codec(*make_token_vectors(2_000, 32), 8, 2_000), make_token_vectors(2_000, 32, seed=1)
    actual, expected = (
        measure_loss(extend_codec(base_codec, *added, 300, array_backend), *added) for array_backend in (backend, CPU)
    )
    assert actual < 1.03 * expected < 0.9 * measure_loss(base_codec, *added)


def test_find_nearest_centres_stays_in_range_even_if_no_centre_is_similar(backend, device):
    centres = torch.tensor([[1.0], [-1.0], [-0.5], [1.0]], device=device)
    firsts, ends = torch.tensor([[3, 1, 0], [4, 3, 1]], device=device)
    assert backend.find_nearest_centres(torch.ones(3, 1, device=device), centres, firsts, ends).tolist() == [3, 2, 0]


@pytest.fixture
def build_on_gpu(fast_kernel, passages, open_encoder, tiny_encoder, device, tmp_path, monkeypatch):
    """Builds in several chunks and steps, and returns the worst passage's mean cosine with its exact vectors."""
    monkeypatch.setattr(worker, "_PASSAGES_PER_GPU_STEP", 100)
    monkeypatch.setitem(plan.CHUNK_CHARACTERS, "cpu", 100_000)
    collection = passages + [(f"again-{docid}", text) for docid, text in passages[:800]]

    def run_tasks(task_worker, tasks, advance):
        task_worker.gpu = device
        worker.run_locally(task_worker, tasks, advance)

    def build(collection=collection, encoder=None, **options):
        encoder = encoder or open_encoder()
        build_index(collection, tmp_path, encoder=encoder, bm25=False, sample_size=1, runner=run_tasks, **options)
        store, (docids, texts) = Store(tmp_path), zip(*collection[::15], strict=True)
        assert store.num_docs == len(collection)
        pairs = zip(store.get_rows(docids), tiny_encoder.encode_passages(texts), strict=True)
        return min((np.concatenate(store.decode_passage(row)) * exact).sum(axis=1).mean() for row, exact in pairs)

    return build


@pytest.mark.parametrize("fault", [None, "sample does not fit", "out of memory"])
def test_build_copies_only_codes_to_the_host_if_memory_allows(build_on_gpu, monkeypatch, tmp_path, fault, caplog):
    saved, copied, save = [], [], Workspace.save
    copy_to_host, gather_padded = compression.GPUCodecRunner.copy_to_host, compression.TorchArrayBackend.gather_padded

    def gather_with_limit(backend, vectors, *arguments):
        if fault == "out of memory" and len(vectors) > compression._CHECK_VECTOR_COUNT:
            raise torch.OutOfMemoryError
        return gather_padded(backend, vectors, *arguments)

    monkeypatch.setattr(compression.TorchArrayBackend, "gather_padded", gather_with_limit)
    monkeypatch.setattr(Workspace, "save", lambda *args: saved.extend(args[2]) or save(*args))
    monkeypatch.setattr(
        compression.GPUCodecRunner, "copy_to_host", lambda *args: copied.append(len(args[1])) or copy_to_host(*args)
    )
    if fault == "sample does not fit":
        monkeypatch.setattr("colbert_pyserini.gpu.stream.Stream.get_free_bytes", lambda stream: 0)
    assert build_on_gpu(code_bytes=8) > 0.95
    assert ("vectors" in saved) == (fault == "sample does not fit") and "codes" in saved
    assert (copied == [compression._CHECK_VECTOR_COUNT]) == (fault is None)  # The check's sample is all that is copied.
    assert "failed its check" not in caplog.text


def test_build_too_small_to_compress_stores_fp16_vectors(build_on_gpu, passages, tmp_path, tiny_encoder):
    assert build_on_gpu(passages[:20]) > 0.999
    assert not Store(tmp_path).segments[0].compressed
    add_passages(tmp_path, [("later", "blue sky")], encoder=tiny_encoder)
    assert Store(tmp_path).num_docs == 21


def test_build_copies_a_chunk_to_the_host_if_it_does_not_fit(build_on_gpu, passages, monkeypatch):
    def run_out_of_memory(*_):
        raise GPUMemoryError

    monkeypatch.setattr(compression.GPUCodecRunner, "concatenate", run_out_of_memory)
    assert build_on_gpu(passages[:20]) > 0.999


def test_build_names_the_passage_with_a_non_finite_vector(build_on_gpu, open_encoder):
    encoder = open_encoder()
    encoder.gpu_backend.model.module.register_forward_hook(lambda module, inputs, vectors: vectors * torch.nan)
    with pytest.raises(InputError, match="passage 'first' a vector that is not finite"):
        build_on_gpu([("first", "blue sky")], encoder)


@pytest.mark.parametrize("part", ["find_nearest_centres", "find_nearest_codewords", "move_codewords", "cluster_groups"])
def test_codec_runner_falls_back_to_the_cpu_unless_a_gpu_was_requested(fast_kernel, device, monkeypatch, caplog, part):
    sample, correct = make_token_vectors(3_000, 64), getattr(compression.TorchArrayBackend, part)

    def run_with_fault(*arguments):
        result = correct(*arguments)
        if part == "move_codewords":
            return arguments[-1].copy_(arguments[-1][:, :1].clone())
        return result[:1].repeat(len(result), 0) if part == "cluster_groups" else result.roll(1, 0)

    def get_backend(fallback):
        return compression.GPUCodecRunner(device, 8, fallback).run(lambda backend, *_: backend, *sample)

    monkeypatch.setattr(compression.TorchArrayBackend, part, run_with_fault)
    assert get_backend("the CPU") is CPU and "Using the CPU" in caplog.text
    with pytest.raises(SetupError, match="Compression"):
        get_backend(None)


def test_worker_with_a_gpu_runs_two_tasks_concurrently():
    barrier, done = threading.Barrier(2, timeout=60), []
    with ThreadPoolExecutor(worker.TASKS_PER_GPU) as pool:
        gpu_worker = SimpleNamespace(
            gpu="cuda", thread_pool=pool, run_task=lambda task, advance, retain: advance((barrier.wait(), task)[1])
        )
        worker.run_locally(gpu_worker, range(8), done.append)
    assert sorted(done) == list(range(8))
