"""The browser that the tests of the pages and of JupyterLab drive."""

from tools import browser


def chromium():
    with browser.chromium() as running:
        yield running
