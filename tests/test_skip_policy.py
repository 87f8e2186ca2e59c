import pytest

TESTS = """
import pytest

def test_gpu():
    pytest.skip("needs a GPU")

def test_data():
    pytest.skip("COLBERT_PYSERINI_DATA is not set")

def test_browser():
    pytest.skip("Chromium is not on PATH")

def test_library():
    pytest.importorskip("absent_library")

@pytest.mark.skipif(True, reason="always")
def test_marker():
    pass
"""


@pytest.mark.parametrize(("ci", "expected"), [("true", {"skipped": 2, "failed": 2, "errors": 2}), ("", {"skipped": 6})])
def test_unexpected_skips_fail_only_in_ci(pytester, monkeypatch, ci, expected):
    monkeypatch.setenv("CI", ci)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    pytester.makepyfile(test_functions=TESTS, test_module="import pytest; pytest.importorskip('absent_library')")
    # pytest's faulthandler plugin would replace the SIGSEGV handler on which this process's JVM depends.
    plugins = ["-p", "skip_policy", "-p", "no:faulthandler"]
    pytester.runpytest(*plugins, "--continue-on-collection-errors").assert_outcomes(**expected)
