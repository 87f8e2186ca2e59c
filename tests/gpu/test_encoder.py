"""The GPU back ends, and each fallback that an injected fault causes."""

import numpy as np
import pytest
import torch
from checkpoints import make_tiny_checkpoint

from colbert_pyserini import ColBERTEncoder
from colbert_pyserini.encoder.backends.cpu import TorchBackend
from colbert_pyserini.encoder.backends.gpu.backend import GPUBackend, create_backend
from colbert_pyserini.encoder.checkpoint.reader import load_checkpoint
from colbert_pyserini.encoder.sequences import TokenBatch
from colbert_pyserini.errors import SetupError

TEXTS = ["blue sky " * count for count in (3, 40, 0, 7, 20, 1)]


def assert_vectors_match(encoder, reference, tolerance=2e-3):
    for encode in (ColBERTEncoder.encode_queries, ColBERTEncoder.encode_passages):
        actual, expected = np.concatenate(encode(encoder, TEXTS)), np.concatenate(encode(reference, TEXTS))
        np.testing.assert_allclose(actual, expected, atol=tolerance, strict=True)


def limit_memory(encoder, max_batch_tokens, memory_tokens):
    """Make batches of over `memory_tokens` run out of memory. Return a list that records the sizes tried."""
    backend, model, sizes = encoder.gpu_backend, encoder.gpu_backend.model, []

    def run_model(inputs):
        sizes.append(len(inputs.key_counts) * inputs.max_length if model.is_padded else len(inputs.ids))
        if sizes[-1] > memory_tokens:
            raise torch.OutOfMemoryError
        return model(inputs)

    run_model.is_padded, run_model.description = model.is_padded, model.description
    encoder.backend = GPUBackend(run_model, backend.device, backend.precision, 512)
    encoder.gpu_backend.max_batch_tokens, encoder.gpu_backend.graphs.is_capture_enabled = max_batch_tokens, False
    return sizes


@pytest.fixture(params=["packed", "padded"])
def layout(request, triton_kernel):
    return request.param


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-5), ("fp16", 2e-3)])
def test_batches_match_the_cpu(open_encoder, tiny_encoder, layout, precision, tolerance):
    sizes = limit_memory(encoder := open_encoder(precision, layout), 256, 256)
    assert_vectors_match(encoder, tiny_encoder, tolerance)
    assert max(sizes) <= 256 and len(sizes) == {"packed": 2, "padded": 4}[layout]


def test_batch_is_split_when_out_of_memory(open_encoder, tiny_encoder, layout):
    sizes = limit_memory(encoder := open_encoder(layout=layout), 10_000, 150)
    assert_vectors_match(encoder, tiny_encoder, 1e-5)
    assert max(sizes) > 150
    sizes.clear()
    encoder.encode_passages(TEXTS)
    assert max(sizes) <= 150


def test_out_of_memory_for_one_text_is_an_error(open_encoder):
    limit_memory(encoder := open_encoder(), 256, 10)
    with pytest.raises(SetupError, match="out of memory"):
        encoder.encode_queries(TEXTS)


@pytest.mark.parametrize(
    ("architecture", "config"),
    [
        ("bert", {"hidden_size": 52, "intermediate_size": 200}),  # Heads of 26, as in TinyBERT.
        ("distilbert", {}),
        ("xlm-roberta", {}),
        ("modernbert", {"num_hidden_layers": 3, "local_attention": 8}),  # Late [MASK] tokens have no key in range.
        ("modernbert", {"num_attention_heads": 4, "norm_bias": True, "attention_bias": True}),
    ],
)
def test_packed_model_matches_torch(triton_kernel, architecture, config, device, tmp_path, tiny_encoder):
    path = make_tiny_checkpoint(tmp_path, dim=24, architecture=architecture, spread=0.1, config=config)
    model, tokenizer = load_checkpoint(str(path)).model, tiny_encoder.tokenizer
    passages = tokenizer.tokenize_passages(["cold, wet water! " * 19, ""], "cut").windows.to_sequences()
    batch = TokenBatch.from_sequences([*tokenizer.tokenize_queries(["blue sky"]).windows.to_sequences(), *passages])
    actual = create_backend(model, "packed", "fp32", device, 512).encode(batch, use_graph=False)
    np.testing.assert_allclose(actual, TorchBackend(model).encode(batch), atol=2e-5)


def test_padded_model_never_uses_cudnn_attention(open_encoder):
    encoder, cudnn_enabled = open_encoder(), []
    encoder.backend.model.module.register_forward_pre_hook(
        lambda *_: cudnn_enabled.append(torch.backends.cuda.cudnn_sdp_enabled())
    )
    encoder.encode_passages(TEXTS)
    assert set(cudnn_enabled) == {False} and encoder.backend.model.module.backbone.config._attn_implementation == "sdpa"


@pytest.mark.parametrize("architecture", ["bert", "distilbert", "electra", "modernbert", "xlm-roberta"])
def test_padded_model_can_be_captured_in_fp16(graph_capture, architecture, device, tmp_path, tiny_encoder):
    model = load_checkpoint(str(make_tiny_checkpoint(tmp_path, architecture=architecture))).model
    backend = create_backend(model, "padded", "fp16", device, 512)
    windows = tiny_encoder.tokenizer.tokenize_passages(["cold water " * 17, "blue sky " * 20], "cut").windows
    for batch in windows.split(1):
        np.testing.assert_allclose(backend.encode(batch), backend.encode(batch, use_graph=False), atol=2e-3)
    assert len(backend.graphs) == 1
    assert torch.float16 not in {buffer.dtype for buffer in backend.model.module.buffers()}, (
        "rotary frequencies were rounded"
    )
    assert {weight.dtype for weight in model.parameters()} == {torch.float32}


@pytest.mark.parametrize("limit", ["gpu.graphs.MAX_GRAPHS", "encoder.backends.gpu.backend.MAX_GRAPH_TOKENS"])
def test_batch_beyond_a_limit_runs_without_a_graph(graph_capture, open_encoder, tiny_encoder, monkeypatch, limit):
    monkeypatch.setattr(f"colbert_pyserini.{limit}", 0)
    assert_vectors_match(encoder := open_encoder(), tiny_encoder)
    assert not len(encoder.gpu_backend.graphs)


@pytest.mark.parametrize("fault", ["reads on the host", "replays nothing"])
def test_failed_graph_falls_back_to_eager_launches(
    graph_capture, open_encoder, tiny_encoder, fault, monkeypatch, caplog
):
    encoder = open_encoder()
    if fault == "reads on the host":
        encoder.backend.model.module.register_forward_pre_hook(lambda module, inputs: inputs[0].sum().item() and None)
    else:
        monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: None)
    assert_vectors_match(encoder, tiny_encoder)
    (line,) = caplog.messages
    assert "A CUDA graph failed its check" in line and not len(encoder.gpu_backend.graphs)


@pytest.fixture
def open_with_fault(tiny_checkpoint, device, monkeypatch):
    """Open an encoder as on a GPU, where `corrupt(name, inputs, vectors)` returns what the GPU computes."""

    def open_encoder(corrupt, requested="auto"):
        def create_faulty_backend(model, layout, precision, _, *rest):
            correct = create_backend(model, "padded", precision, device, *rest).model  # It needs no interpreter.

            def run_model(inputs):
                return corrupt(f"{layout} {precision}", inputs, correct(inputs))

            run_model.is_padded, run_model.description = correct.is_padded, layout
            return GPUBackend(run_model, device, precision, *rest)

        monkeypatch.setattr("colbert_pyserini.encoder.backends.gpu.backend.create_backend", create_faulty_backend)
        return ColBERTEncoder(tiny_checkpoint, device=requested)

    monkeypatch.setattr("colbert_pyserini.encoder.backends.gpu.provider.supports_triton", lambda _: True)
    monkeypatch.setattr("colbert_pyserini.encoder.colbert.resolve_device", lambda _: "cuda")
    return open_encoder


def raise_error(*_):
    raise RuntimeError("CUDA error: no kernel image is available")


def get_fallbacks(caplog):
    return [line.rpartition("Using ")[2].removesuffix(" instead.") for line in caplog.messages]


def test_working_gpu_runs_packed_fp16_and_logs_nothing(open_with_fault, tiny_encoder, caplog):
    encoder = open_with_fault(lambda name, inputs, vectors: vectors)
    assert_vectors_match(encoder, tiny_encoder)
    assert encoder.path.startswith("packed in fp16") and not caplog.text


@pytest.mark.parametrize("fault", [lambda vectors: vectors * torch.nan, lambda vectors: vectors + 0.02, raise_error])
def test_packed_model_falls_back_to_padded(open_with_fault, tiny_encoder, caplog, fault):
    encoder = open_with_fault(lambda name, inputs, vectors: fault(vectors) if "packed" in name else vectors)
    assert_vectors_match(encoder, tiny_encoder)
    assert encoder.path.startswith("padded in fp16") and get_fallbacks(caplog) == ["the padded fp16 encoder"]


def test_fp16_falls_back_to_fp32(open_with_fault, tiny_encoder, caplog):
    encoder = open_with_fault(lambda name, inputs, vectors: vectors + 0.02 * ("fp16" in name))
    assert_vectors_match(encoder, tiny_encoder, 1e-5)
    assert encoder.precision == "fp32"
    assert get_fallbacks(caplog) == ["the padded fp16 encoder", "the packed fp32 encoder"]


def test_batch_falls_back_to_one_text_at_a_time(open_with_fault, tiny_encoder, caplog):
    encoder = open_with_fault(lambda name, inputs, vectors: vectors.roll(len(inputs.key_counts) - 1, 0))
    assert_vectors_match(encoder, tiny_encoder)
    assert get_fallbacks(caplog) == ["one text at a time"]


def test_gpu_falls_back_to_the_cpu_unless_it_was_requested(open_with_fault, tiny_encoder, caplog):
    encoder = open_with_fault(raise_error)
    assert_vectors_match(encoder, tiny_encoder, 0.02)
    assert (encoder.device, encoder.gpu_backend, get_fallbacks(caplog)[3:]) == ("cpu", None, ["the CPU"])
    with pytest.raises(SetupError, match=r"fp32 encoder .* no kernel image"):
        open_with_fault(raise_error, "cuda")
