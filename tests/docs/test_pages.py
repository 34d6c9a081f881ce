import re

import pytest

from tests.docs.pages import PAGES, ROOT, with_real_listings


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_code_runs_and_prints_what_the_page_shows(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert with_real_listings(page.read_text()) == page.read_text()


def test_a_stale_listing_is_noticed():
    page = "```python\nprint(1 + 1)\n```\n\n```text\n3\n```\n"
    assert with_real_listings(page) == page.replace("3", "2")


def test_links_between_pages_lead_somewhere():
    links = [
        page.parent / target
        for page in (ROOT / "README.md", *ROOT.glob("docs/**/*.md"))
        for target in re.findall(r"\]\((?!https?:)([\w./-]+\.\w+|[\w./-]+/)(?:#[^)]*)?\)", page.read_text())
    ]
    assert links
    assert [link for link in links if not link.exists()] == []
