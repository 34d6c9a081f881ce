import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import popart
from tests.importers.onnx.running import normal
from tests.popart.models import assert_close, read, ready, refused, run


def edited(model, method, *args):
    source = model.getModelProto() if isinstance(model, popart.Builder) else model.SerializeToString()
    transformer = popart.GraphTransformer(source)
    getattr(transformer, method)(*args)
    return onnx.load_from_string(transformer.getModelProto())


def holding(values, name):
    """A model with an input, an initializer and, in a branch, a constant of one type."""
    kind = getattr(TensorProto, name)
    tensor = numpy_helper.from_array(np.array(values, helper.tensor_dtype_to_np_dtype(kind)), "w")
    x, y, c = (helper.make_tensor_value_info(id, kind, [len(values)]) for id in "xyc")
    branch = helper.make_graph([helper.make_node("Constant", [], ["c"], value=tensor)], "branch", [], [c])
    node = helper.make_node("If", ["flag"], ["y"], then_branch=branch, else_branch=branch)
    flag = helper.make_tensor_value_info("flag", TensorProto.BOOL, [])
    return helper.make_model(helper.make_graph([node], "g", [flag, x], [y], [tensor]))


@pytest.mark.parametrize(
    ("method", "old", "new"),
    [
        ("convertFloatsToHalfs", "FLOAT", "FLOAT16"),
        ("convertDoublesToFloats", "DOUBLE", "FLOAT"),
        ("convertDoublesToHalfs", "DOUBLE", "FLOAT16"),
        ("convertBFloats16ToFloat32", "BFLOAT16", "FLOAT"),
        *((f"convert{old}ToINT32", old, "INT32") for old in ("INT8", "UINT8", "INT16", "UINT16", "INT64")),
    ],
)
def test_a_type_is_replaced_at_every_depth(method, old, new):
    assert edited(holding([1, 100], old), method) == holding([1, 100], new)


def test_values_that_do_not_fit():
    wide = holding([2**40, -(2**40), 3], "INT64")
    assert edited(wide, "convertINT64ToINT32", True) == holding([2**31 - 1, -(2**31), 3], "INT32")
    transformer = popart.GraphTransformer(wide.SerializeToString())
    with refused("holds 1099511627776"):
        transformer.convertINT64ToINT32()
    assert onnx.load_from_string(transformer.getModelProto()) == wide
    with pytest.warns(RuntimeWarning, match="overflows float16"):
        edited(holding([1e6], "FLOAT"), "convertFloatsToHalfs")


def test_a_model_in_halves_runs():
    builder = popart.Builder(opsets={"ai.onnx": 13})
    x, ops = builder.addInputTensor("INT32", [2]), builder.aiOnnx
    zeros = ops.constantofshape([ops.constant(np.int64([2]))])
    (half,) = builder.add_node("Constant", [], attributes=[helper.make_attribute("value_float", 0.5)])
    y = ops.sum([ops.cast([x], "FLOAT"), zeros, half, builder.addInitializedInputTensor(np.float32(2))])
    builder.addOutputTensor(y)
    model = edited(builder, "convertFloatsToHalfs")
    onnx.checker.check_model(model, full_check=True)
    found = run(ready(model.SerializeToString(), [y]), {x: np.int32([1, 2])})[y]
    assert (found.dtype, found.tolist()) == (np.float16, [3.5, 4.5])


def test_indices_and_shapes_join_the_narrowed_integers():
    builder = popart.Builder()
    x, ops = builder.addInputTensor("FLOAT", [2, 3]), builder.aiOnnx
    flat = ops.reshape(
        [x, ops.concat([ops.constant(np.int64([1])), ops.shape([ops.constant(np.zeros(6))])], 0)]
    )
    builder.addOutputTensor(y := ops.add([ops.argmax([flat], 1), ops.constant(np.int64(10))]))
    session = ready(edited(builder, "convertINT64ToINT32").SerializeToString(), [y])
    assert run(session, {x: np.float32([[0, 1, 2], [9, 4, 5]])})[y].tolist() == [[13]]


def test_constants_are_not_trained_and_unused_inputs_go():
    builder = popart.Builder()
    for name, value in {"a": np.float32(2), "b": np.float32(3), "count": np.int32(1)}.items():
        builder.addInitializedInputTensor(value, name)
    builder.addInputTensor("FLOAT", [], "unused")
    loss = builder.aiOnnx.mul(["a", "b"])
    session = ready(
        edited(builder, "convertInitializersToConstants", ["a"]).SerializeToString(), [loss], 2, loss=loss
    )
    assert_close(run(session, {})[loss], [6, 2 * (3 - 0.1 * 2)])
    for method, inputs in (
        ("convertAllFixedPointInitializersToConstants", ["a", "b", "unused"]),
        ("removeUnusedInputs", ["a", "b"]),
    ):
        graph = edited(builder, method).graph
        assert [[each.name for each in part] for part in (graph.input, graph.initializer)] == [
            inputs,
            ["a", "b"],
        ]
    with refused("'unused' is not an initializer"):
        edited(builder, "convertInitializersToConstants", ["unused"])


@pytest.mark.parametrize(("opset", "outputs"), [(10, 5), (15, 3)])
def test_a_prepared_batch_norm_tracks_its_data(opset, outputs):
    builder, ones, data = popart.Builder(opsets={"ai.onnx": opset}), np.ones(3, np.float32), normal(4, 3)
    x = builder.addInputTensor("FLOAT", [4, 3])
    weights = [builder.addInitializedInputTensor(ones, name) for name in ("scale", "bias", "mean", "var")]
    loss = builder.aiGraphcore.l1loss(builder.aiOnnx.batchnormalization([x, *weights], 1), 1)
    model = edited(builder, "prepareNodesForTraining")
    assert len(set(model.graph.node[0].output)) == outputs
    session = ready(model.SerializeToString(), [], loss=loss)
    run(session, {x: data})
    assert_close(read(session, {"mean": ones})["mean"], 0.9 + 0.1 * data.mean(0))


@pytest.mark.parametrize("kind", [popart.Builder, popart.GraphTransformer])
def test_initializers_are_saved_externally(kind, tmp_path):
    builder, file = popart.Builder(), tmp_path / "weights"
    a, b = (builder.addInitializedInputTensor(np.float32(value)) for value in ([1, 2], [3]))
    total, editor = builder.aiOnnx.add([a, b]), kind(builder.getModelProto())
    editor.saveInitializersExternally([b, a], file)
    assert np.fromfile(file, np.float32).tolist() == [3, 1, 2]
    stored = onnx.load_from_string(editor.getModelProto()).graph.initializer[0]
    fields = {entry.key: entry.value for entry in stored.external_data}
    assert (stored.raw_data, fields) == (b"", {"location": str(file), "length": "8", "offset": "4"})
    assert run(ready(editor.getModelProto(), [total]), {})[total].tolist() == [4, 5]
    with refused("already"):
        editor.saveInitializersExternally([a], tmp_path / "other")
