"""More rows for the CTC ops. In the table, each would also be compiled as C++, which is slow for loops."""

import collections

import numpy as np
import pytest

from popxl import ops
from tests.ops import checks
from tests.ops.cases.ctc import ints, log_probs, loss
from tests.ops.table import Case, on_arrays


def by_a_narrow_beam(log_probs, lengths):
    """The textbook search, with three prefixes. A prefix can be dropped and then found again."""
    found = []
    for rows in log_probs.transpose(1, 0, 2):
        beams = {(): np.array([1.0, 0.0])}  # the probabilities of ending on a blank, and on a label
        for probs in np.exp(rows):
            following = collections.defaultdict(lambda: np.zeros(2))
            for prefix, both in beams.items():
                following[prefix] += both.sum() * probs[0], both[1] * probs[prefix[-1]] if prefix else 0
                for label in range(1, len(probs)):
                    following[(*prefix, label)][1] += probs[label] * (
                        both[0] if prefix[-1:] == (label,) else both.sum()
                    )
            beams = dict(sorted(following.items(), key=lambda item: -item[1].sum())[:3])
        found.append(
            [(np.log(p.sum()), len(k), np.pad(k, (0, len(rows) - len(k)))) for k, p in beams.items()]
        )
    return [np.array([[path[part] for path in paths] for paths in found]) for part in range(3)]


LOSSES = [
    loss(
        [log_probs(3, 2, 3), ints([[0, 1], [1, 1]]), ints([3, 2]), ints([2, 2])],
        "impossible",
        blank=2,
        reduction="none",
    ),
    loss(
        [log_probs(3, 3, 3), ints([1, 2, 1, 2, 1, 2, 1, 2], "int64"), ints([3, 3, 2]), ints([2, 5, 1])],
        "joined_targets",
        reduction="sum",
        zero_infinity=True,
    ),
]


@pytest.mark.parametrize("case", LOSSES, ids=str)
def test_loss(case):
    checks.values(case)
    checks.gradients(case)


def test_a_narrow_beam():
    inputs, settings = [log_probs(12, 6, 3), ints([12] * 6)], {"beam_width": 3, "top_paths": 3}
    types = {"dtypes": ["float32"], "results": [None, "int32", "int32"]}
    checks.values(Case(ops.ctc_beam_search_decoder, on_arrays(by_a_narrow_beam), inputs, settings, **types))
