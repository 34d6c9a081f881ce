import dataclasses
import inspect
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn

import popxl
from popxl import ops
from popxl.errors import BadValueError, CoreError, DTypeError, UnsupportedOpError
from tests.building import refused, spec, store
from tests.importers.torch.oracle import run

X = torch.ones(2, 2)


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def line_of(function, offset=0):
    return f"{__file__}:{inspect.getsourcelines(function)[1] + offset}"


def test_importing_popxl_does_not_load_torch():
    script = "import sys, popxl; popxl.from_torch; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)


@dataclasses.dataclass
class Summary:
    total: torch.Tensor


class Nested(nn.Module):
    def forward(self, pair, power=1, *, extras):
        pair[0].add_(1)
        return {"sum": pair[0] ** power + pair[1], "rest": [extras["k"], None, 7, Summary(pair[1].sum())]}


def test_nested_arguments_and_results_keep_their_arrangement(ir):
    x = torch.ones(2)
    model = popxl.from_torch(Nested(), ([x, x], 2), {"extras": {"k": spec(1, dtype=popxl.int64)}})
    assert model.ir is ir and x.tolist() == [1, 1]
    assert list(model.inputs) == ["pair.0", "pair.1", "extras.k"]
    assert model.output_names == ("sum", "rest.0", "rest.3.total")

    result = model([popxl.variable([1.0, 2]), np.array([10, 20])[::-1]], extras={"k": np.array([2**40])})
    k, nothing, seven, summary = result["rest"]
    found = run({"sum": result["sum"], "k": ops.identity(k), **summary})
    assert {name: t.tolist() for name, t in found.items()} == {"sum": [24, 19], "k": [2**40], "total": 30}
    assert (nothing, seven) == (None, 7)

    with refused(ValueError, "power was fixed at 2"):
        model([x, x], 3, extras={"k": np.array([1])})
    with refused(ValueError, "extras.k"):
        model([x, x])
    with refused(TypeError, "do not fit Nested.forward"):
        model([x, x], other=1)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Linear(2, 2)

    def forward(self, x):
        return x + self.inner(x)


def test_ops_take_the_ipu_scopes_and_line_of_their_submodule():
    module = nn.Sequential(Block(), Block(), Block())
    with popxl.ipu(2):
        graph, weights = model = popxl.from_torch(module, X, ipus={"1": 1, module[1].inner: 3})
    assert list(weights) == list(module.state_dict())
    assert [(op.name_scopes, op.ipu) for op in graph.ops if op.kind in ("matmul", "add")] == [
        *[(("0", "inner"), 2)] * 2,
        (("0",), 2),
        *[(("1", "inner"), 3)] * 2,
        (("1",), 1),
        *[(("2", "inner"), 1)] * 2,
        (("2",), 1),
    ]
    assert {str(op.source) for op in graph.ops} == {line_of(Block.forward, 1)}
    with model.ir.main_graph:
        y = model(ops.identity(popxl.constant(X)))  # from IPU 0
        np.testing.assert_allclose(run({"y": y})["y"], module(X).detach(), rtol=1e-5)


def test_one_error_lists_every_unsupported_op(ir):
    class Awkward(nn.Module):
        def forward(self, x):
            y = torch.special.airy_ai(x) + 1
            z = torch.linalg.inv(y).relu()
            return torch.special.airy_ai(z).igamma(x)[z > 0].exp(), x.to(torch.float8_e4m3fn)

    with refused(UnsupportedOpError) as caught:
        popxl.from_torch(nn.Sequential(Awkward()), X)
    first, second, third = (f"\n    at {line_of(Awkward.forward, offset)}, in 0" for offset in (1, 2, 3))
    for expected in (
        f"airy_ai.default{first}{third}",
        "linalg_inv",
        second,
        "igamma",
        "tensor's values",
        "float8_e4m3fn",
    ):
        assert expected in str(caught.value)
    assert "relu" not in str(caught.value)
    assert ir.graphs == (ir.main_graph,)


def test_control_flow_on_values_names_the_line():
    def branching(x):
        return x if x.sum() > 0 else -x

    with refused(CoreError, "depends on a tensor's values") as caught:
        popxl.from_torch(Function(branching), X)
    assert line_of(branching, 1) in str(caught.value)


@pytest.mark.parametrize(
    ("function", "bad"),
    [
        (lambda x, i: nn.functional.embedding(i, x), -1),
        (lambda x, i: x[0, i], -3),
        (lambda x, i: x[i * 0, i], 2),
        (lambda x, i: x[i], 2**32),
        (lambda x, i: x.gather(1, i[None]), 2),
        (lambda x, i: x.index_put((i,), torch.tensor(9.0)), 2),
        (lambda x, i: x.scatter(1, i[None], 9), 2),
        (lambda x, i: nn.functional.one_hot(i, 2), 2),
        (lambda x, i: nn.functional.cross_entropy(x, i), -1),
        (lambda x, i: nn.functional.cross_entropy(x, i, x[0], label_smoothing=0.1), 2),
    ],
)
def test_an_index_that_pytorch_refuses_stops_the_run(ir, function, bad):
    class Lookup(nn.Module):
        def forward(self, x, i):
            return function(x, i)

    x, good = torch.tensor([[1.0, 2], [3, 4]]), torch.tensor([1, 0])
    source = popxl.h2d_stream((2,), popxl.int64)
    sink = store(popxl.from_torch(Lookup(), (x, good))(x, ops.host_load(source)))
    with popxl.Session(ir) as session:
        np.testing.assert_allclose(session.run({source: good})[sink], function(x, good), 1e-6)
        with pytest.raises(BadValueError, match=f"but got {bad}") as caught:
            session.run({source: [1, bad]})
    assert f"test_interface.py:{inspect.getsourcelines(Lookup.forward)[1] + 1}" in str(caught.value)


def test_a_call_refuses_an_integer_that_its_input_cannot_hold(ir):
    model = popxl.from_torch(Function(torch.neg), torch.ones(1, dtype=torch.int32))
    with refused(ValueError, "4294967296"):
        model(np.array([2**32]))
    store(model(ops.identity(popxl.constant([2**32], popxl.int64, downcast=False))))
    with pytest.raises(BadValueError, match="4294967296"), popxl.Session(ir) as session:
        session.run()


@pytest.mark.parametrize(
    ("module", "inputs", "ipus", "error", "match"),
    [
        (torch.relu, X, None, TypeError, "needs a torch.nn.Module"),
        (Block(), (X, X), None, TypeError, "do not fit Block.forward"),
        (Block(), (), None, CoreError, "missing 1 required"),
        (Block(), torch.ones(3), None, CoreError, "cannot trace Block"),
        (Block(), X, {"outer": 1}, ValueError, r"'outer' is not a submodule of Block, which has \['inner'\]"),
        (Block(), X, {Block(): 1}, ValueError, "this Block is not a submodule"),
        (Block(), X, {"inner": -1}, ValueError, "IPU index"),
        (Block(), X, [1], TypeError, "ipus must map"),
        (Block().to(torch.float8_e5m2), X, None, DTypeError, r"inner.weight .*float8.*\.float\(\)"),
        (Block().to("meta"), X, None, ValueError, "inner.weight has no data"),
        (nn.LazyLinear(2), X, None, ValueError, "weight has no data"),
    ],
)
def test_bad_arguments(module, inputs, ipus, error, match):
    with refused(error, match):
        popxl.from_torch(module, inputs, ipus=ipus)


def test_a_refused_copy_leaves_the_module_as_it_was(ir):
    module = nn.Linear(2, 2)
    model, before = popxl.from_torch(module, X), module.weight.tolist()
    own = {"weight": popxl.variable(np.zeros((2, 2))), "bias": popxl.variable(np.zeros(3))}
    session = popxl.Session(ir)
    with refused(ValueError, "pass yours as `weights`"):
        model.copy_weights_to_module(session)
    with refused(ValueError, r"bias has the shape \(2,\)"):
        model.copy_weights_to_module(session, own)
    with refused(ValueError, "no weights named"):
        model.copy_weights_to_module(session, {"scale": own["bias"]})
    assert module.weight.tolist() == before
    model.copy_weights_to_module(session, {"weight": own["weight"]})
    assert not module.weight.any()


def test_an_old_pytorch_is_named_as_the_cause(monkeypatch):
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.6.0"))
    with pytest.raises(ImportError, match=r"PyTorch 2\.6\.0 is too old"):
        popxl.from_torch(nn.Linear(2, 2), torch.ones(2))


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_torchscript_is_refused_by_name():
    with pytest.raises(TypeError, match="cannot trace TorchScript"):
        popxl.from_torch(torch.jit.trace(nn.ReLU(), X), X)
