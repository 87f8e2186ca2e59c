import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from run_files import read_candidates

SCRIPT = Path(__file__).parents[2] / "scripts" / "compare_runs.py"


def test_compare_script_imports_no_java_or_torch(small_experiment, tmp_path):
    qrels, runs = small_experiment
    options = ["--qrels", qrels, "--measures", "nDCG@10,RR@10", "--format", "json", "--html", tmp_path / "page.html"]
    process = subprocess.run(
        [sys.executable, "-X", "importtime", SCRIPT, *options, *runs], capture_output=True, text=True
    )
    assert json.loads(process.stdout)["means"]["new.trec"]["RR@10"] == 0.625
    assert "new.trec" in (tmp_path / "page.html").read_text("utf-8")
    imported = set(re.findall(r"\| +(\w+)", process.stderr))
    assert imported & {"polars", "torch", "jnius", "pyserini", "numba", "faiss"} == {"polars"}


def test_compare_command_applies_options(cli, small_experiment, tmp_path):
    qrels, runs = small_experiment
    (tmp_path / "topics.tsv").write_text("1\tfirst query\n")
    options = ["-m", "RR", "-m", "AP", "-l", 2, "--baseline", runs[1], "--alpha", 0.1, "--seed", 7]
    output = cli("compare", *runs, "--qrels", qrels, "--topics", tmp_path / "topics.tsv", *options)
    for expected in ("relevance level 2", "AP(rel=2)", "from new.trec", "90% interval", "seed 7", "first query"):
        assert expected in output


def test_commands_refuse_to_overwrite_an_input_run(cli, small_experiment):
    qrels, [old, new] = small_experiment
    before = old.read_bytes()
    for arguments in (["compare", "--qrels", qrels, "--html", old, new], ["fuse", old, new, "--output", old]):
        with pytest.raises(SystemExit, match="would overwrite"):
            cli(*arguments)
    assert old.read_bytes() == before


def test_fuse_command_applies_method(cli, small_experiment, tmp_path):
    cli("fuse", *small_experiment[1], "--output", tmp_path / "out", "--method", "convex", "--alpha", 0.75, "--hits", 1)
    assert (tmp_path / "out").read_text().splitlines()[0] == "1 Q0 b 1 99.750000 fused"
    assert read_candidates(tmp_path / "out")["2"] == ["a"]


@pytest.mark.parametrize("method", ["rrf", "convex", "weighted"])
def test_fuse_command_ranks_common_hit_first_with_negative_scores(cli, tmp_path, method):
    (tmp_path / "a").write_text("1 Q0 both 1 -4.0 x\n1 Q0 a_only 2 -9.0 x\n")
    (tmp_path / "b").write_text("1 Q0 both 1 -4.0 x\n1 Q0 b_only 2 -7.0 x\n")
    cli("fuse", tmp_path / "a", tmp_path / "b", "--output", tmp_path / "out", "--method", method)
    assert read_candidates(tmp_path / "out")["1"][0] == "both"


def test_fuse_tune_prints_held_out_score_and_valid_flags(cli, small_experiment, tmp_path):
    qrels, runs = small_experiment
    output = cli(
        "fuse", *runs, "--output", tmp_path / "out", "--tune", "--qrels", qrels, "--folds", 2, "--measure", "RR"
    )
    means = json.loads(cli("compare", "--qrels", qrels, "-m", "RR", "--format", "json", tmp_path / "out"))["means"]
    assert f"fused, held out  {means['out']['RR']:.4f}" in output
    cli("fuse", *runs, "--output", tmp_path / "new", *output.split("For new queries:")[1].split())
    assert read_candidates(tmp_path / "new")["9"] == ["a"]
