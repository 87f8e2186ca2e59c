"""A real headless Chromium for tests of pages. Use it with `from tests.browser import browser, page  # noqa: F401`."""

import shutil

import pytest

PROGRAMS = ("chromium", "chromium-browser", "google-chrome", "chrome")


# Playwright holds the thread's event loop while it runs, so it must not outlive the module that uses it.
@pytest.fixture(scope="module")
def browser():
    program = next(filter(None, map(shutil.which, PROGRAMS)), None)
    if program is None:
        pytest.skip("Chromium is not on PATH")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        # Only loopback resolves, so neither a page nor Chromium itself can reach the network.
        offline = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE localhost, EXCLUDE 127.0.0.1"
        with playwright.chromium.launch(executable_path=program, args=[offline]) as chromium:
            yield chromium


@pytest.fixture
def page(browser):
    """A Playwright page. An uncaught error in a script, or a dialog, fails the test."""
    errors = []
    with browser.new_context(viewport={"width": 1200, "height": 900}) as context:
        tab = context.new_page()
        tab.on("pageerror", lambda error: errors.append(str(error)))
        tab.on("dialog", lambda dialog: (errors.append(f"dialog: {dialog.message}"), dialog.dismiss()))
        yield tab
    assert errors == []
