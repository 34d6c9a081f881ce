"""Gives converted results the gradient that PyTorch's autograd has for them."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from torch.utils import _pytree as pytree

from popxl import ops
from popxl.context import get_ir
from popxl.custom import custom_op
from popxl.errors import GradientError
from popxl.importers.model import DIFFERENTIABLE_TAG
from popxl.importers.torch.converters.table import Declined, dtype_of
from popxl.importers.torch.decomposing import Signature
from popxl.importers.torch.nesting import replaced
from popxl.tensor import Tensor, graph_input

if TYPE_CHECKING:
    from popxl.importers.torch.translating import Translator

Tensors = Sequence[Tensor]


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Backward:
    """PyTorch's backward pass for some results.

    Attributes:
        title: Whose it is.
        build: Adds it to the current graph. From the results' gradients, the results and the saved tensors, it
            makes the gradient of each source.
        is_partial: Some operands are not among the sources, so the gradient also goes on to the results' ops.
    """

    title: str
    build: Callable[[Tensors, Tensors, Tensors], Sequence[Tensor | None]]
    is_partial: bool = False

    def __repr__(self) -> str:
        return self.title


@custom_op
def torch_gradient(values: Tensors, sources: Tensors, saved: Tensors, backward: Backward) -> list[Tensor]:
    """Copies of `values`, whose gradients go to `sources`."""
    return [ops.identity(t) for t in values]


@torch_gradient.gradient
def _(g: Tensors, y: Tensors, values: Tensors, sources: Tensors, saved: Tensors, backward: Backward) -> Any:
    try:
        gradients = list(backward.build(g, y, saved))
    except Declined as declined:
        raise GradientError(f"{backward.title} cannot be imported: {declined}") from None
    return {"values": list(g) if backward.is_partial else None, "sources": gradients, "saved": None}


def with_backward(values: Tensors, sources: Tensors, saved: Tensors, backward: Backward) -> list[Tensor]:
    """Add a `torch_gradient`, and note on it which of its operands a gradient can reach."""
    results = list(torch_gradient(values, sources, saved, backward))
    results[0].producer.tags[DIFFERENTIABLE_TAG] = range(
        0 if backward.is_partial else len(values), len(values) + len(sources)
    )
    return results


def is_ours(value: Any) -> bool:
    """Whether a value is a tensor of a graph, and so not known at the import."""
    return isinstance(value, Tensor)


def _is_float(value: Any) -> bool:
    return is_ours(value) and value.dtype.is_floating_point


def with_op_gradient(
    translator: Translator,
    node: Any,
    signature: Signature,
    tensors: Sequence[Any],
    forward: Callable[[Sequence[Any], bool], Any],
) -> Any:
    """Convert an op, and give each operand autograd's gradient if that can be converted too.

    The other operands get theirs through the ops of `forward`, which is told whether there are any.
    """
    likes = pytree.tree_leaves(node.meta["val"])
    floats = tuple(index for index, t in enumerate(tensors) if _is_float(t))
    if not floats or not any(like is not None and like.is_floating_point() for like in likes):
        return forward(tensors, False)

    def backward_of(wanted: tuple[int, ...]) -> Any:
        key, known = (signature.key, wanted), translator.shared.backwards
        if key not in known:
            known[key] = _convertible_backward(translator, node, signature, wanted)
        return known[key]

    wanted = floats if backward_of(floats) else tuple(index for index in floats if backward_of((index,)))
    if not wanted or not (module := backward_of(wanted)):
        return forward(tensors, True)
    is_partial, fetch = wanted != floats, translator.placer.fetch
    tensors = [fetch(t) if is_ours(t) else t for t in tensors]
    operands = [ops.detach(t) if is_partial and index in wanted else t for index, t in enumerate(tensors)]
    result = forward(translator.placed(operands), is_partial)
    is_several = isinstance(result, list | tuple)
    results = [
        t if like is None else translator.checked(node, fetch(t() if callable(t) else t), like)
        for t, like in zip(result if is_several else [result], likes, strict=True)
    ]
    gradients = module.graph.output_node().args[0]
    sources = [tensors[index] for index, gradient in zip(wanted, gradients, strict=True) if gradient]
    others = [t for t in results if not _is_float(t)]

    def build(g: Tensors, y: Tensors, saved: Tensors) -> list[Tensor]:
        known = replaced([*tensors, *others], is_ours, saved)
        made = replaced(replaced(results, _is_float, y), lambda t: not _is_float(t), known[len(tensors) :])
        return _backward_ops(translator, node, module, [*known[: len(tensors)], *g], made)

    saved = [t for t in (*tensors, *others) if is_ours(t)]
    backward = Backward(str(node.target), build, is_partial)
    values = with_backward(list(filter(_is_float, results)), sources, saved, backward)
    results = translator.placed(replaced(results, _is_float, values))
    return results if is_several else results[0]


def _backward_ops(
    translator: Translator, node: Any, module: Any, inputs: list[Any], results: list[Any]
) -> Any:
    """Add the ops of autograd's graph, which starts by running the op itself, and return the gradients."""
    inner = translator.inner(wants_gradients=False)
    forward = module.graph.find_nodes(op="call_function", target=node.target)[:1]
    made = results if isinstance(node.meta["val"], list | tuple) else results[0]
    gradients = inner.run(module, inputs, dict.fromkeys(forward, made))
    return [inner.placer.fetch(gradient) for gradient in gradients if gradient is not None]


def _convertible_backward(
    translator: Translator, node: Any, signature: Signature, wanted: Sequence[int]
) -> Any:
    """Autograd's graph for some operands of an op, unless it has none or a trial cannot convert it."""
    likes = pytree.tree_leaves(node.meta["val"])

    def stand_in(like: Any) -> Any:
        return None if like is None else graph_input(tuple(like.shape), dtype_of(like.dtype))

    def trial() -> None:
        inputs = [stand_in(t.meta["val"]) for t in module.graph.find_nodes(op="placeholder")]
        _backward_ops(translator, node, module, inputs, list(map(stand_in, likes)))
        raise _Converted  # so that the Ir does not keep the graph

    try:
        module = signature.backward(wanted, likes)
        get_ir().create_graph(trial)
    except _Converted:
        return module
    except Declined:
        return None


class _Converted(Exception):
    pass
