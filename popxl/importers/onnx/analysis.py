"""Questions about a list of nodes that need no types or values."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

import onnx
from onnx import NodeProto

from popxl.errors import ModelImportError
from popxl.extending import post_order, reachable
from popxl.importers.onnx.registry import constant_positions

Functions = dict[tuple[str, str, str], onnx.FunctionProto]

READS_ONLY_TYPES = frozenset({"Shape", "Size", "SequenceLength", "OptionalHasElement", "EyeLike"})
_ACTING = frozenset({"Abort", "CopyVarUpdate", "PrintTensor"})  # needed even if no output of theirs is


def plain_domain(domain: str) -> str:
    """ONNX's own domain has two spellings, of which this gives the empty one."""
    return "" if domain == "ai.onnx" else domain


def node_name(node: NodeProto) -> str:
    """A node's name. One that has none goes by that of its first output."""
    name = node.name or next(iter(node.output), "")
    return name.decode(errors="replace") if isinstance(name, bytes) else name  # as protobuf gives non-UTF-8


def opset_versions(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    """The version of each domain."""
    return {plain_domain(opset.domain): opset.version for opset in imports}


def function_key(node: NodeProto) -> tuple[str, str, str]:
    """Identifies the function that a node would call."""
    return plain_domain(node.domain), node.op_type, node.overload


def subgraphs(node: NodeProto) -> Iterator[onnx.GraphProto]:
    """The branches or the body of a node."""
    return (a.g for a in node.attribute if a.type == a.GRAPH and not a.ref_attr_name)


def nested_nodes(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
    """The nodes, and those of their subgraphs."""
    for node in nodes:
        yield node
        yield from nested_nodes(inner for graph in subgraphs(node) for inner in graph.node)


def _defined_in(graph: onnx.GraphProto) -> set[str]:
    names = {name for node in graph.node for name in node.output}
    names.update(each.name for each in graph.input)
    names.update(t.name for t in graph.initializer)
    return names.union(t.values.name for t in graph.sparse_initializer)


def names_read(node: NodeProto) -> list[str]:
    """A node's inputs, and the names that its subgraphs take from outside."""
    names = [name for name in node.input if name]
    for graph in subgraphs(node):
        local = _defined_in(graph)
        inside = [name for inner in graph.node for name in names_read(inner)] + [o.name for o in graph.output]
        names += [name for name in inside if name not in local]
    return names


def ordered_nodes(nodes: Iterable[NodeProto], wanted: Iterable[str] | None = None) -> list[NodeProto]:
    """The nodes that the wanted names need (by default all), each after those that it reads, and else in order."""
    listed = list(nodes)
    producers = {name: index for index, node in enumerate(listed) for name in node.output if name}
    sources = [[producers[name] for name in names_read(node) if name in producers] for node in listed]
    roots = range(len(listed)) if wanted is None else [producers[n] for n in wanted if n in producers]
    acting = [i for i, node in enumerate(listed) if any(n.op_type in _ACTING for n in nested_nodes([node]))]
    # One more node, which reads all that are needed.
    sources.append(sorted(reachable([*roots, *acting], sources.__getitem__)))

    def refuse_cycle(reader: int, source: int) -> None:
        raise ModelImportError(f"the graph has a cycle through {listed[source].output[0]!r}")

    return [listed[index] for index in post_order(len(listed), sources.__getitem__, refuse_cycle)[:-1]]


def assigned_names(nodes: Iterable[NodeProto]) -> set[str]:
    """The names that a CopyVarUpdate stores in, directly or as the input of a subgraph."""
    names: set[str] = set()
    for node in nodes:
        names.update(node.input[:1] if node.op_type == "CopyVarUpdate" else ())
        for graph in subgraphs(node):
            given = dict(zip((each.name for each in graph.input), node.input, strict=False))
            names.update(given.get(name, name) for name in assigned_names(graph.node))
    return names


def _varying(nodes: Iterable[NodeProto], functions: Functions, sources: Iterable[str]) -> set[str]:
    """The names whose values surely depend on those of the sources."""
    found = set(sources)
    for node in ordered_nodes(nodes) if found else ():
        key, graphs = function_key(node), list(subgraphs(node))
        if key in functions:
            function, others = functions[key], {k: f for k, f in functions.items() if k != key}
            inside = _varying(function.node, others, _passed(found, node.input, function.input))
            found.update(_passed(inside, function.output, node.output))
        elif graphs:  # a body's inputs and outputs line up with its node's at the end
            results = set(node.output)
            for graph in graphs:
                given = _passed(found, node.input[::-1], [each.name for each in graph.input][::-1])
                inside = _varying(graph.node, functions, found.union(given))
                results &= _passed(inside, [each.name for each in graph.output][::-1], node.output[::-1])
            found |= results
        elif node.op_type not in READS_ONLY_TYPES and "Sequence" not in node.op_type:
            read = node.input[: 1 if node.op_type == "CastLike" else None]
            found.update(() if found.isdisjoint(read) else filter(None, node.output))
    return found - {""}


def _passed(chosen: set[str], names: Iterable[str], counterparts: Iterable[str]) -> set[str]:
    return {other for name, other in zip(names, counterparts, strict=False) if name in chosen}


def needed_at_import(
    nodes: Sequence[NodeProto],
    functions: Functions,
    needed_outputs: Iterable[str] = (),
    streamed: Iterable[str] = (),
) -> set[str]:
    """The names whose values reach an input that must be a constant.

    What depends on the `streamed` names cannot be one anyway, so it makes no demand on its own inputs.
    """
    needed, varying = set(needed_outputs), _varying(nodes, functions, streamed)
    for node in reversed(ordered_nodes(nodes)):
        key = function_key(node)
        is_needed = any(name in needed and name not in varying for name in node.output)
        if key in functions:
            function, others = functions[key], {k: f for k, f in functions.items() if k != key}
            results, given = (
                _passed(needed, node.output, function.output),
                _passed(varying, node.input, function.input),
            )
            inside = needed_at_import(function.node, others, results, given)
            positions: Iterable[int] = [i for i, name in enumerate(function.input) if name in inside]
        elif is_needed and node.op_type not in READS_ONLY_TYPES:
            positions = range(1 if node.op_type == "CastLike" else len(node.input))
        else:
            positions = constant_positions(*key[:2])
        for graph in subgraphs(node):
            wanted = [output.name for output in graph.output] if is_needed else []
            inside = needed_at_import(graph.node, functions, wanted, varying)
            needed |= inside - _defined_in(graph)
            # A body's inputs line up with its node's, after the sequence lengths that opset 8's Scan starts with.
            skipped = max(0, len(node.input) - len(graph.input))
            passed = zip(graph.input, node.input[skipped:], strict=False)
            needed.update(outer for inner, outer in passed if outer and inner.name in inside)
        needed.update(node.input[i] for i in positions if i < len(node.input) and node.input[i])
    return needed
