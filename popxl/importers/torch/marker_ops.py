"""Ops that put into a traced graph what `torch.export` would leave out. They never run on real tensors."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch


def _refuse_backward(*_: Any) -> None:
    raise NotImplementedError(
        "`forward` takes a gradient through a hook, an autograd.Function or a torch.cond"
    )


def _marker(name: str, schema: str, examples: Callable[..., Any]) -> Any:
    def results(*arguments: Any) -> Any:
        example = examples(*arguments)
        return (
            [torch.empty_like(t) for t in example] if isinstance(example, list) else torch.empty_like(example)
        )

    op = torch.library.custom_op(f"popxl::{name}", results, mutates_args=(), schema=schema)
    op.register_fake(results)
    op.register_autograd(_refuse_backward)  # so that `requires_grad` reaches the results
    return getattr(torch.ops.popxl, name).default


# The value of the first operand, whose gradient goes to the second.
pass_gradient = _marker("pass_gradient", "(Tensor value, Tensor source) -> Tensor", lambda value, _: value)

# The values, whose gradients reach the sources through the backward code that has this key.
with_backward = _marker(
    "with_backward", "(Tensor[] values, Tensor[] sources, int key) -> Tensor[]", lambda values, *_: values
)

# Where backward code starts: the gradients of the results of its `with_backward`.
incoming_gradients = _marker(
    "incoming_gradients", "(Tensor[] results, int key) -> Tensor[]", lambda results, _: results
)

# A condition. The nodes of both branches follow it, and then the `cond` that chooses between their results.
branch_on = _marker("branch_on", "(Tensor condition) -> Tensor", lambda condition: condition)
cond = _marker(
    "cond", "(Tensor condition, Tensor[] then, Tensor[] otherwise) -> Tensor[]", lambda _, then, __: then
)
