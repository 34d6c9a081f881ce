"""Prints tensors while a program runs."""

from __future__ import annotations

import sys
from typing import Any

from popxl._base.arguments import as_int
from popxl._ir import Tensor
from popxl.ops.define import Result, constructor, op
from popxl.ops.print_format import FLOAT_FORMATS, PrintFormat, format_array
from popxl.ops.transfers import call_host
from popxl.utils import Array

__all__ = ["print_tensor"]

_STANDARD_ERROR = 2
_MAX_DIGITS = 1000


def _count(value: Any, what: str) -> int:
    count = as_int(value, what)
    if count < 0:
        raise ValueError(f"{what} cannot be negative, but is {count}")
    return count


def _character(value: Any, what: str) -> str:
    if not isinstance(value, str) or len(value) != 1:
        raise ValueError(f"{what} must be exactly one character, not {value!r}")
    return value


def print_format(
    summarise_threshold: int,
    edge_items: int,
    max_line_width: int,
    digits: int,
    float_format: str,
    separator: str,
    open_bracket: str,
    close_bracket: str,
) -> PrintFormat:
    """Check the options of `ops.print_tensor`. Here the separator and the brackets may have any length."""
    if float_format not in FLOAT_FORMATS:
        raise KeyError(f"float_format must be one of {', '.join(FLOAT_FORMATS)}, not {float_format}")
    punctuation = separator, open_bracket, close_bracket
    if not all(isinstance(text, str) for text in punctuation):
        raise TypeError(f"the separator and the brackets must be strings, not {punctuation}")
    return PrintFormat(
        _count(summarise_threshold, "summarise_threshold"),
        _count(edge_items, "edge_items"),
        _count(max_line_width, "max_line_width"),
        min(_count(digits, "digits"), _MAX_DIGITS),
        float_format,
        *punctuation,
    )


@op(effect=True)
def print_tensor(
    t: Tensor,
    title: str | None = None,
    print_self: bool = True,
    print_gradient: bool = False,
    summarise_threshold: int = 1000,
    edge_items: int = 3,
    max_line_width: int = 75,
    digits: int = 8,
    float_format: str = "auto",
    separator: str = " ",
    open_bracket: str = "[",
    close_bracket: str = "]",
) -> Result | Tensor:
    """A copy of `t`. Each execution also writes the values to standard error, once per replica.

    Args:
        t: A tensor of any dtype. float8 prints as its decoded, unscaled values.
        title: Comes before the values. The default is `print_<t.name>`, and `""` means `t.id`.
        print_self: Whether to print `t`.
        print_gradient: Whether to print the gradient that flows through the result, as `<title>_gradient`.
        summarise_threshold: Above this many elements, print only the ends of each axis. 0 prints all.
        edge_items: How many items such an end has.
        max_line_width: Where lines wrap. 0 never wraps.
        digits: The digits of a float, not counting an exponent. 0 formats each element on its own.
        float_format: `"fixed"`, `"scientific"`, `"auto"` to choose from the data, or `"none"` as for 0 digits.
        separator: The character between elements.
        open_bracket: The character that starts an axis.
        close_bracket: The character that ends one.
    """
    if not isinstance(title, str | None):
        raise TypeError(f"title must be a string, not {type(title).__name__}")
    style = print_format(
        summarise_threshold,
        edge_items,
        max_line_width,
        digits,
        float_format,
        _character(separator, "separator"),
        _character(open_bracket, "open_bracket"),
        _character(close_bracket, "close_bracket"),
    )
    title = f"print_{t.name}" if title is None else title or t.id
    if not print_self:
        return silent_print(t, title, bool(print_gradient), style)
    return Result(t.spec, title=title, print_gradient=bool(print_gradient), style=style)


@constructor(print_tensor)
def print_formatted(t: Tensor, title: str, print_gradient: bool, style: PrintFormat) -> Result:
    """`ops.print_tensor`, with its options from `print_format`."""
    return Result(t.spec, title=title, print_gradient=print_gradient, style=style)


@op(copies=True)
def silent_print(t: Tensor, title: str, print_gradient: bool, style: PrintFormat) -> Result:
    """`print_tensor` without `print_self`. It has no effect, so it is dropped if its result is unused."""
    return Result(t.spec, title=title, print_gradient=print_gradient, style=style)


silent_print.view(lambda t: t)


@print_tensor.expansion
def _(t: Tensor, title: str, style: PrintFormat) -> Tensor:
    def write(replica: int, array: Array) -> None:
        if sys.stderr is not None:
            sys.stderr.flush()
        with open(_STANDARD_ERROR, "w", encoding="utf-8", errors="backslashreplace", closefd=False) as stream:
            stream.write(format_array(title, array, style) + "\n")

    call_host(write, [t])
    return t


@print_tensor.gradient
@silent_print.gradient
def _(g: Tensor, title: str, print_gradient: bool, style: PrintFormat) -> Tensor:
    return print_formatted(g, f"{title}_gradient", False, style) if print_gradient else g
