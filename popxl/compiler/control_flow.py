"""Lowers calls, loops and conditionals: which arguments go in place, and which are copied in and back."""

from __future__ import annotations

from collections.abc import Container, Iterable, Sequence
from typing import NamedTuple

from popxl._ir import Buffer, Callee, Joined, View
from popxl._ir.storage.overlap import is_writable, overlapping
from popxl.compiler.emitter import Emitter, temporary
from popxl.compiler.options import CompilationOptions
from popxl.compiler.passes import simplify
from popxl.compiler.program import COPY, READ, UPDATE, WRITE, Function, Instruction, functions_under
from popxl.ops import where
from popxl.ops.call import CALL
from popxl.ops.conditional import CONDITIONAL
from popxl.ops.repeat import REPEAT
from popxl.ops.while_loop import WHILE, Loop


class Lowered(NamedTuple):
    """A function with the buffers that stand for its inputs and results. Unused inputs are no parameters."""

    function: Function
    inputs: tuple[Buffer, ...]
    results: tuple[Buffer, ...]


def finish_function(
    name: str,
    body: list[Instruction],
    inputs: Sequence[Buffer],
    results: Sequence[Buffer],
    options: CompilationOptions,
) -> Lowered:
    """Simplify a body and summarise what it does to its parameters."""
    body, modes = simplify(body, options), dict[Buffer, str]()
    for instruction in body:
        for view, mode in zip(instruction.operands, instruction.modes, strict=True):
            if view.buffer.role == "parameter" and modes.get(view.buffer) != UPDATE:
                modes[view.buffer] = READ if mode == READ else UPDATE
    parameters = {buffer: modes[buffer] for buffer in inputs if buffer in modes}
    parameters |= dict.fromkeys(results, WRITE)
    return Lowered(Function(name, parameters, body), tuple(inputs), tuple(results))


class Argument(NamedTuple):
    """What a call site gives one input."""

    view: View
    by_ref: bool


class _Binding(NamedTuple):
    operands: list[View]
    modes: str
    write_backs: list[tuple[View, View]]  # (target, source), in input order


def _bind(
    emitter: Emitter, lowered: Lowered, arguments: Sequence[Argument], results: Sequence[View | None]
) -> _Binding:
    """Pass storage itself where its layout fits and nothing that overlaps it is written. Copy the rest."""
    modes = lowered.function.parameters
    views = {index: argument.view for index, argument in enumerate(arguments)}
    written = {index for index, buffer in enumerate(lowered.inputs) if modes.get(buffer, READ) != READ}
    by_ref = {index: view for index, view in views.items() if arguments[index].by_ref and is_writable(view)}
    # An unwritten by-reference input is copied back too, which matters only if it overlaps a written one.
    aliased = overlapping(by_ref, by_ref) if written & by_ref.keys() else set()
    in_place = {i: v for i, v in by_ref.items() if i in written and i not in aliased and _is_dense(v)}
    overwritten = overlapping(views, in_place)
    given, write_backs = {}, []
    for index, buffer in enumerate(lowered.inputs):
        view = views[index]
        copied_back = index in aliased or (index in written and index in by_ref and index not in in_place)
        if index in in_place or (buffer not in modes and not copied_back):
            given[buffer] = view
        elif copied_back or index in written or index in overwritten:
            given[buffer] = emitter.snapshot(view)
        else:
            view = emitter.read(view)
            given[buffer] = view if view.contiguous else emitter.snapshot(view)
        if copied_back:
            write_backs.append((view, given[buffer]))
    for buffer, result in zip(lowered.results, results, strict=True):
        given[buffer] = result or temporary(buffer.dtype, buffer.shape)
    return _Binding([given[buffer] for buffer in modes], "".join(modes.values()), write_backs)


def _is_dense(view: View) -> bool:
    return view.contiguous and not isinstance(view.buffer, Joined)


def _arguments(callee: Callee, views: Iterable[View]) -> list[Argument]:
    return [Argument(view, callee.by_ref(inner)) for inner, view in zip(callee.inputs, views, strict=True)]


def _by_output(callee: Callee, lowered: Lowered, results: Sequence[View]) -> list[View | None]:
    """The call site's result for each output of the callee, or None for one that it does not return."""
    wanted = dict(zip(callee.outputs, results, strict=True))
    return [wanted.get(index) for index in range(len(lowered.results))]


def _emit_call(
    emitter: Emitter,
    lowered: Lowered,
    arguments: Sequence[Argument],
    results: Sequence[View | None],
    count: int | Loop = 1,
) -> None:
    operands, modes, write_backs = _bind(emitter, lowered, arguments, results)
    attributes: dict[str, object]
    kind, attributes = (CALL, {}) if count == 1 else (REPEAT, {"count": count})
    if isinstance(count, Loop):
        kind, attributes = WHILE, {"loop": count}
    emitter.emit(kind, operands, modes, attributes=attributes, callees=(lowered.function,))
    for target, source in write_backs:
        emitter.write(target, source)


def lower_call(
    emitter: Emitter, callee: Callee, lowered: Lowered, views: Sequence[View], results: Sequence[View]
) -> None:
    """Emit a call."""
    _emit_call(emitter, lowered, _arguments(callee, views), _by_output(callee, lowered, results))


def lower_repeat(
    emitter: Emitter,
    callee: Callee,
    lowered: Lowered,
    views: Sequence[View],
    results: Sequence[View],
    count: int | Loop,
    options: CompilationOptions,
) -> None:
    """Emit a loop over a function that does one iteration. The results hold the carried values throughout.

    A while loop has a Loop in place of its count.
    """
    arguments = _arguments(callee, views)
    position_of = {inner: position for position, inner in enumerate(callee.inputs)}
    positions = [position_of[inner] for inner in callee.carried]
    for position, result in zip(positions, results, strict=True):
        emitter.copy(result, emitter.read(views[position]))
    if not count:
        return
    # A by-reference input that the body returns always equals its carry, so the carry can stand in for it.
    by_ref = {position: argument.view for position, argument in enumerate(arguments) if argument.by_ref}
    unaliased = by_ref.keys() - overlapping(by_ref, by_ref)
    returned = _returned_inputs(lowered.function) if unaliased.intersection(positions) else {}
    merged = {
        position: result
        for position, output, result in zip(positions, callee.outputs, results, strict=True)
        if position in unaliased and returned.get(lowered.results[output]) is lowered.inputs[position]
    }
    iteration = _iteration(emitter, callee, lowered, positions, merged, options)
    if isinstance(count, Loop):  # its flag and its trips go first, where back ends look for them
        function, first = iteration.function, iteration.inputs[len(arguments) :][:2]
        parameters = dict.fromkeys(first, UPDATE) | dict(function.parameters)
        iteration = iteration._replace(function=Function(function.name, parameters, function.body))
    _emit_call(emitter, iteration, [*arguments, *(Argument(result, True) for result in results)], [], count)
    for position, result in merged.items():
        if lowered.function.parameters[lowered.inputs[position]] != READ and is_writable(views[position]):
            emitter.write(views[position], result)


def _returned_inputs(entry: Function) -> dict[Buffer, Buffer]:
    """For each result that ends as a copy of an input's final contents, that input."""
    found: dict[Function, dict[Buffer, Buffer]] = {}
    for function in functions_under(entry):
        copies = found[function] = {}
        written_later: set[Buffer] = set()
        for instruction in reversed(function.body):
            pairs = [instruction.operands] if instruction.kind is COPY else []
            if instruction.kind is CALL:
                given = dict(zip(instruction.callees[0].parameters, instruction.operands, strict=True))
                pairs = [(given[a], given[b]) for b, a in found[instruction.callees[0]].items()]
            for source, target in pairs:
                ends = source.buffer, target.buffer
                are_whole = source.is_whole and target.is_whole and written_later.isdisjoint(ends)
                if are_whole and all(buffer.role == "parameter" for buffer in ends):
                    copies[target.buffer] = source.buffer
            written_later.update(view.buffer for view in instruction.written)
    return found[entry]


def _iteration(
    outer: Emitter,
    callee: Callee,
    body: Lowered,
    positions: list[int],
    merged: Container[int],
    options: CompilationOptions,
) -> Lowered:
    """A function of the body's inputs and then the carried values: call the body, then move all carries at once."""
    emitter = Emitter(outer.graph, outer.origin, outer.placement)
    inputs = [Buffer(buffer.dtype, buffer.shape, "parameter", buffer.tensor) for buffer in body.inputs]
    carries = [Buffer(inputs[p].dtype, inputs[p].shape, "parameter", inputs[p].tensor) for p in positions]
    arguments = _arguments(callee, [buffer.whole() for buffer in inputs])
    for position, carry in zip(positions, carries, strict=True):
        if arguments[position].by_ref and position not in merged:
            # The caller gets the input as the last iteration left it.
            emitter.copy(arguments[position].view, carry.whole())
        else:  # the body may write the carry itself, since its output is about to replace it
            arguments[position] = Argument(carry.whole(), True)
    following = [temporary(carry.dtype, carry.shape) for carry in carries]
    _emit_call(emitter, body, arguments, _by_output(callee, body, following))
    for carry, value in zip(carries, following, strict=True):
        emitter.copy(carry.whole(), value)
    return finish_function(f"{body.function.name}.iteration", emitter.body, [*inputs, *carries], [], options)


def lower_conditional(
    emitter: Emitter,
    cond: View,
    branches: Sequence[tuple[Callee, Lowered, Sequence[View]]],
    results: Sequence[View],
) -> None:
    """Emit a conditional. Each branch's write-backs take effect only if that branch ran."""
    cond = emitter.snapshot(cond.reshape(()))
    bindings = [
        _bind(emitter, lowered, _arguments(callee, views), _by_output(callee, lowered, results))
        for callee, lowered, views in branches
    ]
    operands = [cond, *bindings[0].operands, *bindings[1].operands]
    callees = tuple(lowered.function for _, lowered, _ in branches)
    emitter.emit(CONDITIONAL, operands, READ + bindings[0].modes + bindings[1].modes, callees=callees)
    for is_then, binding in zip((True, False), bindings, strict=True):
        for target, source in binding.write_backs:
            choices = (source, emitter.read(target)) if is_then else (emitter.read(target), source)
            chosen = temporary(target.dtype, target.shape)
            operands = [cond.broadcast(target.shape), *choices, chosen]
            emitter.emit(where.kind, operands, READ * 3 + WRITE, ("condition", "lhs", "rhs"))
            emitter.write(target, chosen)
