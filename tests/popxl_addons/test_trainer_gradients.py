"""Which gradients a step adds up, and what it returns of them, against NumPy."""

from functools import partial

import numpy as np
import pytest

import popxl
from popxl import editing, ops
from popxl.errors import CoreError
from popxl_addons import optimizers
from popxl_addons.trainer import Location, Locations, MicroBatch, Output, Step, StepPlan, StepSession

assert_close = partial(np.testing.assert_allclose, rtol=1e-5, atol=1e-5)
SGD = partial(optimizers.SGD, lr=0.1, momentum=0.5)
FAR = Location(off_chip=True, sharded=True)


def data(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def linear(replicas=1, stride=1, retrieval_mode="one_per_group"):
    """The loss is `sum(x * a * c + x * x * b)` with c = 2, over two IPUs. Each of `stride` groups has its own a."""
    ir, c = popxl.Ir(replicas), np.full(3, 2, np.float32)
    with ir.main_graph:
        grouping = ir.replica_grouping(stride) if stride > 1 else None
        start = data(stride, 3) if grouping else data(3)
        variables = {
            "a": popxl.variable(start, replica_grouping=grouping, retrieval_mode=retrieval_mode),
            "b": popxl.variable(data(3)),
        }
    with ir.create_empty_graph("linear") as graph, editing.unchecked_placement():
        x, a, b = (popxl.graph_input((3,), popxl.float32, name) for name in "xab")
        factor = popxl.constant(c)
        first = x * a * factor
        with popxl.ipu(1):
            graph.add_outputs([ops.sum(first + x * x * b), factor])
    return MicroBatch.from_graph(graph, variables, ["loss", "c"])


@pytest.mark.parametrize(
    ("settings", "divisor", "mode"),
    [
        ({}, 2, "all_replicas"),
        (
            {"mean_over": "all", "locations": Locations(weights=FAR, optimizer_state=FAR, accumulators=FAR)},
            4,
            "one_per_group",
        ),
    ],
)
def test_each_group_of_replicas_trains_its_own_weight(settings, divisor, mode):
    sgd = partial(SGD, hooks=[optimizers.clip_global_norm(0.5)])
    step = Step(
        linear(4, 2, mode), StepPlan(loss="loss", optimizer=sgd, accumulation=3, outputs=[], **settings)
    )
    x = data(3, 4, 3)
    of_a, of_b = 2 * x.mean(0).reshape(2, 2, 3).sum(0) / divisor, (x * x).mean((0, 1))
    clipped = 0.5 / np.sqrt((of_a**2).sum() + (of_b**2).sum())
    assert clipped < 1
    with StepSession(step) as session:
        session(x)
        expected = data(2, 3) - 0.1 * clipped * of_a
        assert_close(
            session.weights()["a"], np.tile(expected, (2, 1)) if mode == "all_replicas" else expected
        )
        assert_close(session.weights()["b"], data(3) - 0.1 * clipped * of_b)
        assert_close(session.get_tensor_data(step.optimizer.state["params.a.velocity"]), clipped * of_a)


@pytest.mark.parametrize(
    ("count", "settings"),
    [
        (1, {}),
        (3, {"pipelined": True, "reduction": "running_mean"}),
        (2, {"locations": Locations(weights=FAR, optimizer_state=FAR, accumulators=FAR)}),
    ],
)
def test_accumulators_updated_values_and_a_constants_gradient_as_outputs(count, settings):
    outputs = {
        "a": "all",
        "so_far": Output(gradient_of="a", accumulated=True),
        "updated": Output(value_of="a", after_update=True),
        "b": Output("final", after_update=True),
        "velocity": Output("final", state_of=("a", "velocity"), after_update=True),
        "of_c": Output(gradient_of="c"),
    }
    plan = StepPlan(
        loss="loss",
        optimizer=SGD,
        device_iterations=2,
        accumulation=count,
        replicas=2,
        outputs=outputs,
        **settings,
    )
    x = data(2, count, 2, 3)
    with StepSession(Step(linear(), plan)) as session:
        found = session(x)
        assert_close(found["b"], np.tile(session.weights()["b"], (2, 1)))
    first, second = 2 * x.mean((1, 2))
    a = data(3) - 0.1 * np.cumsum([0 * first, first, 0.5 * first + second], 0)[:, None, None]
    expected = {"a": a[:2], "updated": a[1:], "so_far": 2 * x.cumsum(1), "of_c": x * a[:2]}
    for name, value in expected.items():
        assert_close(found[name], np.broadcast_to(value, x.shape).squeeze(), err_msg=name)
    assert_close(found["velocity"][1], 0.5 * first + second)


@pytest.mark.parametrize(
    ("message", "settings"),
    [
        ("'loss' is not a weight", {"outputs": {"loss": Output(after_update=True)}}),
        (
            "only these weights are trained: a, b",
            {"outputs": {"g": Output(gradient_of="x", accumulated=True)}},
        ),
        ("has 4 replicas, but a is grouped over 2", {"replicas": 4}),
    ],
)
def test_refusals(message, settings):
    with pytest.raises(CoreError, match=message):
        Step(linear(2, 2), StepPlan(loss="loss", optimizer=SGD, **settings))
