"""Everything that is known about one kind of op."""

from __future__ import annotations

import enum
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from popxl._ir.context import Placement
    from popxl._ir.op import Op
    from popxl._ir.tensor.base import Tensor


_BY_NAME: dict[str, OpKind] = {}


class Rule:
    """A function that is handed only those of an op's named arguments that it has parameters for."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        parameters = inspect.signature(function).parameters.values()
        self._takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
        self._names = frozenset(parameter.name for parameter in parameters)

    def wants(self, name: str) -> bool:
        """Whether the function takes this argument."""
        return self._takes_all or name in self._names

    def __call__(self, arguments: Mapping[str, Any]) -> Any:
        """Call the function with the arguments that it takes."""
        return self.function(**{name: value for name, value in arguments.items() if self.wants(name)})


class Omitted:
    """Stands for a gradient that a rule leaves out, which is unknown. None stands for one that is zero."""


class Family(enum.Enum):
    """What sort of op a kind is. An op's in-place form and the ops of its gradient are in its family."""

    OTHER = enum.auto()
    MATMUL = enum.auto()
    CONVOLUTION = enum.auto()
    POOLING = enum.auto()
    NORM = enum.auto()
    SOFTMAX = enum.auto()
    REDUCTION = enum.auto()
    RANDOM = enum.auto()
    COLLECTIVE = enum.auto()
    HOST_TRANSFER = enum.auto()
    REMOTE_TRANSFER = enum.auto()
    DEVICE_COPY = enum.auto()  # between IPUs, or between an IPU's two sets of tiles
    CALL = enum.auto()
    REPEAT = enum.auto()  # a loop, with or without a count
    CONDITIONAL = enum.auto()
    CUSTOM = enum.auto()


@dataclass(eq=False, repr=False)
class OpKind:
    """The facts about a kind of op that transforms, the compiler and back ends need.

    Attributes:
        name: What `Op.kind` reads.
        family: What sort of op it is.
        gradient_of: For an op that exists to compute another's gradient, that other. It sets `family`.
        elementwise: Each result element depends only on the broadcast operands' elements at its position.
        exact: No way of rounding changes the results, as when the op only moves, chooses or draws values.
            A rule decides from the operands and attributes.
        writes: The operand that the op overwrites. The op's result aliases it, unless `hidden_write`.
        hidden_write: The results are new tensors, and the ambiguity check takes the write for a read.
        out_of_place: For an op that writes, the kind that has the same operands and returns a new tensor instead.
        checked_operands: The only operands that the ambiguity check sees, if not all.
        view: Maps the operands' views to the result's. The result aliases them unless `copies`.
        effect: The op acts on the world outside, so it runs even if its results are unused.
        channel: The attribute that holds the stream or buffer that the op transfers through.
        grouped: The op works within the groups of replicas in its attribute `group`. In a graph None stands for
            all replicas; in a Program it is always a ReplicaGrouping.
        sites: For control flow, the attribute that holds each Callee, with the operand that it is given.
        unbounded: The op is a loop that ends by its data, and so may never end.
        on_tiles: Row i of each result lies on the i-th tile of the attribute `tiles`.
        colocated: The operands that must share an IPU and tile set: all, none, or those named.
        placements: The places of the operands and of the results, where they are not the op's own.
        expansion: The op as a function of other ops, used when a back end declines it.
        gradient: The operands' gradients. Without one, a composite differentiates its expansion, and a
            primitive refuses a gradient that reaches a float result.
        bounds: The IndexBounds that a run holds the op's indices to: one, a list or None.
        differentiable: False makes the gradient zero. It is for `detach`, and for ops with no float operand.
        variadic: The operands that are lists of tensors.
        returns_sequence: The results are a sequence, even if there is only one.
        named_after: Gives the tensor, if any, whose name an op's result at a position takes, so that they sort alike.
    """

    name: str
    family: Family = Family.OTHER
    gradient_of: OpKind | None = None
    elementwise: bool = False
    exact: bool | Rule = False
    writes: str | None = None
    hidden_write: bool = False
    out_of_place: OpKind | None = None
    checked_operands: tuple[str, ...] | None = None
    view: Rule | None = None
    copies: bool = False
    effect: bool = False
    channel: str | None = None
    grouped: bool = False
    sites: tuple[tuple[str, str], ...] = ()
    unbounded: bool = False
    on_tiles: bool = False
    colocated: bool | tuple[str, ...] = True
    placements: Callable[[Op], tuple[Sequence[Placement], Sequence[Placement]]] | None = None
    expansion: Rule | None = None
    gradient: Rule | None = None
    bounds: Rule | None = None
    differentiable: bool = True
    variadic: frozenset[str] = frozenset()
    returns_sequence: bool = False
    named_after: Callable[[Op, int], Tensor | None] | None = None

    def __post_init__(self) -> None:
        if self.gradient_of:
            self.family = self.gradient_of.family
        _BY_NAME.setdefault(self.name, self)

    @staticmethod
    def named(name: str) -> OpKind:
        """The first kind that was defined with this name, or else one of which nothing is known."""
        return _BY_NAME.get(name) or OpKind(name)

    @property
    def returns_target(self) -> bool:
        """Whether the result is the overwritten operand."""
        return self.writes is not None and not self.hidden_write

    @property
    def aliases(self) -> bool:
        """Whether the result is a view of the operands, so that the op reads and writes nothing."""
        return self.view is not None and not self.copies

    def group(self, names: Sequence[str], values: Sequence[Any]) -> dict[str, Any]:
        """Arrange one value per operand by name. An operand that is a list of tensors gets a tuple."""
        if not self.variadic:
            return dict(zip(names, values, strict=True))
        lists: dict[str, list[Any]] = {name: [] for name in (*names, *sorted(self.variadic))}
        for name, value in zip(names, values, strict=True):
            lists[name].append(value)
        return {name: tuple(found) if name in self.variadic else found[0] for name, found in lists.items()}

    def __repr__(self) -> str:
        return f"OpKind[{self.name}]"
