import pytest

import popxl
from popxl import TensorByRef, ops
from popxl.transforms import autodiff
from tests.building import numbered, spec


def bump(t: TensorByRef):
    t += 1


def only_reads(t: TensorByRef):
    return -t


def calling(function):
    return lambda t: ops.call(popxl.gir().create_graph(function, t), t)


class Step:
    """Two forward calls on the halves of one variable, and the gradient of the first."""

    def __init__(self, function):
        self.whole = popxl.variable(numbered(4))
        self.x, self.other = ops.slice_(self.whole, 0, 2), ops.slice_(self.whole, 2, 4)
        graph = popxl.gir().create_graph(function, spec(2))
        self.info = autodiff(graph)
        bump(self.x)
        self.site = ops.call_with_info(graph, self.x)
        ops.call(graph, self.other)

    def findings(self):
        ops.call(self.info.graph, numbered(2), inputs_dict=self.info.inputs_dict(self.site))
        bump(self.x)
        return [finding for finding in popxl.lint(popxl.gir()) if finding.check == "gradient"]


@pytest.mark.parametrize(
    ("function", "write", "is_found"),
    [
        (ops.sin, lambda step: bump(step.x), True),
        (ops.sin, lambda step: bump(step.whole), True),
        (ops.sin, lambda step: calling(bump)(step.x), True),
        (ops.exp, lambda step: bump(step.site.outputs[0]), True),
        (ops.exp, lambda step: bump(step.x), False),
        (ops.sin, lambda step: bump(step.other), False),
        (ops.sin, lambda step: calling(only_reads)(step.x), False),
    ],
)
def test_an_activation_that_is_overwritten_before_the_gradient_call(ordered_ir, function, write, is_found):
    step = Step(function)
    write(step)
    found = step.findings()
    assert len(found) == is_found
    assert all(f.source.file == __file__ and "sees the new value" in f.message for f in found)
