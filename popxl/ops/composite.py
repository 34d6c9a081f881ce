"""Ops as functions of other ops."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ParamSpec, TypeVar, cast

import numpy as np

from popxl import dtypes, ops
from popxl._ir import OpKind, Rule, Tensor
from popxl._ir.tensor.base import as_constant
from popxl.dtype_sets import FLOAT8, DTypes
from popxl.ops.assign import copy_var_update_
from popxl.ops.checks import elementwise_spec
from popxl.ops.define import OpFunction, Result, op, variant
from popxl.ops.utils import cast_if_needed, widened

P = ParamSpec("P")
F = TypeVar("F", bound=Callable[..., Any])


def expand(kind: OpKind, arguments: Mapping[str, Any], result_dtypes: Sequence[dtypes.dtype]) -> list[Tensor]:
    """Add a composite's expansion to the current graph, and return its results."""
    assert kind.expansion is not None
    results = kind.expansion(arguments)
    results = [results] if isinstance(results, Tensor) else results or []
    return [cast_if_needed(t, dtype) for t, dtype in zip(results, result_dtypes, strict=True)]


def _in_compute_dtype(value: Any) -> Any:
    if type(value) is tuple:
        return tuple(map(_in_compute_dtype, value))
    return widened(value) if isinstance(value, Tensor) else value


def in_float32(rule: F) -> F:
    """Hand a rule its float16 and bfloat16 tensors as float32, so that only its results are rounded."""

    @functools.wraps(rule)
    def wide(**arguments: Any) -> Any:
        return rule(**{name: _in_compute_dtype(value) for name, value in arguments.items()})

    return cast(F, wide)


def formula(allowed: DTypes, **facts: Any) -> Callable[[Callable[P, Tensor]], OpFunction[P, Tensor]]:
    """Define an elementwise op by its expansion, which runs `in_float32`. The operands share an `allowed` dtype."""

    def define(expansion: Callable[P, Tensor]) -> OpFunction[P, Tensor]:
        signature = inspect.signature(expansion)

        @functools.wraps(expansion)
        def type_rule(*args: Any, **kwargs: Any) -> Result:
            if kwargs or len(args) != len(signature.parameters):
                try:
                    args = signature.bind(*args, **kwargs).args
                except TypeError as error:  # worded as Python would, so that the usage is added
                    raise TypeError(f"{expansion.__qualname__}() {error}") from None
            return Result(elementwise_spec(allowed, *args))

        function = op(elementwise=True, **facts)(type_rule)
        function.expansion(in_float32(expansion))
        return cast("OpFunction[P, Tensor]", function)

    return define


def scalar(value: Any, like: Tensor) -> Tensor:
    """A number as a constant of another tensor's dtype."""
    if like.dtype.is_floating_point:  # rounded here, since to_numpy would warn the user of a number of ours
        with np.errstate(over="ignore"):
            value = np.asarray(value, float if like.dtype in FLOAT8 else like.dtype.as_numpy())
    return as_constant(value, like.dtype)


def zeros_like(t: Tensor) -> Tensor:
    """Zeros of a tensor's spec. The tensor is not read."""
    return ops.init(t.shape, t.dtype, meta_shape=t.meta_shape)


def keep_where(condition: Tensor, t: Tensor) -> Tensor:
    """`t` where the condition holds, and zero elsewhere."""
    return ops.where(condition, t, scalar(0, t))


def polynomial(coefficients: Sequence[float], x: Any) -> Any:
    """Its value at a tensor or a number, by Horner's rule. The constant term comes first."""
    total: Any = coefficients[-1]
    for coefficient in coefficients[-2::-1]:
        total = total * x + coefficient if coefficient else total * x
    return total


def overwriting(pure: OpFunction[P, Tensor], target: str = "t") -> OpFunction[P, Tensor]:
    """The form of an op, such as `relu_`, that writes its result over an operand."""

    def expansion(**arguments: Any) -> Tensor:
        return copy_var_update_(arguments[target], cast(Any, pure)(**arguments))

    doc = f"`{pure.__name__}` in place: overwrites `{target}`, and returns a tensor that shares its storage."
    return variant(
        pure,
        f"{pure.__name__}_",
        doc,
        writes=target,
        out_of_place=pure.kind,
        elementwise=False,
        expansion=Rule(expansion),
        gradient=None,
    )
