import collections
import itertools

import numpy as np
import torch

from popxl import ops
from popxl.errors import BadValueError, DTypeError, ShapeError
from tests.ops.table import NO_GRADIENT, Case, Input, Reject, given, on_arrays


def log_probs(*shape):
    return Input(shape, lambda rng, shape, _: np.log(rng.dirichlet(np.ones(shape[-1]), shape[:-1])))


def ints(values, dtype="int32"):
    return given(values, dtype, differentiable=False)


def loss(inputs, name, dtypes=("float32",), rejects=(), **kwargs):
    def oracle(*tensors):
        return torch.nn.functional.ctc_loss(*tensors, **kwargs)

    return Case(ops.ctc_loss, oracle, inputs, kwargs, name=name, dtypes=dtypes, twice=False, rejects=rejects)


def by_every_alignment(log_probs, lengths, blank, top_paths):
    """The best labellings, from the sum over all the alignments that spell each."""
    steps, batch, classes = log_probs.shape
    scores, sizes = np.full((batch, top_paths), -np.inf), np.zeros((batch, top_paths), int)
    labels = np.full((batch, top_paths, steps), blank)
    for n, length in enumerate(lengths):
        totals = collections.Counter()
        for path in itertools.product(range(classes), repeat=length):
            spelt = tuple(label for label, _ in itertools.groupby(path) if label != blank)
            totals[spelt] += np.exp(sum(log_probs[time, n, label] for time, label in enumerate(path)))
        for rank, (spelt, total) in enumerate(totals.most_common(top_paths)):
            scores[n, rank], sizes[n, rank], labels[n, rank, : len(spelt)] = np.log(total), len(spelt), spelt
    return scores, sizes, labels


# Repeated labels, padding that is no class, an empty target, and an empty input.
TARGETS = ints([[1, 1, 2], [3, 2, -1], [9, 9, 9], [9, 9, 9]])
BATCH = [log_probs(5, 4, 4), TARGETS, ints([5, 3, 4, 0]), ints([3, 2, 0, 0], "uint32")]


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


CASES = [
    loss(
        BATCH,
        "mean",
        ["float32", "float16"],
        [
            Reject(ShapeError, [(5, 4), *BATCH[1:]]),
            Reject(ShapeError, [BATCH[0], ints([[1]]), *BATCH[2:]]),
            Reject(ShapeError, [*BATCH[:3], ints([1])]),
            Reject(DTypeError, [*BATCH[:3], (4,)]),
            Reject(ValueError, blank=4),
            Reject(ValueError, reduction="max"),
            Reject(BadValueError, [*BATCH[:3], ints([3, 2, 1, 0])], match="a label from 0 to 3, but got 9"),
            Reject(BadValueError, [*BATCH[:2], ints([6, 3, 4, 0]), BATCH[3]], match="an input length"),
        ],
    ),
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
    Case(
        ops.ctc_beam_search_decoder,
        on_arrays(lambda t, lengths: by_every_alignment(t, lengths, 1, 5)),
        [log_probs(5, 4, 3), ints([5, 4, 1, 0])],
        {"blank": 1, "beam_width": 32, "top_paths": 5},
        dtypes=["float32"],
        results=[None, "int32", "int32"],
        gradient=NO_GRADIENT,
        rejects=[Reject(ValueError, top_paths=33), Reject(ShapeError, [(5, 4, 3), ints([5])])],
    ),
    Case(
        ops.ctc_beam_search_decoder,
        on_arrays(by_a_narrow_beam),
        [log_probs(12, 6, 3), ints([12] * 6)],
        {"beam_width": 3, "top_paths": 3},
        dtypes=["float32"],
        results=[None, "int32", "int32"],
        gradient=NO_GRADIENT,
    ),
]
