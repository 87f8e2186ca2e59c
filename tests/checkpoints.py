"""Tiny random checkpoints, for tests in which the weights do not matter. Nothing is downloaded."""

import functools
import json
import string
from pathlib import Path

import pytest

SPECIAL_TOKENS = ["[PAD]", "[unused0]", "[unused1]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
WORDS = """the of and to in a is that for it as was with be by on not are or from at which but have an they you
were all we can has there been if more when will would who so no what why how where do does one two three four five
first new old long short large small high low hot cold red green blue black white sky sun moon star light water air
fire earth sea river rain wind tree leaf plant flower cat dog bird fish horse cell blood heart brain food bread milk
apple house city road car train ship wing flow heat speed time day night year number word text passage query search
index score rank file list string function value python make use find run see eat grow fly scatter sleep""".split()  # noqa: SIM905
SUFFIXES = ["ing", "ed", "er", "ly", "es", "tion", "al", "th", "an", "in", "on", "re", "en", "at", "or", "st"]
CHARACTERS = [*string.ascii_lowercase, *string.digits]
VOCABULARY = list(
    dict.fromkeys(
        [*SPECIAL_TOKENS, *string.punctuation, *CHARACTERS, *WORDS, *(f"##{end}" for end in CHARACTERS + SUFFIXES)]
    )
)


def make_tiny_checkpoint(directory, dim=32, seed=0, *, architecture="bert", spread=0.02, config=None, **metadata):
    """Write a checkpoint in Stanford's layout and return its directory.

    `metadata` goes into artifact.metadata (doc_maxlen=180, query_maxlen=32, ...), and `config` into config.json.
    With the default `spread` of the weights a vector depends mostly on its word; at 0.1 the context matters too.
    """
    import torch
    from safetensors.torch import save_file
    from transformers import AutoConfig, AutoModel, BertTokenizer

    directory = Path(directory)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
    sizes |= {"vocab_size": len(VOCABULARY), "max_position_embeddings": 512, "pad_token_id": 0}
    sizes |= {"initializer_range": spread}
    if architecture == "modernbert":
        sizes |= {"cls_token_id": 4, "sep_token_id": 5, "bos_token_id": 4, "eos_token_id": 5, "local_attention": 16}
    model_config = AutoConfig.for_model(architecture, **sizes | (config or {}))
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model = AutoModel.from_config(model_config)
        weights = {f"{model.base_model_prefix}.{name}": tensor for name, tensor in model.state_dict().items()}
        for name, tensor in weights.items():
            if tensor.ndim == 1:  # Biases and gains start as 0 and 1, which would hide a mistake with them.
                tensor += 0.02 * torch.randn_like(tensor)
            elif "word_emb" in name or "tok_emb" in name:  # A word outweighs its position, so that matches score most.
                tensor *= 4
                tensor[VOCABULARY.index("[MASK]")] = tensor[VOCABULARY.index("[CLS]")]  # Padding favors no passage.
        weights["linear.weight"] = torch.randn(dim, model_config.hidden_size)
    model_config.architectures = ["HF_ColBERT"]
    model_config.save_pretrained(directory)
    save_file(weights, directory / "model.safetensors", {"format": "pt"})
    BertTokenizer(vocab={token: token_id for token_id, token in enumerate(VOCABULARY)}).save_pretrained(directory)
    metadata = {"query_maxlen": 32, "doc_maxlen": 180, "dim": dim, "mask_punctuation": True} | metadata
    (directory / "artifact.metadata").write_text(json.dumps(metadata))
    return directory


@pytest.fixture(scope="session")
def tiny_checkpoint(tmp_path_factory):
    """The directory of a random two-layer BERT with vectors of 32 dimensions."""
    return make_tiny_checkpoint(tmp_path_factory.mktemp("tiny-checkpoint"))


@pytest.fixture
def fast_int8(monkeypatch):
    """Make `precision="auto"` try int8 and int16 first, whichever instructions this CPU has."""
    monkeypatch.setattr(
        "colbert_pyserini.encoder.backends.quantized.provider.QuantizedProvider.is_faster_than_fp32", lambda _: True
    )


@functools.cache
def _load_model(checkpoint):
    from colbert_pyserini.encoder.checkpoint.reader import load_checkpoint

    return load_checkpoint(str(checkpoint)).model


def open_gpu_encoder(checkpoint, device, precision="fp32", layout="padded"):
    """Return an encoder with an unchecked GPU back end on `device`, which may be torch's CPU device."""
    from colbert_pyserini.encoder import ColBERTEncoder
    from colbert_pyserini.encoder.backends.gpu.backend import create_backend

    encoder = ColBERTEncoder(checkpoint, device="cpu", precision="fp32")
    encoder.backend = create_backend(_load_model(checkpoint), layout, precision, device, 512)
    return encoder
