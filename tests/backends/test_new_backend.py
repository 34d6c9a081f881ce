import inspect

import numpy as np
import pytest

import popxl
from popxl import ops
from popxl.errors import UnsupportedOpError
from popxl.examples import digits
from tests.backends import tiny_backend
from tests.building import store
from tests.examples.test_digits import unpipelined_losses_and_weights

OPTIONS = popxl.CompilationOptions(backend=tiny_backend.TinyBackend())


def test_it_takes_under_100_lines():
    assert len(inspect.getsourcelines(tiny_backend)[0]) < 100


def test_it_trains_the_demo_model_as_pytorch_does():
    rng, size = np.random.default_rng(1), digits.MICRO_BATCH * digits.MICRO_BATCHES
    batches = [(rng.random((size, 64), np.float32), rng.integers(10, size=size, dtype=np.int32))] * 2
    initial = digits.initial_weights(rng)
    trainer = digits.Trainer(initial)
    used = {op.kind for graph in trainer.ir.graphs for op in graph.ops}
    assert used >= {"gelu", "softmax", "adam_updater", "ipu_copy"}, "ops that it declines"
    with popxl.Session(trainer.ir, options=OPTIONS) as session:
        losses = [trainer.step(session, *batch) for batch in batches]
    expected_losses, expected_weights = unpipelined_losses_and_weights(initial, batches)
    np.testing.assert_allclose(losses, expected_losses, rtol=1e-5)
    for variable, expected in zip(trainer.weights, expected_weights, strict=True):
        np.testing.assert_allclose(session.get_tensor_data(variable), expected, atol=5e-5)


def session_of(function, stored=True):
    ir = popxl.Ir()
    with ir.main_graph:
        result = function(popxl.variable(np.ones(3, np.float32)))
        if stored:
            store(result)
    return popxl.Session(ir, options=OPTIONS)


def test_a_declined_primitive_is_refused_with_its_line_and_the_reason():
    with pytest.raises(UnsupportedOpError, match=r"the sin at .*test_new_backend.py:\d+.*no such kernel"):
        session_of(ops.sin)
    with pytest.raises(
        UnsupportedOpError, match=r"no float16\n  t: \S+, float32\[.*\], made at test_new_backend.py"
    ):
        session_of(lambda t: ops.cast(t, popxl.float16))


def test_a_declined_op_that_is_pruned_does_no_harm():
    with session_of(ops.sin, stored=False) as session:
        assert session.run() == {}
