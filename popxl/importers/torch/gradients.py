"""Gives converted results the gradient that PyTorch's autograd has for them."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from torch.utils import _pytree as pytree

from popxl import ops
from popxl.editing.custom import custom_op
from popxl.errors import GradientError
from popxl.importers.model import DIFFERENTIABLE_TAG
from popxl.importers.torch.converters.table import Declined
from popxl.importers.torch.decomposing import Signature
from popxl.importers.torch.nesting import replaced
from popxl.tensor import Tensor

if TYPE_CHECKING:
    from popxl.importers.torch.translating import Translator

Tensors = Sequence[Tensor]


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Backward:
    """PyTorch's backward pass for some results.

    Attributes:
        title: Whose it is.
        build: Adds it to the current graph. From the results' gradients, the results and the saved tensors, it
            makes the gradient of each source, or the error for needing it.
    """

    title: str
    build: Callable[[Tensors, Tensors, Tensors], Sequence[Tensor | GradientError]]

    def __repr__(self) -> str:
        return self.title


@custom_op
def torch_gradient(values: Tensors, sources: Tensors, saved: Tensors, backward: Backward) -> list[Tensor]:
    """Copies of `values`, whose gradients go to `sources`."""
    return [ops.identity(t) for t in values]


@torch_gradient.gradient
def _(g: Tensors, y: Tensors, values: Tensors, sources: Tensors, saved: Tensors, backward: Backward) -> Any:
    return {"values": None, "sources": list(backward.build(g, y, saved)), "saved": None}


def with_backward(values: Tensors, sources: Tensors, saved: Tensors, backward: Backward) -> list[Tensor]:
    """Add a `torch_gradient`, and note on it which of its operands a gradient can reach."""
    results = list(torch_gradient(values, sources, saved, backward))
    results[0].producer.tags[DIFFERENTIABLE_TAG] = range(len(values), len(values) + len(sources))
    return results


def is_ours(value: Any) -> bool:
    """Whether a value is a tensor of a graph, and so not known at the import."""
    return isinstance(value, Tensor)


def _is_float(value: Any) -> bool:
    return is_ours(value) and value.dtype.is_floating_point


def with_op_gradient(
    translator: Translator, node: Any, signature: Signature, tensors: Sequence[Any], result: Any
) -> Any:
    """The result of an op on some tensors, with the gradient that autograd gives. It is traced when needed."""
    op, likes, fetch = node.target, pytree.tree_leaves(node.meta["val"]), translator.placer.fetch
    floats = tuple(index for index, t in enumerate(tensors) if _is_float(t))
    if not floats or not any(like is not None and like.is_floating_point() for like in likes):
        return result
    is_several = isinstance(result, list | tuple)
    tensors = [fetch(t) if is_ours(t) else t for t in tensors]
    results = [
        t if like is None else translator.checked(node, fetch(t() if callable(t) else t), like)
        for t, like in zip(result if is_several else [result], likes, strict=True)
    ]
    at_hand = [*tensors, *(t for t in results if not _is_float(t))]

    def gradients(wanted: tuple[int, ...], g: Tensors, y: Tensors, saved: Tensors) -> list[Any]:
        key, modules, inner = (signature.key, wanted), translator.shared.backwards, translator.inner()
        known = replaced(at_hand, is_ours, saved)
        made = replaced(replaced(results, _is_float, y), lambda t: not _is_float(t), known[len(tensors) :])
        try:
            if key not in modules:
                modules[key] = signature.backward(wanted, likes)
            forward = modules[key].graph.find_nodes(op="call_function", target=op)[:1]
            inputs = [*known[: len(tensors)], *g]
            found = inner.run(modules[key], inputs, dict.fromkeys(forward, made if is_several else made[0]))
        except Declined as declined:
            if len(wanted) > 1:  # PyTorch may have a gradient for some of them
                return [gradients((index,), g, y, saved)[0] for index in wanted]
            return [GradientError(f"the gradient of {op} at {y[0].source} cannot be imported: {declined}")]
        return [
            ops.init(known[index].shape, known[index].dtype) if t is None else inner.placer.fetch(t)
            for index, t in zip(wanted, found, strict=True)
        ]

    backward = Backward(str(op), functools.partial(gradients, floats))
    sources, saved = [tensors[index] for index in floats], list(filter(is_ours, at_hand))
    values = with_backward(list(filter(_is_float, results)), sources, saved, backward)
    results = translator.placed(replaced(results, _is_float, values))
    return results if is_several else results[0]
