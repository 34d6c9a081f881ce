"""Inserts the copies that bring each op's operands to its IPU, and takes them out again."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from popxl import editing, ops
from popxl._ir import Constant, Context, Graph, Op, Placement, ReplacedContext, Tensor, mutation
from popxl._ir.context import as_ipu
from popxl._ir.graph import ops_under
from popxl._ir.placement import placement_of
from popxl._ir.tensor.base import constant_in
from popxl.editing.ordering import order_accesses
from popxl.errors import CoreError
from popxl.ops.transfers import move
from popxl.transforms.alias_sets import AliasSets

Pipelines = Mapping[Graph, Sequence[int]]  # the IPU of each stage


def insert_ipu_copies(
    graph: Graph | Iterable[Op],
    stage_ipus: Sequence[int] | None = None,
    *,
    input_ipus: Mapping[Tensor, int] | None = None,
) -> list[Op]:
    """Give each op its operands on its own IPU, in a graph that was built under `editing.unchecked_placement`.

    A value is copied once to each IPU that reads it, and again after it is overwritten. An input or a variable
    lives where it is overwritten, or else where it is first used. A constant is made again on each IPU. An op that
    overwrites a tensor, or views one that is overwritten, moves to that tensor's IPU. A call takes each argument
    where its callee uses it. Each copy runs on the IPU that it leaves, and has that side's stage tag.

    Args:
        graph: A graph, which is changed in place with those that it runs, or just some ops of one graph.
        stage_ipus: The IPU of each stage, if the ops that have an `op.stage` are to become a pipeline. A value
            then goes from stage to stage, so that no stage touches two IPUs. One that no stage makes or
            overwrites, such as a tied weight, is copied once, ahead of the pipeline.
        input_ipus: Other places for some inputs, variables and constants. Such a constant is copied too.

    Returns:
        The new `ipu_copy` ops.

    Raises:
        CoreError: In a pipeline, an op is not on its stage's IPU, or reads a value from a later stage.
    """
    if isinstance(graph, Graph):
        outer, listed = graph, list(ops_under(graph))
    else:
        listed = editing.in_order(graph)
        if not listed:
            return []
        outer = listed[0].graph
    pipelines = {} if stage_ipus is None else {outer: [as_ipu(ipu) for ipu in stage_ipus]}
    return _Inserter(listed, _Places(input_ipus or {}, pipelines), pipelines).run()


def remove_ipu_copies(graph: Graph) -> None:
    """Erase a graph's own `ipu_copy` ops, so that its ops can be given other IPUs or stages.

    Their readers take their operands. If either side of a copy is overwritten, an `identity` takes its place.
    """
    if not isinstance(graph, Graph):
        raise TypeError(f"remove_ipu_copies needs a Graph, not {type(graph).__name__}")
    written = editing.storage_of(t for op in graph.ops for t in op.modified_inputs)
    sources: dict[Tensor, Tensor] = {}
    erased = []
    for op in graph.ops:
        if any(t in sources for t in op.inputs):
            mutation.set_operands(op, op.input_names, [sources.get(t, t) for t in op.inputs])
        if not written.isdisjoint(op.aliased_inputs):
            written.update(op.outputs)
        if not op.is_a(ops.ipu_copy):
            continue
        if written.isdisjoint((*op.inputs, *op.outputs)):
            sources[op.outputs[0]] = op.inputs[0]
            erased.append(op)
        else:
            with editing.inserting(before=op), editing.on_behalf_of(op), editing.beside(op.outputs[0]):
                snapshot = ops.identity(op.inputs[0])
            editing.replace_op(op, [snapshot])
            written.add(snapshot)
    for index, t in enumerate(graph.outputs):
        mutation.set_output(graph, index, sources.get(t, t))
    editing.erase_ops(erased)


class _Places:
    """Where tensors are, and where ops need them. Unlike `placement_of`, it is right while copies are missing."""

    def __init__(self, given: Mapping[Tensor, int], pipelines: Pipelines) -> None:
        self.given, self._pipelines = given, pipelines
        self.known = {t: Placement(as_ipu(ipu)) for t, ipu in given.items()}
        self._needs: dict[Op, dict[Tensor, Placement]] = {}

    def of(self, t: Tensor) -> Placement | None:
        """A tensor's place. One with no producer lives with the op that overwrites it or first needs it."""
        if t not in self.known:
            place = placement_of(t) if t.producer else self._first_use(t)
            if place is None:
                return None
            self.known[t] = place
        return self.known[t]

    def _first_use(self, t: Tensor) -> Placement | None:
        def priority(op: Op) -> tuple[bool, float, int]:
            overwrites = op.definition.writes is not None and t in op.modified_inputs
            stage = op.stage if op.graph in self._pipelines else None
            return not overwrites, math.inf if stage is None else stage, op.position

        for op in sorted(t.consumers, key=priority):
            if op not in self._needs:
                pairs = reversed(list(zip(op.inputs, self.needed_by(op), strict=True)))
                self._needs[op] = {operand: place for operand, place in pairs if place is not None}
            if t in self._needs[op]:
                return self._needs[op][t]
        return None

    def needed_by(self, op: Op) -> Sequence[Placement | None]:
        """Where each operand must be. It is None for an argument that the callee ignores."""
        if op.definition.placements:
            return op.definition.placements(op)[0]
        needs = {}
        for attribute, operand in op.definition.sites:
            callee = op.attributes[attribute]
            passed_on = dict.fromkeys((*callee.returned, *callee.carried), op.placement)
            needs[operand] = iter([self.of(t) or passed_on.get(t) for t in callee.inputs])
        return [next(needs[name]) if name in needs else op.placement for name in op.input_names]


class _Inserter:
    """Inserts the copies for some ops, among which a callee's come before its call sites."""

    def __init__(self, listed: Sequence[Op], places: _Places, pipelines: Pipelines) -> None:
        self._ops, self._places, self._pipelines = listed, places, pipelines
        self._aliases = AliasSets((*op.aliased_inputs, *op.outputs) for op in listed if op.aliased_inputs)
        self._first_staged = next(
            (op for op in listed if op.graph in pipelines and op.stage is not None), None
        )
        self._inserted: list[Op] = []
        # These are keyed by alias set.
        self._written_in = {
            self._aliases.of(t): op.stage for op in reversed(listed) for t in op.modified_inputs
        }
        self._copies = defaultdict[Tensor, dict[tuple[Tensor, int], Tensor]](dict)  # since the last write
        self._accesses = defaultdict[Tensor, list[Op]](list)  # the writes, and the copies that read

    def run(self) -> list[Op]:
        """Give each op its operands, and return the new copies."""
        for op in self._ops:
            self._follow_storage(op)
            self._check_stage(op)
            modified = set(op.modified_inputs)
            operands = [
                t if place is None or t in modified else self._on(t, place, op)
                for t, place in zip(op.inputs, self._places.needed_by(op), strict=True)
            ]
            if any(new is not old for new, old in zip(operands, op.inputs, strict=True)):
                mutation.set_operands(op, op.input_names, operands)
            for storage in set(map(self._aliases.of, modified)):
                self._copies.pop(storage, None)
                self._accesses[storage].append(op)
            if op.definition.sites:
                self._place_results(op)
            elif op.is_a(ops.ipu_copy):
                self._reuse(op)
        self._order_copies()
        return self._inserted

    def _reuse(self, copy: Op) -> None:
        """Let later ops read a copy that was there already."""
        (t,), (result,) = copy.inputs, copy.outputs
        is_intact = self._aliases.of(result) not in self._written_in
        if is_intact and copy.differentiable and copy.graph not in self._pipelines:
            self._copies[self._aliases.of(t)].setdefault((t, result.ipu), result)

    def _order_copies(self) -> None:
        """The copies are new readers, so nothing but these constraints orders them against the writes."""
        inserted = set(self._inserted)
        for accesses in self._accesses.values():
            if not inserted.isdisjoint(accesses):
                order_accesses(accesses, lambda op: op not in inserted)

    def _follow_storage(self, op: Op) -> None:
        """A write to a copy would be lost, and a view of a copy would miss later writes."""
        shared = () if op.definition.sites else (*op.modified_inputs, *op.aliased_inputs)
        target = next((t for t in shared if self._aliases.of(t) in self._written_in), None)
        place = None if target is None else self._places.of(target)
        if target is not None and place is not None and place.ipu != op.ipu:
            editing.set_ipu(op, place.ipu)
            if op.is_view and op.stage is not None:
                op.tags[editing.STAGE_TAG] = self._stage_of(target)

    def _check_stage(self, op: Op) -> None:
        ipus = self._pipelines.get(op.graph)
        if ipus is None or op.stage is None:
            return
        if not 0 <= op.stage < len(ipus):
            raise CoreError(f"the {op.kind} at {op.source} is in stage {op.stage}, but there are {len(ipus)}")
        if op.ipu != ipus[op.stage] and not op.definition.sites:
            reason = ", with the tensor that it overwrites" if op.modified_inputs else ""
            raise CoreError(
                f"the {op.kind} at {op.source} is on IPU {op.ipu}{reason}, but its stage {op.stage} is on "
                f"IPU {ipus[op.stage]}"
            )

    def _stage_of(self, t: Tensor) -> int | None:
        """The stage that makes a tensor, or else the first that overwrites it."""
        made_in = t.producer.stage if t.producer else None
        return self._written_in.get(self._aliases.of(t)) if made_in is None else made_in

    def _place_results(self, call: Op) -> None:
        """A loop returns each value to the input that it feeds, and the branches of a conditional must agree."""
        first = call.sites[0][0]
        results = [self._places.of(t) or call.placement for t in first.carried or first.returned]
        self._places.known.update(zip(call.outputs, results, strict=True))
        for callee, _ in call.sites:
            for index, t, place in zip(callee.outputs, callee.returned, results, strict=True):
                origin = t.producer or next(iter(t.consumers), None)
                if origin and (returned := self._on(t, place, origin, at_end=True)) is not t:
                    mutation.set_output(callee.graph, index, returned)

    def _on(self, t: Tensor, place: Placement, reader: Op, at_end: bool = False) -> Tensor:
        """`t` on the IPU of a place. New copies go before the reader, or at the end of the graph."""
        source = self._places.of(t) or place
        if source.ipu == place.ipu:
            return t
        copies = self._copies[self._aliases.of(t)]
        if (t, place.ipu) in copies:
            return copies[t, place.ipu]
        if isinstance(t, Constant) and t not in self._places.given:
            copies[t, place.ipu] = constant_in(t.graph, t.name, t.data, t.spec, t.source)
            return copies[t, place.ipu]
        value, here = t, source
        for stage, ipu in self._route(t, place.ipu, reader):
            there = source._replace(ipu=ipu)
            if ipu != source.ipu and (t, ipu) not in copies:
                before = None if at_end else self._position(t, stage, reader)
                copies[t, ipu] = self._copy(value, (here, there), stage, reader, before)
            value, here = copies.get((t, ipu), t), there
        return value

    def _route(self, t: Tensor, ipu: int, reader: Op) -> list[tuple[int | None, int]]:
        """The copies that take a value to an IPU: the stage that it leaves, and the IPU that it reaches."""
        start, ipus = self._stage_of(t), self._pipelines.get(t.graph)
        if ipus is None:
            return [(reader.stage if start is None else start, ipu)]
        if start is None or reader.stage is None:
            return [(None, ipu)]
        reached = list(ipus[start + 1 : reader.stage + 1])
        if ipu not in reached:
            raise CoreError(
                f"the {reader.kind} at {reader.source}, in stage {reader.stage}, needs {t.name} on IPU {ipu}, but "
                f"that comes from stage {start}. In a pipeline a value only goes on to the IPUs of later stages"
            )
        return list(enumerate(reached[: reached.index(ipu) + 1], start))

    def _position(self, t: Tensor, stage: int | None, reader: Op) -> Op:
        """The op before which a copy goes. One in no stage goes ahead of the pipeline, if its value is ready."""
        first = self._first_staged
        if stage is not None or first is None or first.graph is not t.graph or reader.stage is None:
            return reader
        earlier = filter(None, (t.producer, *self._accesses[self._aliases.of(t)][-1:]))
        return first if all(op.precedes(first) for op in earlier) else reader

    def _copy(
        self, t: Tensor, route: tuple[Placement, Placement], stage: int | None, reader: Op, before: Op | None
    ) -> Tensor:
        # Not `on_behalf_of`: later readers share the copy, so it must pass gradients even if this one does not.
        context = Context((t.graph,), route[0], reader.name_scopes, label=reader.label, source=reader.source)
        with ReplacedContext(context._replace(insert_before=before)):
            result = move(ops.ipu_copy.kind, t, *route)
        copy = result.producer
        assert copy is not None
        if stage is not None:
            copy.tags[editing.STAGE_TAG] = stage
        mutation.set_constraints(copy, before.constraints if before else ())  # as under `in_sequence`
        self._inserted.append(copy)
        self._accesses[self._aliases.of(t)].append(copy)
        return result
