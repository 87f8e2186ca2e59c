import ctypes
import dataclasses

import llvmlite.binding as llvm
import numpy as np
import pytest
from checkpoints import WORDS, make_tiny_checkpoint
from llvmlite import ir

from colbert_pyserini.encoder import ColBERTEncoder
from colbert_pyserini.encoder.backends.accuracy import Deviation
from colbert_pyserini.encoder.backends.cpu import TorchBackend
from colbert_pyserini.encoder.backends.quantized import gemm, plan, writer
from colbert_pyserini.encoder.checkpoint.reader import load_checkpoint
from colbert_pyserini.utils.cpu import get_cpu_features

llvm.initialize_all_targets()
llvm.initialize_all_asmprinters()

LENGTHS = [0, 1, 2, 5, 28, 29, 30, 61, 62, 140, 300]


@pytest.mark.parametrize(
    ("architecture", "config"),
    [
        ("bert", {"hidden_size": 128, "intermediate_size": 192}),
        ("modernbert", {"hidden_size": 128, "num_attention_heads": 4, "num_hidden_layers": 3}),
        ("modernbert", {"num_attention_heads": 1, "local_attention": 128, "mlp_bias": True, "norm_bias": True}),
    ],
)
def test_exported_backends_match_torch_at_every_length(tmp_path, architecture, config, monkeypatch):
    # Random weights may be just outside the providers' tolerance, so skip that check and apply the tolerances below.
    monkeypatch.setattr(Deviation, "is_within", lambda *_: True)
    # Queries are padded so far that in local attention their last tokens have no key in range.
    make_tiny_checkpoint(tmp_path, 48, architecture=architecture, spread=0.1, config=config, query_maxlen=101)
    texts = [" ".join(np.random.default_rng(count).choice(WORDS, count)) for count in LENGTHS for _ in range(2)]
    reference = TorchBackend(load_checkpoint(str(tmp_path)).model)
    for precision, tolerance in (("fp32", 1e-4), ("int16", 0.002), ("int8", 0.08)):
        encoder = ColBERTEncoder(tmp_path, device="cpu", precision=precision, threads=3)
        windows = encoder.tokenizer.tokenize_passages(texts, "split").windows.to_sequences()
        sequences = encoder.tokenizer.tokenize_queries(texts).windows.to_sequences() + windows
        actual = np.concatenate(encoder.backend.encode_sequences(sequences))
        assert np.linalg.norm(actual - np.concatenate(reference.encode_sequences(sequences)), axis=1).max() < tolerance
        np.testing.assert_array_equal(
            actual, np.concatenate([encoder.backend.encode_sequences([sequence])[0] for sequence in sequences])
        )


def build_gemm_module(isa, item_size=1):
    module, pointer = ir.Module(), ir.IntType(8).as_pointer()
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), [pointer] * 6), "product")
    builder = ir.IRBuilder(function.append_basic_block())
    gemm.emit_product(builder, isa, item_size, 6, list(function.args), ir.IntType(64)(0))
    builder.ret_void()
    return llvm.parse_assembly(str(module))


# The registers of each instruction set with generic arithmetic, which runs anywhere, and this CPU's instruction sets.
EMULATED = [dataclasses.replace(isa, name="", dot_product=None) for isa in (*gemm.X86.values(), gemm.ARM)]
NATIVE = [isa for feature, isa in (gemm.X86 | {"dotprod": gemm.ARM}).items() if feature in get_cpu_features()]


@pytest.mark.parametrize("isa", [*EMULATED, *NATIVE])
@pytest.mark.parametrize("item_size", [1, 2])
def test_gemm_is_exact_at_the_largest_sums(isa, item_size):
    random = np.random.default_rng(0)
    weights = random.standard_normal((64, 64), np.float32)
    weights[:, :4] = np.transpose([np.ones(64), -np.ones(64), np.arange(64) < 2, np.arange(64) % 32 < 4])
    weights = writer.round_weights(weights, item_size)[0]
    inputs = weights.T[:6].astype(np.int64)  # They obey the same bounds, and yield the largest products.
    stored_inputs = inputs.reshape(6, 2, 16, 2).swapaxes(1, 2).astype(np.int8, order="C")
    stored_inputs = stored_inputs if item_size == 1 else inputs.astype(np.int16, order="C")
    corrections = inputs.reshape(6, 2, 32).sum(axis=2) * (
        128 - plan.INT8_MAX_VALUE if isa == gemm.ARM else -plan.INT8_MAX_VALUE
    )
    corrections = (
        corrections.astype(np.int16, order="C") if isa == gemm.AVX2 else corrections.sum(axis=1).astype(np.int32)
    )
    stored_weights, scales = writer.pack_weights(weights, item_size).copy(), 2 ** np.arange(6, dtype=np.float32)
    totals = np.ones((6, 64), np.float32)

    features = llvm.get_host_cpu_features().flatten() if isa.name and isa != gemm.ARM else ""
    machine = llvm.Target.from_default_triple().create_target_machine(features=features, jit=True)
    with llvm.create_mcjit_compiler(build_gemm_module(isa, item_size), machine) as engine:
        engine.finalize_object()
        product = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 6)(engine.get_function_address("product"))
        product(
            *(
                array.ctypes.data
                for array in (stored_weights, stored_inputs, corrections, scales, totals, stored_weights)
            )
        )
    np.testing.assert_array_equal(totals, 1 + scales[:, None] * (inputs @ weights.astype(np.int64)).astype(np.float32))


@pytest.mark.parametrize(
    ("isa", "system", "processor", "instruction"),
    [
        (gemm.X86["avx512vnni"], "x86_64-linux-gnu", "znver4", "vpdpbusd"),
        (gemm.X86["avxvnni"], "x86_64-linux-gnu", "alderlake", "{vex}\tvpdpbusd"),
        (gemm.ARM, "aarch64-linux-gnu", "generic", "sdot"),
    ],
)
def test_gemm_compiles_for_other_cpus(isa, system, processor, instruction):
    try:
        machine = llvm.Target.from_triple(system).create_target_machine(processor)
    except RuntimeError:
        pytest.skip(f"This LLVM cannot compile for {system}")
    assert machine.emit_assembly(build_gemm_module(isa)).count(instruction) >= 6 * isa.registers
