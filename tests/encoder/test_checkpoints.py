"""Every layout and architecture yields the same vectors as sentence-transformers."""

import json
import shutil

import numpy as np
import pytest
from checkpoints import VOCABULARY, make_tiny_checkpoint
from sentence_transformers import MultiVectorEncoder, SentenceTransformer
from sentence_transformers.base.modules import Dense, Transformer
from sentence_transformers.sentence_transformer.modules import Pooling
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from colbert_pyserini.encoder import ColBERTEncoder
from colbert_pyserini.encoder.checkpoint.reader import load_checkpoint
from colbert_pyserini.errors import InputError, SetupError

TEXTS = ["Why is the sky blue?", "", "the cat, the dog; and the fish " * 12]


@pytest.fixture(autouse=True)
def disable_torch_export(request, monkeypatch):
    """torch's exporter is slow, so only one test uses it. In the others it fails, and the model runs in torch."""
    if request.node.originalname != "test_architectures_match_sentence_transformers":
        monkeypatch.setattr("torch.onnx.export", None)


def update_json(path, change):
    path.write_text(json.dumps(change(json.loads(path.read_text()))))


def load_and_compare(directory, texts=TEXTS):
    encoder, reference = ColBERTEncoder(directory, device="cpu", precision="fp32"), MultiVectorEncoder(str(directory))
    actual = encoder.encode_queries(texts[:-1]) + encoder.encode_passages(texts, "cut")
    for vectors, expected in zip(
        actual, [*reference.encode_query(texts[:-1]), *reference.encode_document(texts)], strict=True
    ):
        np.testing.assert_allclose(vectors, expected.cpu().numpy(), atol=1e-5, strict=True)
    return encoder


def save_as_pylate(source, directory, **settings):
    MultiVectorEncoder(str(source)).save(str(directory), create_model_card=False)
    transformer = {"idx": 0, "name": "0", "path": "", "type": "sentence_transformers.models.Transformer"}
    dense = {"idx": 1, "name": "1", "path": "1_Dense", "type": "pylate.models.Dense.Dense"}
    (directory / "modules.json").write_text(json.dumps([transformer, dense]))
    (directory / "sentence_bert_config.json").write_text(json.dumps({"max_seq_length": 179, "do_lower_case": False}))
    update_json(directory / "1_Dense/config.json", lambda old: {k: v for k, v in old.items() if "module" not in k})
    settings = {"model_type": "ColBERT", "query_prefix": "[unused1]", "document_prefix": "[unused0]"} | settings
    (directory / "config_sentence_transformers.json").write_text(json.dumps(settings))
    return directory


def test_stanford_settings_are_read(tmp_path):
    metadata = {"query_maxlen": 16, "doc_maxlen": 40, "mask_punctuation": False, "attend_to_mask_tokens": True}
    encoder = load_and_compare(make_tiny_checkpoint(tmp_path, spread=0.1, query_token_id="[unused1]", **metadata))
    assert encoder.query_tokens("a") == ["[CLS]", "[unused1]", "a", "[SEP]"] + ["[MASK]"] * 12
    assert len(encoder.encode_passages(["?" * 99], "cut")[0]) == encoder.passage_length == 40


@pytest.mark.parametrize(("expand", "length"), [(True, 24), (False, 4)])
def test_pylate_settings_are_read(tiny_checkpoint, tmp_path, expand, length):
    settings = {"query_length": 24, "document_length": 50, "skiplist_words": ["the"], "do_query_expansion": expand}
    encoder = load_and_compare(save_as_pylate(tiny_checkpoint, tmp_path, **settings))
    assert (len(encoder.query_tokens("a")), encoder.passage_length) == (length, 50)
    assert [token for token, _, _ in encoder.passage_tokens("the cat.")[0]][1:-1] == ["[unused0]", "cat", "."]


def test_sentence_transformers_layers_and_prompt_are_read(tiny_checkpoint, tmp_path):
    model = MultiVectorEncoder(str(tiny_checkpoint), prompts={"query": "search query: "}, truncate_dim=16)
    model[2].skiplist_tasks = ["query", "document"]
    extra = Dense(32, 24, activation_function=None, module_input_name="token_embeddings", use_residual=True)
    modules = [model[0], model[1], extra, model[2], model[3]]
    MultiVectorEncoder(modules=modules, prompts=model.prompts, truncate_dim=16).save(str(tmp_path), None, False)
    encoder = load_and_compare(tmp_path)
    assert encoder.dim == 16 and encoder.path.startswith("a fused fp32 graph")
    assert encoder.query_tokens("sky?")[:5] == ["[CLS]", "search", "query", "sky", "[SEP]"]


@pytest.mark.parametrize(
    ("architecture", "config", "limit", "path"),
    [
        ("distilbert", {"hidden_dim": 128}, 512, "a fused fp32 graph"),
        ("xlm-roberta", {}, 511, "a fused fp32 graph"),
        ("modernbert", {}, 512, "a fused fp32 graph"),
        ("modernbert", {"norm_bias": True, "attention_bias": True, "mlp_bias": True}, 512, "a fused fp32 graph"),
        ("bert", {"is_decoder": True}, 512, "torch's fp32 export"),  # It looks like BERT, and fails the check.
    ],
)
def test_architectures_match_sentence_transformers(tmp_path, architecture, config, limit, path):
    encoder = load_and_compare(make_tiny_checkpoint(tmp_path, architecture=architecture, spread=0.1, config=config))
    assert encoder.path.startswith(path)
    assert len(encoder.encode_queries(["a " * (limit - 3)])[0]) == encoder.settings.position_limit == limit


def test_unexportable_model_runs_in_torch(tmp_path):
    encoder = load_and_compare(make_tiny_checkpoint(tmp_path, spread=0.1, config={"hidden_act": "relu"}))
    assert encoder.path.startswith(
        "torch in fp32; not a fused fp32 graph in ONNX Runtime: not implemented for this bert"
    )


def save_tokenizer(directory, model, pre_tokenizer, added=()):
    tokenizer = Tokenizer(model)
    tokenizer.pre_tokenizer = pre_tokenizer
    tokenizer.post_processor = processors.TemplateProcessing("[CLS] $A [SEP]", None, [("[CLS]", 4), ("[SEP]", 5)])
    tokenizer.add_tokens(list(added))
    names = {f"{name}_token": f"[{name.upper()}]" for name in ("pad", "mask", "unk", "cls", "sep")}
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, **names).save_pretrained(directory)
    return directory


def test_metaspace_tokenizer_matches_colbert_ai(tmp_path):
    pieces = [(piece, -1.0) for piece in [*VOCABULARY[:80], "▁", "▁sky", "▁the", "▁cat"]]
    save_tokenizer(make_tiny_checkpoint(tmp_path), models.Unigram(pieces, unk_id=3), pre_tokenizers.Metaspace())
    encoder = load_and_compare(tmp_path, [text for text in TEXTS if text])
    assert encoder.query_tokens("")[:3] == ["[CLS]", "[unused0]", "[SEP]"]  # As in colbert-ai, with no space.
    assert not {"[SEP]", "[PAD]", "[unused1]"} & {
        token for token, _, _ in encoder.passage_tokens("[SEP][PAD] [unused1]")[0][2:-1]
    }
    windows = ColBERTEncoder(tmp_path, precision="fp32", passage_length=5).passage_tokens("sky the cat cat")
    assert [[token for token, _, _ in window[1:-1]] for window in windows] == [
        ["[unused1]", "▁sky", "▁the"],
        ["[unused1]", "▁cat", "▁cat"],
    ]


def test_whitespace_is_handled_as_by_the_checkpoints_library(tmp_path):
    pieces = {piece: token_id for token_id, piece in enumerate([*VOCABULARY[:80], "Ġ", "Ċ"])}
    byte_level = pre_tokenizers.ByteLevel(add_prefix_space=False)
    stanford = save_tokenizer(make_tiny_checkpoint(tmp_path / "stanford"), models.BPE(pieces, []), byte_level, ["[Q] "])
    pylate = save_as_pylate(stanford, tmp_path / "pylate", query_prefix="[Q] ", do_query_expansion=False)
    stanford_encoder, pylate_encoder = (ColBERTEncoder(directory, precision="fp32") for directory in (stanford, pylate))
    assert stanford_encoder.query_tokens("a b\n")[1:7] == ["[unused0]", "a", "Ġ", "b", "Ċ", "[SEP]"]
    assert pylate_encoder.query_tokens(" a b\n") == ["[CLS]", "[Q] ", "a", "Ġ", "b", "[SEP]"]
    assert pylate_encoder.query_tokens("[Q] a").count("[Q] ") == 1
    assert pylate_encoder.passage_tokens("  a ")[0][2:-1] == [("a", 2, 3)]


def test_missing_marker_becomes_unknown_token_or_an_error(tiny_checkpoint, tmp_path):
    stanford = make_tiny_checkpoint(tmp_path / "stanford", query_token_id="[unused7]")
    assert ColBERTEncoder(stanford, precision="fp32").query_tokens("a")[:4] == ["[CLS]", "[UNK]", "a", "[SEP]"]
    with pytest.raises(SetupError, match=r"missing its marker \[Q\]"):
        ColBERTEncoder(save_as_pylate(tiny_checkpoint, tmp_path / "pylate", query_prefix="[Q] "))


def test_single_vector_model_is_rejected(tiny_checkpoint, tmp_path):
    modules = [Transformer(str(tiny_checkpoint)), Pooling(64), Dense(64, 32)]
    SentenceTransformer(modules=modules).save(str(tmp_path), create_model_card=False)
    with pytest.raises(InputError, match="pools each text into one vector"):
        ColBERTEncoder(tmp_path)


@pytest.mark.parametrize("words", ["mecab", "basic"])
def test_python_tokenizer_is_rejected(tmp_path, words):
    (make_tiny_checkpoint(tmp_path) / "tokenizer.json").unlink()
    (tmp_path / "vocab.txt").write_text("\n".join(VOCABULARY))
    settings = {"tokenizer_class": "BertJapaneseTokenizer", "word_tokenizer_type": words}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    with pytest.raises(SetupError, match="BertJapaneseTokenizer, which runs in Python"):
        ColBERTEncoder(tmp_path)


def test_language_suffix_selects_the_adapter(tiny_checkpoint, tmp_path):
    make_tiny_checkpoint(tmp_path, architecture="xmod", spread=0.1, config={"languages": ["en_XX", "de_DE"]})
    for name in (tmp_path, f"{tmp_path}#xx"):
        with pytest.raises(InputError, match="It has en_XX, de_DE"):
            ColBERTEncoder(name)
    with pytest.raises(InputError, match="no adapters"):
        ColBERTEncoder(f"{tiny_checkpoint}#de_DE")
    english, german = (ColBERTEncoder(f"{tmp_path}#{language}", device="cpu") for language in ("en_XX", "de_DE"))
    assert german.checkpoint == f"{tmp_path}#de_DE"
    reference = MultiVectorEncoder(str(tmp_path), config_kwargs={"default_language": "de_DE"})
    np.testing.assert_allclose(german.encode_queries(["sky"])[0], reference.encode_query("sky"), atol=1e-5)
    assert not np.allclose(*(encoder.encode_queries(["sky"])[0] for encoder in (english, german)), atol=0.01)


def test_fingerprint_depends_on_weights_and_markers_but_not_the_directory(tiny_checkpoint, tmp_path):
    moved = shutil.copytree(tiny_checkpoint, tmp_path / "moved")
    other_weights = make_tiny_checkpoint(tmp_path / "weights", seed=1)
    other_marker = make_tiny_checkpoint(tmp_path / "marker", doc_token_id="[unused0]")
    fingerprints = [
        ColBERTEncoder(directory).fingerprint for directory in (tiny_checkpoint, moved, other_weights, other_marker)
    ]
    assert fingerprints[0] == fingerprints[1]
    assert len(set(fingerprints)) == 3


def test_untrained_projection_is_rejected(tmp_path):
    update_json(make_tiny_checkpoint(tmp_path) / "config.json", lambda old: old | {"architectures": ["BertModel"]})
    with pytest.raises(InputError, match="not a ColBERT checkpoint"):
        ColBERTEncoder(tmp_path)


CUSTOM_CODE = """
import pathlib, transformers
pathlib.Path({marker_path!r}).touch()
class Config(transformers.BertConfig):
    pass
class Model(transformers.BertModel):
    config_class = Config
    def forward(self, *arguments, **keywords):
        output = super().forward(*arguments, **keywords)
        output.last_hidden_state = -output.last_hidden_state
        return output
"""


@pytest.mark.parametrize("model_type", ["bert", "homemade"])
def test_custom_code_needs_trust_remote_code_every_time(tiny_checkpoint, tmp_path, monkeypatch, model_type):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr("transformers.dynamic_module_utils.TRANSFORMERS_DYNAMIC_MODULE_NAME", f"code_of_{model_type}")
    directory = shutil.copytree(tiny_checkpoint, tmp_path / "model")
    code = {"model_type": model_type, "auto_map": {"AutoConfig": "custom.Config", "AutoModel": "custom.Model"}}
    update_json(directory / "config.json", lambda old: old | code)
    (directory / "custom.py").write_text(CUSTOM_CODE.format(marker_path=str(tmp_path / "ran")))
    with pytest.raises(SetupError, match=r"needs custom code.*trust_remote_code=True"):
        ColBERTEncoder(directory)
    assert not (tmp_path / "ran").exists()
    custom = ColBERTEncoder(directory, device="cpu", trust_remote_code=True).encode_queries(["sky"])[0]
    builtin = ColBERTEncoder(tiny_checkpoint, device="cpu", precision="fp32").encode_queries(["sky"])[0]
    np.testing.assert_allclose(custom, -builtin, atol=1e-5)
    with pytest.raises(SetupError, match="needs custom code"):
        ColBERTEncoder(directory)


def test_missing_or_corrupt_checkpoint_is_reported(tmp_path):
    with pytest.raises(InputError, match="neither a directory nor a hub name"):
        ColBERTEncoder(tmp_path / "absent")
    with pytest.raises(InputError, match="contains no config"):
        ColBERTEncoder(tmp_path)
    (make_tiny_checkpoint(tmp_path) / "model.safetensors").write_bytes(b"half a download")
    with pytest.raises(SetupError, match="Cannot load the checkpoint"):
        ColBERTEncoder(tmp_path)


def test_missing_vocabulary_is_rejected(tmp_path):
    (make_tiny_checkpoint(tmp_path) / "tokenizer.json").unlink()
    with pytest.raises(InputError, match="missing its tokenizer"):
        ColBERTEncoder(tmp_path)


def test_missing_weights_are_rejected(tmp_path):
    update_json(make_tiny_checkpoint(tmp_path) / "config.json", lambda old: old | {"num_hidden_layers": 3})
    with pytest.raises(InputError, match="missing the weights"):
        ColBERTEncoder(tmp_path)


def test_token_without_embedding_is_rejected(tmp_path):
    model = models.WordPiece({token: token_id for token_id, token in enumerate(VOCABULARY)}, unk_token="[UNK]")
    save_tokenizer(make_tiny_checkpoint(tmp_path), model, pre_tokenizers.BertPreTokenizer(), ["zebra"])
    with pytest.raises(SetupError, match="no embedding for its token zebra"):
        ColBERTEncoder(tmp_path)


@pytest.mark.parametrize(
    ("file", "change"),
    [
        ("1_Dense/config.json", {"activation_function": "custom.Activation"}),
        ("tokenizer_config.json", {"auto_map": {"AutoTokenizer": [None, "custom.Tokenizer"]}}),
    ],
)
def test_custom_class_is_never_replaced_by_a_builtin(tiny_checkpoint, tmp_path, file, change):
    update_json(save_as_pylate(tiny_checkpoint, tmp_path) / file, lambda old: old | change)
    with pytest.raises(SetupError, match="needs custom code"):
        ColBERTEncoder(tmp_path)


@pytest.mark.parametrize(("marker", "is_same"), [("[unused0]", True), ("[unused7]", False)])
def test_fingerprint_differs_if_the_marker_as_text_has_other_tokens(tmp_path, monkeypatch, marker, is_same):
    fingerprint = load_checkpoint(str(make_tiny_checkpoint(tmp_path, query_token_id=marker))).settings.fingerprint
    monkeypatch.setattr("colbert_pyserini.encoder.checkpoint.reader._read_markers", lambda *_: None)
    assert (load_checkpoint(str(tmp_path)).settings.fingerprint == fingerprint) == is_same
