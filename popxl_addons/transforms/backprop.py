"""Backward passes over the ops that are already in the current graph."""

from __future__ import annotations

from collections.abc import Collection, Container, Iterable, Mapping, Sequence
from typing import Any, overload

import numpy as np

import popxl
from popxl import Op, Tensor, editing, ops
from popxl.errors import CoreError, GradientError
from popxl.extending import check_no_reloads, plain_array, reachable
from popxl.ops.utils import cast_if_needed
from popxl.tensor import Constant
from popxl.transforms import ExpectedConnectionType
from popxl_addons._shared import accumulator_dtype_for, place_of
from popxl_addons.dot_tree import DotTree, Tree
from popxl_addons.graph import GradInfos, GraphWithNamedArgs, known_gradients
from popxl_addons.recording import current_recording
from popxl_addons.transforms._aliases import Aliases
from popxl_addons.transforms.autodiff import listed

__all__ = ["Backprop", "backward"]

Tensors = Tensor | Iterable[Tensor] | DotTree[Tensor]
Gradients = dict[Tensor, Tensor]


class Backprop:
    """The gradients of one set of tensors in the current graph, built up over several backward passes.

    Args:
        wrt: The tensors whose gradients are wanted: one, a list or a tree.
        called_graphs_grad_info: As for `autodiff`.
        accumulator_dtype: What each gradient is added up in, over the passes and the ops that read its tensor, and
            returned in. None means each tensor's dtype, and float64 stays.
    """

    def __init__(
        self,
        wrt: Tensors,
        called_graphs_grad_info: GradInfos | None = None,
        *,
        accumulator_dtype: popxl.dtype | None = None,
    ) -> None:
        self._wrt = wrt if isinstance(wrt, Tensor | DotTree) else list(wrt)
        self._wanted = {
            t: accumulator_dtype_for(t, accumulator_dtype) for t in _in_current_graph(self._wrt, "wrt")
        }
        self._infos = known_gradients(GraphWithNamedArgs(popxl.gcg()), called_graphs_grad_info)
        self._totals: Gradients = {}
        self._kept: Gradients = {}  # where the early passes stopped

    def early_backward(self, roots: Tensors, until: Tensors, grads: Any = None) -> None:
        """Differentiate now, from `roots` back to `until`, so that the activations between them can be freed.

        Only the gradients of `until` are kept, and `backward` carries on from them. `grads` is as for `backward`.
        """
        stops = dict.fromkeys(_in_current_graph(until, "until"))
        found = self._sweep(_root_gradients(roots, grads), stops)
        for t, gradient in found.items():
            if t in stops:
                _add(self._kept, t, gradient)
            else:
                _add(self._totals, t, gradient, self._wanted[t])

    def backward(self, roots: Tensors = (), grads: Any = None, allow_unused: bool = False) -> Any:
        """Differentiate from `roots`, and from where the early passes stopped, in one pass.

        Returns the total gradients in the form that `wrt` has, and starts afresh.

        Args:
            roots: Tensors of the current graph, such as losses.
            grads: A tensor or number for each root: its gradient. The default is ones. A scalar tensor, such as an
                optimiser's `loss_scaling`, may have another floating-point dtype and IPU than the root.
            allow_unused: Give zeros for a tensor that no gradient reaches, with no error.
        """
        totals = self.reached_gradients(roots, grads)
        for t, dtype in self._wanted.items():
            if t not in totals and not allow_unused:
                raise GradientError(
                    f"no gradient reaches {t.name} (made at {t.source}): it is unused, detached or under "
                    "no_backprop. Leave it out of wrt, or pass allow_unused=True"
                )
            if t not in totals:
                with editing.beside(t):
                    totals[t] = ops.init(t.shape, dtype, meta_shape=t.meta_shape)
        self._totals, self._kept = {}, {}
        if isinstance(self._wrt, DotTree):
            return self._wrt.map(totals.__getitem__)
        return totals[self._wrt] if isinstance(self._wrt, Tensor) else [totals[t] for t in self._wrt]

    def reached_gradients(self, roots: Tensors, grads: Any = None) -> Gradients:
        """As `backward`, but as a dict of only the tensors that a gradient reaches, and without starting afresh."""
        seeds, totals = _root_gradients(roots, grads), dict(self._totals)
        for t, gradient in self._kept.items():
            _add(seeds, t, gradient)
        for t, gradient in self._sweep(seeds, {}).items():
            _add(totals, t, gradient, self._wanted[t])
        return totals

    def _sweep(self, seeds: Gradients, stops: dict[Tensor, None]) -> Gradients:
        """Copy the ops between the roots and the wanted tensors to a graph, differentiate it, and inline that."""
        behind = _ops_behind(seeds, stops)
        _check_no_hidden_terms(behind, seeds, {**self._wanted, **stops})
        check_no_reloads(popxl.gcg(), self._wanted, seeds)
        path, varying = _varying_among(behind, [*self._wanted, *stops])
        roots = [t for t in seeds if t in varying]
        if not roots:
            return {}
        scratch = popxl.gir().create_empty_graph("backprop")
        try:
            widened = {t: d for t, d in self._wanted.items() if d.itemsize > t.dtype.itemsize}
            inside, clones, outside = _copy_into(scratch, path, roots, stops, widened)
            required = [inside[t] for t in inside if t in stops or t in self._wanted]
            record = current_recording()
            known = (record.grad_infos if record else {}) | self._infos
            # Kept, so that a graph that every pass calls is differentiated once.
            self._infos = popxl.transforms.autodiff(
                scratch, None, required, known, return_all_grad_graphs=True, allow_unused=True
            )
            info = self._infos.pop(scratch)
            # Calls have gained results by now, in both graphs.
            for op, clone in zip(path, clones, strict=True):
                outside.update(zip(clone.outputs, op.outputs, strict=True))
        finally:
            editing.erase_graph(scratch)
        editing.erase_graph(info.graph)
        mapping, saved = {}, []
        for inner, connection in zip(info.graph.inputs, info.expected_inputs, strict=True):
            t = outside[connection.fwd_tensor]
            if connection.connection_type is ExpectedConnectionType.Fwd:
                saved.append(t)
                mapping[inner] = t
            else:
                mapping[inner] = seeds[t]
        _check_intact(path, saved, varying)
        editing.clone_ops(info.graph.ops, mapping)
        return {outside[t]: mapping[g] for t, g in zip(info.outputs, info.graph.outputs, strict=True)}


@overload
def backward(
    roots: Tensors,
    wrt: Tensor,
    grads: Any = None,
    allow_unused: bool = False,
    *,
    accumulator_dtype: popxl.dtype | None = None,
) -> Tensor: ...
@overload
def backward(
    roots: Tensors,
    wrt: Tree,
    grads: Any = None,
    allow_unused: bool = False,
    *,
    accumulator_dtype: popxl.dtype | None = None,
) -> Tree: ...
@overload
def backward(
    roots: Tensors,
    wrt: Iterable[Tensor],
    grads: Any = None,
    allow_unused: bool = False,
    *,
    accumulator_dtype: popxl.dtype | None = None,
) -> list[Tensor]: ...
def backward(
    roots: Tensors,
    wrt: Tensors,
    grads: Any = None,
    allow_unused: bool = False,
    *,
    accumulator_dtype: popxl.dtype | None = None,
) -> Any:
    """Add one backward pass from all of `roots` to the current graph, and return the gradients of `wrt`.

    `wrt` is a tensor, a list or a tree, and the result has the same form. The other arguments are those of
    `Backprop` and its `backward`.
    """
    return Backprop(wrt, accumulator_dtype=accumulator_dtype).backward(roots, grads, allow_unused)


def _in_current_graph(tensors: Tensors, what: str) -> list[Tensor]:
    found = listed(tensors)
    for t in found:
        if not isinstance(t, Tensor) or t not in popxl.gcg():
            raise ValueError(f"{what} must hold tensors of the current graph, not {t!r}")
    return found


def _add(gradients: Gradients, t: Tensor, part: Tensor, dtype: popxl.dtype | None = None) -> None:
    with editing.beside(part):
        part = cast_if_needed(part, dtype or part.dtype)
        gradients[t] = gradients[t] + part if t in gradients else part


def check_fits_loss(scale: float | Tensor, dtype: popxl.dtype) -> None:
    """Refuse a fixed scale that, as the gradient of a loss of this dtype, would be infinite or 0."""
    if not isinstance(scale, Tensor):
        with np.errstate(all="ignore"):
            rounded = np.asarray(scale).astype(dtype.as_numpy())
        if not np.isfinite(rounded) or not rounded:
            raise CoreError(
                f"a loss scaling of {scale:g} is {float(rounded):g} as the gradient of a {dtype.name} loss, and would "
                "make every gradient so. Choose a scale nearer to 1, or compute the loss in float32"
            )


def _root_gradients(roots: Tensors, grads: Any) -> Gradients:
    tensors = _in_current_graph(roots, "roots")
    if isinstance(grads, DotTree) and isinstance(roots, DotTree):
        grads = [grads[key] for key in roots.keys_flat()]
    given = list(grads) if isinstance(grads, list | tuple) else [grads] * len(tensors)
    if len(given) != len(tensors):
        raise ValueError(f"there are {len(tensors)} roots, but {len(given)} gradients")
    seeds: Gradients = {}
    for t, gradient in zip(tensors, given, strict=True):
        if not isinstance(gradient, Tensor):
            value = plain_array(1 if gradient is None else gradient)
            if not value.shape and value and np.isfinite(value) and t.dtype.is_floating_point:
                check_fits_loss(value.item(), t.dtype)
            number = popxl.constant(value, t.dtype)
            with editing.beside(t):
                gradient = (
                    ops.identity(number) if number.shape == t.shape else ops.broadcast_to(number, t.shape)
                )
        elif not gradient.shape and gradient.dtype.is_floating_point:
            gradient = _scalar_like(gradient, t)
        if (gradient.shape, gradient.dtype) != (t.shape, t.dtype):
            raise ValueError(f"the root {t.name} is {t.spec}, but its gradient is {gradient.spec}")
        _add(seeds, t, gradient)
    return seeds


def _scalar_like(scalar: Tensor, t: Tensor) -> Tensor:
    with editing.beside(t):
        if place_of(scalar)[0] != (ipu := place_of(t)[0]):
            scalar = ops.ipu_copy(scalar, ipu)
        scalar = cast_if_needed(scalar, t.dtype)
        return ops.broadcast_to(scalar, t.shape) if t.shape else scalar


def _ops_behind(roots: Iterable[Tensor], stops: Container[Tensor] = ()) -> list[Op]:
    """In order, the ops that the roots come from, as far back as the stops."""

    def producers(tensors: Iterable[Tensor]) -> list[Op]:
        return [t.producer for t in tensors if t.producer and t not in stops]

    return editing.in_order(reachable(producers(roots), lambda op: producers(op.inputs)))


def _varying_among(behind: list[Op], sources: Iterable[Tensor]) -> tuple[list[Op], set[Tensor]]:
    """The ops that depend on the sources, and the tensors that do."""
    path, varying = [], set(sources)
    for op in behind:
        if not varying.isdisjoint(op.inputs):
            path.append(op)
            varying.update(op.outputs)
    return path, varying


def _copy_into(
    graph: popxl.Graph,
    path: list[Op],
    roots: list[Tensor],
    stops: dict[Tensor, None],
    widened: Mapping[Tensor, popxl.dtype],
) -> tuple[dict[Tensor, Tensor], list[Op], dict[Tensor, Tensor]]:
    """Fill a graph with the ops. Returns its tensor for each of theirs, its op for each, and their tensor for its own.

    A `widened` input has that dtype, and each reader gets a cast of its own, so that the gradients add up in it.
    """
    made = {t for op in path for t in op.outputs if t not in stops}
    with graph:
        needed = dict.fromkeys([*(t for op in path for t in op.inputs), *roots])
        as_is = {*made, *roots, *stops, *editing.storage_of(t for op in path for t in op.modified_inputs)}
        wide = {
            t: widened[t] for t in needed if t in widened and t.dtype.is_floating_point and t not in as_is
        }
        inputs = {
            t: popxl.graph_input(t.shape, wide.get(t, t.dtype), t.name, meta_shape=t.meta_shape)
            for t in needed
            if t not in made
        }
        inside, clones, outside = dict(inputs), [], {}
        for op in path:
            for t in (t for t in dict.fromkeys(op.inputs) if t in wide):
                with editing.on_behalf_of(op), editing.beside(t):
                    inside[t] = ops.cast(inputs[t], t.dtype)
                outside[inside[t]] = t
            clones += editing.clone_ops(op, inside)
            inside.update((t, inputs[t]) for t in op.outputs if t in inputs)
        graph.add_outputs([inside[t] for t in roots])
    inside.update(inputs)
    return inside, clones, outside | {clone: t for t, clone in inside.items()}


def _storage(tensors: Iterable[Tensor]) -> set[Tensor]:
    return {t for t in editing.storage_of(tensors) if not isinstance(t, Constant)}


def _check_no_hidden_terms(behind: list[Op], roots: Iterable[Tensor], wanted: Collection[Tensor]) -> None:
    """Refuse `loss += term` and its like. The name keeps its old producer, so no path leads to the term.

    Variables and inputs are state, whose writes pass no gradient.
    """
    graph_ops = popxl.gcg().ops
    writers = [op for op in graph_ops if op.modified_inputs and op.differentiable]
    if not writers:
        return
    aliases, on_path = Aliases(graph_ops), set(behind)
    last_read: dict[Tensor, Op | None] = {
        root: op for op in behind for t in op.inputs for root in aliases.roots(t)
    }
    last_read.update((root, None) for t in roots for root in aliases.roots(t))
    for op in (op for op in writers if op not in on_path):
        for t in aliases.written_by([op]):
            if t.producer is None or t in wanted or t not in last_read:
                continue
            if (reader := last_read[t]) is None or op.precedes(reader):
                flowing = [earlier for earlier in _ops_behind(op.inputs) if earlier.differentiable]
                if not _varying_among(flowing, wanted)[1].isdisjoint(op.inputs):
                    raise GradientError(
                        f"the backward pass cannot see through the {op.kind} at {op.source}, which has overwritten "
                        f"{t.name}. Use the form that is not in place (`x = x + y` for `x += y`), or ops.detach"
                    )


def _check_intact(path: Sequence[Op], saved: list[Tensor], varying: set[Tensor]) -> None:
    """Refuse writes that the paths do not show: the gradient would use the wrong values, or miss a step."""
    if not path:
        return
    on_path, kept = set(path), _storage(saved)
    flowing = _storage(t for op in path for t in op.inputs if t in varying)
    seen = set[Tensor]()  # a write before a tensor's first use on the path, as of a seed, changes nothing
    for op in path[0].graph.ops_from(path[0]):
        if op in on_path:
            seen |= _storage((*op.inputs, *op.outputs))
            continue
        for t in _storage(op.modified_inputs):
            if (t in kept and t in seen) or (t in flowing and op.precedes(path[-1])):
                raise GradientError(
                    f"the backward pass needs {t.name}, but the {op.kind} at {op.source} has overwritten it. "
                    "Differentiate before that write, or use the form that is not in place"
                )
