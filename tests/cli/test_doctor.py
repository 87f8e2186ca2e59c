import re

import pytest

from colbert_pyserini.errors import SetupError
from colbert_pyserini.gpu import torch_kernel


def parse_findings(output):
    return dict(re.findall(r"^(\w+(?: search)?) +(.*)", output, re.MULTILINE))


def test_doctor_runs_every_stage_without_an_index(cli, tiny_checkpoint):
    findings = parse_findings(cli("doctor", "--encoder", tiny_checkpoint, "--device", "cpu"))
    assert (
        "numba" in findings["versions"]
        and re.match(r"2\d", findings["Java"])
        and "cores" in findings["CPU"]
        and findings["GPU"]
    )
    assert all(
        findings[stage].endswith(" ms") for stage in ("encoder", "compression", "BM25", "MaxSim", "dense search")
    )
    assert findings["MaxSim"].startswith("numba") and "centroids" in findings["dense search"]


def test_doctor_shows_the_gpu_checks(cli, index):
    output = cli("doctor", "--index", index, "--kernel", "torch")
    assert "torch, resident" in parse_findings(output)["MaxSim"] and output.count("passed its check") >= 4


def test_doctor_reports_a_failed_stage_and_runs_the_others(cli, capsys, tiny_checkpoint, monkeypatch):
    def raise_setup_error(*_):
        raise SetupError("No Java 21.")

    monkeypatch.setattr("colbert_pyserini.doctor.lock_jvm", raise_setup_error)
    monkeypatch.setattr(torch_kernel, "score_pairs", lambda *arguments: arguments[3].fill_(1))
    with pytest.raises(SystemExit):
        cli("doctor", "--encoder", tiny_checkpoint, "--kernel", "torch")
    findings = parse_findings(capsys.readouterr().out)
    assert findings["Java"] == "FAILED. SetupError: No Java 21." and "failed its check" in findings["MaxSim"]
    assert findings["encoder"].endswith(" ms") and findings["BM25"].startswith("skipped")
