"""Loops and branches that stay loops and branches on the device."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from poptorch.errors import Error
from poptorch.ops.checks import check_integers, check_tensors, listed, types_of
from poptorch.tracing import state
from popxl.importers.torch.tracing.control_flow import trace_branches, trace_loop


def for_loop(count: int, body: Callable[..., Any], inputs: list[Any]) -> list[Any]:
    """Run `values = body(*values)` `count` times, starting from copies of `inputs`, and return the last values.

    When compiling, `body` is called once, and must return tensors of the shapes and dtypes that it takes. It may
    use any other tensor or weight, and what it overwrites keeps its value from one iteration to the next.
    """
    if not isinstance(inputs, list) or not all(isinstance(t, torch.Tensor) for t in inputs):
        raise ValueError(
            f"the inputs of poptorch.for_loop must be a list of tensors, not {_described(inputs)}"
        )
    check_integers("for_loop", 0, count=count)

    def iteration(values: list[Any]) -> list[Any]:
        results = listed(body(*values), "the result of a loop's body")
        if not state.is_tracing():
            return [t.clone() for t in results]  # the next iteration may overwrite them
        if types_of(results) != types_of(inputs):
            raise Error(
                f"the body of poptorch.for_loop takes {types_of(inputs)}, so it must return the same, "
                f"not {types_of(results)}"
            )
        return [t.to(like.dtype) for t, like in zip(results, inputs, strict=True)]

    if (trace := state.current()) and count:
        return trace_loop(trace.editor, count, iteration, inputs)
    values = [t.clone() for t in inputs]
    for _ in range(count):
        values = iteration(values)
    return values


def cond(
    condition: Any,
    then_body: Callable[..., Any],
    then_inps: list[Any],
    else_body: Callable[..., Any],
    else_inps: list[Any],
) -> list[Any]:
    """`then_body(*then_inps)` if the one-element `condition` holds, and else `else_body(*else_inps)`, as a list.

    When compiling, both are called, and must return the same shapes and dtypes. On the device only one runs, and
    what it overwrites gets its old value back.
    """
    for inputs in (then_inps, else_inps):
        if not isinstance(inputs, list):
            raise ValueError(f"the inputs of poptorch.cond must be lists, not {_described(inputs)}")
    check_tensors("cond", condition=condition)
    if condition.numel() != 1:
        raise Error(f"the condition of poptorch.cond must have one element, not {list(condition.shape)}")

    def branch(body: Callable[..., Any], inputs: list[Any]) -> Callable[[], list[Any]]:
        return lambda: listed(body(*inputs), "the result of a branch")

    then, otherwise = branch(then_body, then_inps), branch(else_body, else_inps)
    if not (trace := state.current()):
        return then() if condition else otherwise()
    return trace_branches(trace.editor, condition, (then, otherwise), _unified)


def _unified(then: list[Any], otherwise: list[Any]) -> tuple[list[Any], list[Any]]:
    if types_of(then) != types_of(otherwise):
        raise Error(
            f"the branches of poptorch.cond must agree, but return {types_of(then)} and {types_of(otherwise)}"
        )
    return then, [t.to(like.dtype) for t, like in zip(otherwise, then, strict=True)]


def _described(value: Any) -> str:
    items = f" of {', '.join(type(item).__name__ for item in value)}" if isinstance(value, list) else ""
    return f"a {type(value).__name__}{items}"
