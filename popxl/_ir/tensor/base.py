"""Tensors: names for storage in a graph."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn, TypeAlias, TypeVar, cast

import numpy as np

import popxl  # The package's one import cycle: operators call `popxl.ops`, which is built on Tensor.
from popxl import dtypes
from popxl._base.arguments import Shape, as_shape
from popxl._base.handle import Handle
from popxl._base.hints import Missing, not_a_tensor, tensor_hint
from popxl._base.source import SourceLine, names_user_line, user_line
from popxl._ir.context import Placement, TileSetName, get_current_context
from popxl._ir.placement import Usage, placement_of
from popxl._ir.tensor.spec import TensorSpec
from popxl.dtype_sets import FLOAT8
from popxl.errors import UndefinedValue
from popxl.utils import Array, to_numpy

if TYPE_CHECKING:
    from popxl._ir.graph import Graph
    from popxl._ir.ir import Ir
    from popxl._ir.op import Op
    from popxl._ir.roles import Label

# The tag of an op that `-=` or the like made: the operator, and the position of the operand on its left.
AUGMENTED_TAG = "augmented"

Kind = TypeVar("Kind", bound="Tensor")
F = TypeVar("F", bound=Callable[..., Any])
Operator = Callable[["Tensor", Any], "Tensor"]


class LocationInfo(NamedTuple):
    """Where a tensor's storage is."""

    remote: bool = False
    sharded: bool = False

    def isRemote(self) -> bool:
        """Whether the storage is in a remote buffer."""
        return self.remote

    def isSharded(self) -> bool:
        """Whether each replica holds only a part."""
        return self.sharded


def _undefined(syntax: str, instead: str) -> Callable[..., NoReturn]:
    def refuse(*operands: object) -> NoReturn:
        raise TypeError(f"tensors do not support {syntax}: use {instead}")

    return refuse


def _binary(op_name: str) -> tuple[Operator, Operator]:
    """An operator and its reflected form. The op is looked up on use, since `popxl.ops` is loaded later."""

    def forward(self: Tensor, other: Any) -> Any:
        return getattr(popxl.ops, op_name)(self, self._operand(other))

    def reflected(self: Tensor, other: Any) -> Any:
        return getattr(popxl.ops, op_name)(self._operand(other), self)

    return forward, reflected


def _rebinding(symbol: str, compute: Operator) -> Operator:
    """An augmented operator that gives a new tensor, as in Graphcore's PopXL. A Session checks that it is read."""

    def augmented(self: Tensor, other: Any) -> Tensor:
        result = compute(self, other)
        if result.producer is not None and self in result.producer.inputs:
            result.producer.tags[AUGMENTED_TAG] = symbol, result.producer.inputs.index(self)
        return result

    return augmented


def _takes_one(sequence: str) -> Callable[[F], F]:
    """For a method whose namesakes in NumPy and PyTorch also take the sequence as separate arguments."""

    def decorate(method: F) -> F:
        @functools.wraps(method)
        def checked(self: Tensor, *args: Any, **kwargs: Any) -> Any:
            if len(args) > 1:
                raise TypeError(f"{method.__name__} takes one {sequence}, not {len(args)} arguments")
            return method(self, *args, **kwargs)

        return cast(F, checked)

    return decorate


_takes_shape = _takes_one("shape, such as (2, 3)")
_takes_permutation = _takes_one("permutation of all the axes, such as (1, 0)")


class Tensor(Handle):
    """Names storage in a graph. A reader sees what the storage holds when the reader runs.

    Tensors compare and hash by identity, so `==` builds no op.

    Attributes:
        graph: The graph that the tensor is in.
        producer: The op whose result this is. Inputs, variables and constants have none.
        source: The user's line that made the tensor.
        spec: The shape, dtype and meta_shape together.
        former_names: The names of the tensors that transforms copied this one from, oldest first.
    """

    __array_ufunc__ = None  # makes `array + tensor` reach __radd__
    __iter__ = None  # not a method that raises: programs tell a tensor from a list by isinstance(x, Iterable)
    __add__, __radd__ = _binary("add")
    __sub__, __rsub__ = _binary("sub")
    __mul__, __rmul__ = _binary("mul")
    __truediv__, __rtruediv__ = _binary("div")
    __mod__, __rmod__ = _binary("fmod")
    __matmul__, __rmatmul__ = _binary("matmul")
    __and__, __rand__ = _binary("logical_and")
    __or__, __ror__ = _binary("logical_or")
    __lt__ = __gt__ = _undefined("< and >", "ops.greater or ops.less")
    __le__ = __ge__ = _undefined("<= and >=", "ops.greater_equal or ops.less_equal")
    __floordiv__ = __rfloordiv__ = _undefined("//", "ops.floor_divide")
    __abs__ = _undefined("abs()", "ops.abs")
    __setitem__ = _undefined("item assignment", "ops.dynamic_update_, or write to a view from ops.slice_")
    __isub__, __imul__ = _rebinding("-=", operator.sub), _rebinding("*=", operator.mul)
    __itruediv__, __imod__ = _rebinding("/=", operator.truediv), _rebinding("%=", operator.mod)
    __ipow__, __imatmul__ = _rebinding("**=", operator.pow), _rebinding("@=", operator.matmul)
    __iand__, __ior__ = _rebinding("&=", operator.and_), _rebinding("|=", operator.or_)

    graph: Graph
    spec: TensorSpec
    source: SourceLine
    producer: Op | None = None
    former_names: tuple[str, ...] = ()

    _name: str
    _plain_name: str | None = None
    _consumers: dict[Op, None]
    _output_at: frozenset[int] = frozenset()  # where it is among its graph's outputs
    _usage: Usage | None = None
    _label: Label | None = None
    _placed_like: tuple[int, Tensor] | None = None

    def __init__(self) -> None:
        raise RuntimeError("tensors come from ops, popxl.variable, popxl.constant and popxl.graph_input")

    @classmethod
    def _create(cls: type[Kind], graph: Graph, name: str, spec: TensorSpec, source: SourceLine) -> Kind:
        """Add a tensor to a graph. `name` already includes its scopes."""
        tensor = object.__new__(cls)
        tensor.graph = graph
        tensor.spec = spec
        tensor.source = source
        tensor._consumers = {}
        tensor._name = graph._register(tensor, name)
        return tensor

    @classmethod
    def _declare(cls: type[Kind], name: str | None, spec: TensorSpec) -> Kind:
        """Add a tensor with no producer to the current graph, under the open name scopes."""
        context = get_current_context()
        scoped = "/".join((*context.name_scopes, str(name) if name else "t"))
        return cls._create(context.graph, scoped, spec, context.source or user_line())

    @property
    def id(self) -> str:
        """The graph's id and the name, joined by `/`. It is unique in the Ir."""
        return f"{self.graph.id}/{self._name}" if self.graph.id else self._name

    @property
    def name(self) -> str:
        """The name under its name scopes. It is unique in the graph."""
        return self._name

    @property
    def plain_name(self) -> str:
        """For a result that is named after another tensor, such as `w#cast`, its op's: `cast:7`. Else `name`."""
        return self._plain_name or self._name

    @property
    def scope(self) -> str:
        """The id of the tensor's graph."""
        return self.graph.id

    @property
    def ir(self) -> Ir:
        """The Ir that the tensor is in."""
        return self.graph.ir

    @property
    def erased(self) -> bool:
        """Whether an edit has removed the tensor from its graph."""
        return self.graph._tensors.get(self._name) is not self

    @property
    def consumers(self) -> tuple[Op, ...]:
        """The ops that take this tensor, in the order they came to."""
        return tuple(self._consumers)

    @property
    def dtype(self) -> dtypes.dtype:
        """The element type."""
        return self.spec.dtype

    @property
    def shape(self) -> Shape:
        """The size of each axis, on one replica."""
        return self.spec.shape

    @property
    def meta_shape(self) -> Shape:
        """For a replica's shard, the shape of the whole. Otherwise `()`."""
        return self.spec.meta_shape

    @property
    def rank(self) -> int:
        """The number of axes."""
        return len(self.spec.shape)

    @property
    def nelms(self) -> int:
        """The number of elements."""
        return math.prod(self.spec.shape)

    @property
    def location_info(self) -> LocationInfo:
        """Whether the storage is remote or sharded."""
        return LocationInfo()

    @property
    def in_sync_with_ipu(self) -> bool:
        """False for a variable from a run until its next transfer to the host."""
        return True

    @property
    def ipu(self) -> int:
        """The IPU that holds the tensor: its producer's, or else that of its call sites or its uses."""
        return self._placement().ipu

    @property
    def tile_set(self) -> TileSetName:
        """`"compute"` or `"io"`, found as `ipu` is."""
        return self._placement().tile_set

    @names_user_line
    def _placement(self) -> Placement:
        placement = placement_of(self)
        if placement is None:
            raise UndefinedValue(f"{self.name} has no place yet, because no op makes or uses it")
        return placement

    def strides(self, shape: Iterable[int] | None = None) -> Shape:
        """The row-major strides in bytes, of this tensor's shape or the given one."""
        sizes = self.shape if shape is None else as_shape(shape)
        return tuple(math.prod(sizes[axis + 1 :]) * self.dtype.itemsize for axis in range(len(sizes)))

    @property
    def T(self) -> Tensor:
        """A copy with all axes reversed."""
        return popxl.ops.transpose(self)

    @property
    def T_(self) -> Tensor:
        """A view with all axes reversed."""
        return popxl.ops.transpose_(self)

    @_takes_permutation
    def transpose(self, permutation: Iterable[int] | None = None) -> Tensor:
        """See `ops.transpose`."""
        return popxl.ops.transpose(self, permutation)

    @_takes_permutation
    def transpose_(self, permutation: Iterable[int] | None = None) -> Tensor:
        """See `ops.transpose_`."""
        return popxl.ops.transpose_(self, permutation)

    @_takes_shape
    def reshape(self, shape: Iterable[int]) -> Tensor:
        """See `ops.reshape`."""
        return popxl.ops.reshape(self, shape)

    @_takes_shape
    def reshape_(self, shape: Iterable[int]) -> Tensor:
        """See `ops.reshape_`."""
        return popxl.ops.reshape_(self, shape)

    def flatten(self) -> Tensor:
        """See `ops.flatten`."""
        return popxl.ops.flatten(self)

    def flatten_(self) -> Tensor:
        """See `ops.flatten_`."""
        return popxl.ops.flatten_(self)

    def detach(self) -> Tensor:
        """See `ops.detach`."""
        return popxl.ops.detach(self)

    def detach_(self) -> Tensor:
        """See `ops.detach_`."""
        return popxl.ops.detach_(self)

    def diag(self) -> Tensor:
        """The main diagonal of a matrix."""
        return popxl.ops.shapes.diagonal(self)

    def copy_to_ipu(self, destination: int, source: int | None = None) -> Tensor:
        """See `ops.ipu_copy`."""
        return popxl.ops.ipu_copy(self, destination, source)

    def _operand(self, value: Any) -> Tensor:
        if isinstance(value, Tensor):
            return value
        constant = as_constant(value, self.dtype)
        if not constant.nelms:
            raise ValueError(f"an operand beside {self.name} has no elements")
        return constant

    def __iadd__(self: Kind, other: Any) -> Kind:
        popxl.ops.add_(self, self._operand(other))
        return self

    def __pow__(self, other: Any) -> Tensor:
        # An integer tensor's exponent is left to the op, which refuses a fraction instead of truncating it.
        return popxl.ops.pow(self, other if self.dtype.is_int else self._operand(other))

    def __rpow__(self, other: Any) -> Tensor:
        return popxl.ops.pow(self._operand(other), self)

    def __neg__(self) -> Tensor:
        return popxl.ops.negate(self)

    def __invert__(self) -> Tensor:
        return popxl.ops.logical_not(self)

    def __getitem__(self, key: Any) -> Tensor:
        return popxl.ops.subscript.subscript(self, key)

    def __len__(self) -> int:
        if not self.shape:
            raise ValueError(f"{self.name} is a scalar, so it has no length")
        return self.shape[0]

    def __bool__(self) -> bool:
        # Programs write `if bias:` for `if bias is not None:`, which works in Graphcore's PopXL unless it is a scalar.
        is_condition = self.dtype is dtypes.bool and self.producer and self.producer.definition.elementwise
        if self.shape and not is_condition:
            return len(self) > 0
        raise ValueError(
            f"{self.name} has no truth value: Python's `if`, `while`, `and`, `or` and `not` run while the graph is "
            "built, before any value exists. Choose between values with ops.where or between graphs with "
            "ops.conditional, and loop with ops.while_loop. To test for a missing tensor, write `is not None`"
        )

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(
            f"{self.name} has no value on the host: use ops.host_store or Session.get_tensor_data"
        )

    def __repr__(self) -> str:
        return f"{type(self).__name__}[{self.id} {self.dtype} {self.shape}]"


# The methods of NumPy's and PyTorch's tensors that ours lack, by what to use instead.
_SAME_NAME = """abs argmax argmin ceil clamp clip cos cumsum exp floor gather log matmul max mean min pow prod relu
sigmoid sin softmax split sqrt squeeze sum tanh topk unsqueeze"""
_INSTEAD = {
    **{name: f"ops.{name}(t, ...)" for name in _SAME_NAME.split()},
    **dict.fromkeys(("astype", "to", "float", "half"), "ops.cast(t, dtype)"),
    **dict.fromkeys(("item", "numpy", "tolist"), "ops.host_store, and read what Session.run returns"),
    **dict.fromkeys(("size", "numel"), "t.shape or t.nelms"),
    **dict.fromkeys(("ndim", "dim"), "t.rank"),
    **dict.fromkeys(("backward", "grad"), "popxl.transforms.autodiff or popxl_addons.backward"),
    "permute": "t.transpose(permutation)",
    "view": "t.reshape_(shape)",
}
for _name, _instead in _INSTEAD.items():  # not a __getattr__, which would slow every other attribute down
    setattr(Tensor, _name, Missing(f"a tensor has no attribute {_name!r}: use {_instead}"))


class StoredTensor(Tensor):
    """A tensor whose data comes from the host. No op makes it, so it lives where it is used."""

    def copy_to_ipu(self, dst: int, src: int) -> Tensor:  # type: ignore[override]
        """See `ops.ipu_copy`. The source must be given."""
        return popxl.ops.ipu_copy(self, dst, src)


class Constant(StoredTensor):
    """A tensor with a fixed value, the same on every replica."""

    _data: Array

    @classmethod
    def _holding(cls, data: Array, name: str | None) -> Constant:
        data.flags.writeable = False
        constant = cls._declare(name, TensorSpec(data.shape, dtypes.dtype.as_dtype(data)))
        constant._data = data
        return constant

    @property
    def data(self) -> Array:
        """The value, read-only."""
        return self._data


def placeholder(graph: Graph, like: Tensor) -> Tensor:
    """A tensor of a draft graph that nothing makes, to stand for one of another graph."""
    return Tensor._create(graph, like.name, like.spec, like.source)


def constant_in(graph: Graph, name: str, data: Array, spec: TensorSpec, source: SourceLine) -> Constant:
    """A constant that shares `data`, whatever with-blocks are open."""
    constant = Constant._create(graph, name, spec, source)
    constant._data = data
    return constant


def as_constant(value: Any, dtype: dtypes.dtype) -> Constant:
    """A constant that serves an op. Its name never takes one that a user's tensor would get."""
    if isinstance(value, int | np.integer) and dtype.is_floating_point and dtype not in FLOAT8:
        value = float(value)  # beside floats, it may round
    try:
        data = to_numpy(np.asarray(value) if isinstance(value, np.memmap) else value, dtype)
    except TypeError:
        if tensor_hint(value):
            raise not_a_tensor("an operand must be a tensor, a number or an array", value) from None
        raise
    return Constant._holding(data, f"const:{get_current_context().graph._next_number()}")


# Arrays, torch tensors and nested sequences are all iterable.
host_tensor_types = (np.ndarray, Iterable)
HostTensor: TypeAlias = np.ndarray[Any, Any] | Iterable[Any]
HostScalarTensor: TypeAlias = HostTensor | int | float | bool
TensorLike: TypeAlias = Tensor | HostScalarTensor


if TYPE_CHECKING:  # any Tensor may be passed
    TensorByRef: TypeAlias = Tensor
else:

    class TensorByRef(Tensor):
        """Annotates a parameter of a traced function whose writes reach the caller's tensor."""
