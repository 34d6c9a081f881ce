"""What each op of a graph costs on a back end."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence

from popxl._ir import Graph, Op
from popxl.compiler import CompilationOptions, Function, Instruction
from popxl.compiler.legalise import Legaliser, query_of
from popxl.compiler.lower import Lowering
from popxl.compiler.program import functions_under, rewrite_functions
from popxl.compiler.target import Backend, Unsupported


def _chains(body: Sequence[Instruction]) -> Iterator[list[Instruction]]:
    """Runs of elementwise instructions that each read the last one's result, and the others alone."""
    chain: list[Instruction] = []
    for instruction in body:
        fed = chain and any(
            view.buffer is chain[-1].operands[-1].buffer for view in instruction.operands[:-1]
        )
        if chain and not fed:
            yield chain
            chain = []
        if instruction.kind.elementwise:
            chain.append(instruction)
        else:
            yield from filter(None, (chain, [instruction]))
            chain = []
    yield from filter(None, [chain])


def op_costs(graph: Graph, backend: Backend) -> dict[Op, float]:
    """An unsupported op costs what its expansion does, a call what it runs, and fused ops share their cost."""
    options = CompilationOptions(backend=backend)
    legaliser = Legaliser(graph.ir, options)
    entry = rewrite_functions(Lowering(options).lower(graph).function, legaliser.decompose)
    legaliser.verify(entry)
    totals: dict[Function, float] = {}
    for function in functions_under(entry):
        by_op = defaultdict[int, float](float)
        for chain in _chains(function.body):
            if chain[0].callees:
                cost = max(map(totals.__getitem__, chain[0].callees)) * chain[0].attributes.get("count", 1)
            elif chain[0].kind.channel:
                cost = 0  # a transfer holds up every IPU, wherever it is
            else:
                answer = backend.group_cost(list(map(query_of, chain)))
                cost = 0 if isinstance(answer, Unsupported) else answer
            for instruction in chain:
                by_op[instruction.origin.op_id] += cost / len(chain)
        totals[function] = sum(by_op.values())
    return {op: by_op[op.id] for op in graph.ops}
