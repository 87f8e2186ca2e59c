"""A pytest plugin: in CI, an unexpected skip is a failure, since a test that always skips checks nothing."""

import os
import re

import pytest

NO_DATA_REASON = "COLBERT_PYSERINI_DATA is not set"
EXPECTED_REASON = re.compile(rf"needs .*\bGPU\b|{NO_DATA_REASON}")
"""`.ci/run` installs a browser, and sets the data directory if there is one."""


def fail_unexpected_skip(report):
    if os.environ.get("CI") and report.skipped and not hasattr(report, "wasxfail"):
        path, line_number, reason = report.longrepr
        if not EXPECTED_REASON.search(reason):
            report.outcome, report.longrepr = "failed", f"Unexpected skip in CI at {path}:{line_number}. {reason}"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    return fail_unexpected_skip((yield))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report():
    return fail_unexpected_skip((yield))
