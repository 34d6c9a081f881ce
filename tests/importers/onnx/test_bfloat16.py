"""bfloat16 stays bfloat16, and each operator rounds only its result. With `downcast=True` it is float32."""

import numpy as np
import onnx
import pytest
from ml_dtypes import bfloat16
from onnx.reference import ReferenceEvaluator

import popxl
from popxl import ops
from popxl.importers.onnx import Converter
from tests.building import kinds
from tests.importers.onnx.running import normal, parse, run, run_main, single


def narrow(*shape, seed=0):
    return normal(*shape, seed=seed).astype(bfloat16)


X, W, B, IMAGE = narrow(4, 8), narrow(8, 8), narrow(8), narrow(2, 3, 5, 5)
CHANNELS = [np.abs(narrow(3, seed=seed)) for seed in range(4)]
LAYER = """g (bfloat16[4, 8] x) => (bfloat16[4, 8] y, float[4, 8] wide) {
    h = Gemm(x, w, b)  y = Tanh(h)  wide = Cast<to = 1>(y)
}"""

CASES = [
    ("Add", [X, B], {}),
    ("Div", [X, B], {}),
    ("Pow", [np.abs(X), B], {}),
    ("Pow", [X, np.array(2, bfloat16)], {}),
    ("Sum", [X, B, -X], {}),
    ("Max", [X, B], {}),
    ("Clip", [X, np.array(-0.5, bfloat16), np.array(0.75, bfloat16)], {}),
    ("Erf", [X], {}),
    ("HardSwish", [X], {}),
    ("Selu", [X], {}),
    ("Gelu", [X], {}),
    ("Softmax", [X], {}),
    ("LogSoftmax", [X], {}),
    ("MatMul", [X, W], {}),
    ("Gemm", [X, W, B], {"alpha": 0.3}),
    ("Conv", [IMAGE, narrow(3, 3, 2, 2), CHANNELS[0]], {}),
    ("MaxPool", [IMAGE], {"kernel_shape": [2, 2]}),
    ("AveragePool", [IMAGE], {"kernel_shape": [2, 2]}),
    ("LayerNormalization", [X, B, B], {}),
    ("RMSNormalization", [X, B], {}),
    ("BatchNormalization", [IMAGE, *CHANNELS], {}),
    ("BatchNormalization", [IMAGE, *CHANNELS], {"training_mode": 1, "outputs": 3}),
    ("ReduceMean", [X], {}),
    ("Attention", [IMAGE, IMAGE, IMAGE], {}),
    ("RNN", [X[None], W[None], W[None]], {"hidden_size": 8}),
    ("ScatterElements", [B, np.int64([1, 1]), B[:2]], {"reduction": "mul"}),
    ("SoftmaxCrossEntropyLoss", [X, np.int64([0, 7, 2, 2]), np.abs(B)], {}),
]


@pytest.mark.parametrize("is_folded", [False, True])
@pytest.mark.parametrize(("op_type", "inputs", "attributes"), CASES, ids=[row[0] for row in CASES])
def test_an_operator_gives_the_float32_result_rounded(op_type, inputs, attributes, is_folded):
    known = range(len(inputs)) if is_folded else ()
    found = run(*single(op_type, 23, inputs, constants=known, **attributes), weights=[])[0]
    proto, feeds = single(
        op_type, 23, [x.astype(np.float32) if x.dtype == bfloat16 else x for x in inputs], **attributes
    )
    expected = ReferenceEvaluator(proto).run(None, feeds)[0]
    assert found.dtype == bfloat16
    np.testing.assert_allclose(found.astype(np.float32), expected, rtol=1.01 * 2**-8, atol=1e-6)


def test_tensors_that_are_made_at_import_are_bfloat16():
    proto = parse(
        """g (float[2] x) => (bfloat16[3] steps, bfloat16[2] full, bfloat16[2] like, uint16[2] bits) {
            steps = Range(start, limit, step)
            full = ConstantOfShape(size)
            like = CastLike(x, full)
            bits = BitCast<to = 4>(like)
        }""",
        opset=29,
        start=bfloat16(1),
        limit=bfloat16(2.25),
        step=bfloat16(0.5),
        size=np.int64([2]),
    )
    fill = onnx.numpy_helper.from_array(np.array([1.5], bfloat16))
    proto.graph.node[1].attribute.append(onnx.helper.make_attribute("value", fill))
    x = np.float32([1.004, -3e38])
    expected = [np.array([1, 1.5, 2], bfloat16), np.full(2, 1.5, bfloat16), x.astype(bfloat16)]
    for found, wanted in zip(run(proto, {"x": x}), [*expected, expected[2].view(np.uint16)], strict=True):
        np.testing.assert_array_equal(found, wanted, strict=True)


@pytest.mark.parametrize(("downcast", "held"), [(None, bfloat16), (False, bfloat16), (True, np.float32)])
def test_only_downcast_makes_it_float32(downcast, held):
    proto = parse(LAYER, w=W, b=B)
    assert {array.dtype for array in popxl.from_onnx(proto, downcast=downcast).weights.values()} == {
        np.dtype(held)
    }
    y, wide = run(proto, {"x": X}, downcast=downcast)
    h = (X.astype(np.float32) @ W.astype(np.float32) + B.astype(np.float32)).astype(held)
    assert (y.dtype, wide.dtype) == (held, np.float32)
    np.testing.assert_allclose(wide, np.tanh(h.astype(np.float32)).astype(held).astype(np.float32), atol=1e-6)


def test_a_converter_holds_it_in_float32_unless_told_otherwise(ir):
    for keep, held in ((False, popxl.float32), (True, popxl.bfloat16)):
        converter = Converter(parse(LAYER, w=W, b=B), keep_bfloat16=keep)
        converter["x"] = popxl.variable(X)
        converter.convert()
        assert (converter["y"].dtype, converter.element_type("y")) == (held, onnx.TensorProto.BFLOAT16)


def test_a_spelt_out_gelu_is_fused():
    numbers = {"root": bfloat16(2**0.5), "one": bfloat16(1), "half": bfloat16(0.5)}
    text = """g (bfloat16[4] x) => (bfloat16[4] y) {
        d = Div(x, root)  e = Erf(d)  a = Add(e, one)  m = Mul(x, a)  y = Mul(m, half)
    }"""
    assert kinds(popxl.from_onnx(parse(text, **numbers)).graph) == ["geluerf"]


def test_a_step_of_training_follows_the_gradient():
    model = popxl.from_onnx(parse(LAYER, w=W / bfloat16(4), b=B), outputs=["y"])
    info = popxl.transforms.autodiff(model.graph, grads_required=[model.weight_inputs["w"]])

    def step(x):
        call = model.call_with_info(x)
        ones = popxl.constant(np.ones((4, 8), bfloat16))
        (gradient,) = ops.call(info.graph, ones, inputs_dict=info.inputs_dict(call))
        return [gradient, ops.scaled_add_(model.variables()["w"], gradient, b=-0.125)]

    gradient, updated = run_main(model.ir, step, [X])
    x, w, b = (a.astype(np.float32) for a in (X, W / bfloat16(4), B))
    expected = x.T @ (1 - np.tanh(x @ w + b) ** 2)
    assert gradient.dtype == updated.dtype == bfloat16
    np.testing.assert_allclose(gradient.astype(np.float32), expected, atol=0.03)
    np.testing.assert_allclose(updated.astype(np.float32), w - 0.125 * expected, atol=0.01)
