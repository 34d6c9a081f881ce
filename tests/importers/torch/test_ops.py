"""Export is slow, so each family of cases is imported once, as one module."""

import pytest
import torch
from torch import nn

import popxl
from tests.importers.torch.cases import FAMILIES
from tests.importers.torch.oracle import assert_same, both_ways, run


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


elementwise, shapes, layers, statistics = (family_fixture(*family) for family in FAMILIES.items())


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


@pytest.mark.parametrize(
    ("function", "operands"),
    [
        (lambda t, a: t.addmm(a, a.T, alpha=1e-3), ([[1.0]], [[200.0] * 32])),
        (lambda t, a: t.baddbmm(a, a.mT, beta=-2), ([[[4e4]]], [[[60.0] * 32]])),
        (lambda a: nn.functional.leaky_relu(a, 1e-8), ([-6e4],)),
        (lambda a: nn.functional.mse_loss(a, -a), ([200.0] + [0] * 99,)),
        (lambda a: a.var(), ([300.0] + [0] * 99,)),
        (lambda a: a.norm(3), ([300.0, 100],)),
        (lambda a: torch.lerp(a, -a, 0.25), ([6e4],)),
        (lambda a: torch.addcmul(a, a, a, value=1e-3), ([300.0],)),
    ],
)
def test_a_float16_op_rounds_only_its_result(function, operands):
    case = Case(function, *(torch.tensor(t).half() for t in operands))
    model = popxl.from_torch(case, ([],))
    with model.ir.main_graph:
        found = run({"y": model([])})["y"]
    assert found == pytest.approx(case.double()([]).numpy(force=True), rel=1e-3)
