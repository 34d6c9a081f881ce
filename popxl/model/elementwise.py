"""What elementwise ops cost, alone and fused."""

from __future__ import annotations

import math
from collections.abc import Sequence

from popxl import dtypes
from popxl._ir import TensorSpec
from popxl._ir.tensor.spec import nbytes_of
from popxl.compiler.target import OpQuery
from popxl.model.costs import Cost, Tiles

LAUNCH_CYCLES = 240

# Tile cycles per element of float16, of float32 and of an integer type.
_RATES = {
    "copy": (0.25, 0.5, 0.5),
    "cast": (0.5, 0.5, 3),
    "add": (0.75, 1.5, 7),
    "negate": (0.5, 1, 7),
    "greatest": (1, 1.5, 7),
    "equal": (2.25, 3.5, 7),
    "logical_not": (1, 1, 1),
    "div": (5.25, 5, 277),
    "reciprocal": (3.75, 3, 3),
    "sqrt": (5.75, 5, 5),
    "rsqrt": (4.75, 4, 4),
    "exp": (1, 3, 3),
    "log": (1, 6, 6),
    "sigmoid": (1.5, 6, 6),
    "erf": (13, 41, 41),
    "geluerf": (16, 22, 22),
    "sin": (25, 2300, 2300),
    "pow": (325, 312, 312),
    "random_bits": (0.5, 1, 1),
}

# The other ops, by the steps above that one kernel takes for them.
_STEPS = {
    "copy": "init copy_var_update accumulator_zero bitcast replication_index",
    "cast": "round_to_float8 pow2scale_cast_to_fp8 pow2scale_cast_from_fp8",
    "add": "sub mul mul_mixed scaled_add accumulate relu relu_grad iota "
    "bitwise_and bitwise_or bitwise_xor bitwise_not shift_left shift_right",
    "negate": "abs square accumulator_scale",
    "greatest": "least floor ceil round",
    "equal": "not_equal less less_equal masked_fill greater greater_equal isnan isinf isfinite sign where",
    "logical_not": "logical_and logical_or",
    "div": "fmod",
    "log": "log2 tanh",
    "sin": "cos",
    "random_bits": "random_uniform create_random_seed split_random_seed",
    "greatest greatest": "clip",
    "add div": "increment_mod",
    "add add": "accumulate_square accumulate_mean accumulate_moving_average adam_var_update",
    "add add add": "accumulate_moving_average_square",
    "add add sqrt div": "adam_updater lamb_updater",
    "add add greatest div": "adamax_updater",
    "add add add log": "gelu",
    "add add add add add add log": "gelu_grad",
    "geluerf exp add add": "geluerf_grad",
    "sigmoid add": "swish",
    "sigmoid add add add": "swish_grad",
    "random_bits add": "dropout shaped_dropout random_normal",
}


def rates_of(steps: str) -> tuple[float, ...]:
    """The rates of a kernel that takes these steps, which spaces separate."""
    return tuple(map(sum, zip(*(_RATES[step] for step in steps.split()), strict=True)))


_KINDS = _RATES | {kind: rates_of(steps) for steps, kinds in _STEPS.items() for kind in kinds.split()}
_VARIADIC = {"add_n": "add", "maximum": "greatest", "minimum": "greatest"}


def is_elementwise(kind: str) -> bool:
    """Whether one kernel does this kind of op, or its in-place form, element by element."""
    return kind.removesuffix("_") in _KINDS or kind in _VARIADIC


def column_of(dtype: dtypes.dtype) -> int:
    """Which of a kernel's rates holds for a type."""
    if not dtype.is_floating_point:
        return 2
    return 0 if dtype.itemsize <= 2 else 1


def _largest(query: OpQuery) -> TensorSpec:
    return max(
        query.specs, key=lambda spec: (math.prod(spec.shape), spec.dtype.is_floating_point, nbytes_of(spec))
    )


def _rate(query: OpQuery, dtype: dtypes.dtype) -> float:
    if query.kind in _VARIADIC:
        return _KINDS[_VARIADIC[query.kind]][column_of(dtype)] * max(len(query.specs) - 2, 1)
    rates = _KINDS[query.kind.removesuffix("_")]
    return dtype.itemsize / 8 if rates == _RATES["copy"] else rates[column_of(dtype)]


def sweep(spec: TensorSpec, rate: float, tiles: Tiles) -> Cost:
    """One kernel that spends `rate` cycles on each element of a tensor."""
    elements = tiles.elements(math.prod(spec.shape), spec.dtype)
    return tiles.kernel(LAUNCH_CYCLES + rate * elements, nbytes_of(spec))


def fused(queries: Sequence[OpQuery], tiles: Tiles) -> Cost:
    """One kernel for a chain of elementwise ops on one shape: it is launched once."""
    if all(query.attributes.get("init_type") == "undef" for query in queries):
        return Cost()
    specs = [_largest(query) for query in queries]
    rate = sum(_rate(query, spec.dtype) for query, spec in zip(queries, specs, strict=True))
    return sweep(specs[0], rate, tiles)


def can_fuse(first: OpQuery, second: OpQuery) -> bool:
    """Whether one kernel can do both."""
    both = is_elementwise(first.kind) and is_elementwise(second.kind)
    return both and _largest(first).shape == _largest(second).shape
