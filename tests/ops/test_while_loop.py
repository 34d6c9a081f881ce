"""Loops that end by their data: what they compute, how they fail, their gradients and their prices."""

import json

import numpy as np
import pytest

import popxl
from popxl import ops
from popxl.backends import CpuBackend, ReferenceBackend
from popxl.errors import BadValueError, CoreError, GradientError, RunError, UnsupportedOpError
from popxl.model.trips import _recomputations
from popxl.ops.collectives import (
    replicated_all_gather,
    replicated_all_reduce,
    replicated_all_to_all,
    replicated_permute,
)
from tests.backends.tiny_backend import TinyBackend
from tests.building import floats, refused, spec, store, values
from tests.robustness.programs import ctrl_c

each_backend = pytest.mark.parametrize("backend", [CpuBackend, ReferenceBackend])


def session_on(backend, ir, **settings):
    return popxl.Session(
        ir, options=popxl.CompilationOptions(backend=backend(), verify_passes=True), **settings
    )


def is_positive(n):
    return ops.greater(n, popxl.constant(0, n.dtype))


def loop(condition, body, *state, reads=1):
    ir = popxl.gir()
    return ops.while_loop(ir.create_graph(condition, *state[:reads]), ir.create_graph(body, *state), *state)


def countdown(n, step, *state):
    """`state = step(*state)`, n times."""
    return loop(is_positive, lambda n, *state: (n - 1, *step(*state)), n, *state)[1:]


def loaded(dtype=popxl.int32, shape=()):
    stream = popxl.h2d_stream(shape, dtype)
    return stream, ops.host_load(stream)


@pytest.mark.parametrize("trips", [0, 3])
def test_inputs_behave_as_in_a_repeat(ordered_ir, trips):
    def body(n, a, b, kept: popxl.TensorByRef, scratch):
        with popxl.in_sequence():
            n += -1
            scratch += 1
            kept += scratch
            return n, b, a

    def condition(n, a, b, kept, scratch, tests: popxl.TensorByRef):
        tests += 1
        return is_positive(n).reshape((1, 1))

    *state, tests = floats(trips, 1, 2, 10, 5, 0)
    graphs = ordered_ir.create_graph(condition, *state, tests), ordered_ir.create_graph(body, *state)
    named = {graphs[0].inputs[-1]: tests, graphs[1].inputs[-1]: state[-1]}
    results = ops.while_loop(*graphs, *state[:-1], inputs_dict=named)
    swapped = [2, 1] if trips else [1, 2]
    assert values(*results, *state, tests) == [0, *swapped, trips, 1, 2, 10 + 6 * trips, 5, trips + 1]


def test_bad_graphs_are_refused(ir):
    (x,) = floats(1)
    condition, body = ir.create_graph(is_positive, x), ir.create_graph(lambda x: x - 1, x)
    for error, match, graphs in [
        (CoreError, "one bool.*comes first", (body, condition)),
        (CoreError, "one spec", (condition, condition)),
        (CoreError, "takes the inputs of the body", (ir.create_graph(is_positive, spec(1)), body)),
        (ValueError, "Bind the others", (ir.create_graph(ops.greater, x, x), body)),
        (TypeError, "create_graph", (is_positive, body)),
    ]:
        with refused(error, match):
            ops.while_loop(*graphs, x)
    assert not ir.main_graph.ops
    store(ops.while_loop(condition, body, x)[0])
    assert any("has no ops.while_loop" in finding.message for finding in popxl.lint(ir))
    with pytest.raises(UnsupportedOpError, match="runs_while_loops"):
        session_on(TinyBackend, ir)


@each_backend
def test_replicas_that_disagree_fail_and_are_undone(backend):
    def body(n, total: popxl.TensorByRef):
        total += replicated_all_reduce(n)
        return n - 1

    with (ir := popxl.Ir(replication=2)).main_graph:
        (source, n), total = loaded(), popxl.variable(0)
        loop(is_positive, body, n, total)
    with session_on(backend, ir) as session:
        session.run({source: [2, 2]})
        with pytest.raises(
            RunError, match=r"replicated_all_reduce.*reached by replica 1, but not by replica 0"
        ):
            session.run({source: [1, 3]})
        assert session.get_tensor_data(total) == 6
        assert session.profile().loops[0].trips == 2


@each_backend
def test_streams_inside_may_stop_short_or_run_out(ordered_ir, backend):
    def body(last, total: popxl.TensorByRef):
        x = ops.host_load(source)
        total += x
        return x

    source, total, ordered_ir.num_host_transfers = popxl.h2d_stream((), popxl.int32), popxl.variable(0), 3
    loop(is_positive, body, popxl.constant(1), total)
    assert not [finding for finding in popxl.lint(ordered_ir) if "transfers" in finding.message]
    with session_on(backend, ordered_ir) as session:
        session.run({source: [5, 0, 7]})
        with pytest.raises(RunError, match="at least 4 transfers"):
            session.run({source: [1, 1, 1]})
        assert session.get_tensor_data(total) == 5


@each_backend
def test_ctrl_c_stops_an_empty_loop_that_never_ends(ordered_ir, backend):
    (source, flag), runs = loaded(popxl.bool), popxl.variable(0)
    runs += 1
    loop(lambda flag: flag, lambda flag: None, flag)
    with session_on(backend, ordered_ir) as session:
        session.run({source: False})
        with ctrl_c():
            session.run({source: True})
        session.run({source: False})
    assert session.get_tensor_data(runs) == 2


@each_backend
def test_a_fault_names_its_trip_and_a_watch_sees_each(ir, backend):
    def step(x):
        with popxl.name_scope("inner"):
            return [ops.sqrt(x - 1)]

    store(countdown(popxl.constant(9), step, *floats(26))[0])
    with (
        session_on(backend, ir, debug=True, watch="inner/sqrt*") as session,
        pytest.raises(BadValueError) as caught,
    ):
        session.run()
    assert [(call.kind, call.iteration) for call in caught.value.calls] == [("while_loop", 4)]
    (seen,) = session.watched.values()
    np.testing.assert_array_equal(seen, [5, 2, 1, 0, np.nan])


def test_each_trip_rounds_with_noise_of_its_own(ir):
    ir.options.enableStochasticRounding = True
    (x,) = countdown(
        popxl.constant(100), lambda x: [x + 0.25], popxl.variable(np.full(16, 1024), popxl.float16)
    )
    assert all(1030 < value < 1070 for value in values(x)[0])


def test_gradients_recompute_each_state_from_checkpoints(ir):
    def step(x, last, w):
        y = ops.sin(x * w)
        y += x
        return y, w

    def forward(n, x, last, w):
        x, last = countdown(n, step, x, last, w)
        return x + last

    (source, n), arguments = loaded(), floats(0.5, 7, 0.01)
    graph = ir.create_graph(forward, n, *arguments)
    info = popxl.transforms.autodiff(graph, grads_required=graph.inputs[1:])
    site = ops.call_with_info(graph, n, *arguments)
    streams = list(map(store, ops.call(info.graph, 1.0, inputs_dict=info.inputs_dict(site))))
    with session_on(CpuBackend, ir) as session:
        for trips in (0, 1, 2, 7, 64, 101, 2**15 + 3):
            w = 0.01 if trips < 1000 else 2.0**-15
            session.write_variable_data(arguments[2], np.float32(w))
            x, dx, dw = 0.5, 1.0, 0.0
            for _ in range(trips):
                slope = np.cos(x * w)
                x, dx, dw = x + np.sin(x * w), dx * (1 + slope * w), dw + slope * (x + w * dw)
            results = session.run({source: trips})
            expected = [dx, not trips, dw + bool(trips)]
            np.testing.assert_allclose([results[s] for s in streams], expected, rtol=1e-3)
            counts = {key.parts: rows[0, 1] for key, rows in session._modelled.measured.items()}
            assert counts == {(): trips, ("reversed",): trips, ("recomputed",): _recomputations(trips)}
            assert _recomputations(trips) <= trips * (1 + np.log2(trips or 1) / 2)
        assert [loop.trips for loop in session.profile(trips).loops] == [
            loop.trips for loop in session.profile().loops
        ]


def test_a_gradient_refuses_a_write_by_reference(ir):
    def body(x, w: popxl.TensorByRef):
        w += 1
        return x - w

    graph = ir.create_graph(lambda x, w: loop(is_positive, body, x, w), spec(), spec())
    with pytest.raises(GradientError, match=r"while_loop at .* passes by reference"):
        popxl.transforms.autodiff(graph)


def test_an_estimate_says_which_trips_it_assumed(ir, tmp_path):
    @popxl.custom_op
    def hidden(n, x):
        return countdown(n, lambda x: [x @ x], x)[0]

    (source, n), x = loaded(), popxl.variable(np.eye(64, dtype=np.float32))
    body = ir.create_graph(lambda n, x: (n - 1, hidden(n, x)), n, x)
    store(ops.while_loop(ir.create_graph(is_positive, n), body, n, x)[1])

    def assumed(profile):
        products = sum(share.flops for share in profile.by_op) // (2 * 64**3)
        return [(loop.trips, loop.basis, loop.entries) for loop in profile.loops], products

    with popxl.Session(ir) as session:
        unknown = session.profile()
        session.run({source: 9})
    measured = session.profile()
    assert assumed(unknown) == ([(1, "default", 0)] * 2, 1)
    assert "are unknown" in unknown.summary()
    assert assumed(measured) == ([(5, "run", 9), (9, "run", 1)], 45)
    assert assumed(session.profile({body: 2})) == ([(5, "run", 9), (2, "argument", 0)], 10)
    assert assumed(popxl.estimate(ir, trips=0)) == ([(0, "argument", 0)] * 2, 0)
    by_line = popxl.estimate(ir, trips={loop.source: loop.trips for loop in measured.loops})
    assert by_line.cycles == measured.cycles == max(span.start + span.cycles for span in measured.timeline)
    for text in (measured.summary(), measured._repr_html_()):
        assert "the mean of 9 entries" in text
        assert "are unknown" not in text
    measured.save(path := tmp_path / "profile.json")
    assert popxl.Profile.load(path).loops == measured.loops
    assert json.loads(path.read_text())["loops"][1]["basis"] == "run"
    for trips, error in ((-1, ValueError), (1.5, TypeError), ({"typo": 1}, ValueError), ({3: 1}, TypeError)):
        with pytest.raises(error, match="trips"):
            popxl.estimate(ir, trips=trips)


def test_a_mean_of_trips_is_not_rounded_and_every_output_gives_it(ir):
    def step(i, x):
        return i + 1, countdown(
            ops.cast(ops.equal(i, popxl.constant(0)), popxl.int32) * 5, lambda x: [x @ x], x
        )[0]

    x, zero = popxl.variable(np.eye(64, dtype=np.float32)), popxl.constant(0)
    store(ops.repeat(ir.create_graph(step, zero, x), 100, zero, x)[1])
    with popxl.Session(ir) as session:
        session.run()
    measured, never, once = session.profile(), session.profile(0), session.profile(1)
    assert measured.cycles == pytest.approx(0.95 * never.cycles + 0.05 * once.cycles, abs=100)
    assert measured.cycles == max(span.start + span.cycles for span in measured.timeline)
    assert sum(share.flops for share in measured.by_op) // (2 * 64**3) == 5
    tuned = popxl.tune(lambda _: ir, {"_": [0]}, trips=1)
    assert tuned.profile.cycles == once.cycles
    for shown, words in [
        (measured, "while loops: 0.05 (from the last run)"),
        (once.compare(measured), "1 (as given) before, and 0.05 (from the last run) after"),
        (tuned, "while loops: 1 (as given)"),
    ]:
        assert words in " ".join(str(shown).split())


def test_a_permute_may_send_to_several_targets():
    sources = {1: 0, 2: 0, 3: 0, 4: 0, 5: 0, 0: 3, 7: 3}
    with (ir := popxl.Ir(8)).main_graph:
        x = ops.cast(ops.replication_index(), popxl.float32) + 1
        graph = ir.create_graph(lambda x: replicated_permute(x, [(s, t) for t, s in sources.items()]), x)
        info = popxl.transforms.autodiff(graph)
        assert values(*ops.call(graph, x), *ops.call(info.graph, x)) == [
            [4, 1, 1, 1, 1, 1, 0, 4],
            [2 + 3 + 4 + 5 + 6, 0, 0, 1 + 8, 0, 0, 0, 0],
        ]


def test_a_halo_costs_the_same_however_many_replicas_there_are():
    def cycles(replicas, collective):
        with (ir := popxl.Ir(replicas)).main_graph:
            store(collective(ops.init((2**16,), popxl.float32), replicas))
        return popxl.estimate(ir).ipus[0].collective_cycles

    def halo(t, replicas):
        return replicated_permute(t, [(replica, replica + 1) for replica in range(replicas - 1)])

    def transposing(t, _):
        return replicated_all_to_all(t)

    assert cycles(32, transposing) == pytest.approx(8 * cycles(4, transposing), rel=0.01)
    assert cycles(16, lambda t, n: replicated_permute(t, [(0, r) for r in range(n)])) > 3 * cycles(16, halo)
    assert 0 < cycles(4, halo) == cycles(16, halo) < cycles(16, lambda t, _: replicated_all_gather(t)) / 8
    assert cycles(16, lambda t, n: replicated_permute(t, [(r, n - 1 - r) for r in range(n)])) > 3 * cycles(
        16, halo
    )
