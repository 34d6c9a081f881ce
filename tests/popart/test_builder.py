import inspect

import numpy as np
import onnx
import pytest
import torch
from torch.nn import functional

import popart
from popart import ReductionType
from tests.importers.onnx.running import normal
from tests.popart.models import assert_close, new_session, ready, refused, run


def saved(builder):
    return onnx.load_from_string(builder.getModelProto())


def attributes(builder, output):
    (node,) = (node for node in saved(builder).graph.node if output in node.output)
    return {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}


def computed(build, *arrays, opset=10):
    """The results of `build(builder, ids)`, whose shapes and dtypes the builder must have foreseen."""
    builder = popart.Builder(opsets={"ai.onnx": opset})
    ids = [builder.addInputTensor(popart.TensorInfo(array)) for array in arrays]
    outputs = build(builder, ids)
    listed = [outputs] if isinstance(outputs, str) else outputs
    results = run(ready(builder, listed), dict(zip(ids, arrays, strict=True)))
    for name, array in results.items():
        assert builder.getTensorShape(name) == list(array.shape)
        assert builder.getTensorDtypeString(name).replace("int64", "int32") == array.dtype.name
    return results[outputs] if isinstance(outputs, str) else list(results.values())


def test_ids_and_the_saved_model(tmp_path):
    builder = popart.Builder()
    x = builder.addInputTensor(popart.TensorInfo("FLOAT", [2, 3]))
    y = builder.addInputTensor("FLOAT", [2, 3])
    z = builder.addInputTensor(np.float32, [3], popart.InputSettings(), "z")
    w = builder.addInitializedInputTensor(normal(3, 2).T.astype(">f4"))
    total = builder.aiOnnx.add([x, y], "first")
    with builder.nameScope("a"), builder.nameScope("b"):
        inner = builder.aiOnnx.sum([total, z, w], debugContext="second")
        named = builder.addInitializedInputTensor(normal(1), "z")
    halves = builder.aiOnnx.split([builder.aiOnnx.add([builder.aiOnnx.add([inner, x]), x])], 2)
    builder.addOutputTensor(halves[1])
    assert (
        builder.getInputTensorIds() == [x, y, z, w, named] == ["input", "input/1", "z", "init_input", "a/b/z"]
    )
    assert builder.getValueTensorIds() == ["Add:0", "a/b/Sum:0", "Add:0/1", "Add:0/2", "Split:0", "Split:1"]
    assert builder.getOutputTensorIds() == ["Split:1"]
    assert (builder.isInitializer(w), builder.isInitializer(x)) == (True, False)
    builder.saveModelProto(tmp_path / "model.onnx")
    model = onnx.load(tmp_path / "model.onnx")
    onnx.checker.check_model(model, full_check=True)
    assert model.ir_version == 4
    assert {each.domain: each.version for each in model.opset_import} == {"": 10, "ai.graphcore": 1}
    assert [node.name for node in model.graph.node[:2]] == ["first", "a/b/second"]
    assert_close(onnx.numpy_helper.to_array(model.graph.initializer[0]), normal(3, 2).T)

    for source in (tmp_path / "model.onnx", builder.getModelProto()):
        continued = popart.Builder(source)
        assert continued.getTensorShape("Split:1") == [1, 3]
        assert continued.aiOnnx.add(halves) == "Add:0/3"
    data = {x: normal(2, 3), y: normal(2, 3, seed=1), z: normal(3)}
    expected = (3 * data[x] + data[y] + data[z] + normal(3, 2).T).sum(0, keepdims=True)
    assert_close(run(ready(continued, ["Add:0/3"]), data)["Add:0/3"], expected)


def test_the_first_use_or_the_argument_fixes_the_opset():
    builder = popart.Builder()
    assert builder.aiOnnxOpset8.version == builder.aiOnnx.version == 8
    with refused("opset 9 of ai.onnx cannot be used", RuntimeError):
        _ = builder.aiOnnxOpset9
    with refused("has opset 11", RuntimeError):
        _ = popart.Builder(opsets={"ai.onnx": 11, "ai.graphcore": 1}).aiOnnxOpset10
    with refused("has opset 8", RuntimeError):
        _ = popart.Builder(builder.getModelProto()).aiOnnxOpset10
    with refused("not 5"):
        popart.Builder(opsets={"ai.onnx": 5})
    with refused("cumsum is not in opset 8", AttributeError):
        _ = builder.aiOnnx.cumsum


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("conv", "args, dilations=[], group=1, kernel_shape=[], pads=[], strides=[]"),
        (
            "maxpool",
            "args, num_outputs, kernel_shape, ceil_mode=0, dilations=[], pads=[], storage_order=0, strides=[]",
        ),
        ("gemm", "args, alpha=1.0, beta=1.0, transA=0, transB=0"),
        ("softmax", "args, axis=1"),
        ("cast", "args, to"),
        ("constant", "value"),
        ("logical_if", "args, num_outputs, else_branch, then_branch"),
        ("logical_not", "args"),
    ],
)
def test_signatures(name, parameters):
    assert str(inspect.signature(getattr(popart.Builder().aiOnnx, name))).startswith(
        f"({parameters}, debugContext=''"
    )


@pytest.mark.parametrize("opset", range(6, 12))
def test_a_convolutional_network_in_each_opset(opset):
    def build(builder, ids):
        ai = getattr(builder, f"aiOnnxOpset{opset}")
        assert all(callable(getattr(ai, name)) for name in dir(ai))
        x = ai.relu([ai.conv(ids[:2], [1, 1], 1, [3, 3], [1, 1, 1, 1], [1, 1])])
        pooled = ai.maxpool([x], *[1] * (opset >= 8), kernel_shape=[2, 2], strides=(2, 2))
        x = builder.reshape_const(ai, pooled if opset >= 8 else [pooled], [2, -1])
        x = ai.gemm([x, *ids[2:]], 0.5, transB=True, **({"broadcast": 1} if opset == 6 else {}))
        return ai.softmax(ai.dropout([x], 1, ratio=0.5))

    arrays = normal(2, 3, 4, 4), normal(5, 3, 3, 3), normal(7, 20) / 9, normal(7)
    x, kernel, w, b = map(torch.tensor, arrays)
    hidden = functional.max_pool2d(functional.conv2d(x, kernel, padding=1).relu(), 2).flatten(1)
    assert_close(computed(build, *arrays, opset=opset), (0.5 * hidden @ w.T + b).softmax(1).numpy())


X, LABELS = normal(2, 3, 4), np.array([[0, 3, 1], [1, 2, 1]], np.int32)
P = np.exp(X) / np.exp(X).sum(-1, keepdims=True)
PICKED = np.take_along_axis(P, LABELS[..., None], -1)[..., 0]
GELU = 0.5 * X * (1 + np.tanh(0.7978845608 * (X + 0.044715 * X**3)))

CALLS = {
    "clip": (lambda b, x: b.aiOnnx.clip(x, 0.5, -0.25), [X], X.clip(-0.25, 0.5)),
    "cast": (lambda b, x: b.aiOnnx.cast(x, "INT32"), [X], X.astype(np.int32)),
    "constant": (lambda b, x: b.aiOnnx.constant(X), [], X),
    "skipped input": (
        lambda b, x: b.aiOnnx.slice(
            [*x, *(b.aiOnnx.constant([n]) for n in (1, 2)), "", b.aiOnnx.constant([1])]
        ),
        [X],
        X[1:2],
    ),
    "topk": (lambda b, x: b.aiOnnx.topk([*x, b.aiOnnx.constant([1])])[1], [X], X.argmax(-1)[..., None]),
    "l1": (lambda b, x: b.aiGraphcore.l1loss(x, 0.1), [X], 0.1 * abs(X).mean()),
    "l1 sum": (lambda b, x: b.aiGraphcore.l1loss(x, 0.1, ReductionType.Sum), [X], 0.1 * abs(X).sum()),
    "l1 none": (lambda b, x: b.aiGraphcore.l1loss(x, 2, ReductionType.NoReduction), [X], 2 * abs(X)),
    "identity": (lambda b, x: b.aiGraphcore.identityloss(x), [X], X.mean()),
    "identity sum": (lambda b, x: b.aiGraphcore.identityloss(x, ReductionType.Sum), [X], X.sum()),
    "identity none": (lambda b, x: b.aiGraphcore.identityloss(x, ReductionType.NoReduction), [X], X),
    "nll": (lambda b, x: b.aiGraphcore.nllloss(x), [P, LABELS], -np.log(PICKED).mean()),
    "nll ignoring": (
        lambda b, x: b.aiGraphcore.nllloss(x, ignoreIndex=1),
        [P, LABELS],
        -np.log(PICKED[LABELS != 1]).mean(),
    ),
    "nll of logs": (
        lambda b, x: b.aiGraphcore.nllloss(x, ReductionType.Sum, None, True),
        [P, LABELS],
        -PICKED.sum(),
    ),
    "nll none": (
        lambda b, x: b.aiGraphcore.nllloss(x, ReductionType.NoReduction, 0),
        [P, LABELS],
        -np.log(PICKED) * (LABELS != 0),
    ),
    "nll of 0": (lambda b, x: b.aiGraphcore.nllloss(x), [0 * P, LABELS], -np.log(1e-7)),
    "nll of half 0": (
        lambda b, x: b.aiGraphcore.nllloss(x),
        [0 * P.astype(np.float16), LABELS],
        np.float16(-np.log(6.104e-5)),
    ),
    "gelu": (lambda b, x: b.aiGraphcoreOpset1.gelu(x), [X], GELU),
    "scale": (lambda b, x: b.aiGraphcore.scale(x, 3), [X], 3 * X),
    "reshape": (lambda b, x: b.aiGraphcore.reshape(x[0], [4, 6]), [X], X.reshape(4, 6)),
    "init": (
        lambda b, x: b.aiGraphcore.init([2], popart.DataType.INT32, popart.InitType.Zero),
        [],
        np.zeros(2),
    ),
}


@pytest.mark.parametrize("name", CALLS)
def test_values(name):
    build, arrays, expected = CALLS[name]
    assert_close(computed(build, *arrays), expected)


def test_group_norm():
    x, scale, bias = normal(2, 6, 5), normal(6), normal(6, seed=1)
    y, mean, inverse = computed(lambda b, ids: b.aiGraphcore.groupnormalization(ids, 3), x, scale, bias)
    assert_close(
        y, functional.group_norm(torch.tensor(x), 3, torch.tensor(scale), torch.tensor(bias)).numpy()
    )
    assert_close(mean, x.reshape(6, -1).mean(1))
    assert_close(inverse, (x.reshape(6, -1).var(1) + 1e-5) ** -0.5)


def test_attributes_from_parameters_contexts_and_hints():
    builder = popart.Builder()
    x = builder.addInputTensor("FLOAT", [2, 2])
    with builder.virtualGraph(1), builder.pipelineStage(3):
        with builder.virtualGraph(2):
            product = builder.aiOnnx.matmul([x, x])
        loss = builder.aiGraphcore.l1loss([product], 0.5, ReductionType.NoReduction)
    plain = builder.aiGraphcore.init([1], "FLOAT", popart.InitType.NoInit)
    builder.pipelineStage(product, 0)
    builder.setAvailableMemoryProportion(product, 0.25)
    builder.recomputeOutputInBackwardPass(product)
    builder.setPartialsType(product, "HALF")
    assert attributes(builder, loss) == {
        "lambda": 0.5,
        "reduction": b"None",
        "__ipu_number": 1,
        "__pipeline_stage": 3,
    }
    assert attributes(builder, plain) == {"shape": [1], "data_type": 1, "init_type": 0}
    assert attributes(builder, product) == {
        "__ipu_number": 2,
        "__pipeline_stage": 0,
        "__available_memory": 0.25,
        "__recompute_output_in_backward_pass": 1,
        "__partials_type": b"HALF",
    }
    assert [node.domain for node in saved(builder).graph.node] == ["", "ai.graphcore", "ai.graphcore"]
    assert_close(run(ready(builder, [loss]), {x: normal(2, 2)})[loss], 0.5 * abs(normal(2, 2) @ normal(2, 2)))


@pytest.mark.parametrize("condition", [True, False])
def test_training_through_a_branch_a_loop_and_a_call(condition):
    builder = popart.Builder()
    then, otherwise, body, callee = (builder.createSubgraphBuilder() for _ in range(4))
    flag, w = builder.addInputTensor("BOOL", []), body.addInitializedInputTensor(normal(3), "w")
    then.addInputTensorFromParentGraph(w)
    then.addOutputTensor(then.aiOnnx.sin([w]))
    otherwise.addOutputTensor(otherwise.aiOnnx.exp([w]))
    (x,) = builder.aiOnnx.logical_if([flag], 1, otherwise, then)
    _, goes_on, carried = (
        body.addInputTensor(*info) for info in (("INT64", []), ("BOOL", []), ("FLOAT", [3]))
    )
    body.addOutputTensor(goes_on)
    body.addOutputTensor(body.aiOnnx.mul([carried, w]))
    (x,) = builder.aiOnnx.loop([builder.aiOnnx.constant(np.int64(3)), "", x], 1, body)
    callee.addOutputTensor(callee.aiOnnx.tanh([callee.addUntypedInputTensor()]))
    (x,) = builder.aiGraphcore.call(builder.aiGraphcore.call([x], 1, callee), 1, callee)
    assert builder.getTensorShape(x) == [3]
    loss = builder.aiGraphcore.identityloss([x])
    results = run(ready(builder, [loss, "Gradient___w"], loss=loss), {flag: np.array(condition)})
    w = torch.tensor(normal(3), requires_grad=True)
    expected = ((w.sin() if condition else w.exp()) * w**3).tanh().tanh().mean()
    assert_close(
        results, {loss: expected.item(), "Gradient___w": torch.autograd.grad(expected, w)[0].numpy()}
    )


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda b, x: b.aiOnnx.add([x, "nope"]), popart.popart_exception, "no tensor 'nope'"),
        (lambda b, x: b.aiOnnx.add([x]), popart.popart_exception, "Add has 2 inputs, not 1"),
        (lambda b, x: b.aiOnnx.add([x, ""]), popart.popart_exception, "cannot be skipped"),
        (lambda b, x: b.aiOnnx.dropout([x], 3), popart.popart_exception, "1 to 2 outputs, not 3"),
        (lambda b, x: b.aiOnnx.dropout([x]), TypeError, "num_outputs"),
        (lambda b, x: b.aiOnnx.relu(x), TypeError, "a list of tensor ids"),
        (lambda b, x: b.aiOnnx.softmax([x], 0.5), TypeError, "`axis` must be an integer"),
        (
            lambda b, x: b.aiOnnx.cast([x], "REAL"),
            popart.popart_exception,
            "'REAL' is not a supported data type",
        ),
        (lambda b, x: b.aiGraphcore.nllloss([x]), popart.popart_exception, "Nll has 2 inputs"),
        (lambda b, x: b.aiGraphcore.l1loss([x], 1, "Sum"), TypeError, "ReductionType"),
        (lambda b, x: b.addOutputTensor("nope"), popart.popart_exception, "no tensor 'nope'"),
        (lambda b, x: b.virtualGraph(x, 0), popart.popart_exception, "no node of the builder makes"),
        (lambda b, x: b.virtualGraph(-1), popart.popart_exception, "cannot be negative"),
        (lambda b, x: b.setAvailableMemoryProportion(x, 0), popart.popart_exception, "above 0"),
        (lambda b, x: popart.Builder(b.getModelProto()[:9]), popart.popart_exception, "truncated"),
    ],
)
def test_a_bad_call_leaves_the_model_as_it_was(call, error, message):
    builder = popart.Builder()
    x = builder.addInputTensor("FLOAT", [2])
    before = builder.getModelProto()
    with refused(message, error):
        call(builder, x)
    assert builder.getModelProto() == before


def test_bad_nodes_warn_at_their_lines_and_a_session_lists_them_all():
    builder = popart.Builder(opsets={"ai.onnx": 11})
    x = builder.addInputTensor("FLOAT", [2, 3])
    with pytest.warns(RuntimeWarning, match="a session will refuse") as warned:
        outputs = [builder.aiOnnx.relu([builder.aiOnnx.matmul([x, x], "product")]), builder.aiOnnx.det([x])]
    assert [warning.filename for warning in warned] == [__file__] * 2
    with refused("is not known: MatMul 'product'"):
        builder.getTensorShape(outputs[0])
    with refused("(?s)2 nodes cannot be imported.*MatMul 'product'.*Det"):
        new_session(builder, outputs)


def test_types_are_worked_out_through_a_sequence():
    def build(builder, ids):
        return builder.aiOnnx.concatfromsequence([builder.aiOnnx.splittosequence(ids)], 1)

    assert_close(computed(build, normal(2, 3), opset=11), normal(2, 3).reshape(1, 6))


def test_tensor_info():
    info = popart.TensorInfo("FLOAT16", [2, 3])
    assert (info.shape(), info.rank(), info.nelms(), info.nbytes()) == ([2, 3], 2, 6, 12)
    assert info == popart.TensorInfo(np.zeros((2, 3), np.float16)) == popart.TensorInfo(np.float16, (2, 3))
    for name in [
        "FLOAT",
        "FLOAT16",
        "BOOL",
        *(f"{u}INT{bits}" for u in ("", "U") for bits in (8, 16, 32, 64)),
    ]:
        info = popart.TensorInfo(name, [])
        assert (info.data_type(), info.data_type_lcase()) == (
            name,
            "float32" if name == "FLOAT" else name.lower(),
        )


@pytest.mark.parametrize(
    ("method", "operands", "attributes", "expected"),
    [
        ("dynamicslice", [], ([1], [2], True), [[1, 2], [5, 6]]),
        ("dynamiczero", [], ([1], [2]), [[0, 0, 0, 3], [4, 0, 0, 7]]),
        ("dynamicupdate", [np.full((2, 2), 9, np.float32)], ([1], [2], True), [[0, 9, 9, 3], [4, 9, 9, 7]]),
        ("dynamicadd", [np.full((2, 2), 9, np.float32)], ([1], [2]), [[0, 10, 11, 3], [4, 14, 15, 7]]),
        ("subsample", None, ([2, 3],), [[0, 3]]),
        ("reverse", None, ([1],), [[3, 2, 1, 0], [7, 6, 5, 4]]),
        ("reshape", None, ([4, 2],), [[0, 1], [2, 3], [4, 5], [6, 7]]),
    ],
)
def test_graphcore_operators_that_move_elements(method, operands, attributes, expected):
    builder = popart.Builder()
    args = [builder.addInputTensor("FLOAT", [2, 4], "x")]
    if operands is not None:
        args += [builder.aiOnnx.constant(value) for value in (np.array([1], np.uint32), *operands)]
    y = getattr(builder.aiGraphcore, method)(args, *attributes)
    found = run(ready(builder, [y]), {"x": np.arange(8, dtype=np.float32).reshape(2, 4)})
    assert found[y].tolist() == expected
