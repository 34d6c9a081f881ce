"""Finds attention in plain products and a softmax, and runs it and its gradient in strips that stay in cache."""

from __future__ import annotations

import contextlib
import itertools
import math
import operator
from collections.abc import Iterable
from typing import NamedTuple, TypeVar

from popxl import dtypes, ops
from popxl._base.arguments import Shape
from popxl._ir import View
from popxl.backends.cpu.attention_stages import Stage, gradient_bound, masks_of, stage_from, stage_program
from popxl.backends.cpu.dataflow import Access, Dataflow, modes
from popxl.backends.cpu.kernel_call import VECTOR_FLOATS
from popxl.backends.cpu.kernels import ATTENTION, matrices, transposed
from popxl.backends.cpu.map_steps import STEPS
from popxl.compiler import Instruction
from popxl.compiler.emitter import temporary
from popxl.compiler.program import COPY
from popxl.ops.activations import softmax_grad

_LEAST_QUERIES = 16  # fewer do not repay packing a longer run of keys and values, as in decoding
_FEW_SCORES = 1024  # smaller heads are faster as plain products, unless there are no more scores in all
_MAX_WIDTH, _MAX_KEYS, _MAX_PRODUCTS = 256, 2**16, 4
# The probabilities are kept for the gradient, and not computed again, up to this many times the queries' size.
_KEPT_RATIO = 2

T = TypeVar("T")


class _Mismatch(Exception):
    """The instructions stay as they are."""


def _need(found: T | None) -> T:
    if found is None or found is False:
        raise _Mismatch
    return found


class _Product(NamedTuple):
    """`result = x @ factor`, where x is a stage's value or its transpose."""

    position: int
    value: int
    factor: View
    result: View
    of_gradient: bool
    transposed: bool


def _refined(shapes: Iterable[Shape]) -> Shape:
    """The shape with the fewest axes that splits each of these, which have one size."""
    cuts = sorted({1, *(cut for shape in shapes for cut in itertools.accumulate(shape, operator.mul))})
    _need(all(later % cut == 0 for cut, later in itertools.pairwise(cuts)))
    return tuple(later // cut for cut, later in itertools.pairwise(cuts))


class _Attention:
    """The instructions around one softmax. Raises `_Mismatch` if anything else needs a matrix of scores."""

    def __init__(self, flow: Dataflow, softmax: int) -> None:
        self.flow, body = flow, flow.body
        x, y = body[softmax].operands
        self.keys, self.size, self.dtype = (
            math.prod(x.shape[body[softmax].attributes["axis"] :]),
            x.size,
            y.dtype,
        )
        _need(x.size > 0 and 1 < self.keys <= _MAX_KEYS)
        scores, weights = self._stage_into(softmax, x), _need(stage_from(flow, softmax))
        gradients = [position for position in weights.exits if body[position].kind is softmax_grad.kind]
        self.products = [self._product(p, weights, False) for p in weights.exits if p not in gradients[:1]]
        self.stages = [scores, (weights, self._value_of(self.products, softmax))]
        for position in gradients[:1]:
            probabilities, g, _ = body[position].operands
            _need(probabilities.is_whole and flow.definer(probabilities, position) == softmax)
            _need(math.prod(g.shape[body[position].attributes["axis"] :]) == self.keys)
            last = _need(stage_from(flow, position))
            products = [self._product(p, last, True) for p in last.exits]
            self.stages += [self._stage_into(position, g), (last, self._value_of(products, position))]
            self.products += products
        self.members = [p for stage, _ in self.stages for p in (stage.source, *stage.members)]
        shapes = [body[p].operands[-1].shape for p in self.members]
        shapes += [(*p.result.shape[:-2], self._rows(p), self.keys) for p in self.products]
        self.members += [product.position for product in self.products]
        _need(len(set(self.members)) == len(self.members) and flow.are_free(self.members))
        self.shape = self._with_groups(_refined(shapes))
        _need(len(self.shape) > 1 and self.shape[-1] == self.keys and 0 < len(self.products) <= _MAX_PRODUCTS)
        queries = self.shape[-2]
        is_large = queries >= _LEAST_QUERIES and queries * self.keys >= _FEW_SCORES
        _need(is_large or (queries > 1 and self.size <= _FEW_SCORES))

    def _with_groups(self, shape: Shape) -> Shape:
        """Split the heads into the groups over which the keys were repeated, so that they need no copy."""
        source = self.stages[0][0].source
        definer = self.flow.definer(self.flow.body[source].operands[1], source)
        if definer is None or self.flow.body[definer].kind is not COPY:
            return shape
        batch = self.flow.body[definer].operands[0].shape[:-2]
        with contextlib.suppress(_Mismatch):
            _need(math.prod(batch) == math.prod(shape[:-2]))
            return _refined([shape, (*batch, *shape[-2:])])
        return shape

    def _rows(self, product: _Product) -> int:
        return (product.factor if product.transposed else product.result).shape[-2]

    def _value_of(self, products: list[_Product], default: int) -> int:
        values = {product.value for product in products} or {default}
        _need(len(values) == 1)
        return values.pop()

    def _stage_into(self, position: int, operand: View) -> tuple[Stage, int]:
        """The stage from a product to an operand of the softmax or of its gradient, which alone reads it."""
        flow, result = self.flow, _need(self.flow.definer(operand, position))
        _need(operand.is_whole)
        candidates = [result]
        for candidate in candidates:
            instruction = flow.body[candidate]
            if instruction.kind is ops.matmul.kind:
                if (stage := stage_from(flow, candidate)) and stage.exits == [position]:
                    _need(result in (candidate, *stage.members))
                    return stage, result
            elif (instruction.kind in STEPS or instruction.kind is COPY) and len(candidates) < 64:
                definers = [flow.definer(v, candidate) for v in instruction.operands[:-1] if v.is_whole]
                candidates += [definer for definer in definers if definer is not None]
        raise _Mismatch

    def _product(self, position: int, stage: Stage, of_gradient: bool) -> _Product:
        _need(self.flow.body[position].kind is ops.matmul.kind)
        a, b, c = matrices(self.flow.body[position])
        values = (stage.source, *stage.members)
        if self.flow.definer(a, position) not in values:
            a, b, c = transposed(b), transposed(a), transposed(c)
        value = _need(self.flow.definer(a, position))
        _need(value in values and self.flow.definer(b, position) not in values)
        is_transposed = not (a.is_whole and a.shape[-1] == self.keys)
        rows = transposed(a) if is_transposed else a
        _need(rows.is_whole and rows.shape[-1] == self.keys)
        return _Product(position, value, b, c, of_gradient, is_transposed)

    def _by_queries(self, view: View) -> View:
        _need(view.dtype in VECTOR_FLOATS and 0 < view.shape[-1] <= _MAX_WIDTH)
        return _need(view.strided_reshape((*self.shape[:-1], view.shape[-1])))

    def _by_keys(self, view: View) -> View:
        """Where a product takes several heads' queries as its rows, they share these keys or values."""
        *batch, keys, width = view.shape
        _need(view.dtype in VECTOR_FLOATS and 0 < width <= _MAX_WIDTH and keys == self.keys)
        groups, rest = divmod(math.prod(self.shape[:-2]), math.prod(batch))
        _need(not rest)
        repeated = view._replace(
            shape=(*batch, groups, keys, width), strides=(*view.strides[:-2], 0, *view.strides[-2:])
        )
        return _need(repeated.strided_reshape((*self.shape[:-2], keys, width)))

    def _pair(self, stage: Stage) -> list[Access]:
        a, b, _ = matrices(self.flow.body[stage.source])
        return [
            Access(v, stage.source) for v in (self._by_queries(a), transposed(self._by_keys(transposed(b))))
        ]

    def _kernel(self, products: list[_Product], kept: Access | None) -> tuple[int, Instruction] | None:
        """A kernel and its position. It writes `kept` if that is its position too, and otherwise reads it."""
        flow, position = self.flow, max(product.position for product in products)
        resumes, has_gradient = (
            kept is not None and kept.position != position,
            any(p.of_gradient for p in products),
        )
        used = (not resumes, not all(p.of_gradient for p in products), has_gradient, has_gradient)
        stages = [self.stages[index] if is_used else None for index, is_used in enumerate(used)]
        program, sources, inputs = _need(stage_program(flow, stages, self.shape, self.dtype))
        _need(VECTOR_FLOATS.issuperset(sources))
        reads = [read for entry in stages[::2] if entry for read in self._pair(entry[0])]
        writes = []
        for p in products:
            reads.append(Access((self._by_queries if p.transposed else self._by_keys)(p.factor), p.position))
            writes.append(Access((self._by_keys if p.transposed else self._by_queries)(p.result), p.position))
        reads = list(map(flow.original, reads))
        if any(view.broadcasts for view, _ in writes) or not flow.can_gather(reads + inputs, writes):
            return None
        if kept is not None:
            reads, writes = ([kept, *reads], writes) if resumes else (reads, [*writes, kept])
        scores, *later = (stage for stage, _ in self.stages)
        masks = [_need(view.strided_reshape(self.shape)) for view in masks_of(flow, scores)]
        attributes = {
            "program": program,
            "sources": tuple(sources),
            "scores": self.shape,
            "resumes": int(resumes),
            "of_gradient": [int(product.of_gradient) for product in products],
            "transposed": [int(product.transposed) for product in products],
            "gradient_bound": gradient_bound(flow, scores, later),
            "shared": [int(not any(v.strides[axis] for v in masks)) for axis in range(len(self.shape) - 1)],
        }
        operands = tuple(view for view, _ in (*reads, *inputs, *writes))
        return position, flow.body[position]._replace(
            kind=ATTENTION,
            operands=operands,
            modes=modes(reads + inputs, writes),
            names=(),
            attributes=attributes,
        )

    def kernels(self) -> dict[int, Instruction]:
        """One forward and one backward. If the values' gradient is needed earlier than the rest, it has its own."""
        forward = [p for p in self.products if not (p.of_gradient or p.transposed)]
        backward = [p for p in self.products if p not in forward]
        kept, depth = None, self._pair(self.stages[0][0])[0].view.shape[-1]
        is_later = forward and backward and forward[-1].position < min(p.position for p in backward)
        if is_later and self.keys <= _KEPT_RATIO * depth:
            # An odd number of cache lines puts the rows into different sets.
            padded = temporary(dtypes.float32, (*self.shape[:-1], (-(-self.keys // 16) | 1) * 16))
            kept = Access(padded.slice(len(self.shape) - 1, range(self.keys)), forward[-1].position)
        found = [_need(self._kernel(forward, kept))] if forward else []
        if backward and (whole := self._kernel(backward, kept)):
            return dict([*found, whole])
        parts = ([p for p in backward if p.of_gradient == flag] for flag in (False, True))
        return dict(found + [_need(self._kernel(part, kept)) for part in parts if part])


def fuse_attention(body: list[Instruction]) -> list[Instruction]:
    """Replace each attention, with its gradient if the function has that too, by kernels."""
    softmaxes = [
        position for position, instruction in enumerate(body) if instruction.kind is ops.softmax.kind
    ]
    if not softmaxes:
        return body
    flow = Dataflow(body)
    for position in softmaxes:
        try:
            attention = _Attention(flow, position)
            flow.replace(attention.members, attention.kernels())
        except _Mismatch:
            continue
    return flow.finish()
