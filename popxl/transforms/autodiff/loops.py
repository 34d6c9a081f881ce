"""The gradient of a repeat: one loop stashes the carried values, and a second goes through them backwards.

Both are ordinary repeats, so the size of the program does not depend on the count, and they have gradients too.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from popxl import dtypes, ops
from popxl._base.traversal import reachable
from popxl._ir import Context, Graph, Op, Placement, ReplacedContext, Tensor, draft_graph, get_current_context
from popxl._ir.context import in_sequence
from popxl._ir.graph import recording
from popxl._ir.tensor.base import as_constant
from popxl._ir.tensor.creation import graph_input
from popxl.editing import erase_ops, set_role
from popxl.editing.cloning import beside, clone_inputs, clone_with, counterpart
from popxl.errors import GradientError
from popxl.ops.arithmetic import add_n
from popxl.ops.binding import bind, check_complete
from popxl.ops.call import create_site
from popxl.ops.casts import with_meta_shape_
from popxl.ops.composite import widened, zeros_like
from popxl.ops.indexing import put_along_axis_, sum_along_axis
from popxl.ops.repeat import REPEAT
from popxl.ops.utils import cast_if_needed
from popxl.ops.while_loop import WHILE, Loop
from popxl.transforms.autodiff.paths import reached_from, varying_with
from popxl.transforms.autodiff.replay import must_run, needed_ops
from popxl.transforms.autodiff.state import (
    DETACH_ADVICE,
    AutodiffState,
    Gradients,
    Outcomes,
    ValueOf,
    gradient_ops_of,
)
from popxl.transforms.autodiff.writes import check_no_writes, clone_out_of_place

if TYPE_CHECKING:
    from popxl.transforms.autodiff.gradient_graph import GradientDraft


class LoopBuilder:
    """Builds a loop in the current graph. Its body's inputs are declared along with their arguments."""

    def __init__(self, body: Graph, count: int | Loop) -> None:
        self._body, self._count, self._outside = body, count, get_current_context()
        self._kind = WHILE if isinstance(count, Loop) else REPEAT
        self._arguments: dict[Tensor, Tensor] = {}
        self._following: dict[Tensor, Tensor] = {}
        self._counters: dict[Placement, Tensor] = {}

    @contextmanager
    def inside(self) -> Iterator[None]:
        """A block that adds to the body."""
        with self._body, in_sequence(), gradient_ops_of(self._kind.name):
            yield

    def given(self, argument: Tensor) -> Tensor:
        """An input of the body, for a tensor of the graph outside."""
        inner = graph_input(name=argument.name, **argument.spec)
        self._arguments[inner] = argument
        return inner

    def made(self, make: Callable[[], Tensor]) -> Tensor:
        """An input of the body, whose argument is made outside, in the current place."""
        with ReplacedContext(self._outside._replace(placement=get_current_context().placement)):
            argument = make()
        return self.given(argument)

    def carry(self, inner: Tensor, following: Tensor) -> None:
        """Give an input another value for the next iteration."""
        self._following[inner] = following

    def goes_on(self, at_first: Callable[[], Tensor], later: Tensor) -> None:
        """Give a while loop its condition: what makes it outside, and its value at the end of a trip."""
        flag, trips = self.made(at_first), self.made(lambda: as_constant(0, dtypes.int32))
        self._following = {flag: later, trips: trips + 1, **self._following}

    def counter(self, first: int, step: int) -> Tensor:
        """The loop's index, of which each IPU and tile set keeps its own."""
        place = get_current_context().placement
        if place not in self._counters:
            index = self._counters[place] = self.made(lambda: ops.identity(as_constant(first, dtypes.int32)))
            self.carry(index, index + step)
        return self._counters[place]

    def run(self) -> dict[Tensor, Tensor]:
        """Add the loop, and return the last value of each carried input."""
        self._body.add_outputs(list(self._following.values()))
        callee, arguments = bind(self._body, (), self._arguments, complete=True)
        callee = callee._replace(carried=tuple(self._following))
        count = {"loop" if self._kind is WHILE else "count": self._count}
        site = create_site(self._kind, {"inputs": arguments}, callee=callee, **count)
        return dict(zip(self._following, site.outputs, strict=True))


class RepeatGradient:
    """One repeat's gradient. All its tables are keyed by the inputs of `_step`, a copy of the body with no writes."""

    def __init__(self, op: Op, state: AutodiffState, value_of: ValueOf) -> None:
        ((callee, arguments),) = op.sites
        body = callee.graph
        check_complete(body, callee.inputs)
        self._name, self._count = body.id, op.most_trips
        self._may_be_skipped = op.definition.unbounded
        self._state, self._value_of = state, value_of
        self._step = step = draft_graph(body.ir, body.id)
        with ReplacedContext(Context((step,), op.placement, source=op.source, checks_placement=False)):
            inputs = clone_inputs(body)
            outputs = self._cloned(body, inputs)
        step.add_outputs([outputs[index] for index in callee.outputs])
        check_no_writes(step.ops, body.title)
        twin = dict(zip(body.inputs, inputs, strict=True))
        self._arguments = {twin[t]: outer for t, outer in zip(callee.inputs, arguments, strict=True)}
        self._carried = {twin[t]: output for t, output in zip(callee.carried, step.outputs, strict=True)}

    @classmethod
    def of(
        cls, op: Op, state: AutodiffState, value_of: ValueOf, incoming: Gradients, varying: Container[Tensor]
    ) -> Outcomes:
        """The gradient of each argument of a loop that is in `varying`."""
        try:
            reversal = cls(op, state, value_of)
        except GradientError as error:
            raise GradientError(
                f"a gradient reaches the {op.kind} at {op.source}, but {error}. {DETACH_ADVICE}"
            ) from None
        return reversal.gradients(incoming, varying)

    def _cloned(self, body: Graph, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        is_whole = self._state.has_own_gradient(body)
        return ops.call(body, *inputs) if is_whole else clone_out_of_place(body, inputs)

    def gradients(self, incoming: Gradients, varying: Container[Tensor]) -> Outcomes:
        """A gradient, None or an error for each argument."""
        seeds = {t: g for t, g in zip(self._carried, incoming, strict=True) if g is not None}
        if not self._count:
            return [seeds.get(t) for t in self._arguments]
        active = varying_with((t for t, outer in self._arguments.items() if outer in varying), self._carried)
        reached = reached_from((self._carried[t] for t in seeds), self._carried)
        wanted = dict.fromkeys(t for t in self._arguments if t in active and t in reached)
        # With no trips a result is its argument, even if the body ignores that.
        passed = dict.fromkeys(t for t in seeds if self._may_be_skipped and self._arguments[t] in varying)
        carries = [
            t for t, y in self._carried.items() if t in wanted or t in passed or (t in seeds and y in active)
        ]
        draft = self._state.draft(self._step, [self._carried[t] for t in carries], list(wanted))
        if self._count > 1 and (failed := [t for t in carries if t in draft.errors]):
            return [draft.errors[failed[0]] if t in wanted else None for t in self._arguments]
        returned = list({**draft.gradients, **passed})
        found = self._reverse(draft, {t: seeds.get(t) for t in carries}, returned) if returned else {}
        return [draft.errors.get(t) or found.get(t) for t in self._arguments]

    def _beside(self, t: Tensor) -> ReplacedContext:
        return beside(self._carried.get(t, t), t, self._arguments[t])

    def _needed_for(self, kept: list[Tensor]) -> set[Tensor]:
        """The tensors of the step that these carries depend on, over any number of iterations."""

        def sources(t: Tensor) -> tuple[Tensor, ...]:
            return t.producer.inputs if t.producer else (self._carried[t],) if t in self._carried else ()

        return set(reachable(kept, sources))

    def _replay(self, live: set[Tensor], mapping: dict[Tensor, Tensor]) -> None:
        needed = [op for op in self._step.ops if not live.isdisjoint(op.outputs)]
        clone_with(needed, mapping, self._state.replayer.definition_for)

    def _stash(self, kept: list[Tensor]) -> dict[Tensor, Tensor]:
        """Run the loop again, for a table of the values that each of these carries starts its iterations with."""
        live = self._needed_for(kept)
        values = {t: self._value_of(outer) for t, outer in self._arguments.items() if t in live}
        loop, tables = LoopBuilder(self._state.new_graph(f"{self._name}_stash"), self._count), {}
        with loop.inside():
            mapping = {t: loop.given(value) for t, value in values.items()}
            for t in kept:
                with self._beside(t):
                    shape = (self._count, *t.shape)
                    tables[t] = table = loop.made(lambda: ops.init(shape, t.dtype, init_type="undef"))  # noqa: B023
                    row = mapping[t].reshape_((1, *t.shape))
                    filled = ops.dynamic_update_(
                        table, loop.counter(0, 1), row, [0], [1], True, skip_OOR=True
                    )
                    loop.carry(table, set_role(filled, "stashes", of=self._carried[t]))
            self._replay(live, mapping)
            for t in filter(self._carried.__contains__, values):
                loop.carry(mapping[t], counterpart(self._carried[t], mapping))
        results = loop.run()
        return {t: results[table] for t, table in tables.items()}

    @contextmanager
    def _backwards(self, saved: list[Tensor]) -> Iterator[tuple[LoopBuilder, dict[Tensor, Tensor]]]:
        """A block inside a loop from the last iteration to the first, with the value of each of these inputs."""
        kept = [t for t in saved if t in self._carried]
        tables = self._stash(kept) if kept else {}
        given = {t: tables[t] if t in tables else self._value_of(self._arguments[t]) for t in saved}
        loop = LoopBuilder(self._state.new_graph(f"{self._name}_reversed"), self._count)
        with loop.inside():
            values = {t: loop.given(outer) for t, outer in given.items()}
            for t in kept:
                with self._beside(t):
                    row = ops.dynamic_slice(
                        values[t], loop.counter(self._count - 1, -1), [0], [1], True, zero_OOR=True
                    )
                    values[t] = with_meta_shape_(row.reshape_(t.shape), t.meta_shape)
            yield loop, values

    def _reverse(
        self, draft: GradientDraft, seeds: Mapping[Tensor, Tensor | None], returned: list[Tensor]
    ) -> dict[Tensor, Tensor]:
        """Add the backward loop. It carries the gradients of the carries, and sums those of the other inputs."""
        required, totals = list(draft.gradients), {}
        with self._backwards(draft.activations(required)) as (loop, values):
            for t, seed in seeds.items():
                with self._beside(t):
                    totals[t] = loop.made(lambda: zeros_like(t) if seed is None else seed)  # noqa: B023
            with recording(get_current_context().graph) as added:
                parts = dict(zip(required, draft.add(required, list(totals.values()), values), strict=True))
            following = {}
            for t in (t for t in required if t not in self._carried):
                with beside(parts[t]) if parts[t].producer else self._beside(t):
                    totals[t] = loop.made(lambda: widened(zeros_like(t)))  # noqa: B023
                    following[t] = _accumulated(totals[t], parts[t])
            for t in seeds:
                with self._beside(t):
                    following[t] = parts[t] if t in parts else zeros_like(t)
            following = _updating_in_place(added, following, totals)
            for t, total in totals.items():
                loop.carry(total, following[t])
        results, gradients = loop.run(), {}
        for t in returned:
            if t in totals:
                with beside(results[totals[t]]):
                    gradients[t] = cast_if_needed(results[totals[t]], t.dtype)
        return gradients


def _accumulated(total: Tensor, gradient: Tensor) -> Tensor:
    """Add a gradient to a total in place. That of a window or a look-up costs only its own size."""
    joining = gradient.producer
    is_sum = (
        joining and joining.definition is add_n.kind and all(t.spec == gradient.spec for t in joining.inputs)
    )
    for part in joining.inputs if joining and is_sum else [gradient]:
        op = part.producer
        kind, operands = (op.definition, op.operands) if op else (None, {})
        if op and kind is sum_along_axis.kind:
            values = cast_if_needed(operands["values"], total.dtype)
            total = put_along_axis_(total, operands["indices"], values, op.attributes["axis"], "sum")
        elif op and kind is ops.dynamic_update.kind and _is_zero(operands["t"]):
            index, axes, sizes = operands["index"], op.attributes["axes"], op.attributes["sizes"]
            window = ops.dynamic_slice(total, index, axes, sizes, True, zero_OOR=True)
            window = window + cast_if_needed(operands["t_update"], total.dtype)
            total = ops.dynamic_update_(total, index, window, axes, sizes, True, skip_OOR=True)
        else:
            total = ops.add_(total, cast_if_needed(part, total.dtype))
    return total


def _is_zero(t: Tensor) -> bool:
    return t.producer is not None and t.producer.definition is ops.init.kind


def _updating_in_place(
    added: list[Op], following: dict[Tensor, Tensor], totals: Mapping[Tensor, Tensor]
) -> dict[Tensor, Tensor]:
    """Clear a carried gradient's window in place, after all its readers, and erase the ops that are now idle."""
    following, returned = dict(following), list(following.values())
    for t, result in following.items():
        op = result.producer
        if op and op.definition is ops.dynamic_update.kind and op.operands["t"] is totals[t]:
            is_shared = totals[t] in returned or any(user.is_view for user in totals[t].consumers)
            if not is_shared:
                with beside(result):
                    following[t] = ops.dynamic_update_(**op.operands, **op.attributes)
    body, own = get_current_context().graph, set(added)
    needed = needed_ops(body.ops, following.values(), lambda op: op not in own or must_run(op))
    erase_ops(own.difference(needed))
    return following
