"""Where PopART's operators depart from ONNX's: sessions give PopART's results, and `from_onnx` ONNX's."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

import popart
from popxl.importers.onnx import infer_types
from tests.importers.onnx.running import normal
from tests.popart.models import assert_close, read, ready, refused, run


def imported(builder):
    """What the importer's own reading folds each tensor of a model of constants to."""
    model, values = onnx.load_from_string(builder.getModelProto()), {}
    for node in model.graph.node:
        values |= infer_types(node, values, {each.domain: each.version for each in model.opset_import})
    return values


def by_onnxruntime(builder, outputs):
    for name in outputs:
        builder.addOutputTensor(name)
    model = onnx.load_from_string(builder.getModelProto())
    for output in model.graph.output:
        output.type.tensor_type.ClearField("shape")
    return onnxruntime.InferenceSession(model.SerializeToString()).run(outputs, {})


def test_empty_axes_reduce_nothing():
    builder, data = popart.Builder(), normal(2, 3)
    x, positive = builder.addInputTensor("FLOAT", [2, 3], "x"), builder.aiOnnx.constant(abs(data))
    parts = {"l1": abs(data), "l2": abs(data), "sumsquare": data**2}
    parts |= dict.fromkeys(("logsumexp", "max", "mean", "min", "prod", "sum"), data)
    expected = {getattr(builder.aiOnnx, f"reduce{op}")([x], [], 0): part for op, part in parts.items()}
    expected[builder.aiOnnx.reducelogsum([positive], axes=[])] = np.log(abs(data))
    assert all(builder.getTensorShape(name) == [2, 3] for name in expected)
    expected[builder.aiOnnx.reducesum([x], keepdims=0)] = data.sum()
    assert_close(run(ready(builder, list(expected)), {"x": data}), expected)

    builder = popart.Builder()
    total = builder.aiOnnx.reducesum([builder.aiOnnx.constant(data)], axes=[], keepdims=0)
    assert_close(imported(builder)[total], by_onnxruntime(builder, [total])[0])


def test_nearest_resizing_follows_pytorch():
    data = normal(1, 1, 8, 3)
    expected = torch.nn.functional.interpolate(torch.tensor(data), (3, 7)).numpy()
    scales = np.float32([1, 1, 3 / 8, 7 / 3])

    old = popart.Builder()
    y = old.aiOnnx.resize([old.aiOnnx.constant(data), old.aiOnnx.constant(scales)])
    assert_close(run(ready(old, [y]), {})[y], expected)
    assert_close(imported(old)[y], by_onnxruntime(old, [y])[0])
    assert not np.array_equal(imported(old)[y], expected)

    builder = popart.Builder(opsets={"ai.onnx": 11})
    op, x = builder.aiOnnx, builder.addInputTensor("FLOAT", data.shape, "x")
    roi, sizes = op.constant(np.float32([]), False), op.constant(np.int64([1, 1, 3, 7]), False, "sizes")
    results = [
        op.resize([x, roi, op.constant(scales, "scales")], nearest_mode="pytorch"),
        op.resize([x, roi, "", sizes], "align_corners", nearest_mode="pytorch"),
    ]
    assert_close(run(ready(builder, results), {"x": data}), dict.fromkeys(results, expected))
    with refused("cannot be skipped"):
        op.resize([x, roi, ""])
    with refused("cannot be sparse"):
        op.constant(data, is_value_sparse=True)


def test_an_odd_crop_of_a_transposed_convolution():
    data, kernel = normal(1, 2, 4), normal(2, 3, 3, seed=1)
    full = torch.nn.functional.conv_transpose1d(torch.tensor(data), torch.tensor(kernel), stride=2).numpy()
    builder = popart.Builder(opsets={"ai.onnx": 11})
    operands = [builder.aiOnnx.constant(data), builder.aiOnnx.constant(kernel)]
    crops = {"NOTSET": full[..., 1:-2], "SAME_LOWER": full[..., 1:-2], "SAME_UPPER": full[..., 2:-1]}
    expected = {
        builder.aiOnnx.convtranspose(operands, output_shape=[6], strides=[2], auto_pad=auto_pad): crop
        for auto_pad, crop in crops.items()
    }
    assert_close(run(ready(builder, list(expected)), {}), expected)
    for name, standard in zip(expected, by_onnxruntime(builder, list(expected)), strict=True):
        assert_close(imported(builder)[name], standard)


def test_a_zero_exponent_gives_the_base_no_gradient():
    builder, bases, exponents = popart.Builder(), np.float32([np.inf, np.nan, 0, 3]), np.float32([0, 0, 0, 2])
    x, e = (builder.addInputTensor("FLOAT", [4], name) for name in "xe")
    loss = builder.aiGraphcore.identityloss([builder.aiOnnx.pow([x, e])], popart.ReductionType.Sum)
    found = run(ready(builder, ["Gradient___x"], loss=loss), {"x": bases, "e": exponents})
    base = torch.tensor(bases, requires_grad=True)
    (base ** torch.tensor(exponents)).sum().backward()
    assert_close(found["Gradient___x"], base.grad.numpy())


def test_batch_norm_trains_with_a_float32_variance_and_float16_data():
    builder, data = popart.Builder(), (normal(8, 2) * 1000).astype(np.float16)
    x = builder.addInputTensor("FLOAT16", [8, 2], "x")
    halves = [builder.addInitializedInputTensor(np.full(2, n, np.float16)) for n in (1, 0, 0)]
    variance = builder.addInitializedInputTensor(np.ones(2, np.float32), "variance")
    y, *_, saved = builder.aiOnnx.batchnormalization([x, *halves, variance], 5)
    session = ready(builder, [y, saved], loss=builder.aiGraphcore.l1loss([y], 1.0))
    found, exact = run(session, {"x": data}), data.astype(np.float32)
    assert exact.var(0).min() > 65504
    assert_close(found, {y: (exact - exact.mean(0)) / exact.std(0), saved: exact.var(0)}, 2e-3)
    assert read(session, {variance: exact[0]})[variance] == pytest.approx(0.9 + exact.var(0) / 10, 1e-4)
