"""Gives converted results the gradient that PyTorch's autograd has for them."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from torch.utils import _pytree as pytree

from popxl import ops
from popxl.editing import custom_op
from popxl.errors import GradientError
from popxl.importers.model import DIFFERENTIABLE_TAG
from popxl.importers.torch.aten_ops import is_float
from popxl.importers.torch.converters.registry import Unsupported
from popxl.importers.torch.pytrees import replaced
from popxl.importers.torch.translation.decompositions import Signature
from popxl.tensor import Tensor

if TYPE_CHECKING:
    from popxl.importers.torch.translation.translator import Translator

Tensors = Sequence[Tensor]


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Backward:
    """PyTorch's backward pass for some results.

    Attributes:
        title: What listings call it.
        build: Adds it to the current graph. From the results' gradients, the results and the saved tensors, it
            makes the gradient of each source, or an error to raise if that gradient is needed.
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


def is_graph_tensor(value: Any) -> bool:
    """Whether a value is a tensor of a graph, and so not known at the import."""
    return isinstance(value, Tensor)


def _needs_gradient(value: Any) -> bool:
    return is_graph_tensor(value) and value.dtype.is_floating_point


def with_op_gradient(
    translator: Translator, node: Any, signature: Signature, tensors: Sequence[Any], result: Any
) -> Any:
    """The result of an op on some tensors, with the gradient that autograd gives. It is traced when needed."""
    op, examples = node.target, pytree.tree_leaves(node.meta["val"])
    floats = tuple(index for index, t in enumerate(tensors) if _needs_gradient(t))
    if not floats or not any(map(is_float, examples)):
        return result
    is_several = isinstance(result, list | tuple)
    results = [
        t
        if example is None
        else translator.checked(node, translator.as_graph_tensor(t() if callable(t) else t), example)
        for t, example in zip(result if is_several else [result], examples, strict=True)
    ]
    kept = [*tensors, *(t for t in results if not _needs_gradient(t))]

    def gradients(wanted: tuple[int, ...], g: Tensors, y: Tensors, saved: Tensors) -> list[Any]:
        key, modules, nested = (signature.key, wanted), translator.shared.backwards, translator.nested()
        known = replaced(kept, is_graph_tensor, saved)
        made = replaced(
            replaced(results, _needs_gradient, y), lambda t: not _needs_gradient(t), known[len(tensors) :]
        )
        try:
            if key not in modules:
                modules[key] = signature.backward(wanted, examples)
            forward = modules[key].graph.find_nodes(op="call_function", target=op)[:1]
            inputs = [*known[: len(tensors)], *g]
            found = nested.run(modules[key], inputs, dict.fromkeys(forward, made if is_several else made[0]))
        except Unsupported as reason:
            if len(wanted) > 1:  # PyTorch may have a gradient for some of them
                return [gradients((index,), g, y, saved)[0] for index in wanted]
            return [GradientError(f"the gradient of {op} at {y[0].source} cannot be imported: {reason}")]
        return [
            ops.init(known[index].shape, known[index].dtype) if t is None else nested.as_graph_tensor(t)
            for index, t in zip(wanted, found, strict=True)
        ]

    backward = Backward(str(op), functools.partial(gradients, floats))
    sources, saved = [tensors[index] for index in floats], list(filter(is_graph_tensor, kept))
    values = with_backward(list(filter(_needs_gradient, results)), sources, saved, backward)
    results = replaced(results, _needs_gradient, values)
    return results if is_several else results[0]
