"""Decomposes the ops that a back end declines, and checks that nothing it declines is left."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Hashable, Iterable
from typing import Any

from popxl._ir import Context, Family, Ir, ReplacedContext, Rule, TensorSpec
from popxl._ir.graph import draft_graph
from popxl._ir.tensor.creation import graph_input
from popxl.compiler.control_flow import Lowered
from popxl.compiler.dynamic_slices import in_storage_order
from popxl.compiler.inline import instantiate, is_located
from popxl.compiler.kernels import (
    as_compute_set,
    compute_set_query,
    instructions_under,
    lower_kernel,
    put_as_copy,
    stand_in,
    with_single_rows,
)
from popxl.compiler.lower import Lowering
from popxl.compiler.numerics import Numerics
from popxl.compiler.options import CompilationOptions
from popxl.compiler.partials import IN_HALF, with_partials
from popxl.compiler.passes import simplify
from popxl.compiler.program import Function, Instruction, Origin, functions_under, rewrite_functions
from popxl.compiler.rounding import PRODUCT_FAMILIES, hashed, reads_noise_key, rounds, with_explicit_rounding
from popxl.compiler.runtime_checks import with_index_checks
from popxl.compiler.target import Backend, OpQuery, Unsupported
from popxl.compiler.traps import Trapper
from popxl.errors import UnsupportedOpError
from popxl.hardware.costs import Tiles
from popxl.ops.checks import describe_operands
from popxl.ops.composite import expand
from popxl.ops.tiles import over_rows, put, tile_map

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
        # A chip's library follows the settings for partials by itself, but a kernel's loops do not.
        self._numerics, self._one_tile = numerics, tiles and tiles._replace(number=1)
        self._tiles = tiles = None if self._backend.has_chip_arithmetic else tiles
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
            if signature is None or (kind is not tile_map.kind and not self._refusal(instruction, signature)):
                if self._numerics.changes_rounding and rounds(instruction):
                    legal += self._as_written._decomposed(with_explicit_rounding(instruction, self._numerics))
                else:
                    legal.append(instruction)
                continue
            reordered = (
                with_single_rows(instruction) if kind is tile_map.kind else in_storage_order(instruction)
            )
            if reordered is not instruction:
                instruction, signature = reordered, signature_of(reordered)
            if signature not in self._expansions:
                if kind is tile_map.kind:
                    kind = dataclasses.replace(kind, expansion=self._map_rule(instruction))
                elif own and (rule := self._backend.expansion(query_of(instruction))):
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

    def without_declined_puts(self, body: list[Instruction]) -> list[Instruction]:
        """A function's body with copies for the puts that the back end declines, so that maps see their sources."""
        if not any(instruction.kind is put.kind for instruction in body):
            return body
        copies = [put_as_copy(i) if i.kind is put.kind and self.declines(i) else i for i in body]
        return simplify(copies, self._options)

    def legal_kernel(self, lowered: Function) -> Function:
        """A map's kernel, with only the ops that the back end takes there."""
        inner = self._within_kernels
        return rewrite_functions(lowered, lambda body: simplify(inner.decompose(body), self._options))

    @functools.cached_property
    def _within_kernels(self) -> Legaliser:
        return self._on_one_tile(self._backend.kernel_backend or self._backend)

    @functools.cached_property
    def _within_tile_ops(self) -> Legaliser:
        return self._on_one_tile(self._backend)

    def _on_one_tile(self, backend: Backend) -> Legaliser:
        """A kernel's products have no other tiles to share their running sums with."""
        options = dataclasses.replace(self._options, backend=backend)
        return Legaliser(self._ir, options, self._index_checks, self._numerics, self._one_tile)

    def _map_rule(self, instruction: Instruction) -> Rule:
        """A compute set if the back end wants to see the kernel and then takes it. Otherwise a loop over the rows."""
        lowered = lower_kernel(self._lowering, instruction)
        graph = stand_in(lowered, self._lowering, instruction.attributes["kernel"])
        if not self.declines(instruction):
            function = self.legal_kernel(lowered.function)
            query = compute_set_query(function, instruction)
            is_noisy = any(map(reads_noise_key, instructions_under(function)))  # only calls pass a key on
            if not is_noisy and not isinstance(self._backend.cost(query), Unsupported):
                return Rule(lambda operands: as_compute_set(query, lowered, graph, operands))
        return Rule(lambda operands, tiles: over_rows(graph, operands, len(tiles)))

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
        for instruction in (i for function in functions_under(entry) for i in function.body):
            if instruction.kind.unbounded and not self._backend.runs_while_loops:
                raise UnsupportedOpError(
                    f"the {self._backend.name} back end cannot run {instruction.origin}: it has no loops that "
                    "end by their data. A back end that runs them sets runs_while_loops"
                )
            if instruction.callees:
                continue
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
        if kind.on_tiles:
            inner = self._within_tile_ops
        decompose = inner.decompose if kind.family is Family.CUSTOM or kind.grouped else inner._untrapped
        legal = rewrite_functions(lowered.function, lambda body: simplify(decompose(body), self._options))
        return lowered._replace(function=legal)
