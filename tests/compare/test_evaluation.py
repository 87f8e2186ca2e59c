import importlib.util
import platform
import shutil
import subprocess
import zipfile
from pathlib import Path

import ir_measures
import numpy as np
import pytest

from colbert_pyserini.compare import compare_runs, evaluation
from colbert_pyserini.compare.measures import get_default_measures, parse_measures
from colbert_pyserini.errors import InputError
from colbert_pyserini.records import Hit

TREC_NAMES = {
    **{"AP": "map", "AP@100": "map_cut_100", "nDCG": "ndcg", "nDCG@10": "ndcg_cut_10", "P@5": "P_5"},
    **{"P@1000": "P_1000", "R@100": "recall_100", "R@1000": "recall_1000", "RR": "recip_rank", "Rprec": "Rprec"},
    **{"Bpref": "bpref", "Success@5": "success_5", "SetP": "set_P", "infAP": "infAP"},
}
TREC_EVAL_BUILDS = {"Linux x86_64": "linux-amd64", "Darwin arm64": "macosx-aarch64", "Darwin x86_64": "macosx-x86_64"}


@pytest.fixture(scope="module")
def trec_eval(tmp_path_factory):
    """The program itself, out of Anserini's jar."""
    build = TREC_EVAL_BUILDS.get(f"{platform.system()} {platform.machine()}")
    if build is None:
        pytest.skip("Anserini has no trec_eval for this machine")
    [jar] = Path(importlib.util.find_spec("pyserini").origin).parent.glob("resources/jars/anserini*fatjar.jar")
    with zipfile.ZipFile(jar) as archive:
        program = Path(archive.extract(f"trec_eval/trec_eval-{build}", tmp_path_factory.mktemp("trec_eval")))
    program.chmod(0o755)
    return lambda *arguments: subprocess.check_output([program, "-c", "-q", *map(str, arguments)], text=True)


def assert_equals_trec_eval(output, qrels, run, level=1, names=TREC_NAMES):
    expected = {(name, qid): value for name, qid, value in (line.split()[:3] for line in output.splitlines())}
    comparison = compare_runs(qrels, [run], measures=list(names), relevance_level=level)
    for label, name in zip(comparison.measures, names.values(), strict=False):
        actual = dict(zip(comparison.qids, comparison.runs[run.name].scores[label], strict=True))
        actual["all"] = comparison.means[run.name][label]
        assert actual == pytest.approx({qid: float(expected.get((name, qid), 0)) for qid in actual}, abs=5.01e-5), label


@pytest.mark.parametrize(
    ("output", "qrels", "run", "level"),
    [
        ("out.test.aq", "qrels.test", "results.test", 1),
        ("out.test.aqc", "qrels.test", "results.trunc", 1),
        ("out.test.aql", "qrels.rel_level", "results.test", 2),
    ],
)
def test_scores_match_trec_eval_test_suite(data_directory, output, qrels, run, level):
    directory = data_directory / "trec-files" / "trec_eval"
    assert_equals_trec_eval((directory / output).read_text(), directory / qrels, directory / run, level)


@pytest.mark.parametrize("tool", ["anserini-cacm", "terrier-vaswani", "indri-web2012"])
def test_scores_match_trec_eval_on_runs_of_other_tools(data_directory, trec_eval, tool):
    files = [data_directory / "trec-files" / f"{tool}.{suffix}" for suffix in ("qrels", "run")]
    assert_equals_trec_eval(trec_eval("-m", "all_trec", *files), *files)


def test_scores_match_ms_marco_script(data_directory):
    qrels, run, expected = (
        data_directory / "trec-files" / f"msmarco-dev.{suffix}" for suffix in ("qrels", "run", "expected")
    )
    official = float(expected.read_text().split("MRR @10:")[1].split()[0])
    assert compare_runs(qrels, [run]).means[run.name]["RR@10"] == pytest.approx(official)


@pytest.mark.parametrize("level", [1, 2])
def test_scores_match_trec_eval_on_shuffled_runs_with_ties(tmp_path, trec_eval, monkeypatch, level):
    monkeypatch.setattr(evaluation, "HITS_PER_BATCH", 100)
    rng = np.random.default_rng(level)
    docids = [f"{start}{i}" for start in ("", "D", "é") for i in range(20)]

    def sample_docids():
        return rng.choice(docids, rng.integers(1, 50), replace=False)

    files = tmp_path / "qrels", tmp_path / "run"
    judgments = [f"{q} 0 {docid} {rng.integers(4)}\n" for q in range(40) for docid in sample_docids()[: 1 + q % 9]]
    scores = [20, 20.0000001, 20.00001, 0, -0.0, -3]
    hits = [f"{q} Q0 {docid} 0 {rng.choice(scores)} t\n" for q in range(3, 44) for docid in sample_docids()]
    files[0].write_text("".join(judgments), "utf-8")
    files[1].write_text("".join(rng.permutation(hits)), "utf-8")
    assert_equals_trec_eval(trec_eval("-l", level, "-m", "all_trec", *files), *files, level)
    top_ten = trec_eval("-l", level, "-M", 10, "-m", "recip_rank", *files)
    assert_equals_trec_eval(top_ten, *files, level, {"RR@10": "recip_rank"})


def test_scores_match_ir_measures_for_measures_with_options():
    rng = np.random.default_rng(0)
    qrels = {str(q): {str(d): int(rng.integers(-2, 4)) for d in rng.permutation(60)[:15]} for q in range(20)}
    run = {qid: {str(d): -float(i) for i, d in enumerate(rng.permutation(60)[:40])} for qid in qrels}
    names = (
        "nDCG(gains={1:1,2:3,3:7})@10, nDCG@10, P(judged_only=True)@5, Judged@10, Judged@1000, IPrec@0.5, SetF, Bpref"
    )
    hits = {qid: [Hit(*hit) for hit in scores.items()] for qid, scores in run.items()}
    expected = {label: measure.calc_aggregate(qrels, run) for label, measure in parse_measures(names).items()}
    assert compare_runs(qrels, {"run": hits}, measures=names).means["run"] == pytest.approx(expected)


def test_scores_are_zero_for_a_query_with_only_negative_grades():
    qrels = {"1": {"a": 1}, "2": {"a": -2}, "3": {"a": -1}, "4": {"a": 1}}
    actual = compare_runs(qrels, {"run": {qid: [Hit("a", 1)] for qid in qrels}}, measures="nDCG,AP,Bpref")
    assert actual.means["run"] == {"nDCG": 0.5, "AP": 0.5, "Bpref": 0.5, "Judged@10": 1}


@pytest.mark.skipif(not shutil.which("perl"), reason="ERR is computed by a Perl script")
def test_err_rejects_judgments_that_gdeval_cannot_read():
    run = {"run": {"1": [Hit("a", 1)]}}
    assert compare_runs({"1": {"a": 4}}, run, measures="ERR@10").means["run"]["ERR@10"] == 15 / 16
    for qrels in ({"1": {"a": 5}}, {"1": {"a": 1}, "PLAIN-2": {"a": 1}}):
        with pytest.raises(InputError, match="numbers as query ids, and grades up to 4"):
            compare_runs(qrels, run, measures="ERR@10")


def test_recall_curve_matches_recall_at_cutoffs(data_directory):
    directory = data_directory / "collections" / "trec-dl19"
    names = [f"R(rel=2)@{depth}" for depth in (1, 10, 100)]
    actual = compare_runs(
        directory / "qrels.txt", [directory / "runs" / "bm25.trec"], measures=names, relevance_level=2
    )
    assert actual.runs["bm25.trec"].recall[[0, 9, 99]] == pytest.approx([actual.means["bm25.trec"][n] for n in names])


def test_parse_measures_accepts_common_spellings():
    actual = parse_measures(["ndcg@10,MRR@10 map", "ndcg_cut.20", "P(rel=1, judged_only=True)@5"], relevance_level=2)
    assert actual == {
        "ndcg@10": ir_measures.nDCG @ 10,
        "RR(rel=2)@10": ir_measures.RR(rel=2) @ 10,
        "AP(rel=2)": ir_measures.AP(rel=2),
        "ndcg_cut.20": ir_measures.nDCG @ 20,
        "P(rel=1, judged_only=True)@5": ir_measures.P(judged_only=True) @ 5,
    }


@pytest.mark.parametrize(
    "name",
    [
        "",
        "best",
        "P",
        "P@0",
        "P@1.5",
        "nDCG(rel=2)@10",
        "AP(rel=0)",
        "NumRet",
        "Accuracy@10",
        "alpha_nDCG@10",
        "AP(",
        "R@-1",
        "nDCG(gains={1:0.5})",
    ],
)
def test_parse_measures_rejects_invalid_names(name):
    with pytest.raises(InputError):
        parse_measures(name)


def test_get_default_measures_depends_on_grades():
    judgments = [{"a": 3, "b": 1}, {"a": 1, "b": 0}, {"a": 1, "b": 1, "c": 1}]
    assert [get_default_measures({"q": judged})[0] for judged in judgments] == ["nDCG@10", "RR@10", "AP"]
