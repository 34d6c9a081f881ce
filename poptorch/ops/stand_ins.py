"""Ops that PyTorch lacks. popxl computes them in eager PyTorch too."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

import popxl
from poptorch.errors import Error
from poptorch.ops.checks import check_integers, check_tensors, device_dtype, listed
from poptorch.ops.eager import run_eagerly
from poptorch.tracing import state
from popxl import Tensor, editing, ops
from popxl.extending import user_line


def ctc_beam_search_decoder(
    probs: Any, lengths: Any, blank: int = 0, beam_width: int = 100, top_paths: int = 1
) -> list[Any]:
    """The likeliest labellings of log-probabilities `[time, batch, classes]`, whose sequences have these lengths.

    Returns:
        For the `top_paths` best of each sequence: log-probabilities and lengths, both `[batch, top_paths]`, and
        labels `[batch, top_paths, time]`, padded with the blank. They have no gradient.
    """
    name = "ctc_beam_search_decoder"
    check_tensors(name, probs=probs, lengths=lengths)
    check_integers(name, 0, blank=blank)
    check_integers(name, 1, top_paths=top_paths)
    check_integers(name, top_paths, beam_width=beam_width)
    if probs.dim() != 3 or lengths.shape != probs.shape[1:2] or blank >= probs.shape[2]:
        raise Error(
            f"poptorch.{name} needs probs [time, batch, classes], lengths [batch] and a blank among the classes, "
            f"not {list(probs.shape)}, {list(lengths.shape)} and {blank}"
        )

    def build(log_probs: Tensor, counts: Tensor) -> Sequence[Tensor]:
        return ops.ctc_beam_search_decoder(log_probs, counts, blank, beam_width, top_paths)

    operands, paths = [probs.detach(), lengths], (probs.shape[1], top_paths)
    if not state.is_tracing():
        return run_eagerly(build, operands)
    types = [(paths, probs.dtype), (paths, torch.int32), ((*paths, probs.shape[0]), torch.int32)]
    return state.built(build, operands, types)


def _checked_attributes(attributes: Any) -> dict[str, Any]:
    if not isinstance(attributes, dict | None):
        raise ValueError(f"the attributes of a custom op must be a dict, not {type(attributes).__name__}")
    checked = {}
    for name, value in (attributes or {}).items():
        if not isinstance(name, str) or not name.isascii():
            raise ValueError(f"the name of an attribute must be an ASCII string, not {name!r}")
        items = list(value) if isinstance(value, list | tuple) else [value]
        is_uniform = any(all(isinstance(item, kind) for item in items) for kind in (float, int, str))
        if not is_uniform or not all(item.isascii() for item in items if isinstance(item, str)):
            raise ValueError(
                f"the attribute {name} must be a float, an int, an ASCII string or a list of one of these, "
                f"not {value!r}"
            )
        checked[name] = items if isinstance(value, list | tuple) else value
    return checked


def custom_op(
    inputs: Any,
    name: str,
    domain: str,
    domain_version: int,
    example_outputs: Any,
    attributes: dict[str, Any] | None = None,
) -> list[Any]:
    """Apply the Python function that `popxl.stand_in(name, domain=domain)` registers for a C++ custom op.

    It gets the inputs as popxl's tensors, and the attributes by name, whatever the `domain_version`. Its results
    must have the shapes of `example_outputs`, and are given their dtypes.
    """
    named, line = _checked_attributes(attributes), user_line()
    operands = listed(inputs, "`inputs` of poptorch.custom_op")
    examples = listed(example_outputs, "`example_outputs` of poptorch.custom_op")
    stand_in = editing.find_stand_in(name, domain)
    if stand_in is None:
        advice = editing.stand_in_advice([(name, domain)])
        raise Error(f"the custom op {name} of the domain {domain} is C++, which cannot run here. {advice}")
    types = [(tuple(t.shape), device_dtype(t) if state.is_tracing() else t.dtype) for t in examples]

    def build(*tensors: Tensor) -> list[Tensor]:
        narrowed = [ops.cast(t, popxl.int32) if t.dtype is popxl.int64 else t for t in tensors]
        try:
            results = stand_in.apply(narrowed, (), named, len(types))[: len(types)]
        except Exception as error:
            raise Error(f"the custom op {name} failed with {type(error).__name__}: {error}", line) from error
        if (shapes := [t.shape for t in results]) != (expected := [shape for shape, _ in types]):
            raise Error(f"the stand-in for {name} gives the shapes {shapes}, not {expected}", line)
        dtypes = (popxl.dtype.as_dtype(dtype) for _, dtype in types)
        return list(map(ops.utils.cast_if_needed, results, dtypes))

    return state.built(build, operands, types) if state.is_tracing() else run_eagerly(build, operands)
