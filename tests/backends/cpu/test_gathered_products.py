"""A product of gathered rows is gathered from the product of their table."""

import numpy as np
import pytest

import popxl
from popxl import ops
from tests.compiler.programs import built, optimised, run, store

RNG = np.random.default_rng(0)
X, EDGES, W = (RNG.integers(-3, 4, shape).astype(np.float32) for shape in [(5, 48), (24, 3), (99, 17)])
ENDS = RNG.integers(-1, 7, (2, 24)).astype(np.int32)  # some are out of range


def taken(table, indices):
    return np.where(((indices >= 0) & (indices < len(table)))[:, None], table[indices % len(table)], 0)


def gathered(table, indices):
    return ops.gather(table, popxl.variable(indices), zero_OOR=True)


def kernels(body):
    return optimised(built(body))[-1].body


@pytest.mark.parametrize("infinite", [False, True])
@pytest.mark.parametrize("write", [None, "table", "rows"])
def test_parts_are_multiplied_first_unless_they_change(write, infinite):
    weight = W.copy()
    weight[2, 3] = np.inf if infinite else 1

    def body(_):
        x, one = popxl.variable(X), popxl.constant(1.0)
        rows = ops.concat([gathered(x, ENDS[0]), popxl.variable(EDGES), gathered(x, ENDS[1])], 1)
        if write:
            ops.add_(x if write == "table" else rows, one)
        store(ops.relu(rows.reshape((2, 12, 99)) @ popxl.variable(weight)))
        ops.add_(x, one)
        store(ops.sum(rows, 0))

    depths = {i.operands[0].shape[-1] for i in kernels(body) if i.kind.name.startswith("matmul")}
    assert depths == ({99} if write else {48, 3})
    rows = np.concatenate([taken(X, ENDS[0]), EDGES, taken(X, ENDS[1])], 1) + (write == "rows")
    product, sums, _ = run(built(body), verify_passes=True)
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(
            product.reshape(24, 17), np.maximum((rows[..., None] * weight).sum(1), 0)
        )
    np.testing.assert_array_equal(sums, rows.sum(0))


@pytest.mark.parametrize("read_later", [False, True])
def test_the_rows_are_gathered_only_when_something_else_reads_them(read_later):
    def body(_):
        rows = gathered(popxl.variable(X), ENDS[0])
        store(ops.relu(rows @ popxl.variable(W[:48])))
        if read_later:
            store(ops.sum(rows, 0))

    wide = [i.kind.name for i in kernels(body) if i.operands[-1].shape in [(24, 48), (24, 17)]]
    assert wide[0] == "gather+map"
    assert wide.count("take_along_axis") == read_later
    product, *rest = run(built(body), verify_passes=True)
    np.testing.assert_array_equal(product, np.maximum(taken(X, ENDS[0]) @ W[:48], 0))
    np.testing.assert_array_equal(rest[:-1], [taken(X, ENDS[0]).sum(0)] * read_later)


@pytest.mark.parametrize(("count", "height", "flipped"), [(24, 7, False), (4400, 100, False), (300, 5, True)])
def test_a_sum_over_the_rows_reads_them_from_their_table(count, height, flipped):
    ends = RNG.integers(-1, 7, count).astype(np.int32)
    dy, edges = (RNG.integers(-3, 4, (count, size)).astype(np.float32) for size in (height, 3))

    def body(_):
        rows, g = (
            ops.concat([popxl.variable(edges), gathered(popxl.variable(X), ends)], 1),
            popxl.variable(dy),
        )
        store((rows.T @ g).T if flipped else g.T @ rows)

    names = [i.kind.name for i in kernels(body)]
    assert "matmul_gathered" in names
    assert "take_along_axis" not in names
    expected = dy.T @ np.concatenate([edges, taken(X, ends)], 1)
    np.testing.assert_array_equal(run(built(body), verify_passes=True)[0], expected)
