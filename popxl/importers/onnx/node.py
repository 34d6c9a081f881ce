"""What a rule knows about the node that it converts."""

from __future__ import annotations

import dataclasses
import zlib
from collections import Counter
from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx

import popxl
from popxl import Tensor, ops
from popxl.errors import ModelImportError
from popxl.extending import open_blocks
from popxl.importers.onnx import element_types, narrowing
from popxl.importers.onnx.analysis import Functions, node_name
from popxl.importers.onnx.placement import Placer
from popxl.importers.onnx.problems import UnsupportedNode
from popxl.importers.onnx.values import Operand, Value, numpy_dtype
from popxl.ops.utils import widened_to_float
from popxl.utils import Array

if TYPE_CHECKING:
    from popxl.importers.onnx.scope import Scope


class SeedNeeded(ModelImportError):
    """A node draws random numbers, but the conversion has no seed."""


@dataclasses.dataclass
class Conversion:
    """The settings and the state that all the scopes of one conversion share."""

    model_path: Path | None = None
    functions: Functions = dataclasses.field(default_factory=dict)
    downcast: bool | None = None
    keep_bfloat16: bool = False
    training: bool = False
    placer: Placer | None = None
    seed: Tensor | None = None
    stream: int = 0  # tells this conversion's random numbers from those of others with the same seed
    defining: str = ""  # the operator whose standard body is being converted
    as_popart: bool = False

    problems: dict[UnsupportedNode, None] = dataclasses.field(default_factory=dict)
    draws: Counter[float | None] = dataclasses.field(default_factory=Counter)  # by the nodes' `seed`
    weights: dict[Tensor, str] = dataclasses.field(default_factory=dict)  # each one's initializer
    statistics: dict[str, Tensor] = dataclasses.field(default_factory=dict)  # the latest value of each
    spans_ipus: bool = False
    elements: dict[Tensor, Array] = dataclasses.field(default_factory=dict)  # as `affine` knows them
    constants: dict[Hashable, tuple[Array, Tensor]] = dataclasses.field(default_factory=dict)

    def dtype(self, exact: np.dtype[Any]) -> popxl.dtype:
        """The dtype in which a type is computed. No integer is narrowed, since arithmetic could then wrap."""
        downcast = self.downcast and not element_types.is_integer(exact)
        return element_types.tensor_dtype(exact, downcast, self.keep_bfloat16)

    def is_emulated(self, exact: np.dtype[Any]) -> bool:
        """Whether a wider dtype holds this one's values."""
        return element_types.is_emulated(exact, self.keep_bfloat16)

    def tensor(self, x: Operand) -> Tensor:
        """`x` as a tensor of the current graph. An array that several nodes use becomes one constant per IPU."""
        if isinstance(x, Tensor):
            return x
        if not isinstance(x, np.ndarray | np.generic):
            raise TypeError(f"it needs a tensor, but was given {'nothing' if x is None else 'a sequence'}")
        key = id(x), popxl.gcg(), open_blocks().ipu
        if key not in self.constants:  # holding x keeps its id unique
            self.constants[key] = x, _constant(np.asarray(x), self.dtype(x.dtype))
        return self.constants[key][1]


def _constant(array: Array, dtype: popxl.dtype) -> Tensor:
    """Axes along which the array only repeats itself are broadcast by the graph."""
    compact = array[(*(slice(None) if stride else slice(1) for stride in array.strides), ...)]
    t = popxl.constant(element_types.narrowed(compact, dtype), dtype)
    return t if t.shape == array.shape else ops.broadcast_to(t, array.shape)


@dataclasses.dataclass
class Node:
    """A node that is being converted.

    Attributes:
        result_type: A rule sets this to the exact type of its result, if that may be an emulated one.
    """

    proto: onnx.NodeProto
    scope: Scope
    conversion: Conversion
    opset: int
    inputs: Sequence[Value]
    partials_type: str | None = None
    result_type: np.dtype[Any] | None = None

    @property
    def title(self) -> str:
        """How an error speaks of the node."""
        return f"the {self.proto.op_type} node {node_name(self.proto)!r}"

    @property
    def output_count(self) -> int:
        """How many outputs the node lists, counting the skipped ones."""
        return len(self.proto.output)

    def wants(self, index: int) -> bool:
        """Whether the node names this optional output."""
        return any(self.proto.output[index : index + 1])

    def exact_type(self, index: int) -> np.dtype[Any]:
        """An input's element type: the emulated one, if its dtype only holds that."""
        return self.scope.emulated_type(self.proto.input[index]) or numpy_dtype(self.inputs[index])

    def dtype(self, element_type: int) -> popxl.dtype:
        """The dtype of tensors of an ONNX element type."""
        return self.conversion.dtype(element_types.numpy_type(element_type))

    def real(self, t: Tensor) -> Tensor:
        """As `widened_to_float`, but integers that float32 would round become doubles, unless those are downcast."""
        is_long = t.dtype.is_int and t.dtype.itemsize >= 4
        return ops.cast(t, self.dtype(onnx.TensorProto.DOUBLE)) if is_long else widened_to_float(t)

    def tensor(self, x: Operand) -> Tensor:
        """`x` as a tensor."""
        return self.conversion.tensor(x)

    def positions(self, x: Operand) -> Tensor:
        """Indices as a tensor. Those that are known at import become int32, if that holds them."""
        return self.tensor(x.astype(np.int32) if isinstance(x, np.ndarray) and narrowing.fits(x) else x)

    def new_seed(self, own: float | None) -> Tensor:
        """A seed that no other node draws from. A node's `own` seed takes the place of the conversion's stream."""
        conversion = self.conversion
        conversion.draws[own] += 1
        seed = self.scope.seed()
        stream = conversion.stream if own is None else zlib.crc32(repr(own).encode())
        # The first stream takes one step, and no draw counts from 0, so the other streams branch off there.
        for modifier in (*((0, stream) if stream else ()), conversion.draws[own]):
            seed = ops.create_random_seed(seed, popxl.constant(modifier, popxl.uint32))
        return seed
