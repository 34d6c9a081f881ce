"""Making sessions, their weights, and the spellings that PopART removed."""

import subprocess
import sys

import ml_dtypes
import numpy as np
import onnx
import onnx.parser
import pytest
import torch

import popart
from tests.importers.onnx.running import normal, parse
from tests.popart.models import Classifier, accumulating, assert_close, new_session, read, ready, refused, run

RUNTIME = popart.popart_runtime_error


@pytest.fixture(scope="module")
def model():
    return Classifier()


def test_importing_popart_needs_no_onnx():
    script = """
import sys
sys.modules["onnx"] = None
import popart
popart.SGD(), popart.DataFlow(1, ["a"]), popart.Patterns(), popart.TensorInfo("FLOAT", [1])
print("popxl_addons" in sys.modules)
popart.Builder
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.stdout == "False\n"
    assert "pip install onnx" in result.stderr.splitlines()[-1]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"anchors": []}, "at least one anchor"),
        (
            {"anchors": ["Softmax"]},
            "the anchor 'Softmax' is not a tensor of the model. Did you mean 'Softmax:0'",
        ),
        ({"anchors": ["Gradient___x"]}, "only a TrainingSession"),
        ({"anchors": ["Gradient___labels"], "loss": "Nll:0"}, "no gradient of the loss reaches 'labels'"),
        ({"anchors": ["Accl1___fc.0"], "loss": "Nll:0"}, "nor state of this optimiser"),
        ({"loss": "nope"}, "the loss 'nope' is not a tensor"),
        ({"loss": ["Nll:0"]}, "the id of one scalar"),
        ({"loss": "Softmax:0"}, "must be a floating-point scalar"),
        ({"arguments": {"deviceInfo": None}}, "needs a deviceInfo"),
        ({"arguments": {"fnModel": b"not a model"}}, "not an ONNX model"),
        ({"arguments": {"patterns": popart.Patterns(popart.PatternsLevel.NoPatterns)}}, "is mandatory"),
    ],
)
def test_the_constructor_refuses(model, settings, message):
    with refused(message):
        new_session(model.builder, **{"anchors": [model.probs], **settings})


def test_open_shapes_come_from_an_input_shape_info():
    proto = parse("g (float[n, 2] x) => (float[n, 2] y) { y = Neg(x) }")
    shapes = popart.InputShapeInfo()
    with refused(r"'x' has no fixed shape and type: it is \['n', 2\]"):
        new_session(proto.SerializeToString(), ["y"])
    for info, message in [(("FLOAT", [5, 3]), "but the model has"), (("INT32", [5, 2]), "makes 'x' int32")]:
        shapes.add("x", popart.TensorInfo(*info))
        with refused(message):
            new_session(proto, ["y"], arguments={"inputShapeInfo": shapes})
    shapes.add("x", popart.TensorInfo("FLOAT", [5, 2]))
    assert (shapes.has("x"), shapes.has("y"), shapes.get("x").shape()) == (True, False, [5, 2])
    session = ready(proto, ["y"], arguments={"inputShapeInfo": shapes})
    assert_close(run(session, {"x": normal(5, 2)})["y"], -normal(5, 2))


def test_a_bfloat16_input_is_held_in_float32():
    session = ready(parse("g (bfloat16[2] x) => (float[2] y) { y = Cast<to = 1>(x) }"), ["y"])
    assert session.getInfo("x") == popart.TensorInfo("FLOAT", [2])
    assert run(session, {"x": np.array([1.5, -2], ml_dtypes.bfloat16)})["y"].tolist() == [1.5, -2]


def test_the_host_copy_and_the_device_copy(model):
    session, data = new_session(model.builder, [model.probs], loss=model.loss), model.data()
    with refused("call prepareDevice before run", RUNTIME):
        run(session, data)
    session.prepareDevice()
    with refused("call weightsFromHost", RUNTIME):
        run(session, data)
    session.weightsFromHost()
    run(session, data)
    gradients = model.gradients(model.weights, **data)
    trained = {name: w - 0.1 * gradients[name] for name, w in model.weights.items()}
    host = {**{name: np.zeros_like(w) for name, w in model.weights.items()}, "other": 5}
    session.readWeights(popart.PyWeightsIO(host))
    assert_close(host, {**model.weights, "other": 5}, 0)
    assert_close(read(session, model.weights), trained)

    written = {"fc.0": np.zeros_like(model.weights["fc.0"])}
    session.writeWeights(popart.PyWeightsIO({**written, "other": 5}))
    with refused("none of the ids is a weight", RUNTIME):
        session.writeWeights(popart.PyWeightsIO({"model.fc.0": written["fc.0"]}))
    for bad, message in [(normal(2), "needs 6 elements"), (np.zeros(6), "its array is float64")]:
        with refused(message, RUNTIME):
            session.writeWeights(popart.PyWeightsIO({"fc.1": 0 * model.weights["fc.1"], "fc.0.b": bad}))
    assert_close(run(session, data)[model.probs], model.forward(data["x"], trained))
    session.weightsFromHost()
    assert_close(run(session, data)[model.probs], model.forward(data["x"], trained | written))

    session.resetHostWeights(model.builder.getModelProto())
    with refused("call weightsFromHost", RUNTIME):
        run(session, data)
    with refused(r"'fc.0' is float32\[6, 6\] in the session, but float32\[5, 5\]", RUNTIME):
        session.resetHostWeights(Classifier(width=5).builder.getModelProto())
    session.weightsFromHost()
    assert_close(run(session, data)[model.probs], model.forward(data["x"]))


def test_inference_from_a_checkpoint_of_a_model_with_external_data(model, tmp_path):
    source, checkpoint, data = tmp_path / "source.onnx", tmp_path / "other" / "trained.onnx", model.data()
    proto = onnx.load_from_string(model.builder.getModelProto())
    onnx.save(proto, source, save_as_external_data=True, location="data", size_threshold=0)
    training = ready(str(source), [], loss=model.loss, optimizer=popart.Adam())
    (tmp_path / "data").unlink()
    run(training, data)
    training.modelToHost(str(checkpoint))
    with refused("is a folder"):
        training.modelToHost(tmp_path)
    expected = model.forward(data["x"], read(training, model.weights))
    frozen = ready(checkpoint, [model.probs])
    assert_close(run(frozen, data)[model.probs], expected)
    with refused("constantWeights = False", RUNTIME):
        frozen.resetHostWeights(checkpoint)
    with refused("constantWeights = False", RUNTIME):
        frozen.writeWeights(popart.PyWeightsIO({}))
    session = ready(model.builder, [model.probs], constantWeights=False)
    with refused("'Accl1___fc.0', which the session lacks", RUNTIME):
        session.resetHostWeights(checkpoint)
    session.resetHostWeights(checkpoint, ignoreWeightsInModelWithoutCorrespondingHostWeight=True)
    session.weightsFromHost()
    assert_close(run(session, data)[model.probs], expected)


@pytest.mark.parametrize("in_a_call", [False, True])
def test_an_initializer_that_decides_a_shape_is_a_constant(in_a_call):
    builder = popart.Builder()
    w, shape = (builder.addInitializedInputTensor(array) for array in (normal(6), np.array([2, 3])))
    if in_a_call:
        callee = builder.createSubgraphBuilder()
        callee.addOutputTensor(callee.aiOnnx.reshape([callee.addUntypedInputTensor() for _ in range(2)]))
        (matrix,) = builder.aiGraphcore.call([w, shape], 1, callee)
    else:
        matrix = builder.aiOnnx.reshape([w, shape])
    session = ready(builder, [matrix], loss=builder.aiGraphcore.identityloss([matrix]))
    assert_close(run(session, {})[matrix], normal(6).reshape(2, 3))
    with refused("decides a shape", RUNTIME):
        session.writeWeights(popart.PyWeightsIO({shape: np.array([3, 2])}))


@pytest.mark.parametrize("num_outputs", [5, 1])
def test_batch_norm_keeps_running_statistics_which_are_not_trained(num_outputs):
    builder = popart.Builder()
    start = {"scale": normal(3), "bias": normal(3, seed=1), "mean": normal(3, seed=2), "var": abs(normal(3))}
    ids = [builder.addInitializedInputTensor(array, name) for name, array in start.items()]
    y = builder.aiOnnx.batchnormalization(
        [builder.addInputTensor("FLOAT", [4, 3, 2], "x"), *ids], num_outputs
    )[0]
    session = ready(builder, [], loss=builder.aiGraphcore.l1loss([y], 1), **accumulating(2))
    data = normal(2, 4, 3, 2)
    run(session, {"x": data})
    scale, bias, mean, var = (
        torch.tensor(array, requires_grad=i < 2) for i, array in enumerate(start.values())
    )
    for x in torch.tensor(data):
        stats = (None, None) if num_outputs > 1 else (mean, var)
        torch.nn.functional.batch_norm(x, *stats, scale, bias, num_outputs > 1).abs().mean().backward()
        if num_outputs > 1:
            mean, var = 0.9 * mean + 0.1 * x.mean((0, 2)), 0.9 * var + 0.1 * x.var((0, 2), correction=0)
    expected = [scale - 0.1 * scale.grad, bias - 0.1 * bias.grad, mean, var]
    assert_close(
        read(session, start), {name: t.detach().numpy() for name, t in zip(start, expected, strict=True)}
    )


def test_sessions_share_a_device_and_keep_their_weights(model):
    with popart.DeviceManager().createIpuModelDevice({}) as device:
        first, second = (model.training(arguments={"deviceInfo": device}) for _ in range(2))
        assert device.isAttached
        before = run(first, model.data())[model.loss]
    assert not device.isAttached
    assert run(second, model.data())[model.loss] == before
    assert run(first, model.data())[model.loss] == run(second, model.data())[model.loss] < before


def test_an_offline_device_compiles_but_does_not_run(model):
    session = model.training(arguments={"deviceInfo": popart.DeviceManager().createOfflineIPUDevice({})})
    assert "IPU" in session.getSummaryReport()
    with refused("offline", RUNTIME):
        run(session, model.data())


def test_patterns_and_tuning_options_change_no_result(model):
    patterns = popart.Patterns()
    assert (patterns.InPlace, patterns.isPatternEnabled("SplitGather")) == (True, False)
    assert popart.Patterns(popart.PatternsLevel.All).SplitGather
    assert not popart.Patterns(popart.PatternsLevel.Minimal).InPlace
    patterns.InPlace = False
    assert not patterns.isPatternEnabled("InPlace")
    with pytest.warns(RuntimeWarning, match="no pattern named 'Inplace'"):
        patterns.enablePattern("Inplace", False)
    few = popart.Patterns(["PreUniRepl"]).enablePattern("InPlace", True).enableRuntimeAsserts(False)
    assert (few.PreUniRepl, few.InPlace, few.MatMulOp) == (True, True, False)
    defaults = {
        "enableOutlining": True,
        "enableStochasticRounding": False,
        "enableFloatingPointChecks": False,
        "enableStableNorm": False,
        "enablePrefetchDatastreams": True,
        "enableEngineCaching": False,
    }
    assert {name: getattr(popart.SessionOptions(), name) for name in defaults} == defaults
    options = {name: not value for name, value in defaults.items()}
    options |= {f"{name}Options": {"a": "b"} for name in ("engine", "convolution", "matmul", "report")}
    options |= {"outlineThreshold": 0.0, "cachePath": "elsewhere", "partialsTypeMatMuls": "half"}
    session = ready(model.builder, [model.probs], arguments={"patterns": few}, **options)
    assert_close(run(session, model.data())[model.probs], model.forward(model.data()["x"]))


@pytest.mark.parametrize(
    ("code", "replacement"),
    [
        ("options.ignoreData = True", "syntheticDataMode = SyntheticDataMode.Zeros"),
        ("options.ignoreData", "syntheticDataMode"),
        ("options.enableVirtualGraphs = True", "VirtualGraphMode.Manual"),
        ("options.autoVirtualGraph = True", "VirtualGraphMode.Auto"),
        ("options.enablePipeline = True", "enablePipelining"),
        ("session().updateOptimizer", "updateOptimizerFromHost"),
        ("session().optimizerFromHost", "updateOptimizerFromHost"),
        ("popart.L1Loss", "aiGraphcore.l1loss"),
        ("popart.NllLoss", "aiGraphcore.nllloss"),
        ("popart.IdentityLoss", "aiGraphcore.identityloss"),
        ("popart.PrepareDeviceException", "OutOfMemoryException"),
        ("popart.TrainingSession(b'', losses=[])", "`loss=`"),
        ("popart.InferenceSession(b'', losses=[])", "takes no loss"),
        ("popart.InferenceSession(b'', dataFeed=None)", "`dataFlow=`"),
        ("popart.TrainingSession(b'', passes=None)", "`patterns=`"),
        ("popart.ReductionType.MEAN", "ReductionType.Mean"),
        ("popart.ReductionType.SUM", "ReductionType.Sum"),
        ("popart.PatternsLevel.NONE", "PatternsLevel.NoPatterns"),
        ("popart.PatternsLevel.DEFAULT", "PatternsLevel.Default"),
        ("popart.PatternsLevel.ALL", "PatternsLevel.All"),
        ("popart.InitType.NONE", "InitType.NoInit"),
        ("popart.InitType.ZERO", "InitType.Zero"),
        ("popart.VirtualGraphMode.MANUAL", "VirtualGraphMode.Manual"),
        ("popart.DeviceConnectionType.ON_DEMAND", "DeviceConnectionType.OnDemand"),
        ("popart.DeviceType.IPUMODEL", "DeviceType.IpuModel"),
        ("popart.AnchorReturnTypeId.EVERYN", "AnchorReturnTypeId.EveryN"),
    ],
)
def test_a_removed_spelling_names_its_replacement(model, code, replacement):
    names = {
        "popart": popart,
        "options": popart.SessionOptions(),
        "session": lambda: new_session(model.builder, [], loss=model.loss),
    }
    with pytest.raises(TypeError if "b''" in code else AttributeError, match=f"Use .*{replacement}"):
        exec(code, names)


def test_importing_a_removed_name_gives_its_replacement():
    with pytest.raises(ImportError, match=r"aiGraphcore\.l1loss"):
        from popart import L1Loss  # noqa: F401
    assert not hasattr(popart, "L1Loss")


def test_external_data_of_constants_branches_and_functions(tmp_path):
    proto = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 17, "own": 1]>
        g (float[1] x, bool flag) => (float[1] y) {
            a = Constant<value = float[1] {1}>()
            b = If(flag) <then_branch = t () => (float[1] r) <float[1] w = {10}> { r = Identity(w) },
                          else_branch = e () => (float[1] s) { s = Identity(x) }>
            c = own.Hundred()
            y = Sum(x, a, b, c)
        }
        <domain: "own", opset_import: ["": 17]> Hundred () => (c) { c = Constant<value = float[1] {100}>() }
    """)
    constant, branch = proto.graph.node[0].attribute[0], proto.graph.node[1].attribute[0]
    for tensor in (constant.t, branch.g.initializer[0], proto.functions[0].node[0].attribute[0].t):
        tensor.raw_data = np.float32(tensor.float_data.pop()).tobytes()  # only raw data is moved out
    onnx.save(
        proto, tmp_path / "m.onnx", save_as_external_data=True, size_threshold=0, convert_attribute=True
    )
    for source in (tmp_path / "m.onnx", popart.Builder(tmp_path / "m.onnx")):
        assert run(ready(source, ["y"]), {"x": np.float32([1000]), "flag": np.array(True)})["y"] == 1111
