"""These tests run on a GPU if there is one. If not, they run on torch's CPU device and in Triton's interpreter."""

import importlib
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from checkpoints import open_gpu_encoder
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from colbert_pyserini import ColBERTReranker, add_passages, build_index
from colbert_pyserini.gpu import graphs, segment
from colbert_pyserini.gpu.device import resolve_device


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a GPU")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and resolve_device("auto") == "cpu":
        pytest.skip("needs a GPU")


@pytest.fixture(scope="session")
def device():
    return resolve_device("auto")


@pytest.fixture(autouse=True)
def clear_shared_segments():
    segment._shared.clear()


@pytest.fixture(scope="module")
def triton_kernel(device):
    """The kernel's module, ready to run on `device`."""
    pytest.importorskip("triton")
    return importlib.import_module("colbert_pyserini.gpu.triton_kernel")


@pytest.fixture(params=["triton", "torch"])
def kernel(request):
    if request.param == "triton":
        request.getfixturevalue("triton_kernel")
    return request.param


@pytest.fixture(params=["resident", "streamed"])
def placement(request, monkeypatch):
    if request.param == "streamed":
        monkeypatch.setattr("colbert_pyserini.gpu.stream.Stream.get_free_bytes", lambda stream: 0)
    return request.param


class FakeCUDAGraph(TorchDispatchMode):
    """A fake CUDA graph: it replays operations on the same memory, and none of the Python around them."""

    current = None

    def __init__(self):
        super().__init__()
        self.steps = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if operation.overloadpacket.__name__ in {"item", "_local_scalar_dense", "is_nonzero", "nonzero", "lift_fresh"}:
            raise RuntimeError(f"{operation} involves the host, which is not permitted when a stream is capturing")
        step = partial(operation, *args, **kwargs or {})
        self.steps.append((step, step()))
        return self.steps[-1][1]

    def capture_begin(self, pool, capture_error_mode):
        FakeCUDAGraph.current = self.__enter__()

    def capture_end(self):
        FakeCUDAGraph.current = self.__exit__(None, None, None)

    def pool(self):
        return 0, 1

    def replay(self):
        with torch.inference_mode():
            for step, outputs in self.steps:
                for old, new in zip(tree_leaves(outputs), tree_leaves(step()), strict=True):
                    if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                        old.copy_(new)


@pytest.fixture
def graph_capture(device, monkeypatch):
    """Make encoders and scorers that are opened afterwards capture graphs, even on the CPU device."""
    if device != "cpu":
        return
    original_init = graphs.GraphCache.__init__

    def init_with_capture(self, *arguments):
        original_init(self, *arguments)
        self.is_capture_enabled = True

    interpreter = pytest.importorskip("triton.runtime.interpreter")
    run_kernel = interpreter.InterpretedFunction.run

    def record_kernel(*arguments, **options):
        step = partial(run_kernel, *arguments, **options)
        if FakeCUDAGraph.current:
            FakeCUDAGraph.current.steps.append((step, None))
        with _disable_current_modes():
            step()

    monkeypatch.setattr(interpreter.InterpretedFunction, "run", record_kernel)
    monkeypatch.setattr(graphs.GraphCache, "__init__", init_with_capture)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", FakeCUDAGraph)
    monkeypatch.setattr(torch.cuda, "stream", nullcontext)
    monkeypatch.setattr(torch.cuda, "graph_pool_handle", lambda: (0, 1))
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: FakeCUDAGraph.current is not None)


@pytest.fixture(scope="session")
def open_encoder(tiny_checkpoint, device):
    """A factory of encoders with the GPU back end. The padded model is the default, since the interpreter is slow."""
    return partial(open_gpu_encoder, tiny_checkpoint, device)


@pytest.fixture(scope="session")
def store_directory(tmp_path_factory, passages, tiny_encoder):
    """An index with two segments and no Lucene index. The passages `twin0` to `twin5` have the same text."""
    directory = tmp_path_factory.mktemp("gpu-index")
    twins = [(f"twin{number}", "blue sky") for number in (3, 5, 0, 4, 1, 2)]
    build_index(passages + twins, directory, encoder=tiny_encoder, bm25=False)
    add_passages(directory, [("added0", "red apple tree"), ("added1", "cold water")], encoder=tiny_encoder)
    return directory


@pytest.fixture
def open_reranker(store_directory, graph_capture, open_encoder, device):
    return partial(ColBERTReranker, store_directory, encoder=open_encoder(), device=device)
