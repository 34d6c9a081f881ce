"""The Builder's hints, node attributes and immediate errors."""

import numpy as np
import torch

import popart
from popart import RecomputeType
from tests.importers.onnx.running import normal
from tests.popart.models import assert_close, new_session, ready, refused, run

OFF_CHIP = popart.TensorLocation(popart.TensorStorage.OffChip)


def test_hints_are_stored_and_change_no_result():
    builder = popart.Builder()
    x = builder.addInputTensor("FLOAT", [4, 4])
    with builder.executionPhase(3), builder.schedulePriority(2), builder.outlineAttributes({"a": "b"}):
        with builder.outlineAttributes({"c": "d"}), builder.recomputeOutput(RecomputeType.Recompute):
            y = builder.aiOnnx.matmul([x, x])
        assert builder.getExecutionPhase() == 3
    builder.outputTensorLocation(y, OFF_CHIP)
    builder.setInplacePreferences(y, {"AddLhsInplace": 10})
    builder.excludePatterns(y, ["InPlace"])
    builder.setEnableConvDithering(y, True)
    builder.setSerializeMatMul({y}, "output_channels", 2)
    (kept,) = builder.checkpointOutput([y])
    builder = popart.Builder(builder.getModelProto())
    assert builder.getFloatNodeAttribute("__schedule_priority", {y}) == 2
    assert builder.getStringVectorNodeAttribute("__outline_attribute", {y}) == list("abcd")
    assert builder.getInt64VectorNodeAttribute("__output_tensor_location", {y}) == OFF_CHIP.serialize()
    assert builder.getFloatVectorNodeAttribute("__inplace_op_priorities", {y}) == [10]
    assert builder.getStringVectorNodeAttribute("__exclude_patterns", {y}) == ["InPlace"]
    assert builder.getInt64NodeAttribute("__enable_conv_dithering", {y}) == 1
    assert builder.getStringNodeAttribute("__serialize_matmul_mode", {y}) == "output_channels"
    assert [builder.getRecomputeOutputInBackwardPass(id) for id in (y, kept)] == [True, False]
    builder.recomputeOutputInBackwardPass(y, RecomputeType.Undefined)
    assert not builder.getRecomputeOutputInBackwardPass(y)
    session = ready(builder, [kept], ipus=2, virtualGraphMode=popart.VirtualGraphMode.ExecutionPhases)
    assert_close(run(session, {x: normal(4, 4)})[kept], normal(4, 4) @ normal(4, 4))
    assert [ipu.index for ipu in session.profile().ipus if ipu.flops] == [1]
    with refused("the mode must be one of 'none'"):
        builder.setSerializeMatMul({y}, "rows")
    with refused("must be a popart.RecomputeType", TypeError):
        builder.recomputeOutput(y, 2)


def test_marks_reach_the_estimate():
    def peak(recompute=RecomputeType.Undefined, location=None, checkpoint=False, **options):
        builder = popart.Builder()
        w = builder.addInitializedInputTensor(np.float32(1))
        x = builder.aiOnnx.mul([builder.addInputTensor("FLOAT", [2**20]), w])
        with (
            builder.recomputeOutput(recompute),
            builder.outputTensorLocation(location or popart.TensorLocation()),
        ):
            for _ in range(4):
                x = builder.aiOnnx.softmax(
                    [builder.aiOnnx.sin([builder.aiOnnx.sin([builder.aiOnnx.sin([x])])])], 0
                )
                (x,) = builder.checkpointOutput([x]) if checkpoint else [x]
        loss = builder.aiGraphcore.l1loss([x], 1)
        return new_session(builder, [], loss=loss, **options).profile().ipus[0].peak_bytes

    plain = peak()
    assert peak(location=OFF_CHIP) < plain
    assert peak(tensorLocationSettingsOverride={"Softmax:0": OFF_CHIP}) < plain
    with refused("must be a popart.TensorLocation", TypeError):
        peak(tensorLocationSettingsOverride={"Softmax:0": "OffChip"})
    automatic = {"autoRecomputation": popart.RecomputationType.Standard}
    assert peak(**automatic) < peak(RecomputeType.Checkpoint, **automatic)
    assert peak(RecomputeType.Recompute, checkpoint=True) < min(plain, peak(RecomputeType.Recompute))


def test_a_serialised_sum_rounds_each_part_unless_it_keeps_precision():
    builder, row, column = popart.Builder(), np.float16([[2048, 1, -2048, 0]]), np.ones((4, 1), np.float16)
    a, b = builder.addInputTensor("FLOAT16", [1, 4]), builder.addInputTensor("FLOAT16", [4, 1])
    rounded, kept = (builder.aiOnnx.matmul([a, b]) for _ in range(2))
    builder.setSerializeMatMul({rounded}, "reducing_dim", 2)
    builder.setSerializeMatMul({kept}, "reducing_dim", 2, keep_precision=True)
    found = run(ready(builder, [rounded, kept]), {a: row, b: column})
    assert found[rounded] == row[:, :2] @ column[:2] + row[:, 2:] @ column[2:] == 0
    assert found[kept] == 1


def test_attributes_of_every_kind():
    builder = popart.Builder()
    x = builder.addInputTensor("FLOAT", [2])
    first, second = builder.aiOnnx.split([x], 2)
    node, other = {first, second}, builder.aiOnnx.neg([first])
    values = {
        "Int64": 3,
        "Float": 0.5,
        "String": "é",
        "Int64Vector": [1],
        "FloatVector": [1, 0.5],
        "StringVector": ["a"],
    }
    for kind, value in values.items():
        builder.addNodeAttribute(kind.lower(), value, node)
        assert getattr(builder, f"get{kind}NodeAttribute")(kind.lower(), node) == value
    assert builder.getAllNodeAttributeNames(node) == [kind.lower() for kind in values]
    builder.removeNodeAttribute("float", node)
    assert (builder.nodeHasAttribute("float", node), builder.nodeHasAttribute("int64", node)) == (False, True)
    for call, message in (
        (lambda: builder.addNodeAttribute("int64", 4, node), "already has the attribute"),
        (lambda: builder.removeNodeAttribute("float", node), "has no attribute 'float'"),
        (lambda: builder.getFloatNodeAttribute("int64", node), "is INT, not FLOAT"),
        (lambda: builder.nodeHasAttribute("a", {x}), "no node of the builder makes"),
        (lambda: builder.nodeHasAttribute("a", {first, other}), "not the outputs of one node"),
    ):
        with refused(message):
            call()
    with refused("a list of one of them", TypeError):
        builder.addNodeAttribute("mixed", [1, "a"], node)
    assert run(ready(builder, [other]), {x: np.float32([1, 2])})[other] == -1  # PopART ignores such labels


def test_a_new_attribute_changes_the_types_that_follow():
    builder, image, kernel = popart.Builder(), normal(1, 1, 4, 4), normal(1, 1, 3, 3)
    x = builder.addInputTensor(popart.TensorInfo(image))
    conv = builder.aiOnnx.conv([x, builder.addInitializedInputTensor(kernel)])
    builder.addOutputTensor(y := builder.aiOnnx.neg([conv]))
    builder.addNodeAttribute("auto_pad", "SAME_UPPER", {conv})
    declared = [dim.dim_value for dim in builder.graph.output[0].type.tensor_type.shape.dim]
    assert builder.getTensorShape(y) == declared == [1, 1, 4, 4]
    expected = -torch.conv2d(torch.tensor(image), torch.tensor(kernel), padding=1)
    assert_close(run(ready(builder, [y]), {x: image})[y], expected.numpy())
    builder.removeNodeAttribute("auto_pad", {conv})
    assert builder.getTensorShape(y) == [1, 1, 2, 2]


def test_the_open_blocks_are_reported():
    builder = popart.Builder()
    with (
        builder.virtualGraph(1),
        builder.pipelineStage(value=2),
        builder.nameScope("a"),
        builder.nameScope("b"),
    ):
        y = builder.aiOnnx.neg([builder.addInputTensor("FLOAT", [1])])
        assert (builder.hasVirtualGraph(), builder.hasPipelineStage()) == (True, True)
        assert (builder.getVirtualGraph(), builder.getPipelineStage()) == (1, 2)
        assert (builder.getNameScope(), builder.getNameScope("c")) == ("a/b/", "a/b/c")
    assert (builder.hasVirtualGraph(), builder.hasPipelineStage(), builder.getNameScope()) == (
        False,
        False,
        "",
    )
    assert builder.getVirtualGraph(y) == builder.getVirtualGraph(*builder.checkpointOutput([y])) == 1
    with refused("no block that sets the virtual graph is open"):
        builder.getVirtualGraph()


def test_a_call_binds_a_parents_input_by_position():
    builder = popart.Builder()
    a, b = (builder.addInputTensor("FLOAT", [], name) for name in "ab")
    callee = builder.createSubgraphBuilder()
    callee.addInputTensorFromParentGraph(a)
    callee.addOutputTensor(callee.aiOnnx.sub([a, callee.addUntypedInputTensor()]))
    outputs = [builder.aiGraphcore.call(args, 1, callee)[0] for args in ([a, b], [b, a])]
    found = run(ready(builder, outputs), {a: np.float32(5), b: np.float32(2)})
    assert [found[id] for id in outputs] == [3, -3]


def test_some_faults_are_errors_at_once():
    builder = popart.Builder()
    x, w = builder.addInputTensor("FLOAT", [1, 1, 4, 4]), builder.addInputTensor("FLOAT", [1, 1, 3, 3])
    before = builder.getModelProto()
    for call, message in (
        (lambda: builder.aiOnnx.conv([x, w], pads=[1, 1]), "its pads must have 4 values"),
        (lambda: builder.aiOnnx.maxpool([x], 1, [2, 2], pads=[0] * 6), "its pads must have 4 values"),
        (lambda: builder.aiOnnx.pad([x], [1] * 4), "its pads must have 8 values"),
        (lambda: builder.aiOnnx.convtranspose([x, w], kernel_shape=[2, 2]), r"kernel_shape \[2, 2\], but"),
        (lambda: builder.addUntypedInputTensor(), "only a subgraph"),
        (lambda: builder.addInputTensorFromParentGraph(x), "has no parent"),
        (lambda: builder.createSubgraphBuilder().addInputTensorFromParentGraph("y"), "no tensor 'y'"),
    ):
        with refused(message):
            call()
    assert builder.getModelProto() == before
