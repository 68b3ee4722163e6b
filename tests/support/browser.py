"""Debian's Chromium, driven through Playwright."""

import contextlib
import shutil

from playwright.sync_api import sync_playwright


@contextlib.contextmanager
def chromium():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@contextlib.contextmanager
def tab(browser, origin, **options):
    """Fails on a script error, a breach of the content security policy or a request to another origin."""
    with browser.new_context(**{"viewport": {"width": 1280, "height": 800}, **options}) as context:
        page, complaints, urls = context.new_page(), [], []
        page.on("pageerror", lambda error: complaints.append(str(error)))
        page.on(
            "console", lambda line: line.text.startswith("Failed to load") or complaints.append(line.text)
        )
        page.on("request", lambda request: urls.append(request.url))
        yield page
        assert not complaints, complaints
        assert [url for url in urls if not url.startswith(origin) or "token" in url] == []
