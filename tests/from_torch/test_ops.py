"""Export is slow, so each family of cases is imported once, as one module."""

import pytest
import torch
from torch import nn

from tests.from_torch.cases import FAMILIES
from tests.from_torch.oracle import assert_same, both_ways


class Case(nn.Module):
    """Float operands are parameters, so that they get gradients. The others are inputs."""

    def __init__(self, function, *operands):
        super().__init__()
        self.function = function
        self.operands = [torch.randn(t) if isinstance(t, tuple) else t.clone() for t in operands]
        self.floats = nn.ParameterList(t for t in self.operands if t.is_floating_point())
        self.is_float = [t.is_floating_point() for t in self.operands]

    def forward(self, others):
        sources = iter(others), iter(self.floats)
        return self.function(*(next(sources[is_float]) for is_float in self.is_float))


class Family(nn.ModuleDict):
    def forward(self, inputs):
        return {name: case(inputs[name]) for name, case in self.items()}


def family_fixture(family, cases):
    @pytest.fixture(scope="module", name=family)
    def results():
        torch.manual_seed(0)
        module = Family({f"{name}_": Case(*case) for name, case in cases.items()})  # no name hides a method
        inputs = {
            name: [t for t in case.operands if not t.is_floating_point()] for name, case in module.items()
        }
        return both_ways(module, (inputs,))[1:]

    return results


elementwise, shapes, layers = (family_fixture(*family) for family in FAMILIES.items())


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize(
    ("family", "name"),
    [
        pytest.param(f, name, marks=pytest.mark.xdist_group(f))
        for f, cases in FAMILIES.items()
        for name in cases
    ],
)
def test_values_and_gradients_are_those_of_pytorch(family, name, request):
    found, expected = (
        {key: value for key, value in values.items() if key.removeprefix("d ").split(".")[0] == f"{name}_"}
        for values in request.getfixturevalue(family)
    )
    assert expected
    assert_same(found, expected)
