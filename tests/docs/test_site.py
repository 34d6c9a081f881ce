"""The site builds strictly, and the pages that list things leave nothing out."""

import importlib
import inspect
import re
import subprocess
import sys

import pytest

import popxl
from popxl._base.public import public_names
from tests.docs import api_reference
from tests.docs.pages import ROOT

DOCS = ROOT / "docs"
PACKAGES = ["popxl", "popxl_addons", "popart", "poptorch", "popdist"]


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    importlib.import_module("mkdocs")  # tests/without_extras.py turns its absence into a skip
    folder = tmp_path_factory.mktemp("site")
    command = [sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", folder]
    build = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert build.returncode == 0, build.stderr
    return folder


def documented_names(module):
    for name in public_names(module):
        value = getattr(module, name)
        is_definition = inspect.isclass(value) or inspect.isfunction(value)
        if is_definition and value.__doc__ and value.__name__ == name:
            yield name, value


@pytest.mark.parametrize("package", PACKAGES)
@pytest.mark.slow
def test_the_api_reference_has_every_public_function_and_class(site, package):
    source = (DOCS / "api" / f"{package}.md").read_text()
    html = (site / "api" / f"{package}.html").read_text()
    anchors = set(re.findall(r' id="([\w.]+)"', html))
    found = {}  # one that several modules export is listed under one of them
    for path in [package, *re.findall(r"^## `(.*)`", source, re.M)]:
        for name, value in documented_names(importlib.import_module(path)):
            is_listed = bool({f"{path}.{name}", f"{value.__module__}.{name}"} & anchors)
            found[value] = found.get(value) or is_listed or value in api_reference.OPS
    assert [value for value, is_listed in found.items() if not is_listed] == []


def test_the_api_reference_follows_the_list_of_public_modules():
    assert {page: page.read_text() for page in api_reference.PAGES} == api_reference.PAGES


def test_the_readme_lists_every_page():
    pages = {page.relative_to(ROOT).as_posix() for page in DOCS.rglob("*.md")}
    assert pages - set(re.findall(r"\]\(([^)#]*)", (ROOT / "README.md").read_text())) == set()


def test_the_index_lists_every_example():
    index = (DOCS / "index.md").read_text()
    assert [script.name for script in ROOT.glob("examples/*.py") if f"`{script.name}`" not in index] == []


def test_the_error_guide_has_every_error():
    guide = (DOCS / "errors.md").read_text()
    errors = public_names(popxl.errors)
    assert [name for name in errors if f"`{name}`" not in guide] == []


def test_the_testing_page_has_every_make_target_that_tests():
    targets = re.search(r"^\.PHONY:((?:.*\\\n)*.*)", (ROOT / "Makefile").read_text(), re.M)[1].split()
    page = (DOCS / "testing.md").read_text()
    assert [name for name in targets if name.startswith("test") and f"`make {name}`" not in page] == []


def test_the_paths_that_pages_quote_exist():
    quoted = {
        path
        for page in (ROOT / "README.md", *DOCS.rglob("*.md"))
        for path in re.findall(
            r"`((?:popxl|popxl_addons|popart|popdist|csrc|tests|examples|scripts|benchmarks)/[\w./]*)`",
            page.read_text(),
        )
    }
    assert quoted
    assert [path for path in quoted if not (ROOT / path).exists()] == []


def test_the_options_page_has_every_option():
    page = (DOCS / "options.md").read_text()
    assert [name for name in vars(popxl.Ir().options) if f"`{name}`" not in page] == []
