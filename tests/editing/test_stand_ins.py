"""Stand-ins for C++ custom ops, reached through a binding, ONNX and PopART."""

import importlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import popxl
from popxl import ops
from popxl.editing.stand_ins import registry
from popxl.errors import CoreError

CPP = """// cppimport
#include <popart/op.hpp>
PYBIND11_MODULE(binding, m) {
  py::class_<popart::%s, popart::Op, std::shared_ptr<popart::Op>> binding(m, "%s");
}
"""

ROTARY = """
import cppimport.import_hook
from . import rotary_pos_embed_binding

from popxl import Tensor
from popxl.context import get_current_context, op_debug_context

@op_debug_context
def rotary_pos_embed(t, sin, cos, rotary_dim):
    ctx = get_current_context()
    g = ctx.graph
    settings = ctx._get_op_settings("rotary_pos_embed")
    op = rotary_pos_embed_binding.RotaryPosEmbedOp.createOpInGraph(
        g._pb_graph, {0: t.id, 1: sin.id, 2: cos.id}, {0: g._create_tensor_id("out")}, rotary_dim, settings
    )
    ctx._op_created(op)
    return Tensor._from_pb_tensor(op.outTensor(0))
"""

PROGRAM = """
from model.rope.rotary_pos_embed import rotary_pos_embed
import numpy as np, popxl
x, angles = np.random.rand(2, 3, 2, 6).astype("f"), np.random.rand(3, 2).astype("f")
def turned(x, angles):
    z = (x[..., :2] + 1j * x[..., 2:4]) * np.exp(1j * angles)[:, None]
    return np.concatenate([z.real, z.imag, x[..., 4:]], -1)
ir = popxl.Ir()
with ir.main_graph:
    t = popxl.variable(x)
    tables = lambda: (popxl.constant(np.sin(angles)), popxl.constant(np.cos(angles)))
    graph = ir.create_graph(lambda t: rotary_pos_embed(t, *tables(), 4), t)
    info = popxl.transforms.autodiff(graph)
    site = popxl.ops.call_with_info(graph, t)
    for y in (site.outputs[0], *popxl.ops.call(info.graph, t, inputs_dict=info.inputs_dict(site))):
        popxl.ops.host_store(popxl.d2h_stream(y.shape, y.dtype), y)
with popxl.Session(ir) as session:
    np.testing.assert_allclose(list(session.run().values()), [turned(x, angles), turned(x, -angles)], atol=1e-6)
"""

# Python's C API alone, which compiles in a moment.
ORDINARY = """// cppimport
#include <Python.h>
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "plain", "built"};
PyMODINIT_FUNC PyInit_plain() { return PyModule_Create(&definition); }
"""


@pytest.fixture(autouse=True)
def own_registry(monkeypatch):
    for table in ("_BY_BINDING", "_BY_DOMAIN"):
        monkeypatch.setattr(registry, table, {k: dict(v) for k, v in getattr(registry, table).items()})


@pytest.fixture
def binding(tmp_path, monkeypatch):
    """Imports `mine.split_binding`, which is only a C++ file."""
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/split_binding.cpp").write_text(CPP % ("SplitOp", "SplitOp"))
    monkeypatch.syspath_prepend(tmp_path)
    yield lambda: importlib.import_module("mine.split_binding")
    for name in ("mine", "mine.split_binding"):
        sys.modules.pop(name, None)


def create(op_class, inputs, outputs, *args, **kwargs):
    context = popxl.context.get_current_context()
    ids = {index: context.graph._create_tensor_id("out") for index in range(outputs)}
    op = op_class.createOpInGraph(
        context.graph._pb_graph,
        {index: t.id for index, t in inputs.items()},
        ids,
        *args,
        settings=context._get_op_settings("op"),
        **kwargs,
    )
    context._op_created(op)
    return [popxl.Tensor._from_pb_tensor(op.outTensor(index)) for index in ids]


def values(ir, tensors):
    with ir.main_graph:
        for t in tensors:
            ops.host_store(popxl.d2h_stream(t.shape, t.dtype), t)
    with popxl.Session(ir) as session:
        return [value.tolist() for value in session.run().values()]


@pytest.mark.parametrize(
    ("first", "last"),
    [
        ("import popxl", "from model import plain; assert plain.__doc__ == 'built'"),
        (
            "import site; site.addsitedir('site')",
            "import cppimport; cppimport.imp('model.rope.rotary_pos_embed_binding')",
        ),
    ],
    ids=["popxl first", "cppimport and the binding first"],
)
def test_llamas_package_runs_unchanged_under_cppimport(tmp_path, first, last):
    pytest.importorskip("cppimport")
    package = tmp_path / "model/rope"
    package.mkdir(parents=True)
    (package / "__init__.py").touch()
    (package / "rotary_pos_embed.py").write_text(ROTARY)
    (package / "rotary_pos_embed.cpp").write_text("#include <popart/op.hpp>")
    (package / "rotary_pos_embed_binding.cpp").write_text(CPP % (("RotaryPosEmbedOp",) * 2))
    (tmp_path / "model/plain.cpp").write_text(ORDINARY)
    (tmp_path / "site").mkdir()
    shutil.copy(Path(__file__).parents[2] / "csrc/popxl_cppimport.pth", tmp_path / "site")
    subprocess.run([sys.executable, "-c", first + PROGRAM + last], cwd=tmp_path, check=True)


def test_an_unregistered_binding_shows_lines_that_register_it(binding, tmp_path, monkeypatch):
    with pytest.raises(ImportError, match=r"split_binding\.cpp needs PopART") as refusal:
        binding()
    lines = [line[4:] for line in str(refusal.value).splitlines() if line.startswith("    ")]
    (tmp_path / "stand_ins.py").write_text(
        "\n".join(lines).replace("...", "popxl.ops.identity(x) * attribute")
    )
    monkeypatch.setenv("POPXL_STAND_INS", f"json{os.pathsep}{tmp_path / 'stand_ins.py'}")
    ir = popxl.Ir()
    with ir.main_graph:
        results = create(binding().SplitOp, {0: popxl.variable(2.0)}, 1, 3)
    assert values(ir, results) == [6]
    with pytest.raises(AttributeError, match=r"stand_in\('OtherOp', binding='split_binding'\)"):
        _ = binding().OtherOp
    monkeypatch.setenv("POPXL_STAND_INS", "absent.py")
    with pytest.raises(CoreError, match=r"POPXL_STAND_INS names 'absent\.py'"):
        _ = binding().SplitOp


def test_attributes_skipped_inputs_and_several_outputs(binding):
    @popxl.stand_in("SplitOp", binding="mine.split_binding")
    def _(x, bias=None, gain=None, *, low, high=9):
        return ops.clip(x, min=low, max=high) * (1 if gain is None else gain), x

    popxl.stand_in("SplitOp", binding="split_binding")(lambda x: -x)  # the fuller name wins
    split, ir = binding().SplitOp, popxl.Ir()
    with ir.main_graph, popxl.in_sequence():
        x = popxl.variable([1.0, 5.0])
        results = [*create(split, {0: x}, 2, 2, 4), *create(split, {0: x, 2: x}, 1, low=3)]
        results[1] = ops.add_(results[1], popxl.constant(1.0))
        with pytest.raises(TypeError, match=r"(?s)stand-in for SplitOp takes.*'low'.*test_stand_ins"):
            create(split, {0: x}, 1)
        with pytest.raises(CoreError, match="must return 3 tensors"):
            create(split, {0: x}, 3, 0)
    assert values(ir, [*results, x]) == [[2, 4], [2, 6], [3, 25], [1, 5]]
    with pytest.raises(TypeError, match="its binding or ONNX domain"):
        popxl.stand_in(lambda x: x)


def test_onnx_and_popart_reach_the_same_stand_in_and_its_gradient():
    pytest.importorskip("onnx")
    import popart

    def build():
        builder = popart.Builder()
        w = builder.addInitializedInputTensor(np.float32([-2, 3]))
        y, doubled = builder.customOp("Leaky", 1, "com.acme", [w], {"alpha": 0.5, "mode": "x"}, numOutputs=2)
        builder.addOutputTensor(y)
        builder.addOutputTensor(doubled)
        return builder, w, y

    with pytest.warns(RuntimeWarning, match="not supported"):
        model = build()[0].getModelProto()
    with pytest.raises(CoreError, match=r"@popxl.stand_in\('Leaky', domain='com.acme'\)"):
        popxl.from_onnx(model)

    @popxl.stand_in("Leaky", domain="com.acme")
    @popxl.custom_op
    def leaky(x, alpha, mode):
        assert mode == "x"
        return ops.maximum(x, x * alpha), x * 2

    leaky.gradient(lambda g, y, x, alpha, mode: g[0] * 10)
    builder, w, y = build()
    assert builder.getTensorShape(y) == [2]
    loss = builder.aiGraphcore.identityloss([y], reduction=popart.ReductionType.Sum)
    gradient = popart.reservedGradientPrefix() + w
    session = popart.TrainingSession(
        fnModel=builder.getModelProto(),
        dataFlow=popart.DataFlow(1, [y, gradient]),
        loss=loss,
        optimizer=popart.ConstSGD(0.1),
        deviceInfo=popart.DeviceManager().createCpuDevice(),
    )
    session.prepareDevice()
    session.weightsFromHost()
    anchors = session.initAnchorArrays()
    session.run(popart.PyStepIO({}, anchors))
    assert [anchors[y].tolist(), anchors[gradient].tolist()] == [[-1, 3], [10, 10]]
    imported = popxl.from_onnx(model)
    with imported.ir.main_graph:
        results = imported()
    assert values(imported.ir, results) == [[-1, 3], [-4, 6]]
