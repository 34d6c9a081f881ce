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
    Case(
        ops.ctc_beam_search_decoder,
        on_arrays(lambda t, lengths: by_every_alignment(t, lengths, 1, 5)),
        [log_probs(4, 3, 3), ints([4, 1, 0])],
        {"blank": 1, "beam_width": 16, "top_paths": 5},
        results=[None, "int32", "int32"],
        gradient=NO_GRADIENT,
        rejects=[Reject(ValueError, top_paths=17), Reject(ShapeError, [(5, 4, 3), ints([5])])],
    ),
]
