import inspect
import re

import pytest

import popxl
from popxl import ops
from popxl.errors import ShapeError
from tests.building import floats, spec

HOSTILE = 'a"]; evil [label="<b>&amp;\\\n'


def test_a_listing_shows_types_references_places_and_lines(ir):
    def step(x: popxl.TensorByRef):
        with popxl.ipu(1), popxl.in_sequence():
            x += 2
            return ops.softmax(x, 0)

    line = step.__code__.co_firstlineno
    graph = ir.create_graph(step, spec(3))
    ops.call(graph, popxl.variable([1.0, 2.0, 3.0], name="w"))
    assert re.sub(r":\d+:", ":", str(graph).replace(graph.name, "step")).splitlines()[:3] == [
        "graph @step(&%x: float32[3]):",
        f"  %add_: float32[3] = add_(%x, 2.0)  # test_printing.py:{line + 2}, IPU 1",
        f"  %softmax: float32[3] = softmax(%x, axis=0)  # test_printing.py:{line + 3}, IPU 1, in sequence",
    ]
    assert str(graph).endswith(f"return %{graph.outputs[0].name}")
    assert f"call(@{graph.name}, &%w)" in str(ir.main_graph)
    assert "%w: float32[3] = variable" in str(ir.main_graph)


def test_a_name_cannot_add_lines_to_a_listing(ir):
    with popxl.name_scope(HOSTILE):
        ops.relu(popxl.variable(1.0, name=HOSTILE))
    assert len(str(ir.main_graph).splitlines()) == 3


def test_nodes_and_errors_know_the_users_line(ir):
    line = inspect.currentframe().f_lineno
    a, b = popxl.variable([[1.0, 2.0]], name="a"), popxl.constant([[1.0, 2.0]], name="b")
    total = a + b
    with pytest.raises(ShapeError) as caught:
        a @ b
    assert [a.source, total.source, total.producer.source] == [(__file__, line + n) for n in (1, 2, 2)]
    assert f"b, float32[1, 2], made at test_printing.py:{line + 1}" in str(caught.value)
    assert str(caught.value).endswith(f"at {__file__}:{line + 4}")


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("POPART_DOT_CHECKS", raising=False)
    return tmp_path


@pytest.mark.parametrize(
    ("variable", "option", "written"),
    [
        (None, set(), {"One", "Two", "Final"}),
        ("", set(), set()),
        ("one:FINAL", set(), {"One", "Final"}),
        ("all", set(), {"One", "Two", "Final"}),
        (None, {"two"}, {"Two"}),
        ("one", {"TWO"}, {"One", "Two"}),
    ],
)
def test_which_checkpoints_are_written(ir, folder, monkeypatch, variable, option, written):
    if variable is not None:
        monkeypatch.setenv("POPART_DOT_CHECKS", variable)
    ir.options.dotChecks = option
    ops.relu(*floats(1))
    ir.dot_checkpoint("One", folder / "new" / "dots")
    ir.dot_checkpoint("Two")
    popxl.Session(ir)
    assert {path.name for path in (folder / "new" / "dots").iterdir()} == {f"{c}_all.dot" for c in written}


def test_a_session_writes_nothing_unasked(ir, folder):
    ops.relu(*floats(1))
    popxl.Session(ir)
    assert list(folder.iterdir()) == []


def test_a_checkpoint_shows_the_ir_as_it_is_and_keeps_names_as_text(ordered_ir, folder):
    x = popxl.variable(1.0, name=HOSTILE)
    ops.call(ordered_ir.create_graph(ops.relu, x), -x)
    ordered_ir.dot_checkpoint("../up")
    ops.exp(x)
    (path,) = folder.iterdir()
    text = path.read_text()
    structure = re.sub(r'"(?:[^"\\\n]|\\.)*"', "", text)
    assert "evil" in text and "evil" not in structure and '"' not in structure
    assert [structure.count(part) for part in ("subgraph", "shape=box", "dashed", "->")] == [2, 3, 1, 7]
