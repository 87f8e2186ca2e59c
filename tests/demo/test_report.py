from colbert_pyserini.compare import compare_runs
from colbert_pyserini.demo.report import format_report

QRELS = {qid: {"answer": 2, "help": 1} for qid in "1234"}
TOPICS = {"1": "a small gain", "2": "a loss", "3": "a large gain", "4": "a tie"}
BEST, GOOD, BAD = {"answer": 2, "help": 1}, {"help": 2, "answer": 1}, {"other": 1}


def render_report(colbert):
    runs = {"BM25": {"1": GOOD, "2": BEST, "3": BAD, "4": BEST}, "ColBERT": colbert}
    return format_report(compare_runs(QRELS, runs, measures="nDCG@10", topics=TOPICS))


def test_report_lists_measures_then_largest_gain_and_loss():
    measures, gain, loss, _ = render_report({"1": BEST, "2": GOOD, "3": BEST, "4": BEST}).split("\n\n")
    assert "all 4 questions" in measures and "model-labelled" in measures and "on 2 and worse on 1" in measures
    assert [" ".join(line.split()) for line in gain.splitlines()] == [
        *('The largest gain: "a large gain"', "BM25, nDCG@10 0.00 ColBERT, nDCG@10 1.00", "other * answer", "+ help")
    ]
    assert loss.startswith('The largest loss: "a loss"')


def test_report_omits_loss_if_there_is_none():
    assert "largest loss" not in render_report(dict.fromkeys("1234", BEST))
