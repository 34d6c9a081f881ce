"""FLOP counts, against PyTorch's counter and sums done by hand."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import popxl
from popxl import ops
from popxl_addons.performance_utils import (
    evaluate_FLOPs,
    evaluate_ir_FLOPs,
    format_flops_scientific,
    print_FLOPs,
    total_FLOPs,
)
from tests.building import spec


def test_products_and_their_gradients_count_as_in_torch(ir):
    shapes = [(2, 4, 9, 8), (6, 4, 3, 2), (6, 5, 2, 2), (8, 3)]

    def ours(x, down, up, w):
        return ops.conv_transpose(ops.conv(x, down, (2, 1)), up) @ w

    graph = ir.create_graph(ours, *(spec(*shape) for shape in shapes))
    counts = [evaluate_FLOPs(g)["TOT"] for g in (graph, popxl.transforms.autodiff(graph).graph)]
    x, down, up, w = (torch.ones(shape, requires_grad=True) for shape in shapes)
    with FlopCounterMode(display=False) as forward:
        y = torch.conv_transpose2d(torch.conv2d(x, down, stride=(2, 1)), up) @ w
    with FlopCounterMode(display=False) as backward:
        y.sum().backward()
    assert counts == [forward.get_total_flops(), backward.get_total_flops()]


def test_graphs_count_each_time_that_they_run(ir):
    x, row = ops.init((3, 3), popxl.float32), ops.init((3,), popxl.float32)
    square = ir.create_graph(popxl.custom_op(lambda t: t @ t), x)
    double = ir.create_graph(lambda t: t + t, x)
    ops.repeat(ir.create_graph(lambda t: ops.call(square, *ops.call(double, t)), x), 10, x)
    ops.conditional(popxl.constant(True), double, square, [x], [x])
    ops.layer_norm(x / row, row, row)
    ops.init((5,), popxl.int32) + 1
    breakdown = evaluate_FLOPs(ir.main_graph)
    assert breakdown.pop("TOT") == total_FLOPs(ir) == 11 * 54 + 10 * 9 + 9 + 7 * 9
    assert breakdown["Add"] == {double.outputs[0].id: 10 * 9}
    counts = {
        "MatMul": [11 * 54],
        "Add": [90],
        "Sub": [],
        "Mul": [],
        "Div": [9],
        "GroupNormalization": [7 * 9],
    }
    assert {kind: list(by_op.values()) for kind, by_op in breakdown.items()} == counts


def test_an_ir_counts_all_replicas_and_prints_the_largest_first(capsys):
    ir = popxl.Ir(replication=4)
    with ir.main_graph:
        x = ops.init((10, 10), popxl.float32)
        doubled, small, large = x + x, x[:1] @ x, x @ x
    assert (total_FLOPs(ir), evaluate_FLOPs(ir.main_graph)["TOT"]) == (9200, 2300)
    print_FLOPs(evaluate_ir_FLOPs(ir))
    print_FLOPs(evaluate_ir_FLOPs(ir), "flat", "K")
    assert [line.split()[:-1] for line in capsys.readouterr().out.splitlines()] == [
        ["MatMul", "8.800e3"],
        ["Add", "400.000e0"],
        ["TOT", "9.200e3"],
        ["MatMul", large.id, "8.000e3"],
        ["MatMul", small.id, "0.800e3"],
        ["Add", doubled.id, "0.400e3"],
        ["TOT", "9.200e3"],
    ]
    assert [format_flops_scientific(25 * 10**9, form) for form in ("M", "T")] == ["25000.000e6", "0.025e12"]
    with pytest.raises(ValueError, match="flat"):
        print_FLOPs(evaluate_ir_FLOPs(ir), "tree")


def test_einsum_and_sparse_products_count_their_multiply_adds(ir):
    def count(fn, *specs):
        return evaluate_FLOPs(ir.create_graph(fn, *specs))["TOT"]

    scores = count(lambda q, k: ops.einsum("bqd,bkd->bqk", q, k), spec(2, 3, 5), spec(2, 7, 5))
    assert scores == 2 * (2 * 3 * 7) * 5
    assert count(lambda a, b: ops.einsum("i,j->ij", a, b), spec(3), spec(4)) == 12
    places = spec(6, dtype=popxl.int32)
    assert count(ops.sparse_matmul, spec(6), places, places, spec(9, 4), 5) == 2 * 6 * 4
