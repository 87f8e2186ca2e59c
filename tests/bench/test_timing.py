from scripts.benchmarks.timing import Timing, time_interleaved


def test_timing_summarize_reports_the_median_and_no_percentile_for_one_call():
    assert Timing([6, 6, 600]).summarize()["Median ms"] == 6000
    assert Timing([2]).summarize() == {"Median ms": 2000, "p95 ms": None}


def test_time_interleaved_alternates_functions_and_discards_the_warm_up_round():
    calls = []

    def record_call(item):
        calls.append(item)
        return len(calls)

    timings = time_interleaved({"first": record_call, "second": record_call}, "ab")
    assert "".join(calls) == "aabbaabb"
    assert [timing.outputs for timing in timings.values()] == [[5, 7], [6, 8]]
    assert [len(timing.seconds) for timing in timings.values()] == [2, 2]
