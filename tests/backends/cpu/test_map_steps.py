"""The engine says which elementwise ops it runs, and on which dtypes."""

from __future__ import annotations

import _popxl_engine
import numpy as np
import pytest

import popxl
from popxl import Tensor, ops
from popxl.backends.cpu.map_steps import STEPS
from popxl.ops.define import Result, op
from tests.building import values
from tests.compiler.programs import DATA, built, kinds, optimised, run, store


def test_every_step_of_the_engine_has_an_op():
    assert set(STEPS.values()) == set(_popxl_engine.map_steps())


@pytest.mark.parametrize("name", ["log1p", "expm1"])
def test_a_composite_that_the_engine_has_is_one_step(name):
    tiny = np.array([1e-30, -1e-8, 1e-3, 0.75], np.float32)
    ir = built(lambda x: store(getattr(ops, name)(popxl.variable(tiny))))
    (main,) = optimised(ir)
    assert [step for step, _, _ in main.body[0].attributes["program"].steps] == [name]
    np.testing.assert_allclose(run(ir)[0], getattr(np, name)(tiny), rtol=1e-6)


def test_a_dtype_that_the_step_lacks_is_expanded(ir):
    z = np.array([0.5 + 2j, -0.25j], np.complex64)
    np.testing.assert_allclose(*values(ops.log1p(popxl.variable(z))), np.log1p(z), rtol=1e-5)


def test_a_users_op_is_not_taken_for_the_built_in_one_of_its_name():
    @op(elementwise=True)
    def exp(t: Tensor) -> Result:
        return Result(t.spec)

    exp.expansion(lambda t: t + t)
    ir = built(lambda x: store(exp(x)))
    assert kinds(ir) == [["add", "host_store"]]
    np.testing.assert_array_equal(run(ir)[0], 2 * DATA)
