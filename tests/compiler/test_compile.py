"""What a compilation may touch, the sizes that it takes, and how it fails."""

import gc
import sys

import numpy as np
import pytest

import popxl
from popxl import ops
from popxl.backends import CpuBackend
from popxl.compiler import passes
from popxl.errors import CoreError, InternalError
from tests.compiler.programs import DATA, built, call, load, optimised, repeat, run, store

DEEP = sys.getrecursionlimit() + 100


def training_step(x):
    model = popxl.gir().create_graph(lambda w, t: ops.mean(ops.gelu(t @ w.T)), x, x)
    info = popxl.transforms.autodiff(model, grads_required=model.inputs[:1])
    site = ops.call_with_info(model, x, load())
    ops.scaled_add_(x, *ops.call(info.graph, 1.0, inputs_dict=info.inputs_dict(site)))
    ops.relu_(ops.slice_(ops.concat_([x, load()]), 1, 5))
    store(*repeat(ops.relu_, 2, x))


def test_compiling_leaves_the_ir_as_it_was():
    def description(ir):
        return [(str(graph), graph.ops, graph.tensors, graph.call_sites) for graph in ir.graphs]

    def next_name(ir):
        with ir.main_graph:
            return load().name

    ir = built(training_step)
    before = description(ir)
    popxl.Session(ir)
    assert description(ir) == before
    assert next_name(ir) == next_name(built(training_step))


def test_later_edits_do_not_reach_a_session():
    ir = built(lambda x: store(*call(ops.relu, x)))
    session, callee = popxl.Session(ir), ir.graphs[1]
    with callee:
        ops.add_(callee.outputs[0], callee.inputs[0])
    with session:
        np.testing.assert_equal(list(session.run().values()), [DATA.clip(0)])


def test_compiling_reads_no_variable():
    def data():
        raise AssertionError("the variable was read")

    ir = popxl.Ir()
    with ir.main_graph, popxl.in_sequence():
        training_step(popxl.variable(popxl.DeferredData(DATA.shape, popxl.float32, data), name="x"))
    session = popxl.Session(ir)
    with pytest.raises(AssertionError, match="the variable was read"):
        session.__enter__()


@pytest.mark.parametrize("enabled", [True, False])
def test_the_collector_is_left_as_it_was_even_after_a_failure(enabled):
    ambiguous = built(lambda x: (ops.relu_(x), store(x)), in_sequence=False)
    (gc.enable if enabled else gc.disable)()
    try:
        with pytest.raises(CoreError):
            popxl.Session(ambiguous)
        assert gc.isenabled() == enabled
    finally:
        gc.enable()


LINKS = {
    "ops": (lambda t: t + 1, DEEP),
    "views": (lambda t: t.T_.reshape_(DATA.T.shape).T_, 0),
    "writes": (lambda t: ops.add_(t, popxl.constant(1.0)), DEEP),
    "concatenations": (lambda t: ops.concat_([t, ops.slice_(t, 0, 0)]), 0),
    "joined halves": (lambda t: ops.concat_([ops.slice_(t, 0, 1), ops.slice_(t, 1)]), 0),
}


@pytest.mark.parametrize("name", LINKS)
def test_chains_deeper_than_the_recursion_limit(name):
    link, added = LINKS[name]

    def body(x):
        for _ in range(DEEP):
            x = link(x)
        store(ops.add_(x, popxl.constant(1.0)))

    np.testing.assert_equal(run(built(body, in_sequence=False))[0], DATA + added + 1)


def nest(x, depth, site):
    graph = popxl.gir().create_graph(lambda t: t + 1, x)
    for _ in range(depth - 1):
        graph = popxl.gir().create_graph(lambda t, inner: site(inner, t)[0] + 1, x, graph)
    store(*ops.call(graph, x))


@pytest.mark.parametrize("disabled", [(), "inline"])
def test_calls_nested_deeper_than_the_recursion_limit(disabled):
    ir = built(lambda x: nest(x, DEEP, ops.call))
    np.testing.assert_equal(run(ir, disabled=disabled)[0], DATA + DEEP)


def test_calls_that_double_at_each_level_are_not_all_inlined():
    def twice(graph, t):
        return ops.call(graph, *ops.call(graph, t))

    assert sum(len(function.body) for function in optimised(built(lambda x: nest(x, 22, twice)))) < 20_000


def test_a_recursive_graph_is_refused():
    def body(x):
        first = popxl.gir().create_graph(ops.relu, x)
        second = popxl.gir().create_graph(lambda t: ops.call(first, t), x)
        with first:
            ops.call(second, first.inputs[0])
        ops.call(second, x)

    with pytest.raises(
        CoreError, match=r"calling itself, through the call at .*test_compile.py:\d+.*ops.repeat"
    ):
        popxl.Session(built(body))


def _first_operand(change):
    return lambda body: [i.with_operands([change(i.operands[0]), *i.operands[1:]]) for i in body]


BREAKAGES = {
    "reads a temporary before it is written": lambda body: body[1:],
    "reaches outside its buffer": _first_operand(lambda view: view._replace(offset=1)),
    "writes a constant or a broadcast": _first_operand(lambda view: view._replace(strides=(0, 1))),
    "writes what overlaps another operand": lambda body: [
        i.with_operands([i.operands[0]] * 3) for i in body[1:2]
    ],
}


@pytest.mark.parametrize("fault", BREAKAGES)
@pytest.mark.parametrize("name", ["prune", "coalesce_copies"])
def test_the_verifier_names_a_broken_pass(monkeypatch, name, fault):
    def body(x):
        t = load()
        square = ops.slice_(x, 0, 3, axis=1)
        store(square @ t)

    monkeypatch.setattr(passes, name, BREAKAGES[fault])
    options = popxl.CompilationOptions(backend=CpuBackend(), verify_passes=True)
    with pytest.raises(InternalError, match=f"after `{name}`, the .* {fault}"):
        popxl.compiler.compile(built(body), options)
