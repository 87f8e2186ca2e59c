import json
import shutil
import socket
from dataclasses import replace

import filelock
import numpy as np
import pytest
import torch
import transformers
from safetensors.numpy import load_file
from sentence_transformers import MultiVectorEncoder

from colbert_pyserini.encoder.checkpoint.reader import load_checkpoint
from colbert_pyserini.encoder.colbert import ColBERTEncoder
from colbert_pyserini.errors import ColBERTError, InputError
from colbert_pyserini.training.distillation import compute_in_batch_loss
from colbert_pyserini.training.fine_tune import train
from colbert_pyserini.training.model import load_initial_model
from colbert_pyserini.training.settings import TrainingSettings

pytest.importorskip("accelerate")
pytestmark = pytest.mark.usefixtures("one_thread")

# The negative repeats the query's word and the positive does not, so only learning can rank them correctly.
ANSWERS = {"cat": "milk", "sky": "blue", "fire": "hot", "fish": "water", "car": "road", "tree": "leaf"}
TRIPLES = [(word, f"the {answer}", f"the {word}") for word, answer in ANSWERS.items()]
SETTINGS = TrainingSettings(epochs=3, batch_size=3, learning_rate=3e-3, query_length=8, save_steps=3, device="cpu")


@pytest.fixture(scope="module")
def base_model(tiny_checkpoint, tmp_path_factory):
    directory = tmp_path_factory.mktemp("bert")
    transformers.AutoModel.from_pretrained(tiny_checkpoint).save_pretrained(directory)
    transformers.AutoTokenizer.from_pretrained(tiny_checkpoint).save_pretrained(directory)
    return directory


def test_train_turns_a_base_model_into_a_trained_colbert(base_model, tmp_path, monkeypatch):
    connections = []
    monkeypatch.setattr(socket, "getaddrinfo", lambda *address, **_: connections.append(address) or [])
    output = train(
        tmp_path / "model", triples=TRIPLES, encoder=base_model, settings=replace(SETTINGS, epochs=20, save_steps=99)
    )
    assert connections == []
    assert list(tmp_path.iterdir()) == [output]
    assert not any(b"the milk" in path.read_bytes() for path in output.rglob("*") if path.is_file())

    encoder = ColBERTEncoder(output, device="cpu", precision="fp32")
    assert encoder.query_tokens("cat") == ["[CLS]", "[unused0]", "cat", "[SEP]", *["[MASK]"] * 4]
    assert [token for token, *_ in encoder.passage_tokens("milk.")[0]] == ["[CLS]", "[unused1]", "milk", "[SEP]"]
    assert [encoder.rerank(query, [negative, positive])[0].docid for query, positive, negative in TRIPLES] == ["1"] * 6

    # The encoder and the library that trained the model must agree, on a query past the padded length too.
    trained, text = MultiVectorEncoder(str(output), device="cpu"), "why is the sky blue, and the sea so cold?"
    np.testing.assert_allclose(encoder.encode_queries([text])[0], trained.encode_query(text), atol=1e-4)
    np.testing.assert_allclose(encoder.encode_passages([text])[0], trained.encode_document(text), atol=1e-4)


def test_train_uses_the_same_tokens_as_searching(tiny_checkpoint, tmp_path, batches):
    output = train(tmp_path / "out", triples=[("cat", "the milk", "a dog")], encoder=tiny_checkpoint)
    tokenizer = load_checkpoint(str(output)).tokenizer
    ((columns, _),) = batches
    assert [tokenizer.decode(ids, skip_special_tokens=False) for (ids,) in columns] == [
        "[CLS] [unused0] cat [SEP]" + " [MASK]" * 28,
        "[CLS] [unused1] the milk [SEP]",
        "[CLS] [unused1] a dog [SEP]",
    ]


def test_train_learns_teacher_scores_in_any_passage_order(base_model, tmp_path):
    scored = [[query, [negative, -1.0], ["a dog", 1], [positive, 2.5]] for query, positive, negative in TRIPLES]
    settings = replace(SETTINGS, epochs=80, batch_size=6, save_steps=99)
    encoder = ColBERTEncoder(
        train(tmp_path / "model", triples=scored, encoder=base_model, settings=settings), device="cpu", precision="fp32"
    )
    for query, *pairs in scored:
        assert [hit.docid for hit in encoder.rerank(query, [text for text, _ in pairs])] == ["2", "1", "0"]


def test_in_batch_loss_uses_only_other_queries_passages_as_negatives():
    scores = torch.tensor([[[50.0, 1.0], [2.0, 3.0]], [[0.0, 1.0], [4.0, 60.0]]])
    expected = -(torch.tensor([1.0, 2.0, 3.0]).log_softmax(0)[0] + torch.tensor([4.0, 0.0, 1.0]).log_softmax(0)[0]) / 2
    assert compute_in_batch_loss(scores, torch.tensor([[0.0, 9.0], [9.0, 0.0]])).item() == pytest.approx(
        expected.item()
    )
    assert compute_in_batch_loss(scores[:1, :1], torch.tensor([[0.0, 9.0]])) == 0


def test_command_distills_from_ids_with_markers(cli, tiny_checkpoint, tmp_path, monkeypatch, batches):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "c.tsv").write_text("1\tthe milk\n2\ta dog\n3\tblue sky\n")
    (tmp_path / "q.tsv").write_text("1\tcat\n")
    (tmp_path / "nway.jsonl").write_text("[1, [1, 9.5], [3, -1.0], [2, 3]]\n")
    files = ("--triples", "nway.jsonl", "--topics", "q.tsv", "--input", "c.tsv")
    cli("train", *files, "--nway", 2, "--encoder", tiny_checkpoint, "--output", "out")
    ((columns, labels),) = batches
    assert labels.tolist() == [[9.5, -1.0]]
    passages = [load_checkpoint("out").tokenizer.decode(ids, skip_special_tokens=False) for (ids,) in columns[1:]]
    assert passages == ["[CLS] [unused1] the milk [SEP]", "[CLS] [unused1] blue sky [SEP]"]


def test_initial_model_preserves_a_colbert_checkpoint(tiny_checkpoint, tmp_path):
    load_initial_model(str(tiny_checkpoint), TrainingSettings()).save_pretrained(str(tmp_path), create_model_card=False)
    initial, original = (load_checkpoint(str(directory)) for directory in (tmp_path, tiny_checkpoint))
    for name in ("fingerprint", "query_length", "passage_length", "expansion_id", "attend_to_expansion"):
        assert getattr(initial.settings, name) == getattr(original.settings, name)
    encoder = ColBERTEncoder(tmp_path, device="cpu", precision="fp32")
    assert encoder.query_tokens("cat")[:4] == ["[CLS]", "[unused0]", "cat", "[SEP]"]


def test_resumed_run_matches_an_uninterrupted_one(tiny_checkpoint, tmp_path, interrupt_after, batches):
    def run_training(name, **changes):
        return train(
            tmp_path / name, **{"triples": TRIPLES, "encoder": tiny_checkpoint, "settings": SETTINGS} | changes
        )

    with interrupt_after(4):
        run_training("interrupted")
    assert not (tmp_path / "interrupted").exists()
    (tmp_path / "interrupted.partial/checkpoint-6").mkdir()  # As if it had been killed while saving.
    with pytest.raises(InputError, match="differs in: seed, triples"):
        run_training("interrupted", triples=TRIPLES[1:], settings=replace(SETTINGS, seed=1))
    batches.clear()
    resumed = run_training("interrupted")
    assert len(batches) == 3  # Steps 3 to 5, from the checkpoint at step 3.

    uninterrupted = run_training("uninterrupted")
    for name in ("model.safetensors", "1_Dense/model.safetensors"):
        np.testing.assert_equal(load_file(resumed / name), load_file(uninterrupted / name))


def test_command_trains_on_judgments(cli, tiny_checkpoint, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "c.tsv").write_text("1\tcat milk\n2\tcat city\n3\tblue sky\n4\tsky train\n")
    (tmp_path / "q.tsv").write_text("1\tcat\n2\tsky\n")
    (tmp_path / "qrels").write_text("1 0 1 1\n2 0 3 1\n")
    files = ("--input", "c.tsv", "--topics", "q.tsv", "--qrels", "qrels")
    output = cli("train", *files, "--encoder", tiny_checkpoint, "--output", "out", "--passage-length", 64)
    assert output == "Wrote out. Use it with: colbert-pyserini index --encoder out\n"
    trained, original = (load_checkpoint(str(directory)).settings for directory in (tmp_path / "out", tiny_checkpoint))
    assert trained.passage_length == 64
    assert trained.fingerprint != original.fingerprint


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "Pass --triples"),
        ({"qrels": {}}, "Pass --triples"),
        ({"triples": TRIPLES, "topics": {}}, "Pass --triples"),
        ({"triples": []}, "no triples"),
        ({"triples": [*TRIPLES, ("a", "b")]}, "triple 7"),
        ({"qrels": {}, "topics": {}, "collection": [("1", "a"), ("1", "b")]}, "passage 2: the id 1 is a duplicate"),
        ({"triples": TRIPLES, "settings": TrainingSettings(passage_length=513)}, "accepts 4 to 512"),
    ],
)
def test_invalid_input_leaves_no_files(tiny_checkpoint, tmp_path, arguments, message):
    with pytest.raises(InputError, match=message):
        train(tmp_path / "out", encoder=tiny_checkpoint, **arguments)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("directory", ["out", "out.partial"])
def test_train_never_writes_to_a_non_empty_directory(tiny_checkpoint, tmp_path, directory):
    (tmp_path / directory).mkdir()
    (tmp_path / directory / "mine").touch()
    with pytest.raises(InputError, match=directory):
        train(tmp_path / "out", triples=TRIPLES, encoder=tiny_checkpoint)
    assert {path.name for path in tmp_path.rglob("*")} == {directory, "mine"}


def test_concurrent_run_for_the_same_output_is_rejected(tiny_checkpoint, tmp_path):
    with (
        filelock.FileLock(tmp_path / "out.partial/training.lock"),
        pytest.raises(ColBERTError, match="Another process"),
    ):
        train(tmp_path / "out", triples=TRIPLES, encoder=tiny_checkpoint)


@pytest.mark.parametrize(
    "setting",
    [
        {"epochs": 0},
        {"learning_rate": float("nan")},
        {"seed": -1},
        {"precision": "int8"},
        {"nway": 1},
        {"batch_size": "8"},
    ],
)
def test_invalid_settings_are_rejected(setting):
    with pytest.raises(InputError, match=next(iter(setting))):
        TrainingSettings(**setting)


CUSTOM_CODE = """
import transformers
class Config(transformers.BertConfig):
    model_type = "custom"
class Model(transformers.BertModel):
    config_class = Config
"""


def test_custom_code_needs_trust_and_is_saved_with_the_model(tiny_checkpoint, tmp_path, monkeypatch, interrupt_after):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr("transformers.dynamic_module_utils.TRANSFORMERS_DYNAMIC_MODULE_NAME", "code_in_training")
    initial = shutil.copytree(tiny_checkpoint, tmp_path / "start")
    code = {"model_type": "custom", "auto_map": {"AutoConfig": "custom.Config", "AutoModel": "custom.Model"}}
    (initial / "config.json").write_text(json.dumps(json.loads((initial / "config.json").read_text()) | code))
    (initial / "custom.py").write_text(CUSTOM_CODE)
    arguments = {"triples": TRIPLES, "encoder": initial, "settings": SETTINGS}
    with pytest.raises(ColBERTError, match="--trust-remote-code"):
        train(tmp_path / "out", **arguments)
    assert not (tmp_path / "modules").exists()

    with interrupt_after(4):
        train(tmp_path / "out", **arguments, trust_remote_code=True)
    output = str(train(tmp_path / "out", **arguments, trust_remote_code=True))
    shutil.rmtree(initial)
    assert type(load_checkpoint(output, trust_remote_code=True).model.backbone).__name__ == "Model"
    with pytest.raises(ColBERTError, match="needs custom code"):
        load_checkpoint(output)
