"""Finds the two reductions of a log-sum-exp, as in a cross-entropy, and makes them one pass over the rows."""

from __future__ import annotations

from popxl import dtypes, ops
from popxl.backends.cpu.dataflow import Access, Dataflow, modes
from popxl.backends.cpu.kernels import EXP_SUMS, LONGEST_ROW
from popxl.compiler import Instruction

_SHORTEST_ROW = 8  # separate reductions take several shorter rows in a vector


def _is_over_rows(reduction: Instruction) -> bool:
    return tuple(reduction.attributes["axis"]) == (len(reduction.operands[0].shape) - 1,)


def _fuse(flow: Dataflow, total: int) -> None:
    """Match `sum(exp(x - max(x)))` from its end."""
    body, chain = flow.body, [total]
    for kind, operand in ((ops.exp.kind, 0), (ops.sub.kind, 0), (ops.max.kind, 1)):
        definer = flow.definer(body[chain[-1]].operands[operand], chain[-1])
        if definer is None or body[definer].kind is not kind:
            return
        chain.append(definer)
    (terms, sums), (shifted, _), (x, spread, _), (source, peaks) = (body[p].operands for p in chain)
    if not (_is_over_rows(body[total]) and _is_over_rows(body[chain[3]]) and x == source and x.size):
        return
    column = (*x.shape[:-1], 1)
    if not (terms.is_whole and shifted.is_whole and terms.shape == x.shape and x.contiguous):
        return
    if x.dtype is not dtypes.float32 or not _SHORTEST_ROW <= x.shape[-1] <= LONGEST_ROW:
        return
    if spread != peaks.reshape(column).broadcast(x.shape) or not flow.are_free([total, chain[3]]):
        return
    # The kernel takes the maximum's place. The differences are pruned, unless something else reads them.
    if not flow.can_hoist(Access(sums, total), chain[3]) or flow.is_written(Access(x, chain[3]), chain[2]):
        return
    operands = (x, peaks.reshape(column), sums.reshape(column))
    kernel = body[chain[3]]._replace(
        kind=EXP_SUMS, operands=operands, modes=modes([x], operands[1:]), names=(), attributes={}
    )
    flow.replace([total], {chain[3]: kernel})


def fuse_exp_sums(body: list[Instruction]) -> list[Instruction]:
    """Replace each `max(x)` and `sum(exp(x - max(x)))` along the last axis by one kernel."""
    if not any(instruction.kind is ops.max.kind for instruction in body):
        return body
    flow = Dataflow(body)
    for position, instruction in enumerate(body):
        if instruction.kind is ops.sum.kind:
            _fuse(flow, position)
    return flow.finish()
