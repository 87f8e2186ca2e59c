import subprocess
import sys

import pytest

from colbert_pyserini.errors import InputError, SetupError
from colbert_pyserini.gpu import device


@pytest.fixture(autouse=True)
def usable_gpu(monkeypatch):
    monkeypatch.setattr(device, "_run_test_matmul", lambda name: None)
    monkeypatch.setattr(device, "_failed_devices", set())


@pytest.mark.parametrize("fault", ["no kernel image is available", "out of memory", "device is busy or unavailable"])
def test_resolve_device_falls_back_to_the_cpu_only_for_auto(monkeypatch, caplog, fault):
    def raise_cuda_error(name):
        raise RuntimeError(f"CUDA error: {fault}\nFor debugging consider passing CUDA_LAUNCH_BLOCKING=1")

    monkeypatch.setattr(device, "count_gpus", lambda: 1)
    monkeypatch.setattr(device, "_run_test_matmul", raise_cuda_error)
    assert [device.resolve_device("auto") for _ in range(2)] == ["cpu", "cpu"]
    assert fault in caplog.text and len(caplog.text.splitlines()) == 1
    with pytest.raises(SetupError, match=fault):
        device.resolve_device("cuda")


@pytest.mark.parametrize(
    ("gpu_count", "requested", "expected"),
    [(0, "auto", "cpu"), (1, "auto", "cuda"), (1, "CPU", "cpu"), (2, "cuda:1", "cuda:1")],
)
def test_resolve_device_returns_the_device_name(monkeypatch, gpu_count, requested, expected):
    monkeypatch.setattr(device, "count_gpus", lambda: gpu_count)
    assert device.resolve_device(requested) == expected


@pytest.mark.parametrize(
    ("gpu_count", "requested", "error"), [(0, "cuda", SetupError), (1, "cuda:1", SetupError), (1, "tpu", InputError)]
)
def test_resolve_device_rejects_a_missing_device(monkeypatch, gpu_count, requested, error):
    monkeypatch.setattr(device, "count_gpus", lambda: gpu_count)
    with pytest.raises(error, match=requested):
        device.resolve_device(requested)


def test_resolve_device_does_not_import_torch_without_a_driver():
    script = """
import sys
from unittest.mock import patch
from colbert_pyserini.gpu.device import resolve_device
with patch("ctypes.CDLL", side_effect=OSError):
    print(resolve_device("auto"), "torch" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["cpu", "False"]
