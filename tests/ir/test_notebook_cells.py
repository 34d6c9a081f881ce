"""Lines of a notebook are named by their cell. A stand-in does what IPython's compiler does."""

import linecache
from types import SimpleNamespace

import pytest

import popxl
from popxl import ops
from tests.building import floats, store

FILE = "/tmp/ipykernel_7/1067202234.py"
CODE = "pass\ny = ops.relu(x)\n"


def run_cell(shell, monkeypatch):
    monkeypatch.setattr(linecache, "cache", {FILE: (len(CODE), None, CODE.splitlines(True), FILE)})
    namespace = {"get_ipython": lambda: shell, "ops": ops, "x": floats([1, 2])[0]}
    exec(compile(CODE, FILE, "exec"), namespace)
    return namespace["y"]


def shell_with(cells):
    return SimpleNamespace(compile=SimpleNamespace(format_code_name=cells.get))


def test_a_cell_is_named_as_its_prompt_and_can_be_quoted(ir, monkeypatch):
    y = run_cell(shell_with({FILE: ("Cell", "In[3]")}), monkeypatch)
    store(y)
    assert y.source.short == "In[3]:2"
    (row,) = [row for row in popxl.estimate(ir).summary().splitlines() if row.startswith("In[3]:2")]
    assert row.endswith("y = ops.relu(x)")


@pytest.mark.parametrize(
    "shell",
    [None, shell_with({}), SimpleNamespace(compile=object())],
    ids=["no shell is running", "not a cell", "an old IPython"],
)
def test_any_other_file_keeps_its_name(ir, monkeypatch, shell):
    assert run_cell(shell, monkeypatch).source == (FILE, 2)
