"""Temporaries that are live together get memory of their own."""

import itertools
import random
from types import SimpleNamespace

import pytest

import popxl
from popxl.compiler.emitter import temporary
from popxl.compiler.memory import lifetimes, plan_arena

MB = 2**20


def body_of(spans):
    """Stand-ins for instructions, which use a temporary of each size at its first and its last position."""
    body = [SimpleNamespace(operands=[]) for _ in range(1 + max(last for *_, last in spans))]
    for nbytes, first, last in spans:
        view = temporary(popxl.uint8, (nbytes,))
        body[first].operands.append(view)
        body[last].operands.append(view)
    return body


@pytest.mark.parametrize("seed", range(8))
def test_live_temporaries_do_not_overlap(seed):
    rng = random.Random(seed)
    body = body_of([(rng.randrange(1, MB), *sorted(rng.choices(range(30), k=2))) for _ in range(40)])
    lives, (offsets, nbytes) = lifetimes(body), plan_arena(body)
    assert max(offset + buffer.nbytes for buffer, offset in offsets.items()) <= nbytes
    for a, b in itertools.permutations(lives, 2):
        if lives[a][0] <= lives[b][0] <= lives[a][1]:
            assert offsets[a] + a.nbytes <= offsets[b] or offsets[b] + b.nbytes <= offsets[a]


def test_a_small_temporary_does_not_split_the_room_of_a_later_large_one():
    assert plan_arena(body_of([(MB, 0, 1), (MB, 1, 2), (4 * MB, 2, 3)])).nbytes == 5 * MB
