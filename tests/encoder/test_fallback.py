"""The CPU part of the fallback chain. tests/gpu/test_encoder.py covers the GPU part."""

import numpy as np
import pytest
from checkpoints import make_tiny_checkpoint

from colbert_pyserini.encoder import ColBERTEncoder
from colbert_pyserini.encoder.backends.quantized import backend, gemm, provider, scheduler, writer
from colbert_pyserini.errors import InputError


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("COLBERT_PYSERINI_CACHE", str(tmp_path))
    monkeypatch.setattr(provider, "_probed_precisions", set())


def test_auto_prefers_int8(tiny_checkpoint, fast_int8):
    encoder = ColBERTEncoder(tiny_checkpoint, device="cpu")
    assert encoder.precision == "int8" and "scores off by" in encoder.path


def test_auto_skips_the_kernels_on_a_cpu_without_the_instructions(tiny_checkpoint, monkeypatch):
    monkeypatch.setattr(gemm, "detect_instruction_set", lambda: gemm.GENERIC)
    encoder = ColBERTEncoder(tiny_checkpoint, device="cpu")
    assert encoder.precision == "fp32"
    assert "not int8 kernels: this CPU does not have the instructions; not int16 kernels" in encoder.path


def test_arm_is_faster_than_fp32_only_in_int8(monkeypatch):
    monkeypatch.setattr(gemm, "detect_instruction_set", lambda: gemm.ARM)
    assert provider.QuantizedProvider("int8").is_faster_than_fp32()
    assert not provider.QuantizedProvider("int16").is_faster_than_fp32()


@pytest.mark.parametrize(("lossy_item_sizes", "expected"), [({1}, "int16"), ({1, 2}, "fp32")])
def test_auto_falls_back_when_quantization_is_inaccurate(
    tiny_checkpoint, empty_cache, fast_int8, monkeypatch, lossy_item_sizes, expected
):
    def round_weights(weight, item_size, round_accurately=writer.round_weights):
        if item_size in lossy_item_sizes:
            return np.sign(weight), np.abs(weight).mean(axis=0)
        return round_accurately(weight, item_size)

    monkeypatch.setattr(writer, "round_weights", round_weights)
    assert ColBERTEncoder(tiny_checkpoint, device="cpu").precision == expected
    with pytest.raises(InputError, match="cannot run accurately with precision='int8': scores off by"):
        ColBERTEncoder(tiny_checkpoint, device="cpu", precision="int8")


@pytest.mark.parametrize(
    ("probe_script", "reason"), [("", "failed with TypeError"), ("import os; os.abort()", "crashed")]
)
def test_auto_falls_back_when_the_kernels_fail_on_another_cpu(
    tiny_checkpoint, empty_cache, fast_int8, monkeypatch, probe_script, reason
):
    assert ColBERTEncoder(tiny_checkpoint, device="cpu").precision == "int8"
    monkeypatch.setattr(scheduler, "KERNEL_HASH", 0)  # Another CPU, which shares the cache.
    monkeypatch.setattr(provider, "_probed_precisions", set())
    monkeypatch.setattr(provider, "_PROBE_SCRIPT", probe_script)
    monkeypatch.setattr(backend, "run_plan", None)
    encoder = ColBERTEncoder(tiny_checkpoint, device="cpu")
    assert encoder.precision == "fp32" and reason in encoder.path


def test_probe_script_runs_to_completion(tiny_checkpoint, empty_cache, tmp_path, monkeypatch):
    # The probe ignores Python exceptions, so a broken script would otherwise go unnoticed.
    monkeypatch.setattr(provider, "_PROBE_SCRIPT", provider._PROBE_SCRIPT + f"open({str(tmp_path / 'ran')!r}, 'w')")
    ColBERTEncoder(tiny_checkpoint, device="cpu", precision="int8")
    assert (tmp_path / "ran").exists()


def test_auto_falls_back_when_the_head_size_is_unsupported(tmp_path, fast_int8):
    encoder = ColBERTEncoder(make_tiny_checkpoint(tmp_path, config={"num_attention_heads": 4}), device="cpu")
    assert encoder.path.startswith("a fused fp32 graph") and "heads of 32 or 64" in encoder.path
