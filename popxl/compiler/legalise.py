"""Decomposes the ops that a back end declines, and checks that nothing it declines is left."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Hashable, Iterable
from typing import Any

from popxl._ir import Context, Family, Ir, ReplacedContext, TensorSpec
from popxl._ir.graph import draft_graph
from popxl._ir.tensor.creation import graph_input
from popxl.compiler.control_flow import Lowered
from popxl.compiler.dynamic_slices import in_storage_order
from popxl.compiler.inline import instantiate, is_located
from popxl.compiler.lower import Lowering
from popxl.compiler.numerics import Numerics
from popxl.compiler.options import CompilationOptions
from popxl.compiler.partials import IN_HALF, with_partials
from popxl.compiler.passes import simplify
from popxl.compiler.program import Function, Instruction, Origin, functions_under, rewrite_functions
from popxl.compiler.rounding import PRODUCT_FAMILIES, hashed, reads_noise_key, rounds, with_explicit_rounding
from popxl.compiler.runtime_checks import with_index_checks
from popxl.compiler.target import OpQuery, Unsupported
from popxl.compiler.traps import Trapper
from popxl.errors import UnsupportedOpError
from popxl.hardware.costs import Tiles
from popxl.ops.checks import describe_operands
from popxl.ops.composite import expand

_IEEE = Numerics()


def query_of(instruction: Instruction) -> OpQuery:
    """The OpQuery that describes an instruction to a back end."""
    specs = [TensorSpec(view.shape, view.dtype) for view in instruction.operands]
    count = len(instruction.names)
    operands = instruction.kind.group(instruction.names, specs[:count])
    return OpQuery(instruction.kind, instruction.attributes, operands, tuple(specs[count:]))


def _strict_key(value: Any) -> tuple[Any, ...]:
    """A key under which 1, 1.0 and True differ, as do 0.0 and -0.0."""
    if type(value) is tuple:
        return tuple(map(_strict_key, value))
    return (type(value), value.hex() if isinstance(value, float) else value)


def signature_of(instruction: Instruction) -> Hashable:
    """Equal for instructions that differ only in which buffers they use, and where they come from."""
    types = tuple([(view.buffer.dtype, view.shape) for view in instruction.operands])
    attributes = _strict_key(tuple(instruction.attributes.values())) if instruction.attributes else None
    return instruction.kind, instruction.names, types, attributes, instruction.placement


class Legaliser:
    """Asks the back end once per signature, and traces and lowers each expansion once.

    Since only it sees inside custom ops, it also checks indices unless `index_checks` is None, and makes
    results round and trap as `numerics` says. With `tiles`, half partials add up as the planner would have them there.
    """

    def __init__(
        self,
        ir: Ir,
        options: CompilationOptions,
        index_checks: frozenset[str] | None = None,
        numerics: Numerics = _IEEE,
        tiles: Tiles | None = None,
    ) -> None:
        assert options.backend is not None
        self._ir, self._options, self._backend = ir, options, options.backend
        self._lowering, self._index_checks = Lowering(options), index_checks
        self._numerics, self._tiles = numerics, tiles
        self._as_written = self if numerics == _IEEE else Legaliser(ir, options, index_checks)
        # Once a product's partials are settled, the options must not reach the products that it is made of.
        self._within_products = Legaliser(ir, options, index_checks, numerics) if tiles else self
        self._refusals: dict[Hashable, Unsupported | None] = {}
        self._expansions: dict[Hashable, Lowered] = {}
        self._trapper = None
        if numerics.traps:
            ieee_overflow = dataclasses.replace(numerics, overflow="infinity", traps=frozenset())
            unbounded = Legaliser(ir, options, index_checks, ieee_overflow, tiles)
            self._trapper = Trapper(
                numerics, self._untrapped, unbounded.decompose, self._as_written._decomposed
            )

    def decompose(self, body: list[Instruction]) -> list[Instruction]:
        """Replace each declined composite by its expansion. A declined primitive stays, as it may yet be pruned."""
        return self._trapper.run(body) if self._trapper else self._untrapped(body)

    def _untrapped(self, body: list[Instruction]) -> list[Instruction]:
        return self._decomposed(
            body if self._index_checks is None else with_index_checks(body, self._index_checks)
        )

    def _decomposed(self, body: Iterable[Instruction]) -> list[Instruction]:
        legal = []
        for instruction in body:
            if self._tiles and instruction.kind in IN_HALF:
                instruction = with_partials(instruction, query_of(instruction), self._tiles, self._numerics)
            kind = instruction.kind
            if self is not self._as_written and instruction.is_exact:
                legal += self._as_written._decomposed([instruction])
                continue
            own = not self._backend.expanded_kinds.isdisjoint((kind, kind.name))
            signature = signature_of(instruction) if kind.expansion or own else None
            if signature is None or self._refusal(instruction, signature) is None:
                if self._numerics.changes_rounding and rounds(instruction):
                    legal += self._as_written._decomposed(with_explicit_rounding(instruction, self._numerics))
                else:
                    legal.append(instruction)
                continue
            if (reordered := in_storage_order(instruction)) is not instruction:
                instruction, signature = reordered, signature_of(reordered)
            if signature not in self._expansions:
                if own and (rule := self._backend.expansion(query_of(instruction))):
                    kind = dataclasses.replace(kind, expansion=rule)
                if kind.expansion is None:
                    legal.append(instruction)
                    continue
                self._expansions[signature] = self._expansion(instruction._replace(kind=kind))
            function, inputs, results = self._expansions[signature]
            arguments = dict(zip(inputs + results, instruction.operands, strict=True))
            legal += instantiate(
                function, arguments, instruction, functools.partial(self._blame, instruction), False
            )
        return legal

    def _blame(self, outer: Instruction, inner: Instruction) -> Origin:
        """An expansion's instructions belong to the op, but each of its roundings has noise of its own."""
        origin = outer.origin
        if self._index_checks is not None and outer.kind.family is Family.CUSTOM and is_located(inner):
            origin = origin._replace(inner=inner.origin)
        if self._numerics.stochastic_rounding and (inner.callees or reads_noise_key(inner)):
            origin = origin._replace(serial=hashed(origin.serial, inner.origin.serial))
        return origin

    def declines(self, instruction: Instruction) -> bool:
        """Whether the back end cannot run an instruction whole."""
        return self._refusal(instruction, signature_of(instruction)) is not None

    def verify(self, entry: Function) -> None:
        """Raise UnsupportedOpError for the first instruction that the back end declines."""
        for instruction in (i for function in functions_under(entry) for i in function.body if not i.callees):
            if refusal := self._refusal(instruction, signature_of(instruction)):
                types = ", ".join(map(str, query_of(instruction).specs))
                views = zip(instruction.names, instruction.operands, strict=False)
                tensors = {name: view.buffer.tensor for name, view in views}
                raise UnsupportedOpError(
                    f"the {self._backend.name} back end cannot run {instruction.origin}. "
                    f"It declines {instruction.kind.name}({types}): {refusal.reason}{describe_operands(tensors)}"
                )

    def _refusal(self, instruction: Instruction, signature: Hashable) -> Unsupported | None:
        if signature not in self._refusals:
            answer = self._backend.cost(query_of(instruction))
            self._refusals[signature] = answer if isinstance(answer, Unsupported) else None
        return self._refusals[signature]

    def _expansion(self, instruction: Instruction) -> Lowered:
        kind, names = instruction.kind, instruction.names
        graph = draft_graph(self._ir, kind.name)
        placement, source = instruction.placement, instruction.origin.source
        with ReplacedContext(Context((graph,), placement, source=source, checks_placement=False)):
            operands = zip(names, instruction.operands, strict=False)
            inputs = [graph_input(view.shape, view.dtype, name) for name, view in operands]
            arguments = {**instruction.attributes, **kind.group(names, inputs)}
            expected = [inputs[names.index(kind.writes)]] if kind.returns_target else instruction.results
            results = expand(kind, arguments, [result.dtype for result in expected])
        for result, view in zip(results, instruction.results, strict=False):
            assert result.shape == view.shape, (
                f"the expansion of {kind.name} gave {result.spec} for {view.shape}"
            )
            graph.add_output(result)
        lowered = self._lowering.lower(graph)
        # Other ops trap whole. A collective cannot, since a bad value may come from another replica.
        inner = self._within_products if kind.family in PRODUCT_FAMILIES else self
        decompose = inner.decompose if kind.family is Family.CUSTOM or kind.grouped else inner._untrapped
        legal = rewrite_functions(lowered.function, lambda body: simplify(decompose(body), self._options))
        return lowered._replace(function=legal)
