"""Runs the node tests that ship in the onnx package."""

import functools
import warnings
from typing import NamedTuple

import numpy as np
import onnx
from onnx.backend.test.loader import load_model_tests

import popxl
from popxl.errors import ModelImportError
from popxl.importers.onnx import element_types, load_model
from tests.importers.onnx.running import run_imported


class Outcome(NamedTuple):
    verdict: str  # passed, refused, random, inexact or wrong
    detail: str = ""


@functools.cache
def cases_by_operator():
    """An "expanded" case spells out an operator's function body, and counts as that operator's."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = {case.name: case for case in load_model_tests(kind="node")}
    grouped = {}
    for name, case in cases.items():
        nodes = cases.get(name.partition("_expanded")[0], case).model.graph.node
        node = next(node for node in nodes if node.op_type != "Constant" or len(nodes) == 1)
        grouped.setdefault(f"{node.domain}.{node.op_type}".lstrip("."), []).append(case)
    return grouped


def _arrays(value):
    if isinstance(value, list):
        return [_arrays(item) for item in value]
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    return None if value is None else np.asarray(value)


def _flat(named):
    flat = {}
    for name, value in named.items():
        if isinstance(value, list):
            flat |= {f"{name}[{index}]": item for index, item in enumerate(value)}
        elif value is not None:
            flat[name] = value
    return flat


def _is_close(found, expected, rtol, atol):
    if found.shape != expected.shape or found.dtype != element_types.holder(
        expected.dtype, keep_bfloat16=True
    ):
        return False
    if expected.dtype.name == "bfloat16":  # as onnx's own runner has it
        rtol = max(rtol, 2**-6)
    expected = expected.astype(found.dtype)
    if not popxl.dtype.as_dtype(found).is_floating_point:
        return np.array_equal(found, expected)
    return np.allclose(found.astype(np.float64), expected.astype(np.float64), rtol, atol, equal_nan=True)


def outcome_of(case):
    """Inputs are streamed in at run time, apart from those that must be known at import."""
    ((inputs, outputs),) = case.data_sets
    model = load_model(case.model)
    feeds = dict(zip(model.inputs, _arrays(list(inputs)), strict=True))
    expected = _flat(
        dict(zip([each.name for each in case.model.graph.output], _arrays(list(outputs)), strict=True))
    )
    needed = model.needed_at_import()
    constants = {n: x for n, x in feeds.items() if x is None or (n in needed and not isinstance(x, list))}
    shapes = {name: x for name, x in feeds.items() if name not in constants}
    try:
        imported = popxl.from_onnx(model, shapes, constants=constants, downcast=False)
    except ModelImportError as error:
        return Outcome("refused", str(error))
    is_random = "random_seed" in imported.inputs
    results = run_imported(imported, {**_flat(feeds), "random_seed": [1, 2]})
    found = dict(zip(imported.output_names, results, strict=True))
    if list(found) != list(expected):
        return Outcome("wrong", f"the outputs are {list(found)}, not {list(expected)}")
    if all(_is_close(found[name], x, case.rtol, case.atol) for name, x in expected.items()):
        return Outcome("random" if is_random and "zero_ratio" not in case.name else "passed")
    if is_random and all(found[name].shape == x.shape for name, x in expected.items()):
        return Outcome("random")
    detail = f"found {found}, expected {expected}"
    if all(_is_close(found[name], x, case.rtol, _rounding(x)) for name, x in expected.items()):
        return Outcome("inexact", detail)
    return Outcome("wrong", detail)


def _rounding(expected):
    """A few units in the last place of the largest element, or of 1."""
    wide = expected.astype(np.float64)
    unit = {"float16": 2**-10, "bfloat16": 2**-7, "float32": 2**-23, "float64": 2**-52}.get(
        expected.dtype.name, 0
    )
    return 4 * unit * np.abs(wide[np.isfinite(wide)]).max(initial=1)
