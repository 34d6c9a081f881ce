"""Kernels as native code."""

import inspect
import math
import os
import warnings
import weakref

import _popxl_engine
import numpy as np
import pytest

import popxl
from examples import tile_stencil
from popxl import ops, tiles
from popxl.backends import CpuBackend, LlvmBackend, llvm
from popxl.backends.cpu.kernels import NATIVE
from popxl.compiler.kernels import instructions_under
from popxl.errors import BadValueError, InternalError, UnsupportedOpError
from popxl.loop_ir import nodes
from popxl.loop_ir.verify import verify_kernel
from tests.backends.llvm import counting_backend
from tests.building import store
from tests.property import kernels
from tests.robustness.programs import ctrl_c

pytest.importorskip("llvmlite")


def optimised(ir, backend=None):
    options = popxl.CompilationOptions(backend=backend or LlvmBackend(), verify_passes=True)
    return options.backend.optimise(popxl.compiler.compile(ir, options), options)


def natives(ir, backend=None):
    return [i for i in instructions_under(optimised(ir, backend)) if i.kind is NATIVE]


@pytest.fixture
def threads():
    before = _popxl_engine.thread_count()
    yield _popxl_engine.set_thread_count
    _popxl_engine.set_thread_count(before)


@pytest.mark.parametrize("seed", [9, 20, 60, 71])
def test_a_random_kernel_agrees_with_the_engine_and_the_reference(seed):
    kernels.check(seed, ["fuse"] if seed == 71 else [])


def test_a_random_loop_of_exchanges_and_maps_agrees_too():
    kernels.check(4, in_loop=True)


def test_no_index_reaches_a_neighbouring_row(ir):
    with popxl.in_sequence():
        expected = kernels.add_stray_indices()
    np.testing.assert_equal(kernels.outcome(ir, {}, backend=LlvmBackend()), expected)


def test_a_step_of_the_stencil_is_one_pass_on_any_number_of_threads(threads):
    ir, plate, result = tile_stencil.build(5, 9, 19, steps=5)
    (loop,) = (i for i in optimised(ir).body if i.callees)
    assert [i.kind for i in loop.callees[0].body] == [NATIVE] * 2, (
        "no exchange and no carried value is copied"
    )
    assert not loop.callees[0].body[0].attributes["loops"].arrays
    heat = expected = np.random.default_rng(0).random(plate.shape, np.float32)
    for _ in range(5):
        expected = sum(np.roll(expected, shift, axis) for axis in (0, 1) for shift in (1, -1)) / 4
    with popxl.Session(ir) as session:
        for count in (1, 3):
            threads(count)
            np.testing.assert_array_equal(session.run({plate: heat})[result], expected)


def test_a_forked_process_runs_its_parents_native_code():
    ir, plate, result = tile_stencil.build(5, 9, 19, steps=5)
    heat = np.random.default_rng(0).random(plate.shape, np.float32)
    with popxl.Session(ir) as session:
        expected = session.run({plate: heat})[result]
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # of forking beside threads
            if not (child := os.fork()):
                try:
                    os._exit(not np.array_equal(session.run({plate: heat})[result], expected))
                finally:
                    os._exit(2)
        assert os.waitpid(child, 0)[1] == 0


def test_a_while_loop_around_a_map_may_end_after_any_trip(ir):
    def step(left, rows):
        return left - 1, tiles.map(lambda own, near: own[::-1] * 2 + near, rows, tiles.exchange(rows, [1, 0]))

    start, source = np.arange(1200, dtype=np.int32).reshape(2, 600), popxl.h2d_stream((), popxl.int32)
    state = ops.host_load(source), tiles.put(popxl.variable(start), [0, 1])
    goes_on = ir.create_graph(lambda left: ops.greater(left, popxl.constant(0)), state[0])
    sink = store(ops.while_loop(goes_on, ir.create_graph(step, *state), *state)[1].tensor)
    assert len(natives(ir)) == 2
    with popxl.Session(ir) as session:
        for trips in range(5):
            np.testing.assert_array_equal(session.run({source: trips})[sink], start)
            start = start[:, ::-1] * 2 + start[::-1]


def test_ctrl_c_stops_a_kernel_that_never_ends_and_undoes_its_writes(ir):
    def spin(count, step):
        goes_on = ir.create_graph(lambda left: ops.not_equal(left, popxl.constant(0)), step)
        ops.while_loop(goes_on, ir.create_graph(lambda left: left + 2, step), step)
        return count + 1

    counts, source = popxl.variable(np.zeros(3, np.int32)), popxl.h2d_stream((3,), popxl.int32)
    with popxl.in_sequence():
        following = tiles.map(spin, tiles.put(counts, range(3)), tiles.put(ops.host_load(source), range(3)))
        ops.var_updates.copy_var_update_(counts, following.tensor)
    assert natives(ir)
    with popxl.Session(ir) as session:
        with ctrl_c():
            session.run({source: [-2, 1, 1]})
        session.run({source: [-2, -4, 0]})
    assert session.get_tensor_data(counts).tolist() == [1, 1, 1]


def test_without_llvm_or_with_the_switch_off_the_engine_gives_the_same_results_and_errors(ir, monkeypatch):
    table, source = (
        popxl.variable(np.arange(6, dtype=np.float32).reshape(2, 3)),
        popxl.h2d_stream((2,), popxl.int32),
    )
    rows, picks = tiles.put(table, [0, 1]), tiles.put(ops.host_load(source), [0, 1])
    sink, compiled = store(tiles.map(lambda row, i: ops.exp(row[i]), rows, picks).tensor), []
    emit = LlvmBackend.emit
    monkeypatch.setattr(LlvmBackend, "emit", lambda *given: compiled.append(None) or emit(*given))

    def outcome(**options):
        compiled.clear()
        with popxl.Session(ir, "ipu_model", options=popxl.CompilationOptions(**options)) as session:
            with pytest.raises(BadValueError, match="from 0 to 2, but got 3") as error:
                session.run({source: [0, 3]})
            return bool(compiled), session.run({source: [2, 1]})[sink].tolist(), str(error.value)

    found = []
    for has_llvm, disabled in ((True, ()), (True, ["jit"]), (False, ())):
        monkeypatch.setattr(llvm, "_has_llvm", lambda has_llvm=has_llvm: has_llvm)
        found.append(outcome(disabled=disabled))
    assert found == [(is_native, *found[0][1:]) for is_native in (True, False, False)]
    np.testing.assert_allclose(found[0][1], np.exp([2, 4]), rtol=1e-6)


def test_a_program_with_no_kernel_never_asks_for_llvm(ir, monkeypatch):
    monkeypatch.setattr(llvm, "_has_llvm", None)
    store(tiles.exchange(tiles.put(popxl.variable([1.0, 2.0]), [0, 1]), [1, 0]).tensor + 1)
    with popxl.Session(ir) as session:
        assert [array.tolist() for array in session.run().values()] == [[3, 2]]


def test_a_derived_back_end_supplies_only_its_own_instructions(ir):
    assert len(inspect.getsourcelines(counting_backend)[0]) < 100
    words, near_one = np.arange(38, dtype=np.uint8).reshape(2, 19) * 6, np.float32(1 + 2**-12)
    rows = tiles.put(popxl.variable(words), [3, 4])
    inside = store(tiles.map(lambda row: ops.sum(counting_backend.count_ones(row + 1)), rows).tensor)
    outside = store(counting_backend.fused_square_plus(popxl.variable([near_one] * 3), -1.0) * 2)
    backend = counting_backend.CountingBackend()
    assert "count_ones(add(" in str(natives(ir, backend)[0].attributes["loops"])
    with popxl.Session(ir, options=popxl.CompilationOptions(backend=backend)) as session:
        results = session.run()
    assert results[inside].tolist() == np.unpackbits(words + 1, axis=1).sum(1).tolist()
    assert results[outside].tolist() == [2 * (2**-11 + 2**-24)] * 3, (
        "a rounded square would lose the last term"
    )
    with pytest.raises(UnsupportedOpError, match="fused_square_plus"):
        popxl.Session(ir, options=popxl.CompilationOptions(backend=CpuBackend()))
    with pytest.raises(TypeError, match=r"must be elementwise ops .* \['matmul'\]"):
        type("Wrong", (LlvmBackend,), {"instructions": {ops.matmul.kind}})()


@pytest.mark.parametrize(
    ("offset", "count", "guarded", "fault"),
    [(0, 4, 1, None), (1, 4, 1, "from 1 to 7"), (-1, 2, 1, "from -1 to 1"), (0, 4, 2, "from 0 to 7")],
)
def test_a_kernel_is_refused_unless_every_index_is_in_range(offset, count, guarded, fault):
    y, k, i = (
        nodes.Array("y", popxl.float32, 7, "output"),
        nodes.Scalar("k", popxl.int32),
        nodes.Counter("i", count),
    )
    element = nodes.Load(y, nodes.Index(offset, ((i, 2), (nodes.Guarded(k, guarded), 1))))
    loop = nodes.For(i, [nodes.Assign(element, nodes.Number(math.pi, popxl.float32))])
    kernel = nodes.Kernel("fill", [y], [], [k], [loop])
    if fault is None:
        return verify_kernel(kernel)
    with pytest.raises(InternalError, match=rf"may reach {fault} in y, which has 7 elements:\nkernel @fill"):
        verify_kernel(kernel)


def test_the_engine_checks_a_native_kernel_and_keeps_its_code_alive():
    def executor(**changes):
        plan = _popxl_engine.Plan(1)
        rows = plan.add_slot(8, 4, writable=True, external=True), 0, "int32", (2,), (1,)
        plan.begin_function([])
        attributes = {"code": number, "rows": 2, "rows_per_task": 1, "scratch_bytes": 0}
        plan.kernel("native", [rows], [rows], attributes | changes, None)
        return _popxl_engine.Executor(plan)

    owner = CpuBackend()
    code, alive = _popxl_engine.NativeCode(64, owner), weakref.ref(owner)
    number = code.number
    for changes in (
        {"rows": 3},
        {"sources0": [0, 2]},
        {"sources0": [-1, 0]},
        {"rows_per_task": 0},
        {"code": -1},
    ):
        with pytest.raises(ValueError, match="native: "):
            executor(**changes)
    kept = executor(sources0=[1, 1])
    del owner, code
    assert alive()
    del kept
    assert not alive()
    with pytest.raises(ValueError, match="no living code"):
        executor()
    with pytest.raises(ValueError, match="no such loop"):
        _popxl_engine.step_loop("exp", "int32", "int32")
