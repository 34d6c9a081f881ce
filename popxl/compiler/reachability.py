"""Finds the pairs of ops that no dependency orders."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence

from popxl._ir import Op


def unordered_pairs(ops: Sequence[Op], pairs: Sequence[tuple[Op, Op]]) -> Iterator[tuple[Op, Op]]:
    """The (earlier, later) pairs that no chain of data dependencies and constraints connects.

    One sweep carries each op's ancestors as a bit set. Only ops that are asked about get a bit, and the oldest
    bits drop off once their questions are answered, so the sets stay as short as the questions are local.
    """
    asked_by: dict[Op, list[Op]] = defaultdict(list)
    open_questions: dict[Op, int] = defaultdict(int)
    for earlier, later in pairs:
        asked_by[later].append(earlier)
        open_questions[earlier] += 1
    predecessors = {op: op.predecessors for op in ops}
    last_user = {earlier: op for op in ops for earlier in predecessors[op]}
    bit_of: dict[Op, int] = {}
    owners: list[Op] = []
    ancestors: dict[Op, tuple[int, int]] = {}  # the number of the lowest bit, and the bits
    lowest = 0
    for op in ops:
        bits = 0
        for earlier in predecessors[op]:
            their_lowest, their_bits = ancestors[earlier]
            bits |= their_bits >> (lowest - their_lowest)
        for earlier in asked_by.get(op, ()):
            open_questions[earlier] -= 1
            if not bits >> (bit_of[earlier] - lowest) & 1:
                yield earlier, op
        if op in open_questions:
            bit_of[op] = len(owners)
            bits |= 1 << (len(owners) - lowest)
            owners.append(op)
        if op in last_user:
            ancestors[op] = lowest, bits
        for earlier in predecessors[op]:
            if last_user[earlier] is op:
                ancestors[earlier] = 0, 0
        while lowest < len(owners) and not open_questions[owners[lowest]]:
            lowest += 1
