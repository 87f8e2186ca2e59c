import csv
from dataclasses import replace

import numpy as np
import pytest
from checkpoints import VOCABULARY
from safetensors.numpy import load_file

from colbert_pyserini import ColBERTEncoder, compare_runs, read_run
from colbert_pyserini.errors import InputError
from colbert_pyserini.training.fine_tune import train
from colbert_pyserini.training.settings import HeldOut, TrainingSettings

pytest.importorskip("accelerate")
pytestmark = pytest.mark.usefixtures("one_thread")

# The negative repeats the query's word and the positive does not, so only learning can rank them correctly.
ANSWERS = {"cat": "milk", "sky": "blue", "fire": "hot", "fish": "water", "car": "road", "tree": "leaf"}
TRIPLES = [(word, f"the {answer}", f"the {word}") for word, answer in ANSWERS.items()]
TEXTS = {word: f"the {word}" for word in (*ANSWERS, *ANSWERS.values())}
HELD_OUT = HeldOut(
    {word: f"{word}?" for word in ANSWERS},
    {word: {answer: 1} for word, answer in ANSWERS.items()},
    {word: {word: 2.0, answer: 1.0} for word, answer in ANSWERS.items()},
    steps=16,
    measures="RR",
)
SETTINGS = TrainingSettings(epochs=20, batch_size=3, learning_rate=3e-3, query_length=8, save_steps=20, device="cpu")


def read_means(output):
    with (output / "held-out/measures.csv").open() as file:
        return {row["run"]: float(row["mean"]) for row in csv.DictReader(file) if row["measure"] == "RR"}


def test_evaluation_survives_an_interruption_and_does_not_change_the_weights(
    tiny_checkpoint, tmp_path, interrupt_after, capsys
):
    arguments = {"triples": TRIPLES, "encoder": tiny_checkpoint, "settings": SETTINGS}
    with interrupt_after(33):
        train(tmp_path / "out", collection=TEXTS, held_out=HELD_OUT, **arguments)
    output = train(tmp_path / "out", collection=TEXTS, held_out=HELD_OUT, **arguments)
    means = read_means(output)
    assert list(means) == ["step 0", "step 16", "step 32", "step 40", "first stage"]
    assert means["first stage"] == means["step 0"] == 0.5 < means["step 40"]
    assert f"Held out, step 40: RR {means['step 40']:.4f} (+" in capsys.readouterr().err

    last = output / "held-out/step-40.trec"
    assert compare_runs(HELD_OUT.qrels, last, measures="RR").means[last.name]["RR"] == means["step 40"]
    hits = read_run(last)["cat"]
    searched = ColBERTEncoder(output, device="cpu", precision="fp32").rerank("cat?", [TEXTS[hit.docid] for hit in hits])
    assert [hit.score for hit in hits] == pytest.approx([hit.score for hit in searched], abs=1e-3)

    unevaluated = train(tmp_path / "unevaluated", **arguments)
    np.testing.assert_equal(load_file(output / "model.safetensors"), load_file(unevaluated / "model.safetensors"))


def test_command_reranks_bm25_and_never_trains_on_a_held_out_query(
    cli, tiny_checkpoint, tmp_path, monkeypatch, batches
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "c.tsv").write_text("1\tcat milk\n2\tcat city\n3\tblue sky\n4\tsky sky\n5\tsky and a long train\n")
    (tmp_path / "all.tsv").write_text("1\tcat\n2\tsky\n3\t Sky\n")
    (tmp_path / "dev").write_text("2 0 3 1\n")
    (tmp_path / "qrels").write_text("1 0 1 1\n2 0 3 1\n3 0 3 1\n")
    files = ("--input", "c.tsv", "--topics", "all.tsv", "--qrels", "qrels", "--encoder", tiny_checkpoint)
    held_out = ("--eval-topics", "all.tsv", "--eval-qrels", "dev", "--eval-depth", 2, "--eval-measures", "RR")
    cli("train", *files, *held_out, "--output", "out")
    trained_query_words = [VOCABULARY[ids[2]] for (queries, *_), _ in batches for ids in queries]  # After the marker.
    assert trained_query_words == ["cat"]
    assert read_means(tmp_path / "out")["first stage"] == 0.5
    assert {hit.docid for hit in read_run("out/held-out/step-0.trec")["2"]} == {"3", "4"}
    with pytest.raises(SystemExit, match="--eval-steps needs"):
        cli("train", *files, "--output", "other", "--eval-steps", 5)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"qrels": {"7": {"milk": 1}}}, "No held-out query has judgments"),
        ({"qrels": {"cat": {"d7": 1}}}, "every model would score 0"),
        ({"run": {"cat": {"nowhere": 1.0}}}, "missing 1 of the held-out candidates: nowhere"),
        ({"measures": "best"}, "Cannot parse the measure"),
        ({"topics": {word: word for word in ANSWERS}}, "no triples"),
        ({"topics": ["cat"]}, "a file or a dictionary"),
        ({"steps": 0}, "above 0"),
    ],
)
def test_invalid_evaluation_is_rejected_before_training(tiny_checkpoint, tmp_path, changes, message):
    with pytest.raises(InputError, match=message):
        held_out = replace(HELD_OUT, **changes)
        train(tmp_path / "out", triples=TRIPLES, collection=TEXTS, held_out=held_out, encoder=tiny_checkpoint)
    assert not list(tmp_path.iterdir())
