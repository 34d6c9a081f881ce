import functools

import torch

from popxl import ops
from popxl.errors import DTypeError, ShapeError
from popxl.ops import var_updates
from tests.ops.table import (
    INTEGERS,
    NO_GRADIENT,
    OTHER_DTYPES,
    UNCHECKED,
    Case,
    Input,
    Reject,
    any_bits,
    given,
    on_arrays,
    positive,
)

SHAPE = (3, 67)
FACTOR = given(0.375, "float32")
NO_BROADCAST = Reject(ShapeError, [SHAPE, (67,)])
NOT_FINITE = given([torch.nan, torch.inf, 1])
ACCUMULATORS = [
    (var_updates.accumulate_, "f", lambda t, x, f: t + f * x),
    (var_updates.accumulate_square_, "f", lambda t, x, f: t + f * x * x),
    (var_updates.accumulate_mean_, "step", lambda t, x, step: (step * t + x) / (step + 1)),
    (var_updates.accumulate_moving_average_, "f", lambda t, x, f: f * t + (1 - f) * x),
    (var_updates.accumulate_moving_average_square_, "f", lambda t, x, f: f * t + (1 - f) * x * x),
]


def update(op, *fields, **named):
    return Case(op, *fields, in_place=op, **named)


def accumulators():
    for op, factor, formula in ACCUMULATORS:
        with_number = functools.partial(formula, **{factor: 0.75})
        row = functools.partial(update, op, with_number, kwargs={factor: 0.75})
        rejects = [NO_BROADCAST, Reject(TypeError, **{factor: "1"}), Reject(DTypeError, dtype="bool")]
        yield row(
            [SHAPE, Input(SHAPE, dtype="float16")], name="half_operand", also=["float64"], rejects=rejects
        )
        yield row([(), Input((), dtype="int32")], name="integer_operand")
        yield update(
            op,
            formula,
            [SHAPE, Input(SHAPE, dtype="float32"), FACTOR],
            name="tensor_factor",
            rejects=[Reject(ShapeError, [SHAPE, SHAPE, (2,)])],
        )
        yield update(
            op, functools.partial(formula, **{factor: 0}), [(5,), (5,)], {factor: 0.0}, name="zero_factor"
        )


def adam_direction(m, v, weight=None, step=None, decay=0, beta1=0.875, beta2=0.75, epsilon=1e-7):
    if step is not None:
        m, v = m / (1 - beta1 ** (step.double() + 1)), v / (1 - beta2 ** (step.double() + 1))
    return m / (v.sqrt() + epsilon) + (0 if weight is None else decay * weight)


def adamax_direction(m, v, weight, step, decay=0, beta1=0.9, epsilon=1e-7):
    return m / (1 - beta1 ** (step.double() + 1)) / (v + epsilon) + decay * weight


def stepping(op, direction, name, inputs, arguments, results):
    """A row that checks the time step, which is the fourth input, along with the direction."""
    return Case(
        op,
        lambda *ts: (direction(*ts), ts[3] + 1),
        inputs,
        arguments,
        name=name,
        results=results,
        gradient=NO_GRADIENT,
        call=lambda op, *ts, **kwargs: (op(*ts, **kwargs), ts[3]),
    )


MOMENTS = [SHAPE, Input(SHAPE, positive, "float32")]
HALF_WEIGHT = Input(SHAPE, dtype="float16")
BETAS = {"beta1": 0.875, "beta2": 0.75}
TENSOR_FACTORS = [given(value, "float32") for value in (0.125, 0.5, 0.25, 0.01)]


def updaters():
    for op in (var_updates.adam_updater, var_updates.lamb_updater):
        yield Case(
            op,
            adam_direction,
            MOMENTS,
            name="no_time_step",
            rejects=[
                Reject(ValueError, weight_decay=0.1),
                Reject(ValueError, [*MOMENTS, SHAPE, ()], beta1=0.9),
                Reject(ShapeError, [*MOMENTS, SHAPE, (2,)], **BETAS),
                Reject(ShapeError, [*MOMENTS, (2,)], weight_decay=0.1),
                Reject(TypeError, time_step=1, **BETAS),
                Reject(TypeError, epsilon=None),
                NO_BROADCAST,
            ],
        )
        row = functools.partial(stepping, op)
        yield row(
            adam_direction,
            "weight_ignored",
            [*MOMENTS, HALF_WEIGHT, given(0, "uint32")],
            {"weight_decay": 0.0, **BETAS},
            [None, "uint32"],
        )
        yield row(
            functools.partial(adam_direction, decay=0.125),
            "decay",
            [*MOMENTS, HALF_WEIGHT, given([2.0])],
            {"weight_decay": 0.125, **BETAS},
            ["float16", None],
        )
        yield row(adam_direction, "tensor_factors", [*MOMENTS, SHAPE, given(4.0), *TENSOR_FACTORS], {}, None)


def trust_ratio(name, r1, r2, ratio, **arguments):
    rate = arguments.get("learning_rate", 1)
    inputs = [SHAPE, Input(SHAPE, dtype="float32"), given(r1, "float32"), given(r2, "float32")]
    return update(
        var_updates.adam_var_update, lambda t, x, *_: t - rate * ratio * x, inputs, arguments, name=name
    )


def scaled_add(name, oracle, inputs, arguments=(), **fields):
    return Case(
        ops.scaled_add, oracle, inputs, dict(arguments), name=name, in_place=ops.scaled_add_, **fields
    )


CASES = [
    *accumulators(),
    *updaters(),
    update(
        var_updates.accumulate_,
        torch.add,
        [SHAPE, SHAPE],
        name="exact",
        data=any_bits,
        dtypes=["int32"],
        also=INTEGERS,
    ),
    update(
        var_updates.accumulate_square_,
        lambda t, x: t + x * x,
        [SHAPE, SHAPE],
        name="exact",
        data=any_bits,
        dtypes=["int32"],
    ),
    update(
        var_updates.accumulate_,
        lambda t, x: t + 3 * x,
        [(5,), (5,)],
        {"f": 3},
        name="integer_factor",
        dtypes=["int32"],
    ),
    # Rounding the float32 operand first would give a tie, which rounds down.
    update(
        var_updates.accumulate_,
        torch.add,
        [given([1.0]), given([2.0**-11 + 2.0**-23], "float32")],
        name="rounds_once",
        exact=True,
    ),
    update(
        var_updates.accumulate_square_,
        lambda t, x: t + x * x / 1024,
        [given([0.0]), given([4096.0])],
        {"f": 1 / 1024},
        name="square_beyond_half",
        exact=True,
    ),
    update(
        var_updates.accumulate_mean_,
        lambda t, x, step: (3 * t + x) / 4,
        [(), (), given([3], "uint32")],
        name="integer_step",
    ),
    update(var_updates.accumulator_scale_, lambda t: t * 0.75, [SHAPE], {"f": 0.75}),
    update(
        var_updates.accumulator_scale_,
        torch.clone,
        [(5,)],
        {"f": 1},
        name="one",
        data=any_bits,
        dtypes=["int32"],
    ),
    update(
        var_updates.accumulator_scale_, torch.zeros_like, [NOT_FINITE], {"f": 0.0}, name="number_zero_clears"
    ),
    update(
        var_updates.accumulator_scale_,
        torch.mul,
        [NOT_FINITE, given(0.0, "float32")],
        name="tensor_zero_multiplies",
    ),
    update(var_updates.accumulator_zero_, torch.zeros_like, [SHAPE], data=any_bits, also=["int32", "bool"]),
    update(
        var_updates.copy_var_update_,
        lambda t, x: x,
        [SHAPE, SHAPE],
        also=OTHER_DTYPES,
        exact=True,
        rejects=[NO_BROADCAST, Reject(DTypeError, [(3,), Input((3,), dtype="float16")])],
    ),
    update(
        var_updates.copy_var_update_,
        on_arrays(lambda t: t.T),
        [(19, 19)],
        call=lambda op, t: op(t, t.T_),
        name="overlap",
    ),
    stepping(
        var_updates.adamax_updater,
        adamax_direction,
        "default",
        [*MOMENTS, SHAPE, given(0, "int32")],
        {},
        [None, "int32"],
    ),
    stepping(
        var_updates.adamax_updater,
        adamax_direction,
        "tensor_factors",
        [*MOMENTS, SHAPE, given(4.0), *TENSOR_FACTORS[:3]],
        {},
        None,
    ),
    Case(
        var_updates.adamax_updater,
        adamax_direction,
        [*MOMENTS, SHAPE, given(1.0)],
        gradient=UNCHECKED,
        rejects=[Reject(ValueError, MOMENTS), Reject(ValueError, beta1=None)],
    ),
    trust_ratio("defaults", 9, 4, 1.5),
    trust_ratio("capped", 9, 4, 1, learning_rate=0.25, max_weight_norm=2.0),
    trust_ratio("below_the_cap", 9, 4, 1.5, learning_rate=0.25, max_weight_norm=10.0),
    trust_ratio("zero_weight", 0, 4, 1),
    trust_ratio("zero_update", 9, 0, 1),
    trust_ratio("zero_cap", 9, 4, 1, max_weight_norm=0),
    update(
        var_updates.adam_var_update,
        lambda t, x, r1, r2, rate, cap: t - rate * cap / r2.sqrt() * x,
        [SHAPE, SHAPE, given(9.0), given([4.0]), FACTOR, given(2.5)],
        name="tensor_factors",
        rejects=[Reject(ShapeError, [SHAPE, (2,), (), ()]), Reject(ShapeError, [SHAPE, SHAPE, (2,), ()])],
    ),
    scaled_add(
        "defaults", torch.add, [SHAPE, SHAPE], exact=True, also=INTEGERS, saves=0, rejects=[NO_BROADCAST]
    ),
    scaled_add(
        "numbers",
        lambda x, y: 0.5 * x - 3 * y,
        [SHAPE, Input(SHAPE, dtype="float32")],
        {"a": 0.5, "b": -3},
        saves=0,
    ),
    scaled_add("tensor_and_number", lambda x, y, a: a * x + 2 * y, [(5,), (5,), FACTOR], {"b": 2.0}),
    scaled_add(
        "number_and_tensor",
        lambda x, y, b: 2 * x + b * y,
        [(5,), (5,), FACTOR],
        call=lambda op, x, y, b: op(x, y, 2.0, b),
    ),
    scaled_add("tensors", lambda x, y, a, b: a * x + b * y, [(5,), (5,), (1,), FACTOR]),
]
