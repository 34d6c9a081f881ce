"""Masked writes and slices at run-time positions, whose results have fixed shapes."""

import io
import warnings

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F

import popart
import popxl
from popxl import ops
from popxl.errors import BadValueError
from popxl.importers.onnx import UnsupportedModelError, load_model, unsupported_nodes
from tests.importers.onnx.running import check_against_onnxruntime, normal, parse, run, run_main
from tests.popart import models

X, W = normal(4, 3) * np.float32([[1], [-1], [1], [-1]]), normal(3, 3)
VECTORS = {
    "zero": [0],
    "one": [1],
    "two": [2],
    "three": [3],
    "last": [-1],
    "whole": [4, 3],
    "end": [2**63 - 1],
}


def written(x, key, value):
    x = x.clone()
    x[key] = value
    return x


class Program(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.w = function, torch.nn.Parameter(torch.tensor(W))

    def forward(self, x, i):
        h = x @ self.w
        return self.function(h, h[:, 0] > 0, i, self.w) + 0 * i


PROGRAMS = {
    "logarithms": lambda x, rows, i, w: written(x, x > 0, x[x > 0].log() * w[0, 0] + w[1, 1] / x[x > 0]),
    "layer on rows": lambda x, rows, i, w: written(x, rows, F.layer_norm(x[rows] @ w, (3,)).softmax(0)),
    "columns": lambda x, rows, i, w: written(x, (slice(None), x[0] > 0), x[:, x[0] > 0] * 2),
    "where": lambda x, rows, i, w: written(x, torch.where(x > 0), 0.5),
    "masked scatter": lambda x, rows, i, w: x.masked_scatter(x > 0, x.T * 3),
    "reductions": lambda x, rows, i, w: (
        x[rows].mean(0) + x[x < 0].max() + x[rows].sum(1).prod() + x[rows][-1]
    ),
    "loss": lambda x, rows, i, w: F.cross_entropy(x[rows], x.argmin(1)[rows]),
    "windows": lambda x, rows, i, w: (
        x[i : i + 2] * x[i - 4 : i - 2] + w[torch.arange(i, i + 2)] + x[i - 1 : i + 3 : 2]
    ),
    "slice assignment": lambda x, rows, i, w: written(x, (slice(None), slice(i, i + 2)), x[:, :2] * 2),
    "open slices": lambda x, rows, i, w: written(x, slice(i, None), 0.0) + x[:i].sum(0),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_pytorchs_exports_and_their_gradients(name):
    program, file = Program(PROGRAMS[name]), io.BytesIO()
    x, i = torch.tensor(X, requires_grad=True), torch.tensor(1)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        # Another mask than the one that is run.
        torch.onnx.export(
            program,
            (x.detach().roll(1, 0), i),
            file,
            dynamo=False,
            opset_version=17,
            do_constant_folding=False,
            input_names=["x", "i"],
            output_names=["y"],
        )
    y = program(x, i)
    seed = normal(*y.shape, seed=1)
    expected = [y.detach(), *torch.autograd.grad(y, [x, program.w], torch.tensor(seed))]

    model = popxl.from_onnx(file.getvalue())
    wanted = [model.graph.inputs[0], *model.trainable().values()]
    info = popxl.transforms.autodiff(model.graph, grads_required=wanted)

    def step(x, i, seed):
        site = model.call_with_info(x, i)
        return site.outputs[0], *ops.call(info.graph, seed, inputs_dict=info.inputs_dict(site))

    for found, each in zip(run_main(model.ir, step, [X, i.numpy(), np.asarray(seed)]), expected, strict=True):
        np.testing.assert_allclose(found, each, rtol=1e-4, atol=1e-4)

    if name in ("columns", "windows"):  # whose lengths must be followed through nodes that pass a tensor on
        builder = popart.Builder(file.getvalue())
        weighted = builder.aiOnnx.mul(["y", builder.aiOnnx.constant(seed)])
        loss = builder.aiGraphcore.identityloss([weighted], popart.ReductionType.Sum)
        session = models.ready(builder, ["y", "Gradient___x", "Gradient___w"], loss=loss)
        for found, each in zip(
            models.run(session, {"x": X, "i": np.int32(1)}).values(), expected, strict=True
        ):
            np.testing.assert_allclose(found, each, rtol=1e-4, atol=1e-4)


def model_of(nodes, inputs="bool[4] rows", outputs="y"):
    text = f"g (float[4, 3] x, {inputs}) => ({outputs}) {{ {nodes} }}"
    return parse(text, 18, row=W[0], pair=W[:2], **VECTORS)


PLACES = "found = NonZero(rows)  at = Transpose(found)  chosen = GatherND(x, at) "
ROWS = np.array([False, True, True, False])


@pytest.mark.parametrize("rows", [ROWS, np.zeros(4, bool), np.ones(4, bool)], ids=["some", "none", "all"])
def test_the_dynamo_exporter_counts_the_mask_itself(rows):
    nodes = """
        column = Unsqueeze(rows, last)  mask = Expand(column, whole)  found = NonZero(mask)  at = Transpose(found)
        ones = Cast<to = 7>(rows)  count = ReduceSum(ones)  shape = Concat<axis = 0>(count, three)
        values = Expand(row, shape)  flat = Reshape(values, last)
        y = ScatterND(x, at, flat)  z = ScatterND<reduction = "add">(x, at, flat)
        kept = Compress<axis = 0>(x, rows)  turned = Transpose(kept)  line = Reshape(turned, last)
        w = ScatterND(x, at, line)  n = Size(kept)
    """
    check_against_onnxruntime(model_of(nodes, outputs="y, z, w, n"), {"x": X, "rows": rows})


@pytest.mark.parametrize(
    "nodes",
    [
        "s = Concat<axis = 0>(zero, last)  r = Reshape(chosen, s)  y = Mul(r, pair)",
        "y = ScatterND(x, at, pair)",
        "y = Add(chosen, pair)",
        "s = Shape(pair)  y = Reshape(chosen, s)",
    ],
)
def test_a_fixed_operand_settles_the_length_and_the_run_checks_it(nodes):
    proto = model_of(PLACES + nodes)
    check_against_onnxruntime(proto, {"x": X, "rows": ROWS})
    with pytest.raises(BadValueError, match="lengths that depend on data, and must agree"):
        run(proto, {"x": X, "rows": ~np.eye(4, dtype=bool)[0]})


@pytest.mark.parametrize("start", [3, -2, -5, 2**40])
def test_a_window_that_the_axis_would_cut_stops_the_run(start):
    proto = model_of("j = Add(i, two)  y = Slice(x, i, j)", "int64[1] i")
    with pytest.raises(BadValueError, match="Slice node 'y' must take 2 elements"):
        run(proto, {"x": X, "i": np.array([start])})


@pytest.mark.parametrize(
    ("nodes", "culprit", "reader"),
    [
        (PLACES + "y = Relu(chosen)", "found", "the output 'y'"),
        (PLACES + "t = Tile(chosen, whole)  y = ReduceSum(t)", "found", "the Tile node 't'"),
        ("ones = Cast<to = 7>(rows)  n = ReduceSum(ones)  y = Slice(x, zero, n)", "y", "the output 'y'"),
        (
            PLACES + """c = Gather(rows, zero)  y = If(c) <then_branch = t () => (a) { a = ReduceSum(chosen) },
            else_branch = e () => (b) { b = ReduceSum(x) }>""",
            "found",
            "a subgraph",
        ),
    ],
)  # fmt: skip
def test_a_shape_that_stays_dependent_on_data_is_refused(nodes, culprit, reader):
    with pytest.raises(UnsupportedModelError, match=f"depends on data as far as {reader}") as caught:
        popxl.from_onnx(model_of(nodes))
    assert [node.name for node in caught.value.nodes] == [culprit]


def test_integers_that_wrap_do_not_cancel():
    proto = model_of(
        "short = Cast<to = 6>(i)  long = Cast<to = 7>(short)  d = Sub(i, long)  y = Neg(d)", "int64[1] i"
    )
    check_against_onnxruntime(proto, {"x": X, "i": np.array([2**40 + 1])})


def test_a_masked_write_is_not_blamed_for_an_unresolved_dimension():
    text = f"g (float[n, 3] x, bool[n] rows) => (y) {{ {PLACES} y = ScatterND(x, at, chosen) }}"
    assert unsupported_nodes(parse(text)) == []


@pytest.mark.parametrize("extension", ["onnx", "textproto", "json", "onnxtxt"])
@pytest.mark.filterwarnings("ignore:The onnxtxt format is experimental")
def test_the_extension_chooses_a_files_format(tmp_path, extension):
    path = tmp_path / f"model.{extension}"
    onnx.save(parse("g (float[3] x) => (float[3] y) { y = Add(x, w) }", w=W[0]), path)
    with path.open("rb") as file:
        for source in (path, file):
            np.testing.assert_allclose(popxl.from_onnx(source).weights["w"], W[0], rtol=1e-5)
    onnx.save(onnx.load(path), path, "protobuf")
    assert list(load_model(path, "protobuf").initializers) == ["w"]
    path.write_text("{ nonsense")
    with pytest.raises(popxl.errors.ModelImportError, match="is not an ONNX model"):
        popxl.from_onnx(path)
