"""Walks nodes, keeping the value of each name. Subgraphs and function bodies get scopes of their own."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import NodeProto, helper

import popxl
from popxl import Tensor, editing, ops
from popxl.errors import CoreError, ModelImportError
from popxl.importers.onnx import (
    adapters,
    affine,
    analysis,
    element_types,
    function_bodies,
    narrowing,
    opset6,
    popart_dialect,
    registry,
)
from popxl.importers.onnx.calling import apply_rule
from popxl.importers.onnx.files import Stored, read_tensor, stored_tensors, stored_type
from popxl.importers.onnx.node import Conversion, Node, SeedNeeded
from popxl.importers.onnx.padded import Padded
from popxl.importers.onnx.partials import checked_partials
from popxl.importers.onnx.placement import IPU_ATTRIBUTE, NodePlacement, value_placement
from popxl.importers.onnx.problems import (
    NO_CONVERTER,
    STRINGS,
    Blocked,
    Unknown,
    UnsupportedNode,
    any_unknown,
)
from popxl.importers.onnx.stand_ins import convert_with
from popxl.importers.onnx.values import Value, cast, is_narrow_float, items_of, rounded_like, unrounded

_MAX_DEPTH = 40


class Scope:
    """The names of one graph or function body.

    Args:
        conversion: What all scopes share.
        opsets: The version of each domain.
        parent: The scope whose names this one can read, or for a function, the one that calls it.
    """

    def __init__(
        self, conversion: Conversion, opsets: Mapping[str, int], parent: Scope | None = None
    ) -> None:
        self.conversion, self.opsets, self.parent = conversion, opsets, parent
        self.depth: int = 0 if parent is None else parent.depth + 1
        self.values: dict[str, Value] = {}
        self.stored: dict[str, Stored] = {}  # read when first used
        self.read: Callable[[Stored], Value] = functools.partial(
            read_tensor, model_path=conversion.model_path
        )
        self.emulated: dict[str, np.dtype[Any]] = {}
        self.hides_parent = False  # if set, the parent's values count as unknown
        self.graph: popxl.Graph | None = None  # set if the scope fills a graph other than its parent's
        self.captured: dict[Tensor, Tensor] = {}  # that graph's input for each outer tensor
        self.trip: Tensor | None = None  # counts the runs of that graph, if it is a loop's body
        if self.depth > _MAX_DEPTH:
            raise ModelImportError(f"subgraphs and functions nest more than {_MAX_DEPTH} deep")

    def __contains__(self, name: str) -> bool:
        return name in self.values or name in self.stored or (self.parent is not None and name in self.parent)

    def __getitem__(self, name: str) -> Value:
        if name not in self.values:
            if name in self.stored:
                stored = self.stored[name]
                is_text = stored_type(stored) == onnx.TensorProto.STRING
                self.bind(name, STRINGS if is_text else self.read(stored))
            elif self.parent is None:
                raise ModelImportError(f"nothing defines the tensor {name!r}")
            else:
                self.bind(name, self.from_outside(self.parent[name]), self.parent.emulated_type(name))
        return self.values[name]

    def bind(self, name: str, value: Value, exact: np.dtype[Any] | None = None) -> None:
        """Give a name its value. `exact` is the type that the value stands for, if that may be emulated."""
        if isinstance(value, np.ndarray | np.generic):
            exact = exact or value.dtype
            value = np.asarray(value, element_types.holder(value.dtype, self.conversion.keep_bfloat16))
        elif self.conversion.downcast is not False and narrowing.was_widened(value):
            value, exact = value.producer.inputs[0], value.dtype.as_numpy()
        self.values[name] = value
        self.emulated.pop(name, None)
        if exact is not None and (self.conversion.is_emulated(exact) or narrowing.is_short(value, exact)):
            self.emulated[name] = exact

    def emulated_type(self, name: str) -> np.dtype[Any] | None:
        """The type that a value stands for, if popxl lacks it or the value is held in fewer bits."""
        return self.emulated.get(name)

    def seed(self) -> Tensor:
        """The conversion's seed, as a tensor of this scope's graph."""
        seed = self.conversion.seed if self.parent is None else self.from_outside(self.parent.seed())
        if not isinstance(seed, Tensor):
            raise SeedNeeded("it draws random numbers, but there is no seed")
        return seed if self.trip is None else ops.create_random_seed(seed, cast(self.trip, popxl.uint32) + 1)

    def from_outside(self, value: Value) -> Value:
        """One of the parent's values, as this scope sees it."""
        if self.hides_parent:
            return Unknown(_at_run_time(value))
        if isinstance(value, list):
            return [self.from_outside(item) for item in value]
        if self.graph is not None and isinstance(value, Padded):
            self.refuse_padded([value], "a subgraph")
            return Unknown(at_run_time=True)
        if self.graph is None or not isinstance(value, Tensor):
            return value
        if value not in self.captured:
            with self.graph:
                self.captured[value] = popxl.graph_input(value.shape, value.dtype, value.name)
            if value in self.conversion.weights:
                self.conversion.weights[self.captured[value]] = self.conversion.weights[value]
        return self.captured[value]

    @property
    def is_nested(self) -> bool:
        """Whether this scope's ops go in a branch or a loop's body, and not in the conversion's own graph."""
        return self.graph is not None or (self.parent is not None and self.parent.is_nested)

    @property
    def is_repeated(self) -> bool:
        """Whether this scope's ops go in a loop's body that is not unrolled."""
        return self.trip is not None or (self.parent is not None and self.parent.is_repeated)

    def refuse_padded(self, values: Iterable[Value], reader: str) -> bool:
        """Record the faults behind those values whose shapes depend on data, and say whether there are any."""
        padded, problems = [x for x in values if isinstance(x, Padded)], self.conversion.problems
        for x in padded:
            if all(each[:3] != x.origin[:3] for each in problems):
                problems[x.refusal(reader)] = None
        return bool(padded)

    def reached(self, t: Tensor) -> Tensor:
        """A tensor of the conversion's own graph, as this scope sees it."""
        return t if self.parent is None else self.from_outside(self.parent.reached(t))

    def child(self) -> Scope:
        """A scope for a subgraph. Once its `graph` is set, the tensors that it reads become inputs of that."""
        return Scope(self.conversion, self.opsets, self)

    def run(self, graph: onnx.GraphProto, inputs: Sequence[Value]) -> list[Value]:
        """Convert a subgraph in a child of this scope, and return its outputs."""
        scope = self.child()
        scope.stored = stored_tensors(graph)
        names = [each.name for each in graph.input]
        if not len(names) - len(scope.stored) <= len(inputs) <= len(names):
            raise ValueError(f"its subgraph has {len(names)} inputs, but is given {len(inputs)}")
        for name, value in zip(names, inputs, strict=False):
            scope.bind(name, value)
        names = [each.name for each in graph.output]
        values = scope._outputs(graph.node, names)
        if self.refuse_padded(values, "an output of a subgraph"):
            raise Blocked
        outputs = zip(values, map(scope.emulated_type, names), strict=True)
        return [narrowing.in_64_bits(value, exact) for value, exact in outputs]

    def _outputs(self, nodes: Iterable[NodeProto], names: Sequence[str]) -> list[Value]:
        for node in analysis.ordered_nodes(nodes, names):
            self.convert(node)
        outputs = [self[name] for name in names]
        if any_unknown(outputs):
            raise Blocked
        return outputs

    def convert(self, proto: NodeProto) -> None:
        """Bind a node's outputs. If that fails, the reason is recorded and they are `Unknown`."""
        names = list(proto.input)
        # A stored tensor that cannot be read is the file's fault, not the node's, so that error is not caught.
        inputs = [self[name] if name and name in self else None for name in names]
        try:
            if missing := [name for name in names if name and name not in self]:
                raise ValueError(f"nothing defines its input {missing[0]!r}")
            self._convert(proto, inputs)
        except SeedNeeded:
            raise
        except Exception as error:
            if not isinstance(error, Blocked):
                self._report(proto, error)
            at_run_time = proto.op_type not in analysis.READS_ONLY_TYPES and any(map(_at_run_time, inputs))
            self.values.update(dict.fromkeys(filter(None, proto.output), Unknown(at_run_time)))

    def _report(self, proto: NodeProto, error: Exception) -> None:
        reason = str(error).partition("\n")[0]
        if not isinstance(error, CoreError | ValueError | TypeError):  # a malformed node broke its rule
            reason = f"it is not valid ({type(error).__name__}: {reason})"
        name, domain = analysis.node_name(proto), analysis.plain_domain(proto.domain)
        self.conversion.problems[UnsupportedNode(name, proto.op_type, domain, reason)] = None

    def _convert(self, proto: NodeProto, inputs: list[Value]) -> None:
        attributes = {registry.parameter_name(a.name): _attribute_value(a) for a in proto.attribute}
        hints = {name: attributes.pop(name) for name in list(attributes) if name.startswith("__")}
        key, (ipu, stage) = analysis.function_key(proto), self._placement(proto)
        opset = self.opsets.get(key[0], 1)
        partials_type = (
            checked_partials(proto, hints["__partials_type"]) if "__partials_type" in hints else None
        )
        node = Node(proto, self, self.conversion, opset, inputs, partials_type)
        with contextlib.ExitStack() as blocks:
            if stage is not None:
                blocks.enter_context(editing.tagging(editing.STAGE_TAG, stage))
            if ipu is not None:
                self.conversion.spans_ipus = True
                blocks.enter_context(popxl.ipu(ipu))
                blocks.enter_context(editing.unchecked_placement())
            if key in self.conversion.functions:
                self._call(node, self.conversion.functions[key])
            elif stand_in := editing.find_stand_in(proto.op_type, key[0]):
                if self.refuse_padded(inputs, node.title):
                    raise Blocked
                convert_with(stand_in, node, attributes)
            else:
                if not key[0] and opset <= 6:
                    opset6.modernise(node, attributes)
                if not key[0] and self.conversion.as_popart and not self.conversion.defining:
                    popart_dialect.restate(node, attributes)
                self._convert_operator(node, key[0], attributes)
            for name in proto.output if ipu is not None and IPU_ATTRIBUTE in hints else ():
                if value_placement(self.values.get(name)).ipu not in (None, ipu):  # an input, passed on
                    self.values[name] = ops.identity(self.values[name])

    def _placement(self, proto: NodeProto) -> NodePlacement:
        """An unmarked node follows what it reads or, in a subgraph or a function, the node around it."""
        placer = self.conversion.placer
        followed = None if self.parent else map(self.values.get, analysis.names_read(proto))
        return NodePlacement() if placer is None else placer.place(proto, followed)

    def _convert_operator(self, node: Node, domain: str, attributes: dict[str, Any]) -> None:
        proto = node.proto
        rule = registry.RULES.get((domain, proto.op_type))
        schema = registry.schema_of(domain, proto.op_type, node.opset)
        if rule is None and (schema is None or not function_bodies.has_body(schema)):
            raise ValueError(NO_CONVERTER)
        if rule is not None and not domain and node.opset > registry.NEWEST_OPSET:
            is_known = schema is not None and node.opset <= onnx.defs.onnx_opset_version()
            if not is_known or schema.since_version > registry.NEWEST_OPSET:  # type: ignore[union-attr]
                raise ValueError(
                    f"opset {node.opset} is newer than {registry.NEWEST_OPSET}, the last supported"
                )
        try:
            if rule is not None and (refusal := rule.refusal(list(proto.input), attributes)):
                raise ValueError(refusal)
            if any(value is STRINGS for value in node.inputs):
                raise ValueError("string tensors are not supported")
            if (unfixed := _unfixed_input(node, domain)) and not adapters.may_adapt(node, domain):
                raise ValueError(unfixed)
            if any_unknown(node.inputs):
                raise Blocked
        except (ValueError, Blocked):
            self._check_subgraphs(proto)
            raise
        types = [self.emulated_type(name) for name in proto.input]
        results: Sequence[Value] | None = None
        given, long_type = node.inputs, None
        if unfixed or any(isinstance(value, Padded) for value in given):
            if rule is not None:
                origin = UnsupportedNode(analysis.node_name(proto), proto.op_type, domain, unfixed)
                with editing.as_one_op(proto.op_type):
                    results = adapters.adapted(adapters.Call(rule, node, attributes, origin), types)
            if results is None:
                self._check_subgraphs(proto)
                raise Blocked if self.refuse_padded(given, node.title) else ValueError(unfixed)
        else:
            node.inputs, long_type = narrowing.operands(proto.op_type, given, types)
            if rule is None:
                assert schema is not None
                return self._call_standard_body(node, schema)
            with editing.as_one_op(proto.op_type):
                results = apply_rule(rule, node, attributes)
            results = affine.followed(rule, node, given, attributes, results, long_type)
        for index, name in enumerate(proto.output):
            if name and index >= len(results):
                raise ValueError(f"it lists {len(proto.output)} outputs, but has only {len(results)}")
            if name:
                exact = node.result_type or long_type or self._inherited_type(node, schema, index)
                self.bind(name, results[index], exact)

    def _check_subgraphs(self, proto: NodeProto) -> None:
        """Find what else is unsupported inside a node that cannot be converted."""
        scope = self.child()
        scope.hides_parent = True
        for graph in analysis.subgraphs(proto):
            with contextlib.suppress(Blocked):
                scope.run(graph, [Unknown(False)] * len(graph.input))

    def _inherited_type(
        self, node: Node, schema: onnx.defs.OpSchema | None, index: int
    ) -> np.dtype[Any] | None:
        """The emulated type of an input that, by the operator's definition, has this output's type."""
        if not self.emulated or schema is None or node.proto.op_type in ("Cast", "CastLike"):
            return None
        position = _input_typed_like(schema, index)
        names = node.proto.input
        return None if position is None or position >= len(names) else self.emulated_type(names[position])

    def _call(self, node: Node, function: onnx.FunctionProto, conversion: Conversion | None = None) -> None:
        opsets = {**self.opsets, **analysis.opset_versions(function.opset_import)}
        scope = Scope(conversion or self.conversion, opsets, self)
        scope.values = dict.fromkeys(function.input)
        for inner, outer, value in zip(function.input, node.proto.input, node.inputs, strict=False):
            scope.bind(inner, value, self.emulated_type(outer))
        pairs = zip(function.output, node.proto.output, strict=False)
        wanted = {outer: inner for inner, outer in pairs if outer}
        nodes = function_bodies.bound_nodes(function, node.proto)
        absent = {name for name in function.input if scope.values[name] is None}
        for each in nodes if absent else ():
            each.input[:] = ["" if name in absent else name for name in each.input]
        outputs = scope._outputs(nodes, list(wanted.values()))
        for (outer, inner), value in zip(wanted.items(), outputs, strict=True):
            self.bind(outer, value, scope.emulated_type(inner))

    def _call_standard_body(self, node: Node, schema: onnx.defs.OpSchema) -> None:
        """The user never wrote the body's nodes, so a problem in them is reported as this node's.

        They are steps of one operator, so a narrow float goes through them as float32.
        """
        given = node.inputs
        if not any(analysis.subgraphs(node.proto)):
            node.inputs = [unrounded(value) for value in given]
        named = zip(node.proto.input, node.inputs, strict=True)
        types = [function_bodies.type_proto(value, self.emulated_type(name)) for name, value in named]
        function = function_bodies.standard_body(schema, node.proto, node.opset, types)
        inner = dataclasses.replace(self.conversion, problems={}, defining=node.proto.op_type)
        try:
            self._call(node, function, inner)
        except Blocked:
            if not inner.problems:
                raise
            first = next(iter(inner.problems))
            raise ValueError(f"a {first.operator} in its definition fails: {first.reason}") from None
        for index, name in enumerate(node.proto.output):
            position = _input_typed_like(schema, index) or 0
            like = given[position] if any(node.proto.input[position : position + 1]) else given[0]
            if name and is_narrow_float(like):
                self.bind(name, rounded_like(self.values[name], like))


def _input_typed_like(schema: onnx.defs.OpSchema, output: int) -> int | None:
    """The first input that, by the operator's definition, has an output's type."""
    kind = schema.outputs[min(output, len(schema.outputs) - 1)].type_str
    return next((i for i, formal in enumerate(schema.inputs) if formal.type_str == kind), None)


def _at_run_time(value: Value) -> bool:
    return any(
        isinstance(x, Tensor | Padded) or (type(x) is Unknown and x.at_run_time) for x in items_of(value)
    )


def _unfixed_input(node: Node, domain: str) -> str:
    """The complaint about an input that should be known at import and is not, or nothing."""
    for position in registry.constant_positions(domain, node.proto.op_type):
        if position < len(node.inputs) and _at_run_time(node.inputs[position]):
            return (
                f"its input {node.proto.input[position]!r} is known only at run time, but shapes and trip counts "
                "must be known at import"
            )
    return ""


def _attribute_value(attribute: onnx.AttributeProto) -> Any:
    value = helper.get_attribute_value(attribute)
    if attribute.type == attribute.STRINGS:
        return [item.decode(errors="replace") for item in value]
    return value.decode(errors="replace") if isinstance(value, bytes) else value
