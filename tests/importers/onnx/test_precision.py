"""An operator rounds only its result. Each row's steps would overflow, underflow or cancel in its own dtype."""

import numpy as np
import pytest

import popxl
from tests.importers.onnx.running import normal, parse, run, single


def half(*values):
    return np.array(values, np.float16)


def softmax(x):
    grown = np.exp(x - x.max(-1, keepdims=True))
    return grown / grown.sum(-1, keepdims=True)


def standardised(x, axes, epsilon=0.0):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + epsilon)


def rnn(x, w, r):
    hidden = [np.zeros((1, 1))]
    for step in x:
        hidden.append(np.tanh(step @ w[0].T + hidden[-1] @ r[0].T))
    return np.stack(hidden[1:])[:, None]


ROW, COLUMN = np.full((1, 32), 200, np.float16), np.full((32, 1), 50, np.float16)
LINE, ONE = np.linspace(-9, 9, 401).astype(np.float16), half(1)
BIG, WIDE = half(60000, -60000), half([300], [-300], [20], [-20])
IMAGE, KERNEL = half(2048, 1).reshape(1, 2, 1, 1), np.ones((1, 2, 1, 1), np.float16)
QUERY = (200 + 8 * normal(1, 1, 3, 4)).astype(np.float16)
SHIFTED = (1000 + normal(4, 2, 3, 3)).astype(np.float32)
SELU = 1.6732631921768188, 1.0507010221481323

# The operator, its inputs and attributes, and its last output from the same inputs as float64.
CASES = [
    ("Gemm", [ROW, COLUMN], {"alpha": 2.0**-10}, lambda a, b: a @ b / 1024),
    ("Gemm", [ROW, COLUMN, half(-60000)], {"beta": 5.0}, lambda a, b, c: a @ b + 5 * c),
    ("Gemm", [half([2048, 1]), half([1], [1]), half(-2048)], {}, lambda a, b, c: a @ b + c),
    ("Gemm", [half([1e-4]), half([1e-4])], {"alpha": 2.0**20}, lambda a, b: a @ b * 2**20),
    ("Conv", [IMAGE, KERNEL, half(-2048)], {}, lambda x, w, b: (x * w).sum(1, keepdims=True) + b),
    (
        "ConvTranspose",
        [IMAGE, KERNEL.reshape(2, 1, 1, 1), half(-2048)],
        {},
        lambda x, w, b: x.sum(1)[None] + b,
    ),
    (
        "DeformConv",
        [IMAGE, KERNEL, np.zeros((1, 2, 1, 1), np.float16), half(-2048)],
        {},
        lambda x, w, offset, b: x.sum(1)[None] + b,
    ),
    ("Einsum", [ROW, COLUMN, half([0.001])], {"equation": "ij,jk,kl->il"}, lambda a, b, c: a @ b @ c),
    ("Sum", [BIG, BIG, -BIG], {}, lambda a, b, c: a),
    ("Mean", [BIG, BIG, BIG], {}, lambda a, b, c: a),
    ("Pow", [half(1000), np.float32([1.5004])], {}, np.power),
    ("Pow", [half(-1), np.int32([2049])], {}, np.power),
    ("Pow", [np.float32([1.0000001]), np.float64([200_000_007.5])], {}, np.power),
    ("Selu", [LINE], {}, lambda x: SELU[1] * np.where(x > 0, x, SELU[0] * np.expm1(x))),
    ("Swish", [LINE], {"alpha": 1.703125}, lambda x: x / (1 + np.exp(-1.703125 * x))),
    ("HardSigmoid", [LINE], {}, lambda x: np.clip(0.2 * x + 0.5, 0, 1)),
    ("HardSwish", [np.float32([-2.9999, -2.99])], {}, lambda x: x * (x + 3) / 6),
    ("LeakyRelu", [BIG], {"alpha": 1e-8}, lambda x: np.where(x > 0, x, 1e-8 * x)),
    ("ThresholdedRelu", [half(0.3, 0.2)], {"alpha": 0.3}, lambda x: np.where(x > 0.3, x, 0)),
    ("Shrink", [half(2048)], {"bias": 2047.5}, lambda x: x - 2047.5),
    ("Softplus", [np.float32([-30, 100])], {}, lambda x: np.logaddexp(x, 0)),
    ("Mish", [np.float32([-30, 100])], {}, lambda x: x * np.tanh(np.logaddexp(x, 0))),
    ("Elu", [np.float32([-1e-6, 100])], {}, lambda x: np.where(x > 0, x, np.expm1(x))),
    ("LogSoftmax", [np.float32([0, -20])], {}, lambda x: x - np.log1p(np.exp(-20))),
    ("CumProd", [half(0.001, 300, 300, 0.001), np.int64(0)], {}, lambda x, axis: np.cumprod(x)),
    ("CumSum", [half(2048, 1, 1, -2048), np.int64(0)], {}, lambda x, axis: np.cumsum(x)),
    ("ReduceProd", [half(300, 300, 0.001)], {}, lambda x: x.prod(keepdims=True)),
    ("ReduceMean", [np.abs(BIG)], {}, lambda x: x.mean(keepdims=True)),
    ("ReduceL2", [half(300, 400)], {}, lambda x: np.linalg.norm(x, keepdims=True)),
    ("ReduceLogSum", [np.abs(BIG)], {}, lambda x: np.log(x.sum(keepdims=True))),
    ("LpNormalization", [BIG], {"p": 1}, lambda x: x / np.abs(x).sum()),
    ("LpNormalization", [BIG], {"p": 2}, lambda x: x / np.linalg.norm(x)),
    ("GlobalLpPool", [half([[300, 400]])], {}, lambda x: np.linalg.norm(x, axis=2, keepdims=True)),
    ("MeanVarianceNormalization", [SHIFTED], {}, lambda x: standardised(x, (0, 2, 3))),
    ("MeanVarianceNormalization", [WIDE], {"axes": [0]}, lambda x: standardised(x, 0)),
    (
        "LayerNormalization",
        [half([3, -1, -1, -1]), half([60000]), half([-50000, 50000, 50000, 50000])],
        {},
        lambda x, scale, bias: standardised(x, 1, 1e-5) * scale + bias,
    ),
    (
        "RMSNormalization",
        [half([1000, 0.001]), np.float32([1, 1])],
        {},
        lambda x, scale: x / np.sqrt((x * x).mean() + 1e-5),
    ),
    (
        "BatchNormalization",
        [2 * WIDE, ONE, ONE, ONE, ONE],
        {"training_mode": 1, "outputs": 3},
        lambda x, scale, bias, mean, var: 0.9 * var + 0.1 * x.var(),
    ),
    (
        "SoftmaxCrossEntropyLoss",
        [half([60000, -60000]), np.int64([1]), half(1, 0.25)],
        {"reduction": "sum"},
        lambda scores, labels, weights: np.float64(30000),
    ),
    (
        "ScatterElements",
        [half(0.001), np.int64([0, 0]), half(300, 300)],
        {"reduction": "mul"},
        lambda x, at, new: x * new.prod(),
    ),
    (
        "Attention",
        [QUERY, QUERY[:, :, :1].repeat(3, 2), QUERY],
        {},
        lambda q, k, v: softmax(q @ k.mT / 2) @ v,
    ),
    ("SwiGLU", [half(-20, 3), half(60000, 7)], {}, lambda a, b: a / (1 + np.exp(-a)) * b),
    ("RNN", [half([[2048, 1]], [[2048, 0]]), half([[33, 1]]), half([[-65504]])], {"hidden_size": 1}, rnn),
    (
        "STFT",
        [half([[60000], [-60000]]), np.int64(2), half(2, 2)],
        {"onesided": 0},
        lambda x, step, window: np.float64([[[[0, 0], [240000, 0]]]]),
    ),
    ("Range", [half(-60000)[0], half(60000)[0], half(40000)[0]], {}, np.arange),
    ("ai.graphcore.ScaledAdd", [BIG, BIG], {"scale0": 2.0, "scale1": -1.5}, lambda a, b: 2 * a - 1.5 * b),
]
KNOWN = {"CumProd": [1], "CumSum": [1], "STFT": [1], "Range": [0, 1, 2]}


@pytest.mark.parametrize("is_folded", [False, True])
@pytest.mark.parametrize(("op_type", "inputs", "attributes", "oracle"), CASES, ids=[row[0] for row in CASES])
def test_only_the_result_is_rounded(op_type, inputs, attributes, oracle, is_folded):
    known = range(len(inputs)) if is_folded else KNOWN.get(op_type, ())
    proto, feeds = single(op_type, 1 if "." in op_type else 29, inputs, constants=known, **attributes)
    found = run(proto, feeds, weights=[])[-1]
    exact = oracle(*(x.astype(np.float64) for x in inputs))
    with np.errstate(over="ignore"):
        expected = exact.astype(found.dtype)
    assert found.dtype == inputs[op_type == "RMSNormalization"].dtype
    assert np.isfinite(expected).any()
    is_half = found.dtype == np.float16
    np.testing.assert_allclose(
        found, expected, rtol=2e-4 if is_half else 1e-5, atol=1e-7 * is_half, strict=True
    )


def test_a_plain_float16_product_stays_float16():
    model = popxl.from_onnx(single("Gemm", 13, [ROW, COLUMN])[0])
    assert [op.outputs[0].dtype for op in model.graph.ops] == [popxl.float16]


def test_the_default_bounds_of_an_old_clip_suit_float16(recwarn):
    proto, feeds = single("Clip", 6, [LINE], min=0.0, max=float(np.finfo(np.float32).max))
    np.testing.assert_array_equal(run(proto, feeds)[0], np.maximum(LINE, 0))
    assert not recwarn.list


def test_a_fused_norm_has_no_float16_steps():
    proto = parse(
        """g (float16[1, 4] x) => (float16[1, 4] y) {
            s = Mul(x, x)  m = ReduceMean<axes = [-1]>(s)  e = Add(m, eps)  r = Sqrt(e)  n = Div(x, r)  y = Mul(n, w)
        }""",
        eps=np.float16(1e-3),
        w=np.ones(4, np.float16),
    )
    x = WIDE.T.astype(np.float64)
    np.testing.assert_allclose(run(proto, {"x": x})[0], x / np.sqrt((x * x).mean()), rtol=1e-3)
