"""Marks losses while tracing, and finds the one to train on."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import torch

from poptorch._logging import logger
from poptorch.errors import Error, require
from poptorch.tracing.state import built, current
from popxl.extending import SourceLine, reachable, user_line
from popxl.importers.torch import marker_ops
from popxl.importers.torch.source_lines import line_of

__all__ = ["identity_loss"]

LOSS_FUNCTIONS = frozenset(
    function
    for name, function in vars(torch.nn.functional).items()
    if name[0] != "_" and (name.endswith("_loss") or "cross_entropy" in name or name == "kl_div")
)
_REDUCTIONS = {"sum": torch.sum, "mean": torch.mean, "none": torch.clone}


def identity_loss(x: Any, reduction: str) -> Any:
    """The `"sum"` or `"mean"` of a tensor, or with `"none"` a copy. A training executor minimises it."""
    require(
        isinstance(reduction, str) and reduction in _REDUCTIONS,
        f'the reduction of identity_loss must be "sum", "mean" or "none", not {reduction!r}',
    )
    if not isinstance(x, torch.Tensor):
        raise Error(f"identity_loss needs a tensor, not {type(x).__name__}")
    return marked(_REDUCTIONS[reduction](x))


def marked(loss: Any) -> Any:
    """The same value, noted as a loss if a model is being traced."""
    if (trace := current()) is None:
        return loss
    (loss,) = built(lambda t: t, [loss])
    trace.losses.append((loss.clone(), user_line()))  # the model may overwrite its own
    return loss


def _mark_of(node: Any) -> Any:
    """The marker that a node is a copy of."""
    while node.target is not marker_ops.function_call:
        node = node.args[0]
    return node


def _ancestors(nodes: Iterable[Any]) -> set[Any]:
    return set(reachable(nodes, lambda node: node.all_input_nodes))


def final_loss(copies: Sequence[Any], lines: Sequence[SourceLine], results: Sequence[Any]) -> Any:
    """Of the nodes that copy the marks, which were made at these lines, the one whose mark feeds no other."""
    marks = [_mark_of(node) for node in copies]
    feeding = _ancestors(operand for mark in marks for operand in mark.all_input_nodes)
    final = [index for index, mark in enumerate(marks) if mark not in feeding]
    if not final:
        raise Error(
            "the model has no loss to train on. In `forward`, use a loss of torch.nn.functional or its module, or "
            "pass your own through poptorch.identity_loss"
        )
    line, example = lines[final[-1]], copies[final[-1]].meta["val"]
    if len(final) > 1:
        listed = "".join(f"\n  at {lines[index]}" for index in final)
        raise Error(
            f"the model has {len(final)} losses, but needs just one. Combine them, and pass the result through "
            f"poptorch.identity_loss. They are{listed}",
            line,
        )
    if example.numel() != 1 or not example.is_floating_point():
        raise Error(
            f"the loss must be one floating-point number, but is {example.dtype} of shape {tuple(example.shape)}. "
            'Reduce it, as with poptorch.identity_loss(loss, "mean")',
            line,
        )
    _warn_of_arithmetic(marks[final[0]], line, results)
    return copies[final[0]]


def _warn_of_arithmetic(mark: Any, line: SourceLine, results: Sequence[Any]) -> None:
    changing = [
        node
        for node in set(reachable([mark], lambda node: node.users)) & _ancestors(results)
        if torch.Tag.pointwise in getattr(node.target, "tags", ())
        and node.target is not torch.ops.aten.clone.default
        and node.meta["val"].is_floating_point()
    ]
    if changing:
        logger.warning(
            "the arithmetic at %s changes the loss that is returned, but not the gradient, which is that of the loss "
            "at %s. To train on the changed loss, pass it through poptorch.identity_loss",
            line_of(min(changing)),
            line,
        )
