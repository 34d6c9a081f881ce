"""Memory over time, and the fit check."""

import warnings

import numpy as np
import pytest

import popart
import popxl
from popxl import ops
from popxl.model import fit
from tests.building import refused, store
from tests.model.programs import MIB, estimate, keep, load, program, weight

SMALL = popxl.Chip(name="small", tiles=16, tile_bytes=MIB // 16)
ONE_MIB = MIB // 2  # elements of float16


def tensor_bytes(ipu):
    return sum(t.nbytes for t in ipu.live_at_peak if t.kind in ("variable", "temporary"))


def test_temporaries_share_room_over_time():
    def one_by_one():
        for _ in range(6):
            store(ops.exp(load(ONE_MIB)))

    def all_at_once():
        for t in [load(ONE_MIB) for _ in range(6)]:
            store(t)

    assert tensor_bytes(estimate(one_by_one).ipus[0]) == MIB
    (ipu,) = estimate(all_at_once).ipus
    assert tensor_bytes(ipu) == 6 * MIB
    held = [(sample.nbytes - ipu.always_live_bytes) // MIB for sample in ipu.memory]
    assert held == [1, 2, 3, 4, 5, 6, 6, 5, 4, 3, 2, 1]
    assert ipu.peak_bytes / 1472 <= ipu.max_tile_bytes < 1.05 * ipu.peak_bytes / 1472


def test_variables_live_on_the_ipu_that_uses_them_even_through_calls():
    def build():
        with popxl.ipu(2):
            graph = popxl.gir().create_graph(lambda t: t.T * 2, popxl.TensorSpec((1024, 512), popxl.float16))
        keep(*ops.call(graph, weight(1024, 512, name="far")))

    ipus = estimate(build).ipus
    assert [tensor_bytes(ipu) for ipu in ipus] == [0, 0, 2 * MIB]
    assert ("far", "float16[1024, 512]") in [(t.name, t.spec) for t in ipus[2].live_at_peak]


def test_saved_activations_drain_as_gradients_build_up():
    def build():
        ts = [load(ONE_MIB) for _ in range(8)]
        graph = popxl.gir().create_graph(lambda xs: [ops.cumsum(x, 0) for x in xs], ts)
        for t in ops.call(graph, ts):
            store(t)

    assert tensor_bytes(estimate(build).ipus[0]) == 9 * MIB


def test_remote_buffers_and_other_replicas_shards_take_no_room():
    def phased():
        buffer = popxl.remote_buffer((ONE_MIB,), popxl.float16, entries=50)
        for entry in range(50):
            ops.remote_store(buffer, entry, ops.relu(ops.remote_load(buffer, entry)))

    def sharded():
        store(popxl.replica_sharded_variable(np.zeros(4 * ONE_MIB), popxl.float16)[1])

    assert tensor_bytes(estimate(phased).ipus[0]) == MIB
    assert tensor_bytes(estimate(sharded, replicas=4).ipus[0]) == MIB


@pytest.mark.parametrize("looped", [False, True])
def test_loaded_code_is_live_only_from_its_load_to_its_call(looped):
    def square(x: popxl.TensorByRef):
        ops.add_(x, x @ x @ x)

    def build(loaded):
        def phases(x: popxl.TensorByRef):
            for graph in graphs:
                if loaded:
                    ops.remote_code_load(graph, "executable")
                ops.call(graph, x)

        x = weight(512, 512)
        graphs = [popxl.gir().create_graph(square, x) for _ in range(4)]
        ops.repeat(popxl.gir().create_graph(phases, x), 3, x) if looped else phases(x)

    (resident,), (loaded,) = (estimate(lambda loaded=loaded: build(loaded)).ipus for loaded in (False, True))
    assert loaded.code_bytes < 0.01 * resident.code_bytes
    one = estimate(lambda: square(weight(512, 512))).ipus[0].code_bytes
    assert resident.peak_bytes - loaded.peak_bytes == pytest.approx(resident.code_bytes - one, rel=0.01)
    assert 1.5 * one < resident.code_bytes < 3 * one  # four graphs share their kernels
    assert loaded.remote_cycles > resident.remote_cycles == 0


def test_io_tiles_have_only_their_own_memory():
    def build():
        with popxl.io_tiles():
            store(load(30 * ONE_MIB))

    assert estimate(build, numIOTiles=64).fits
    profile = estimate(build, numIOTiles=32)
    assert not profile.fits and "IPU 0 (IO tiles) is out of memory" in profile.findings[0].message


def too_big():
    with popxl.ipu(1):
        store(ops.sum(weight(1024, ONE_MIB, name="embedding")))


def test_a_program_that_certainly_cannot_fit_is_refused_with_the_reason():
    with refused(popxl.OutOfMemoryError, r"IPU 1 is out of memory by 1\d\d\.\d MiB.* take 1.0 GiB") as caught:
        popxl.Session(program(too_big), "ipu_model")
    assert isinstance(caught.value, popart.OutOfMemoryException)
    assert "embedding: float16[1024, 524288] (weights, made at " in str(caught.value)
    assert "remote buffers" in str(caught.value)
    assert not estimate(too_big).fits


def test_an_oversized_program_still_runs_where_it_is_allowed_to():
    def build():
        store(ops.sum(popxl.variable(np.ones(ONE_MIB, np.float32))))

    ir = program(build)
    with pytest.raises(popxl.OutOfMemoryError):
        popxl.Session(ir, "ipu_model", chip=SMALL)
    with pytest.warns(RuntimeWarning) as caught:
        sessions = [popxl.Session(ir, "ipu_hw", chip=SMALL)]
    assert "out of memory" in str(caught[-1].message) and caught[-1].filename == __file__
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        sessions.append(popxl.Session(ir, "ipu_model", chip=SMALL, check_memory=False))
        sessions.append(popxl.Session(ir, "cpu", chip=SMALL))
    for session in sessions:
        with session:
            assert list(session.run().values()) == [ONE_MIB]


def test_a_name_cannot_control_the_terminal_through_the_error():
    ir = program(lambda: store(ops.sum(popxl.variable(np.ones(ONE_MIB, np.float32), name="w\x1b[2J"))))
    with pytest.raises(popxl.OutOfMemoryError, match=r"w\\x1b\[2J"):
        popxl.Session(ir, "ipu_model", chip=SMALL)


def test_tensors_that_a_scheduler_could_keep_apart_only_warn():
    def build(ordered):
        with popxl.in_sequence(ordered):
            for t in [load(ONE_MIB // 2) for _ in range(3)]:
                store(t)

    with pytest.raises(popxl.OutOfMemoryError, match="smaller micro-batch"):
        popxl.Session(program(lambda: build(True)), "ipu_model", chip=SMALL)
    with pytest.warns(RuntimeWarning, match="probably does not fit"):
        popxl.Session(program(lambda: build(False)), "ipu_model", chip=SMALL)


def test_activations_that_a_later_op_needs_are_certain_in_any_order():
    def build():
        with popxl.in_sequence(False):
            saved = [load(ONE_MIB // 4)]
            for _ in range(5):
                saved.append(ops.exp(saved[-1]))
            total = saved.pop()
            while saved:
                total = total * saved.pop()
            store(total)

    with pytest.raises(popxl.OutOfMemoryError):
        popxl.Session(program(build), "ipu_model", chip=SMALL)


def test_scratch_memory_makes_an_overflow_only_probable():
    def build(proportion):
        store(ops.matmul(weight(320, 320), weight(320, 320), proportion))

    with pytest.warns(RuntimeWarning, match="(?s)scratch of matmul.*available_memory_proportion"):
        popxl.Session(program(lambda: build(0.9)), "ipu_model", chip=SMALL)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        popxl.Session(program(lambda: build(0.03)), "ipu_model", chip=SMALL)


def test_a_session_that_obviously_fits_plans_nothing(monkeypatch):
    def deep():
        x = load(1024, 1024)
        for _ in range(30):
            x = ops.cumsum(ops.cumsum(x, 0), 1) @ x
        store(x)

    monkeypatch.setattr(fit, "Layout", None)
    popxl.Session(program(deep), "ipu_model", chip=popxl.Chip(tiles=128))
    with pytest.raises(TypeError, match="not callable"):
        popxl.Session(program(too_big), "ipu_model")
