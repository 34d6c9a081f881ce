"""Reads the equation of an `einsum`."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence

from popxl._base.arguments import Shape
from popxl.errors import ShapeError

# A letter per axis. The axes that an ellipsis stands for are numbered from the last: "-2", "-1".
Labels = tuple[str, ...]

_TERM = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")


def _parts(term: str) -> tuple[str, str, str]:
    """The letters before the ellipsis, the ellipsis if there is one, and the letters after it."""
    match = _TERM.fullmatch(term)
    if match is None:
        raise ValueError(f"each term of the equation takes letters and at most one '...', unlike {term!r}")
    return match[1], match[2] or "", match[3]


def _unnamed(count: int) -> Labels:
    return tuple(str(position) for position in range(-count, 0))


def _input_labels(term: str, shape: Shape) -> Labels:
    before, ellipsis, after = _parts(term)
    spare = len(shape) - len(before + after)
    if spare < 0 or (spare and not ellipsis):
        raise ShapeError(f"the term {term!r} does not fit the shape {shape}")
    return (*before, *_unnamed(spare), *after)


def _label_sizes(inputs: Sequence[Labels], shapes: Sequence[Shape]) -> dict[str, int]:
    """A size of 1 broadcasts between operands, but not within one."""
    sizes: dict[str, int] = {}
    for labels, shape in zip(inputs, shapes, strict=True):
        for label, size in zip(labels, shape, strict=True):
            known = sizes.get(label, 1)
            if size != shape[labels.index(label)] or (size != known and 1 not in (size, known)):
                what = f"the label {label!r}" if label.isalpha() else f"axis {label} of the ellipsis"
                raise ShapeError(f"{what} has the sizes {known} and {size}")
            sizes[label] = size if known == 1 else known
    return sizes


def parse_equation(equation: str, shapes: Sequence[Shape]) -> tuple[tuple[Labels, ...], Labels, Shape]:
    """The labels of each operand, and the labels and shape of the result."""
    if not isinstance(equation, str):
        raise TypeError(f"the equation must be a string, not {type(equation).__name__}")
    left, arrow, right = "".join(equation.split()).partition("->")
    terms = left.split(",")
    if len(terms) != len(shapes):
        raise ValueError(f"the equation {equation!r} is for {len(terms)} operands, not {len(shapes)}")
    inputs = tuple(map(_input_labels, terms, shapes))
    sizes = _label_sizes(inputs, shapes)
    if not arrow:
        counts = Counter(filter(str.isalpha, left))
        right = "..." + "".join(sorted(letter for letter, count in counts.items() if count == 1))
    before, ellipsis, after = _parts(right)
    spare = sum(not label.isalpha() for label in sizes) if ellipsis else 0
    output = (*before, *_unnamed(spare), *after)
    if len(set(output)) != len(output) or not set(output) <= set(sizes):
        raise ValueError(f"the output {right!r} must use distinct labels that the operands have")
    return inputs, output, tuple(sizes[label] for label in output)
