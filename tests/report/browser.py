"""Opens pages in the system's Chromium."""

import shutil
from contextlib import contextmanager

import pytest

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
MARKUP = '"><img src=x onerror=alert(1)></title></svg><script>alert(1)</script>{{ 7 * 7 }}'


@contextmanager
def chromium():
    if not CHROMIUM:
        pytest.skip("Chromium is not installed")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM)


@contextmanager
def opened(browser, path, scheme="light", width=1100):
    """The page, which must ask for no other file and log no error."""
    page = browser.new_page(color_scheme=scheme, viewport={"width": width, "height": 800})
    requests, messages = [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("console", lambda message: messages.append(message.text))
    page.goto(path.as_uri())
    yield page
    assert (requests, messages) == ([path.as_uri()], [])
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    page.close()
