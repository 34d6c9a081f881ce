"""Whole programs give on "ipu_hw" what they give on the CPU engine."""

import numpy as np
import pytest

import popxl
from examples import sharded_optimiser
from popxl import ops
from popxl.backends import PoplarBackend
from popxl.examples import digits
from tests.backends.poplar.conftest import ON_IPUS
from tests.ops.programs import build
from tests.property.builder import Built
from tests.property.compare import Case

pytestmark = pytest.mark.usefixtures("sdk")

CLOSE = {"rtol": 1e-3, "atol": 1e-3} if ON_IPUS else {"rtol": 1e-5, "atol": 2e-5}


def test_the_pipelined_demo_trains_alike():
    rng = np.random.default_rng(0)
    start = digits.initial_weights(rng)
    images, labels = rng.random((2, 128, 64), np.float32), rng.integers(0, 10, (2, 128), np.int32)

    def train(device):
        trainer = digits.Trainer([weight.copy() for weight in start])
        with popxl.Session(trainer.ir, device) as session:
            losses = [trainer.step(session, *batch) for batch in zip(images, labels, strict=True)]
        return losses, [session.get_tensor_data(weight) for weight in trainer.weights]

    (losses, weights), (expected_losses, expected_weights) = train("ipu_hw"), train("cpu")
    np.testing.assert_allclose(losses, expected_losses, **CLOSE)
    for weight, expected, first in zip(weights, expected_weights, start, strict=True):
        # Adam divides by the gradient's size, so the rounding of one that is nearly 0 moves a weight far.
        assert np.mean(np.isclose(weight, expected, **CLOSE)) > 0.999
        assert np.abs(weight - first).max() > digits.LEARNING_RATE


def test_replicas_with_sharded_remote_optimiser_state_train_alike(monkeypatch):
    rng = np.random.default_rng(0)
    points, labels = rng.normal(size=(5, 8, 3)).astype(np.float32), rng.integers(0, 5, (5, 8), np.int32)
    shapes = [(3, 7), (7, 5)]  # their shards need padding
    start = [rng.normal(0, 0.3, shape).astype(np.float32) for shape in shapes]
    session_on, results = popxl.Session, []
    for device in ("ipu_hw", "cpu"):
        monkeypatch.setattr(popxl, "Session", lambda ir, _, device=device: session_on(ir, device))
        losses, weights, moments = sharded_optimiser.train([w.copy() for w in start], points, labels)
        results.append([losses, *weights, *moments])
    for found, expected in zip(*results, strict=True):
        assert np.any(expected)
        np.testing.assert_allclose(found, expected, **CLOSE)


def test_io_tiles_and_several_ipus_exchange_alike():
    ir = popxl.Ir(replication=2)
    ir.options.numIOTiles, ir.num_host_transfers = 32, 3
    table = np.arange(12, dtype=np.float32).reshape(4, 3)

    def step(total: popxl.TensorByRef):
        with popxl.io_tiles():
            x, row = ops.host_load(source), ops.host_load(rows)
            ops.remote_store(buffer, row, x)
            first = ops.remote_load(buffer, 0)
        here = ops.io_tile_copy(x) @ popxl.constant(table)
        with popxl.ipu(2):
            far = ops.io_tile_copy(ops.ipu_copy(first, 2)) @ popxl.constant(table)
        on_both = ops.collectives.all_reduce([here, far])
        with popxl.ipu(2):
            total += ops.collectives.replicated_all_reduce(on_both[1])
        with popxl.io_tiles():
            ops.host_store(sink, ops.io_tile_copy(on_both[0]))

    with ir.main_graph, popxl.in_sequence():
        source, rows = popxl.h2d_stream((2, 4), popxl.float32), popxl.h2d_stream((), popxl.int32)
        sink, buffer = popxl.d2h_stream((2, 3), popxl.float32), popxl.remote_buffer((2, 4), popxl.float32, 2)
        total = popxl.variable(np.zeros((2, 3), np.float32))
        ops.repeat(ir.create_graph(step, total), 3, total)
    feeds = {source: np.arange(48, dtype=np.float32).reshape(3, 2, 2, 4), rows: [[1, 0], [0, 1], [1, 0]]}
    results = []
    for device in ("ipu_hw", "cpu"):
        with popxl.Session(ir, device) as session:
            session.write_variable_data(total, np.ones((2, 3), np.float32))
            results.append([session.run(feeds)[sink], session.get_tensor_data(total).copy()])
    for found, expected in zip(*results, strict=True):
        np.testing.assert_array_equal(found, expected)


def test_fusion_keeps_what_each_op_saw():
    def bump(t: popxl.TensorByRef):
        t += 100

    def hazards(x, y, z):
        before_a_write = x * 2
        x += 1
        before_a_call = y * 2
        ops.call(popxl.gir().create_graph(bump, y), y)
        seen = [before_a_write + x, before_a_call + y]
        ops.var_updates.copy_var_update_(z, (z * 2).transpose_() + 1)  # once fused, it reads what it writes
        return [*seen, z, ops.negate(ops.negate(x))]

    a = np.arange(9, dtype=np.float32).reshape(3, 3)
    ir, feeds, outputs = build(hazards, [a] * 3)
    with popxl.Session(ir, "ipu_hw") as session:
        found = session.run(feeds)
    for stream, expected in zip(outputs, [3 * a + 1, 3 * a + 100, 2 * a.T + 1, a + 1], strict=True):
        np.testing.assert_array_equal(found[stream], expected)


def suits_ipus(case):
    return case.program.dtype in ("float16", "float32", "int32") and case.program.replicas in (1, 2, 4)


@pytest.mark.parametrize("first_seed", range(0, 400, 100))
def test_a_random_program_of_views_writes_and_control_flow_agrees_with_numpy(first_seed):
    case = next(filter(suits_ipus, map(Case, range(first_seed, first_seed + 100))))
    built = Built(case.program)
    with popxl.Session(built.ir, "ipu_hw") as session:
        for run in case.runs:
            case.check_run(built, session, run)


@pytest.mark.slow
def test_a_replicated_poptorch_model_trains_alike(monkeypatch):
    torch, poptorch = pytest.importorskip("torch"), pytest.importorskip("poptorch")

    class Model(torch.nn.Linear):
        def forward(self, x, labels):
            return torch.nn.functional.cross_entropy(torch.tanh(super().forward(x)), labels)

    def train():
        torch.manual_seed(0)
        options = poptorch.Options().replicationFactor(2).deviceIterations(4)
        options.outputMode(poptorch.OutputMode.EveryN, 2)  # a stream under a branch
        model, batch = Model(5, 3), (torch.randn(16, 5), torch.randint(3, (16,)))
        trainer = poptorch.trainingModel(model, options, poptorch.optim.SGD(model.parameters(), 0.1, 0.9))
        losses = [trainer(*batch) for _ in range(2)]
        trainer.destroy()
        return torch.cat(losses), model.weight.detach()

    loaded, load = [], PoplarBackend.load
    monkeypatch.setattr(PoplarBackend, "load", lambda *given: loaded.append(None) or load(*given))
    found = train()
    monkeypatch.setenv("POPXL_OFFLINE_DEVICE", "cpu")
    torch.testing.assert_close(found, train(), **CLOSE)
    assert len(loaded) == 1
