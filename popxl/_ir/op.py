"""The nodes of a graph, and the one path that creates them."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from popxl._base.source import SourceLine, user_line
from popxl._base.traversal import reachable
from popxl._ir.context import Context, Placement, TileSetName
from popxl._ir.naming import names_of_result
from popxl._ir.op_kind import Family, OpKind
from popxl._ir.tensor.base import Tensor
from popxl._ir.tensor.spec import TensorSpec
from popxl._ir.tensor.tiled import mark_tiled, tiles_of_result

if TYPE_CHECKING:
    from popxl._ir.graph import Graph

# The tag that the transfers of one merged exchange share a value of.
EXCHANGE_TAG = "exchange"

# The tag that holds, on each op of a gradient graph, the kind of the forward op that it serves.
GRADIENT_TAG = "gradient_of"

# The tag of the ops that compute an activation again for the backward pass.
RECOMPUTED_TAG = "recomputed"

# What the name of a gradient has before that of its tensor.
GRADIENT_PREFIX = "Gradient___"

# The tag of the gradient ops that depend on the provided gradients. It holds the position of an operand that does.
SCALED_TAG = "scaled"

# The tag of the ops that were made under `no_backprop`.
NO_BACKPROP_TAG = "no_backprop"

# The tag that holds, on the ops that were made under `editing.lasting_writes`, what they do.
LASTING_TAG = "lasting"

# The tag of the call sites that were made under `editing.scratch_arguments`.
SCRATCH_TAG = "scratch"

# The tag that holds an op's pipeline stage.
STAGE_TAG = "pipeline_stage"

# The tag of the matmuls that Poplar is to plan as passes of a fully connected layer.
FULLY_CONNECTED_TAG = "use_fc_pass"

# The tag that holds the name of the ONNX node that an op comes from.
ONNX_NODE_TAG = "onnx_node"

# The tag of the ops that were made under `extending.portable`.
PORTABLE_TAG = "portable"

# The tag that holds, on the ops that were made under `editing.as_one_op`, the name of what they stand for.
PART_TAG = "part_of"

# The tag that holds a MicroBatchTag, on the ops that were made under `editing.for_micro_batch`.
MICRO_BATCH_TAG = "micro_batch"

# What stands for the count of a while loop, and the largest that a repeat may have.
MOST_TRIPS = 2**63 - 1


class MicroBatchTag(NamedTuple):
    """Which micro-batch an op works on. `editing.for_micro_batch` explains the fields."""

    first: int
    in_loop: bool
    stage: int | None
    is_scaffold: bool


class Callee(NamedTuple):
    """How one call, repeat or branch uses a graph."""

    graph: Graph
    inputs: tuple[Tensor, ...]  # the graph's input for each argument of the call site
    outputs: tuple[int, ...]  # the graph's output for each result of the call site
    modified: frozenset[Tensor] = frozenset()  # inputs that this call site alone takes by reference
    carried: tuple[Tensor, ...] = ()  # for a repeat, the input that each result feeds

    @property
    def returned(self) -> tuple[Tensor, ...]:
        """The graph's tensor for each result of the call site."""
        return tuple(self.graph._outputs[index] for index in self.outputs)

    def with_graph(self, graph: Graph) -> Callee:
        """The same use of a graph that has the same inputs and outputs."""
        twin = dict(zip(self.graph.inputs, graph.inputs, strict=True)).__getitem__
        return self._replace(
            graph=graph,
            inputs=tuple(map(twin, self.inputs)),
            modified=frozenset(map(twin, self.modified)),
            carried=tuple(map(twin, self.carried)),
        )

    def by_ref(self, graph_input: Tensor) -> bool:
        """Whether the call site copies this input back."""
        return graph_input in self.modified or self.graph._inputs[graph_input]


class Bindings:
    """Look-ups between a call site's tensors and its callees', which stay cheap with thousands of arguments.

    Attributes:
        arguments: For each callee, the argument of each input.
        inputs: The callees' inputs that each argument is given for.
        result_index: The position of each result.
    """

    def __init__(self, op: Op) -> None:
        self._made_from = self._state(op)
        self.arguments = [dict(zip(callee.inputs, given, strict=True)) for callee, given in op.sites]
        self.inputs: dict[Tensor, list[Tensor]] = {}
        for bound in self.arguments:
            for inner, outer in bound.items():
                self.inputs.setdefault(outer, []).append(inner)
        self.result_index = {t: index for index, t in enumerate(op.outputs)}

    @staticmethod
    def _state(op: Op) -> list[object]:
        return [op.inputs, op.outputs, *(callee.inputs for callee in op._callees())]

    def describes(self, op: Op) -> bool:
        """Whether the call site is still as it was."""
        return all(map(operator.is_, self._made_from, self._state(op)))


class Op:
    """One node of a graph. Change it only through `popxl.editing`, apart from its `tags`.

    Attributes:
        erased: Whether an edit has removed the op from its graph.
        position: A key that sorts a graph's ops into their order. An edit may change it.
        next_op: The op after this one in its graph.
        graph: The graph that the op is in.
        id: A number that is unique in the Ir.
        definition: What is known about ops of this kind.
        inputs: The operands.
        input_names: The parameter that each operand was given for.
        outputs: The results.
        placement: The IPU and tile set.
        name_scopes: The name scopes that were open.
        label: The name given by `op_debug_context`, if any.
        source: The user's line.
        result_name: The name that was asked for the results, if any.
        tags: Free for transforms to use. Clones keep them.
    """

    graph: Graph
    id: int
    definition: OpKind
    inputs: tuple[Tensor, ...]
    input_names: tuple[str, ...]
    outputs: tuple[Tensor, ...]
    placement: Placement
    name_scopes: tuple[str, ...]
    label: str | None
    source: SourceLine
    tags: dict[str, Any]
    result_name: str | None = None
    next_op: Op | None
    position: int
    erased = False

    _attributes: dict[str, Any]
    _after: tuple[Op, ...]
    _previous: Op | None
    _bindings: Bindings | None = None

    @property
    def kind(self) -> str:
        """The kind of op, such as `"matmul"`."""
        return self.definition.name

    @property
    def family(self) -> Family:
        """What sort of op it is, such as `Family.NORM`."""
        return self.definition.family

    def is_a(self, *functions: Any) -> bool:
        """Whether this is one of these ops, as in `op.is_a(ops.add, ops.add_)`."""
        return any(self.definition is function.kind for function in functions)

    @property
    def stage(self) -> int | None:
        """The pipeline stage that `editing.STAGE_TAG` gives the op, if any."""
        return cast(int | None, self.tag(STAGE_TAG))

    @property
    def name(self) -> str:
        """The label or kind, under the name scopes."""
        return "/".join((*self.name_scopes, self.label or self.kind))

    @property
    def attributes(self) -> Mapping[str, Any]:
        """The arguments that are not tensors, by name."""
        return MappingProxyType(self._attributes)

    @property
    def operands(self) -> dict[str, Any]:
        """The tensor arguments by name. A list of tensors is a tuple."""
        return self.definition.group(self.input_names, self.inputs)

    @property
    def differentiable(self) -> bool:
        """False if the op's kind stops gradients, or it was made under `no_backprop`."""
        return self.definition.differentiable and not self.tag(NO_BACKPROP_TAG)

    @property
    def is_view(self) -> bool:
        """Whether the result only names elements of the operands, so that the op reads and writes nothing."""
        return self.definition.aliases

    @property
    def rearranges(self) -> bool:
        """Whether the op is a view, or a copy of one, such as a transpose."""
        return self.definition.view is not None

    @property
    def has_effect(self) -> bool:
        """Whether the op itself acts on the world outside, as a store or a print does."""
        return self.definition.effect

    @property
    def ipu(self) -> int:
        """The IPU that the op runs on."""
        return self.placement.ipu

    @property
    def tile_set(self) -> TileSetName:
        """`"compute"` or `"io"`."""
        return self.placement.tile_set

    @property
    def sites(self) -> list[tuple[Callee, tuple[Tensor, ...]]]:
        """For control flow, each callee with its arguments."""
        operands = self.operands if self.definition.sites else {}
        return [(self._attributes[callee], operands[given]) for callee, given in self.definition.sites]

    @property
    def most_trips(self) -> int:
        """The most times that control flow may run a callee. For a while loop it is 2**63 - 1."""
        return MOST_TRIPS if self.definition.unbounded else int(self._attributes.get("count", 1))

    @property
    def called_graphs(self) -> tuple[Graph, ...]:
        """The graphs that the op runs."""
        return tuple(self._attributes[callee].graph for callee, _ in self.definition.sites)

    @property
    def modified_inputs(self) -> tuple[Tensor, ...]:
        """The operands that the op overwrites, or passes by reference."""
        if self.definition.sites:
            return tuple(
                outer
                for callee, arguments in self.sites
                for inner, outer in zip(callee.inputs, arguments, strict=True)
                if callee.by_ref(inner)
            )
        written = self.definition.writes
        return (self.inputs[self.input_names.index(written)],) if written in self.input_names else ()

    @property
    def aliased_inputs(self) -> tuple[Tensor, ...]:
        """The operands whose storage the result shares."""
        if self.definition.returns_target:
            return self.modified_inputs
        return self.inputs if self.definition.aliases else ()

    @property
    def constraints(self) -> tuple[Op, ...]:
        """The ops that `in_sequence` or `editing.add_constraint` put directly before this one."""
        if any(op.erased for op in self._after):
            self._after = _surviving(self._after)
        return self._after

    @property
    def predecessors(self) -> list[Op]:
        """The constraints and the producers of the operands."""
        return [*self.constraints, *(t.producer for t in self.inputs if t.producer is not None)]

    @property
    def channel(self) -> Any:
        """The stream, remote buffer or graph that the op transfers through, or None."""
        return self._attributes[self.definition.channel] if self.definition.channel else None

    @property
    def bindings(self) -> Bindings:
        """For a call site, how its tensors pair with its callees'."""
        if self._bindings is None or not self._bindings.describes(self):
            self._bindings = Bindings(self)
        return self._bindings

    def tag(self, name: str, default: Any = None) -> Any:
        """One of the `tags`."""
        return self.tags.get(name, default)

    def precedes(self, other: Op) -> bool:
        """Whether this op comes before another of the same graph."""
        return self.position < other.position

    def _callees(self) -> list[Callee]:
        return [self._attributes[callee] for callee, _ in self.definition.sites]

    def _connect(self) -> None:
        for tensor in self.inputs:
            tensor._consumers[self] = None
            if tensor._usage is not None:
                tensor._usage.add(tensor, self)

    def _new_result(self, spec: TensorSpec, index: int) -> Tensor:
        name, plain_name = names_of_result(self, index)
        result = Tensor._create(self.graph, name, spec, self.source)
        result.producer, result._plain_name = self, plain_name
        if self.definition.on_tiles or self.definition.sites:
            mark_tiled(result, tiles_of_result(self, index))
        return result

    def __repr__(self) -> str:
        return f"Op[{self.id} {self.name} at {self.source.short}]"


def _surviving(ops: Sequence[Op]) -> tuple[Op, ...]:
    """Replace each erased op by what it followed, so that erasing breaks no chain of constraints."""
    return tuple(op for op in reachable(ops, lambda op: op._after if op.erased else ()) if not op.erased)


def create_op(
    context: Context,
    kind: OpKind,
    operands: tuple[Sequence[str], Sequence[Tensor]],
    attributes: dict[str, Any],
    results: Sequence[TensorSpec],
    result_name: str | None = None,
    tags: Mapping[str, Any] | None = None,
) -> Op:
    """Add a node to the context's graph and tell the graph's hooks. The operands are already checked."""
    graph = context.graph
    op = Op()
    op.graph = graph
    op.id = graph._next_number()
    op.definition = kind
    op.input_names, op.inputs = tuple(operands[0]), tuple(operands[1])
    op.placement = context.placement
    op.name_scopes = context.name_scopes
    op.label = context.label
    op.source = context.source or user_line()
    op._attributes = attributes
    if result_name:
        op.result_name = str(result_name)
    op.tags = dict(tags) if tags else {}
    if not context.backprop:
        op.tags[NO_BACKPROP_TAG] = True
    op.outputs = tuple([op._new_result(spec, index) for index, spec in enumerate(results)])
    op._after = context.order(op)
    op._connect()
    before = context.insert_before
    graph._insert(op, before if before is not None and before.graph is graph else None)
    for hook in tuple(graph._hooks.values()):
        hook(op)
    return op
