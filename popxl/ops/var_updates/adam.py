"""The steps of Adam, LAMB and AdaMax."""

from __future__ import annotations

from typing import Any

from popxl import ops
from popxl._base.hints import not_a_tensor
from popxl._ir import Tensor
from popxl.ops.composite import scalar
from popxl.ops.define import Result, op, variant
from popxl.ops.scale_factors import Factor, check_factor, check_update, in_update_dtype, scaled
from popxl.ops.var_updates.accumulators import UPDATE, store

_UPDATER: dict[str, Any] = {"writes": "time_step", "hidden_write": True}


def _updater(
    m: Tensor,
    v: Tensor,
    weight: Tensor | None,
    time_step: Tensor | None,
    weight_decay: Factor | None,
    epsilon: Factor,
    **betas: Factor | None,
) -> Result:
    for name, t in (("weight", weight), ("time_step", time_step)):
        if t is not None and not isinstance(t, Tensor):
            raise not_a_tensor(f"`{name}` must be a tensor", t)
    decay = check_factor(0 if weight_decay is None else weight_decay, "weight_decay")
    if decay != 0 and weight is None:
        raise ValueError("weight decay needs the `weight`")
    decayed = weight if decay != 0 else None
    check_update(m, v, *[decayed] if decayed is not None else [])
    if time_step is not None:
        check_factor(time_step, "time_step")
        if any(value is None for value in betas.values()):
            raise ValueError(f"with a `time_step`, {' and '.join(betas)} must be given")
    factors = {name: None if value is None else check_factor(value, name) for name, value in betas.items()}
    factors["epsilon"] = check_factor(epsilon, "epsilon")
    spec = m.spec if decayed is None else decayed.spec
    return Result(spec, weight=decayed, time_step=time_step, weight_decay=decay, **factors)


def _unbiased(moment: Tensor, beta: Factor, step: Tensor) -> Tensor:
    rate, count = in_update_dtype(moment, beta, step)
    correction: Tensor = 1 / (1 - rate**count)  # one division, not one per element
    return moment * correction


def _decayed(update: Tensor, weight: Tensor | None, weight_decay: Factor) -> Tensor:
    return update if weight is None else update + scaled(*in_update_dtype(update, weight_decay, weight))


@op(**_UPDATER)
def adam_updater(
    acc_first_order: Tensor,
    acc_second_order: Tensor,
    weight: Tensor | None = None,
    time_step: Tensor | None = None,
    weight_decay: Factor | None = None,
    beta1: Factor | None = None,
    beta2: Factor | None = None,
    epsilon: Factor = 1e-07,
) -> Result:
    """The direction of an Adam step: `m / (sqrt(v) + epsilon) + weight_decay * weight`.

    A `time_step` is **first incremented in place**, and then corrects the bias of both moments.
    """
    return _updater(
        acc_first_order, acc_second_order, weight, time_step, weight_decay, epsilon, beta1=beta1, beta2=beta2
    )


@adam_updater.expansion
def _(
    acc_first_order: Tensor,
    acc_second_order: Tensor,
    weight: Tensor | None,
    time_step: Tensor | None,
    weight_decay: Factor,
    beta1: Factor,
    beta2: Factor,
    epsilon: Factor,
) -> Tensor:
    m, v, epsilon = in_update_dtype(acc_first_order, acc_first_order, acc_second_order, epsilon)
    if time_step is not None:
        time_step += 1
        m, v = _unbiased(m, beta1, time_step), _unbiased(v, beta2, time_step)
    return _decayed(m / (ops.sqrt(v) + epsilon), weight, weight_decay)


lamb_updater = variant(
    adam_updater, "lamb_updater", "The direction of a LAMB step, computed as `adam_updater`'s."
)


@op(**_UPDATER)
def adamax_updater(
    acc_first_order: Tensor,
    acc_second_order: Tensor,
    weight: Tensor | None = None,
    time_step: Tensor | None = None,
    weight_decay: Factor | None = None,
    beta1: Factor = 0.9,
    epsilon: Factor = 1e-07,
) -> Result:
    """The direction of an AdaMax step: `m / (v + epsilon) + weight_decay * weight`.

    `time_step` is required. It is **first incremented in place**, and then corrects the bias of `m`.
    """
    if time_step is None:
        raise ValueError("AdaMax needs a `time_step`")
    return _updater(acc_first_order, acc_second_order, weight, time_step, weight_decay, epsilon, beta1=beta1)


@adamax_updater.expansion
def _(
    acc_first_order: Tensor,
    acc_second_order: Tensor,
    weight: Tensor | None,
    time_step: Tensor,
    weight_decay: Factor,
    beta1: Factor,
    epsilon: Factor,
) -> Tensor:
    m, v, epsilon = in_update_dtype(acc_first_order, acc_first_order, acc_second_order, epsilon)
    time_step += 1
    return _decayed(_unbiased(m, beta1, time_step) / (v + epsilon), weight, weight_decay)


@op(**UPDATE, colocated=False)
def adam_var_update(
    t: Tensor,
    x: Tensor,
    r1: Tensor,
    r2: Tensor,
    learning_rate: Factor | None = None,
    max_weight_norm: Factor | None = None,
) -> Result:
    """`t -= learning_rate * ratio * x` in place, with LAMB's trust ratio.

    `r1` and `r2` are the **squared** norms of `t` and `x`. The ratio is
    `min(sqrt(r1), max_weight_norm) / sqrt(r2)`, or 1 if any of the three is 0.
    """
    check_update(t, x)
    check_factor(r1, "r1")
    check_factor(r2, "r2")
    return Result(
        t.spec,
        learning_rate=check_factor(1 if learning_rate is None else learning_rate, "learning_rate"),
        max_weight_norm=check_factor(
            float("inf") if max_weight_norm is None else max_weight_norm, "max_weight_norm"
        ),
    )


@adam_var_update.expansion
def _(t: Tensor, x: Tensor, r1: Tensor, r2: Tensor, learning_rate: Factor, max_weight_norm: Factor) -> Tensor:
    weight, x, r1, r2, rate, cap = in_update_dtype(t, t, x, r1, r2, learning_rate, max_weight_norm)
    cap = cap if isinstance(cap, Tensor) else scalar(cap, r1)
    ratio = ops.where(r1 & r2 & cap, ops.minimum(ops.sqrt(r1), cap) / ops.sqrt(r2), scalar(1, r1))
    return store(t, weight - ratio * rate * x)
