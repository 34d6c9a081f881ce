"""Splits the ops of a pipeline into stages, and makes a graph of each stage's compute."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import popxl
from popxl import Op, Tensor, editing, ops
from popxl.extending import post_order
from popxl.tensor import Constant
from popxl_addons._shared import place_of
from popxl_addons.transforms._aliases import Aliases
from popxl_addons.transforms._building import input_like


def is_seed(t: Tensor) -> bool:
    """Whether a tensor has the type that random ops take."""
    return t.dtype is popxl.uint32 and t.shape == (2,)


def with_seeds_held(stages: Mapping[Op, int]) -> dict[Op, int]:
    """Make the stages after the last one that writes a shared seed read a copy, which is taken in that stage.

    The seed then stays with its micro-batch, so recomputed dropout repeats.
    """
    listed, held = editing.in_order(stages), dict(stages)
    aliases = Aliases(listed[0].graph.ops)
    last_writer: dict[Tensor, int] = defaultdict(int)
    for op in listed:
        for root in aliases.written_by([op]):
            if root.producer not in stages:
                last_writer[root] = max(last_writer[root], stages[op])
    for op in (op for op in listed if not op.is_view):
        for t in filter(is_seed, dict.fromkeys(op.inputs)):
            writers = [last_writer[root] for root in aliases.roots(t) if root in last_writer]
            if writers and max(writers) < stages[op]:
                with editing.inserting(before=op), editing.on_behalf_of(op), editing.beside(t):
                    copy = ops.identity(t)
                assert copy.producer is not None
                held[copy.producer] = max(writers)
                editing.replace_uses(t, copy, op)
    return held


@dataclass(frozen=True)
class Timetable:
    """A schedule. An op runs for micro-batch m in the pipeline step `m * period + steps[op]`.

    Attributes:
        steps: The step in which each op handles the first micro-batch.
        stages: For each of those steps, the stage that it belongs to.
        period: The steps from the start of one micro-batch to that of the next.
        overlapped: The host transfers that run on IO tiles during their step's compute.
    """

    steps: Mapping[Op, int]
    stages: Sequence[int]
    period: int = 1
    overlapped: frozenset[Op] = frozenset()


@dataclass(eq=False)
class Stash:
    """A ring that holds a tensor for the stages that need it after the next micro-batch has made its own."""

    tensor: Tensor
    writer: int
    readers: list[int]
    slots: int


@dataclass(eq=False)
class Stage:
    """What a micro-batch does in one pipeline step, by phase: one of the user's stages, or a piece of one.

    All tensors are the original ones.
    """

    index: int
    loads: list[Op] = field(default_factory=list)
    overlapped: list[Op] = field(default_factory=list)
    compute: list[Op] = field(default_factory=list)
    stores: list[Op] = field(default_factory=list)
    copies: list[Op] = field(default_factory=list)
    order: list[Op] = field(default_factory=list)  # all of those
    written: set[Tensor] = field(default_factory=set)
    received: dict[Tensor, None] = field(default_factory=dict)  # from the stage before, a step ago
    stashed: list[Stash] = field(default_factory=list)
    restored: list[Stash] = field(default_factory=list)
    graph: popxl.Graph | None = None
    arguments: list[Tensor] = field(default_factory=list)
    results: list[Tensor | Op] = field(default_factory=list)  # an op stands for the operand that it moves


class Plan:
    """Which stage and phase each op is in, and how each value reaches the stages that use it."""

    def __init__(self, table: Timetable, micro_batches: int) -> None:
        stage_of, self.table, self.micro_batches = table.steps, table, micro_batches
        self.ops = editing.in_order(stage_of)
        self.aliases = Aliases(self.ops[0].graph.ops)
        self._stage_of = dict(stage_of)
        self._check_flow()
        self.stages = [Stage(index) for index in range(len(table.stages))]
        for op in self.ops:
            self.stages[stage_of[op]].written |= self.aliases.written_by([op])
        self._sent = self._copies_between_steps()
        for op in self.ops:
            stage = self.stages[self._stage_of[op]]
            if op in table.overlapped:
                stage.overlapped.append(op)
            elif op.family is editing.Family.HOST_TRANSFER:
                (stage.loads if op.is_a(ops.host_load) else stage.stores).append(op)
            else:
                (stage.copies if op in self._sent else stage.compute).append(op)
            stage.order.append(op)
        self.stashes: list[Stash] = []
        self._connect()

    def stage_of(self, t: Tensor) -> int | None:
        """The stage that computes a tensor for each micro-batch. None if all share its storage."""
        if not any(root.producer in self._stage_of for root in self.aliases.roots(t)):
            return None
        assert t.producer is not None
        return self._stage_of[t.producer]

    def _check_flow(self) -> None:
        outputs = set(self.ops[0].graph.outputs)
        for op in self.ops:
            for t in op.inputs:
                if (made_in := self.stage_of(t)) is not None and made_in > self._stage_of[op]:
                    raise RuntimeError(
                        f"the {op.kind} at {op.source}, in stage {self._stage_of[op]}, uses {t.name} from the "
                        f"later stage {made_in}. Values flow only to later stages"
                    )
            for t in op.outputs:
                if t in outputs or any(user not in self._stage_of for user in t.consumers):
                    raise RuntimeError(
                        f"{t.name}, made at {t.source}, is used outside the pipeline, but has a value for each "
                        "micro-batch. Accumulate it into a tensor from outside, or store it"
                    )

    def _copies_between_steps(self) -> set[Op]:
        """The copies that can wait for the end of a pipeline step, where they hold up no compute."""
        sent: set[Op] = set()
        for op in reversed(self.ops):
            if not op.is_a(ops.ipu_copy) and not self._serves_overlap(op):
                continue
            stage, made_in = self._stage_of[op], self.stage_of(op.inputs[0])
            if all(self._stage_of[user] > stage or user in sent for user in op.outputs[0].consumers):
                sent.add(op)
            elif made_in is not None and made_in < stage and not self._is_written(op.inputs[0], stage):
                self._stage_of[op] = stage - 1  # it opens its stage, so it can as well close the one before
                sent.add(op)
        return sent

    def _serves_overlap(self, op: Op) -> bool:
        return op.is_a(ops.io_tile_copy) and not self.table.overlapped.isdisjoint(
            (op.inputs[0].producer, *op.outputs[0].consumers)
        )

    def _is_written(self, t: Tensor, stage: int) -> bool:
        return not self.stages[stage].written.isdisjoint(self.aliases.roots(t))

    def _routes(self) -> dict[tuple[Tensor, int], list[int]]:
        """For a tensor and the stage that made or last overwrote it, the later stages that use that value."""
        users: dict[Tensor, set[int]] = defaultdict(set)
        for op in self.ops:
            for t in op.inputs:
                if self.stage_of(t) not in (None, self._stage_of[op]):
                    users[t].add(self._stage_of[op])
        routes = defaultdict(list)
        for t, stages in users.items():
            source = self.stage_of(t) or 0
            for stage in sorted(stages):
                routes[t, source].append(stage)
                source = stage if self._is_written(t, stage) else source
        return routes

    def _connect(self) -> None:
        routes, period = self._routes(), self.table.period
        self._check_writes(routes)
        for (t, source), stages in routes.items():
            if stages[-1] - source <= period:  # only one micro-batch has it at a time, so it is handed on
                for stage in self.stages[source + 1 : stages[-1] + 1]:
                    stage.received[t] = None
                continue
            # Late means after its stage's compute.
            arrives_late = t.producer in self._sent and source == self.stage_of(t)
            if source + 1 in stages or arrives_late:
                self.stages[source + 1].received[t] = None
            if readers := [stage for stage in stages if stage > source + 1]:
                writer = source + arrives_late
                slots = min((readers[-1] - writer) // period + 1, self.micro_batches)
                stash = Stash(t, writer, readers, slots)
                self.stashes.append(stash)
                self.stages[stash.writer].stashed.append(stash)
                for reader in readers:
                    self.stages[reader].restored.append(stash)

    def _check_writes(self, routes: dict[tuple[Tensor, int], list[int]]) -> None:
        """A stage gets its own copy of an earlier stage's tensor, so a view of that would not see it written."""
        crossings: dict[Tensor, list[range]] = defaultdict(list)  # by root, the stages that each route enters
        for (t, source), stages in routes.items():
            for root in self.aliases.roots(t):
                crossings[root].append(range(source + 1, stages[-1] + 1))
        for stage in self.stages:
            for root in stage.written:
                if sum(stage.index in crossing for crossing in crossings.get(root, ())) > 1:
                    raise RuntimeError(
                        f"stage {stage.index} overwrites {root.name} (made at {root.source}), which comes from an "
                        "earlier stage under two names, such as a view and its base. Pass on one, or copy it"
                    )


class Rings:
    """The storage of the stashes, and a cursor for each stage, ring size and place."""

    def __init__(self, stashes: list[Stash]) -> None:
        self.rings: dict[Stash, Tensor] = {}
        self.cursors: dict[tuple[Stash, int], Tensor] = {}
        alike: dict[object, Tensor] = {}
        for stash in stashes:
            t = stash.tensor
            with editing.beside(t):
                ring = ops.init((stash.slots, *t.shape), t.dtype, f"stash_{t.name}", "undef")
                self.rings[stash] = editing.set_role(ring, "stashes", of=t)
                for stage in (stash.writer, *stash.readers):
                    key = stage, stash.slots, place_of(t)
                    if key not in alike:
                        alike[key] = ops.init((), popxl.uint32, "stash_cursor")
                    self.cursors[stash, stage] = alike[key]


class StageGraph:
    """Fills in a stage's graph, arguments and results."""

    def __init__(self, plan: Plan, stage: Stage, rings: Rings) -> None:
        self._plan, self._stage, self._rings = plan, stage, rings
        self._inside: dict[Tensor, Tensor] = {}
        self._results: dict[Tensor | Op, Tensor] = {}
        self._sent = {op.outputs[0] for op in stage.copies}
        loaded = (t for op in (*stage.loads, *stage.overlapped) for t in op.outputs)
        self._at_hand = {*stage.received, *self._sent, *loaded}
        self._cursors: dict[Tensor, Stash] = {}

    def build(self) -> None:
        """Restore, compute and stash."""
        stage, stages = self._stage, self._plan.stages
        number = self._plan.table.stages[stage.index]
        earlier = sum(self._plan.table.stages[other.index] == number for other in stages if other.graph)
        graph = popxl.gir().create_empty_graph(f"stage_{number}" + f"_part_{earlier + 1}" * bool(earlier))
        with graph, popxl.in_sequence():
            for stash in stage.restored:
                self._restore(stash)
            self._compute()
            for stash in stage.stashed:
                value = self._value(stash.tensor)
                with editing.beside(stash.tensor):
                    ring, cursor = self._ring(stash, writes=True)
                    ops.dynamic_update_(ring, cursor, value.reshape_((1, *value.shape)), [0], [1], True)
            for cursor, stash in self._cursors.items():
                with editing.beside(stash.tensor):
                    ops.increment_mod_(cursor, 1, stash.slots)
            for t in stages[stage.index + 1].received if stage is not stages[-1] else ():
                if not self._is_outside(t):
                    self._results[t] = self._value(t)
            graph.add_outputs(list(self._results.values()))
        if graph.ops or graph.outputs:
            stage.graph, stage.results = graph, list(self._results)
        else:
            editing.erase_graph(graph)

    def _compute(self) -> None:
        stage, aliases = self._stage, self._plan.aliases
        compute, moves = set(stage.compute), {*stage.stores, *stage.copies}
        last_write = {root: op for op in stage.compute for root in aliases.written_by([op])}
        run: list[Op] = []  # cloned together, so that merged exchanges stay whole
        for op in stage.order:
            if op in compute:
                run.append(op)
            elif op in moves and not self._is_outside(t := op.inputs[0]):
                self._clone(run)
                self._results[op] = self._value(t)
                if any(root in last_write and op.precedes(last_write[root]) for root in aliases.roots(t)):
                    with editing.beside(t):
                        self._results[op] = ops.identity(self._results[op])
        self._clone(run)

    def _clone(self, run: list[Op]) -> None:
        made = {t for op in run for t in op.outputs}
        for t in (t for op in run for t in op.inputs if t not in made):
            self._value(t)
        editing.clone_ops(run, self._inside)
        run.clear()

    def _is_outside(self, t: Tensor) -> bool:
        """Whether the tensor's value is available outside the stage's graph."""
        aliases = self._plan.aliases
        is_shared = self._plan.stage_of(t) is None and aliases.is_root(t)
        if t in self._sent:
            return True
        return (t in self._at_hand or is_shared) and self._stage.written.isdisjoint(aliases.roots(t))

    def _input(self, t: Tensor, by_ref: bool) -> Tensor:
        if t not in self._inside:
            self._inside[t] = input_like(t, by_ref)
            self._stage.arguments.append(t)
        return self._inside[t]

    def _value(self, t: Tensor) -> Tensor:
        """The stand-in for a tensor, made after those that it is an alias of."""
        for needed in post_order(t, self._bases):
            if needed not in self._inside:
                self._add_stand_in(needed)
        return self._inside[t]

    def _bases(self, t: Tensor) -> Sequence[Tensor]:
        """What a stand-in is made from. Views of shared storage are made again, so that they still alias it."""
        aliases = self._plan.aliases
        if t in self._inside or t in self._at_hand or aliases.is_root(t):
            return ()
        assert t.producer is not None
        return t.producer.inputs if aliases.target(t) is t else (aliases.target(t),)

    def _add_stand_in(self, t: Tensor) -> None:
        aliases = self._plan.aliases
        if isinstance(t, Constant):
            self._inside[t] = popxl.constant(t.data, t.dtype, t.name)
        elif t in self._at_hand or aliases.is_root(t):
            self._input(t, t not in self._at_hand and t in self._stage.written)
        elif aliases.target(t) is not t:
            self._inside[t] = self._inside[aliases.target(t)]
        else:
            assert t.producer is not None
            editing.clone_ops(t.producer, self._inside)

    def _ring(self, stash: Stash, writes: bool) -> tuple[Tensor, Tensor]:
        cursor = self._input(self._rings.cursors[stash, self._stage.index], by_ref=True)
        self._cursors[cursor] = stash
        return self._input(self._rings.rings[stash], writes), cursor

    def _restore(self, stash: Stash) -> None:
        t = stash.tensor
        with editing.beside(t):
            value = ops.dynamic_slice(*self._ring(stash, writes=False), [0], [1], True).reshape_(t.shape)
            if t.meta_shape:
                value = ops.var_updates.copy_var_update_(ops.init(init_type="undef", **t.spec), value)
        self._inside[t] = value
