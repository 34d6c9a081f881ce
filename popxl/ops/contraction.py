"""Sums of products: Einstein summation, and the product of a sparse matrix with a dense one."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

from popxl import ops
from popxl._base.arguments import as_int
from popxl._ir import Tensor, TensorSpec
from popxl.dtype_sets import INTEGERS, NUMBERS
from popxl.errors import ShapeError
from popxl.ops.checks import check_dtype, common_dtype
from popxl.ops.composite import in_float32
from popxl.ops.define import Result, op
from popxl.ops.einsum_equation import Labels, parse_equation
from popxl.ops.index_checks import IndexBounds
from popxl.ops.indexing import sum_along_axis
from popxl.ops.utils import widened

__all__ = ["einsum", "sparse_matmul"]


class _Term(NamedTuple):
    """A tensor with a label for each axis."""

    tensor: Tensor
    labels: Labels

    @property
    def sizes(self) -> dict[str, int]:
        return dict(zip(self.labels, self.tensor.shape, strict=True))

    def grouped(self, *groups: Sequence[str]) -> Tensor:
        """A view with one axis for each group of labels. A label that the term lacks has size 1."""
        order = [self.labels.index(label) for group in groups for label in group if label in self.labels]
        shape = [math.prod(self.sizes.get(label, 1) for label in group) for group in groups]
        return self.tensor.transpose_(order).reshape_(shape)

    def squeezed(self) -> _Term:
        """Without the axes of size 1, which is all that broadcasting takes."""
        kept = [axis for axis, size in enumerate(self.tensor.shape) if size != 1]
        shape = [self.tensor.shape[axis] for axis in kept]
        return _Term(self.tensor.reshape_(shape), tuple(self.labels[axis] for axis in kept))

    def diagonal(self) -> _Term:
        """With each label once, keeping the elements where its axes agree."""
        counts = Counter(self.labels)
        if len(counts) == len(self.labels):
            return self
        distinct, sizes = tuple(counts), self.sizes
        order = sorted(range(len(self.labels)), key=lambda axis: distinct.index(self.labels[axis]))
        merged = self.tensor.transpose_(order).reshape_([sizes[label] ** n for label, n in counts.items()])
        steps = [sum(sizes[label] ** power for power in range(n)) for label, n in counts.items()]
        return _Term(ops.slice_(merged, step=steps), distinct)

    def summed(self, kept: Collection[str]) -> _Term:
        """Summed over all other labels."""
        axes = [axis for axis, label in enumerate(self.labels) if label not in kept]
        if not axes:
            return self
        return _Term(ops.sum(self.tensor, axes), tuple(label for label in self.labels if label in kept))


def _contracted(left: _Term, right: _Term, kept: Collection[str]) -> _Term:
    """The product of two terms, summed over the labels that they share and that are not kept."""
    batch = [label for label in left.labels if label in right.labels and label in kept]
    inner = [label for label in left.labels if label in right.labels and label not in kept]
    rows = [label for label in left.labels if label not in right.labels]
    columns = [label for label in right.labels if label not in left.labels]
    labels, sizes = (*batch, *rows, *columns), left.sizes | right.sizes
    if not inner:
        axes = [[label] for label in labels]
        return _Term(widened(left.grouped(*axes)) * widened(right.grouped(*axes)), labels)
    stack = [[label] for label in batch]  # unmerged, so that a transposed operand needs no copy
    product = left.grouped(*stack, rows, inner) @ right.grouped(*stack, inner, columns)
    return _Term(product.reshape_([sizes[label] for label in labels]), labels)


def _needed(terms: Sequence[_Term], without: Collection[int], output: Labels) -> set[str]:
    """The labels that the output or one of the remaining terms has."""
    return set(output).union(*(term.labels for i, term in enumerate(terms) if i not in without))


def _cheapest_pair(terms: Sequence[_Term], output: Labels) -> tuple[int, int]:
    """The two terms whose contraction frees the most memory."""

    def growth(pair: tuple[int, int]) -> int:
        left, right = terms[pair[0]], terms[pair[1]]
        kept = _needed(terms, pair, output)
        size = math.prod(size for label, size in (left.sizes | right.sizes).items() if label in kept)
        return size - left.tensor.nelms - right.tensor.nelms

    return min(itertools.combinations(range(len(terms)), 2), key=growth)


@op()
def einsum(equation: str, *operands: Tensor) -> Result:
    """As `torch.einsum`, with `...`, repeated labels, an implicit output and any number of operands.

    It runs as matrix products, in an order that keeps the intermediate results small.
    """
    inputs, output, shape = parse_equation(equation, [t.shape for t in operands])
    return Result(TensorSpec(shape, common_dtype(operands, NUMBERS)), inputs=inputs, output=output)


@einsum.expansion
def _(operands: tuple[Tensor, ...], inputs: tuple[Labels, ...], output: Labels) -> Tensor:
    terms = [_Term(t, labels).squeezed().diagonal() for t, labels in zip(operands, inputs, strict=True)]
    needed = [_needed(terms, [i], output) for i in range(len(terms))]
    is_one_step = len(terms) == 2 and all(
        kept >= set(t.labels) for t, kept in zip(terms, needed, strict=True)
    )
    if not is_one_step:  # a 16-bit float is rounded only at the end
        terms = [
            _Term(widened(t.tensor), t.labels).summed(kept) for t, kept in zip(terms, needed, strict=True)
        ]
    while len(terms) > 1:
        first, second = pair = _cheapest_pair(terms, output)
        terms[first] = _contracted(terms[first], terms[second], _needed(terms, pair, output))
        del terms[second]
    return terms[0].grouped(*[[label] for label in output])


@op()
def sparse_matmul(values: Tensor, rows: Tensor, columns: Tensor, dense: Tensor, num_rows: int) -> Result:
    """`A @ dense`, where the matrix `A` has `num_rows` rows and is zero but for `A[rows[i], columns[i]] = values[i]`.

    Entries at one place add up. To pad the lists, give a row that is out of range, and any valid column.
    """
    check_dtype(rows, INTEGERS, "rows")
    check_dtype(columns, INTEGERS, "columns")
    if values.rank != 1 or not values.shape == rows.shape == columns.shape or dense.rank != 2:
        raise ShapeError("values, rows and columns must be vectors of one length, and `dense` a matrix")
    num_rows = as_int(num_rows, "num_rows")
    spec = TensorSpec((num_rows, dense.shape[1]), common_dtype((values, dense), NUMBERS))
    return Result(spec, num_rows=num_rows)


@sparse_matmul.bounds
def _(columns: Tensor, dense: Tensor) -> IndexBounds:
    return IndexBounds(columns, dense.shape[0], what="a column", advice="Pad the lists with column 0")


@sparse_matmul.expansion
@in_float32
def _(values: Tensor, rows: Tensor, columns: Tensor, dense: Tensor, num_rows: int) -> Tensor:
    column = (values.nelms, 1)
    products = values.reshape_(column) * ops.gather(dense, columns, zero_OOR=True)
    return sum_along_axis(products, rows.reshape_(column), 0, num_rows)
