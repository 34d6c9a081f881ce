"""What is dropped as unused, and what always runs."""

import numpy as np
import pytest

import popxl
from popxl import ops
from tests.compiler.programs import DATA, built, call, kinds, load, repeat, run, store


def branch_on_true(fn, x):
    graph = popxl.gir().create_graph(fn, x)
    return ops.conditional(popxl.constant(True), graph, graph, [x], [x])


SITES = {
    "call": call,
    "repeat": lambda fn, x: repeat(fn, 1, x),
    "conditional": branch_on_true,
    "nested": lambda fn, x: call(lambda t: branch_on_true(lambda u: call(fn, u), t), x),
}

UNUSED = {
    "a chain": lambda x: ops.exp(x @ x.T),
    "a write to a temporary": lambda x: ops.relu_(x + 1),
    "a write to a by-value input": lambda x: call(ops.relu_, x),
    "a remote load": lambda x: ops.remote_load(popxl.remote_buffer(x.shape, x.dtype), 0),
    "a collective": lambda x: ops.collectives.replicated_all_reduce(x),
    "a print of the gradient only": lambda x: ops.print_tensor(x, print_self=False),
    "a loop of no iterations": lambda x: repeat(store, 0, x),
    "an uncalled graph": lambda x: popxl.gir().create_graph(store, x),
    **{f"a pure {name}": lambda x, site=site: site(ops.exp, x) for name, site in SITES.items()},
}


@pytest.mark.parametrize("name", UNUSED)
def test_unused_work_is_dropped(name):
    assert kinds(built(lambda x: (UNUSED[name](x), store(x)))) == [["host_store"]]


@pytest.mark.parametrize("site", SITES)
def test_a_site_with_an_effect_runs_although_its_results_are_unused(site):
    def callee(t):
        store(t + 1)
        return t

    np.testing.assert_equal(run(built(lambda x: SITES[site](callee, x))), [DATA + 1, DATA])


def test_an_unused_load_advances_its_stream():
    ir = popxl.Ir()
    ir.num_host_transfers = 2
    with ir.main_graph:
        stream = popxl.h2d_stream((), popxl.float32)
        ops.host_load(stream)
        store(ops.host_load(stream))
    with popxl.Session(ir, warn_unused_slots=False) as session:
        (stored,) = session.run({stream: np.array([3, 5], np.float32)}).values()
    assert stored[0] == 5


def test_an_unused_print_prints(capfd):
    run(built(lambda x: ops.print_tensor(x, "seen")))
    assert "seen: " in capfd.readouterr().err


def test_writes_run_although_their_results_are_unused():
    def body(x):
        t = load()
        ops.relu_(ops.slice_(t, 0, 1))
        store(t)
        ops.add_(x.T_, popxl.constant(1.0))

    np.testing.assert_equal(run(built(body)), [np.vstack([DATA[:1].clip(0), DATA[1:]]), DATA + 1])
