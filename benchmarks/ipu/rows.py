"""Builds a row of the measurements file as a program, and estimates it."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

import popxl
from benchmarks.ipu import bert
from benchmarks.ipu.building import keep, stored
from popxl import Tensor, ops
from popxl.hardware.planner import KERNEL_LAUNCH_CYCLES, matrix_unit

Row = Mapping[str, str]

_DTYPES = {"f16": popxl.float16, "f32": popxl.float32, "": popxl.float16}


class Figures(NamedTuple):
    """A row's cycles and total memory. Either is None where the row gives none."""

    cycles: float | None
    memory: float | None


def _fields(row: Row) -> dict[str, str]:
    return dict(word.split("=") for word in f"{row['shape']} {row['settings']}".split() if "=" in word)


def _sizes(row: Row, name: str, rank: int = 1) -> list[int]:
    sizes = [int(size) for size in _fields(row)[name].split("x")]
    return sizes * rank if len(sizes) == 1 else sizes


def _size(row: Row, name: str) -> int:
    return _sizes(row, name)[0]


def _proportion(row: Row) -> float:
    return float(_fields(row).get("availableMemoryProportion", 0.6))


def _factors(row: Row) -> tuple[Tensor, Tensor, Callable[[Tensor, Tensor], Tensor]]:
    groups, m, k, n = (_size(row, name) for name in ("groups", "m", "k", "n"))
    dtype, partials = _DTYPES[row["dtype"]], _DTYPES[row["partials"]]
    lhs, rhs = stored((groups, m, k), dtype), stored((groups, k, n), dtype)
    return lhs, rhs, lambda a, b: ops.matmul(a, b, _proportion(row), partials_type=partials)


def _matmul(row: Row) -> None:
    lhs, rhs, product = _factors(row)
    keep(product(lhs, rhs))


def _gemm(row: Row) -> None:
    lhs, rhs, product = _factors(row)
    y = product(lhs, rhs)
    ops.scaled_add_(stored(y.shape, y.dtype), y)


def _train(forward: Callable[..., Tensor], x: Tensor, *weights: Tensor) -> None:
    """The forward pass, the input's gradient, and a step of each weight."""
    graph = popxl.get_ir().create_graph(forward, x, *weights)
    grad = popxl.transforms.autodiff(graph)
    site = ops.call_with_info(graph, x, *weights)
    dx, *steps = ops.call(grad.graph, site.outputs[0], inputs_dict=grad.inputs_dict(site))
    keep(dx)
    for weight, step in zip(weights, steps, strict=True):
        ops.scaled_add_(weight, step, b=-0.1)


def _fully_connected(row: Row) -> None:
    x, w, product = _factors(row)
    _train(product, x, w)


def _window(row: Row) -> tuple[list[int], list[int], list[int], list[int]]:
    """The field, kernel, stride and padding."""
    rank = len(_sizes(row, "field"))
    field, kernel, stride, lower, upper = (
        _sizes(row, name, rank) for name in ("field", "kernel", "stride", "pad_lower", "pad_upper")
    )
    return field, kernel, stride, lower + upper


def _convolution(row: Row) -> None:
    field, kernel, stride, padding = _window(row)
    groups, inputs, outputs = (_size(row, name) for name in ("groups", "cin_per_group", "cout_per_group"))
    dtype, partials = _DTYPES[row["dtype"]], "half" if row["partials"] == "f16" else "float"

    def forward(x: Tensor, w: Tensor) -> Tensor:
        planning = {"available_memory_proportions": [_proportion(row)], "partials_types": [partials]}
        return ops.conv(x, w, stride, padding, groups=groups, **planning)

    x = stored((_size(row, "batch"), groups * inputs, *field), dtype)
    _train(forward, x, stored((groups * outputs, inputs, *kernel), dtype))


def _pool(row: Row) -> None:
    field, *window = _window(row)
    pool = ops.max_pool if "max" in row["operation"] else ops.average_pool
    x = stored((_size(row, "batch"), _size(row, "channels"), *field), _DTYPES[row["dtype"]])
    _train(lambda t: pool(t, *window), x)


def _reduce(row: Row) -> None:
    reduce = ops.sumsquare if "square" in row["operation"] else ops.sum
    axes = [int(axis) for axis in _fields(row)["axes"].split("+")]
    keep(reduce(stored(_sizes(row, "input"), _DTYPES[row["dtype"]]), axes))


def _embedding(row: Row) -> None:
    table = stored(_sizes(row, "table"), _DTYPES[row["dtype"]])
    indices = stored((math.prod(_sizes(row, "indices")),), popxl.int32)
    ops.var_updates.sparse_accumulate_(table, ops.gather(table, indices), indices)


def _chain(row: Row) -> None:
    a, b, c = (stored(_sizes(row, name), _DTYPES[row["dtype"]]) for name in "ABC")
    keep(a @ b @ c)


def _upload(row: Row) -> None:
    """The transfers take nearly all the time, so it does not matter that the kernel differs."""
    m, k, n = (_size(row, name) for name in "mkn")
    with popxl.merge_exchange(), popxl.in_sequence(False):
        lhs, rhs = (ops.host_load(popxl.h2d_stream(s, _DTYPES[row["dtype"]])) for s in ((m, k), (k, n)))
    ops.host_store(popxl.d2h_stream((m, n), lhs.dtype), lhs @ rhs)


def _bert(row: Row) -> None:
    popxl.get_ir().options.partialsTypeMatMuls = "half"
    layers, width = (24, 1024) if "Large" in row["operation"] else (12, 768)
    bert.inference(bert.Size(layers, width, _size(row, "batch"), _size(row, "seq")))


_BY_GROUP = {
    "sim_matmul": _gemm,
    "sim_fc_train": _fully_connected,
    "sim_conv_train": _convolution,
    "sim_pool_train": _pool,
    "sim_reduce": _reduce,
    "sim_embedding": _embedding,
    "hw_matmul": _matmul,
}


def _builder_of(row: Row) -> Callable[[Row], None] | None:
    """What builds a row's program. There is none for an older chip, or for a set-up that is not stated."""
    if row["operation"] == "(A@B)@C":
        return _chain
    if row["operation"].startswith("host upload"):
        return _upload
    if row["group"] == "hw_model_inference" and row["operation"].startswith("BERT"):
        return _bert
    return _BY_GROUP.get(row["group"])


def _chip(row: Row) -> popxl.Chip:
    name = row["chip"].lower()
    chip = popxl.Chip.named("bow" if "bow" in name else "c600" if "c600" in name else "gc200")
    clock_hz = float(row["clock_mhz"]) * 1e6 if row["clock_mhz"] else chip.clock_hz
    return chip.replace(tiles=int(_fields(row).get("tiles", chip.tiles)), clock_hz=clock_hz)


def published(row: Row) -> Figures:
    """The row's own figures, with a time or a throughput turned into cycles."""
    cycles = float(row["cycles"]) if row["cycles"] else None
    if cycles is None and row["time_us"]:
        cycles = float(row["time_us"]) * 1e-6 * _chip(row).clock_hz
    elif cycles is None and row["rate_unit"] == "samples/s":
        cycles = _size(row, "batch") / float(row["rate"]) * _chip(row).clock_hz
    return Figures(cycles, float(row["total_memory_bytes"]) if row["total_memory_bytes"] else None)


def _one_kernel(row: Row) -> Figures | None:
    """No program runs a kernel by itself, so this asks the planner's formula."""
    unit = matrix_unit(_DTYPES[row["dtype"]], _DTYPES[row["partials"]])
    sizes = (np.array(_size(row, name)) for name in "mkn")
    return unit and Figures(KERNEL_LAUNCH_CYCLES + float(unit.cycles(*sizes)), None)


def estimated(row: Row) -> Figures | None:
    """The model's figures for a row, if it is usable."""
    if row["group"] == "hw_tile_matmul":
        return _one_kernel(row)
    build = _builder_of(row)
    if build is None:
        return None
    ir = popxl.Ir()
    with ir.main_graph, popxl.in_sequence():
        build(row)
    profile = popxl.estimate(ir, _chip(row))
    (ipu,) = profile.ipus
    return Figures(
        profile.cycles, ipu.peak_bytes - (0 if "includes code" in row["notes"] else ipu.code_bytes)
    )
