"""Graphs whose writes are removed with no second trace, against what PyTorch's own second trace gives."""

import pytest
import torch

from popxl.importers.torch.tracing.simple_writes import remove_simple_writes


class Model(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.norm, self.function = torch.nn.BatchNorm1d(3, dtype=torch.bfloat16), function

    def forward(self, x):
        return self.function(self.norm, x)


def exported(function):
    return torch.export.export(Model(function), (torch.ones(2, 3, dtype=torch.bfloat16),), strict=False)


def expressions(program):
    inputs = program.graph.find_nodes(op="placeholder")

    def expression(node):
        if node in inputs:
            return inputs.index(node)
        dtype = getattr(node.meta["val"], "dtype", None)
        return node.target, dtype, [expression(t) for t in node.all_input_nodes]

    results = zip(program.graph_signature.output_specs, program.graph.output_node().args[0], strict=True)
    return [(spec.kind, spec.target, expression(node)) for spec, node in results]


@pytest.mark.filterwarnings("ignore:.*LeafSpec")
def test_the_ops_are_those_of_a_second_trace():
    def function(norm, x):
        y = norm(x)
        before = y * 2
        y += norm(before)
        z = torch.dropout(y.relu_().t().reshape(6).float().float(), 0.5, True)
        return before.t().contiguous().flatten(), z, norm.running_mean + 1

    program = exported(function)
    expected = expressions(program.run_decompositions({}))
    assert remove_simple_writes(program)
    assert expressions(program) == expected


@pytest.mark.parametrize(
    "function",
    [
        lambda norm, x: x.add_(1),
        lambda norm, x: ((y := x + 1).t(), y.relu_()),
        lambda norm, x: ((y := x + 1).split(1)[0].relu_(), y),
        lambda norm, x: (torch.dropout(y := x + 1, 0.5, False).relu_(), y),
        lambda norm, x: (norm.running_mean[:1], norm(x)),
        lambda norm, x: (x + 1).mul_(x.float()),
    ],
)
def test_a_write_that_may_show_elsewhere_or_rounds_is_left_to_pytorch(function):
    program = exported(function)
    before = str(program.graph)
    assert not remove_simple_writes(program)
    assert str(program.graph) == before
