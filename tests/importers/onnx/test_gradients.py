"""The gradients of imported graphs, against PyTorch or central differences of the same graphs in float64."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import popxl
from popxl import ops
from tests.building import kinds
from tests.importers.onnx.running import normal, parse, run_main, single

CASES = {
    "convnet": (
        (2, 2, 6, 6),
        """c = Conv<pads = [1, 1, 1, 1]>(x, w, b)  n = BatchNormalization(c, scale, b, mean, var)  r = PRelu(n, slope)
        p = MaxPool<kernel_shape = [3, 3], strides = [2, 2], ceil_mode = 1>(r)  l = LRN<size = 2, alpha = 0.5>(p)
        t = ConvTranspose<strides = [2, 2]>(l, w)
        a = AveragePool<kernel_shape = [2, 2], pads = [1, 0, 0, 1], count_include_pad = 1>(t)
        u = Resize<mode = "cubic">(a, , scales)  y = GlobalAveragePool(u)""",
        {"w": (3, 2, 3, 3), "b": (3,), "scale": (3,), "slope": (3, 1, 1)},
        {"mean": np.zeros(3), "var": np.ones(3), "scales": np.float32([1, 1, 1.5, 0.5])},
    ),
    "transformer": (
        (1, 3, 4),
        """e = Gather(table, ids)  s = Add(x, e)  n = LayerNormalization(s, scale, b)  q = MatMul(n, w)
        a = Attention<q_num_heads = 2, kv_num_heads = 2, is_causal = 1>(q, n, n)  g = Gelu(a)
        r = RMSNormalization(g, scale)
        t = Transpose<perm = [0, 2, 1]>(r)  y = SoftmaxCrossEntropyLoss<ignore_index = -100>(t, labels, b)""",
        {"table": (5, 4), "scale": (4,), "b": (4,), "w": (4, 4)},
        {"ids": [[0, -1, 0]], "labels": [[1, -100, 3]]},
    ),
    "recurrent": (
        (3, 2, 2),
        """o, h = LSTM<hidden_size = 2, direction = "bidirectional">(x, w, r, b, lengths)
        s = ReduceSum<keepdims = 0>(o, axes)
        y = GRU<hidden_size = 2>(s, w2, r2)""",
        {"w": (2, 8, 2), "r": (2, 8, 2), "b": (2, 16), "w2": (1, 6, 2), "r2": (1, 6, 2)},
        {"lengths": np.int32([2, 3]), "axes": [1]},
    ),
    "control flow": (
        (2, 3),
        """top = ReduceMax<keepdims = 0>(x)  is_high = Greater(top, zero)
        z = If(is_high) <then_branch = t () => (double[2, 3] a) { a = MatMul(x, w) }, else_branch = e ()
        => (double[2, 3] b) { b = Neg(x) }>
        y = Loop(three, , z) <body = b (int64 i, bool c, double[2, 3] h) => (bool c, double[2, 3] n)
        { m = MatMul(h, w) n = Atan(m) }>""",
        {"w": (3, 3)},
        {"zero": 0.0, "three": 3},
    ),
    "indexing": (
        (1, 2, 3, 3),
        """g = GridSample<padding_mode = "reflection">(x, grid)  s = ScatterND<reduction = "mul">(g, at, new)
        c = CumProd(s, last)
        p = Pad<mode = "reflect">(c, pads)  l = LogCumSumExp<axis = 3>(p)  y = LogSoftmax<axis = 1>(l)""",
        {"grid": (1, 2, 3, 2), "new": (2, 3)},
        {"at": [[0, 1, -1], [0, 1, 1]], "last": 3, "pads": [0, 0, 1, 0, 0, 0, 0, 2]},
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_gradients_match_finite_differences(name):
    shape, nodes, weights, constants = CASES[name]
    arrays = {key: normal(*size, seed=len(key)).astype(np.float64) for key, size in weights.items()}
    proto = parse(f"g (double{list(shape)} x) => (double[?] y) {{ {nodes} }}", 29, **arrays, **constants)
    model = popxl.from_onnx(proto, weights=weights, downcast=False)
    point = [normal(*shape).astype(np.float64), *model.weights.values()]
    directions = [normal(*x.shape, seed=9).astype(np.float64) for x in point]
    upstream = normal(1, *model.graph.outputs[0].shape, seed=7)[0].astype(np.float64)
    info = popxl.transforms.autodiff(model.graph)

    def build(*inputs):
        site = ops.call_with_info(model.graph, *inputs)
        gradients = ops.call(info.graph, [upstream], inputs_dict=info.inputs_dict(site))
        slopes = []
        for index, direction in enumerate(directions):
            moved = [
                [t + direction * step if i == index else t for i, t in enumerate(inputs)]
                for step in (1e-6, -1e-6)
            ]
            ahead, behind = (ops.call(model.graph, *each)[0] for each in moved)
            slopes.append(ops.sum((ahead - behind) * upstream) / 2e-6)
        return [
            *slopes,
            *(ops.sum(g * direction) for g, direction in zip(gradients, directions, strict=True)),
        ]

    expected, found = np.reshape(run_main(model.ir, build, point), (2, -1))
    assert np.abs(expected).min() > 1e-5
    np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-8)


def test_running_statistics_are_not_trainable_and_a_narrow_cast_passes_gradients():
    proto = parse(
        """g (int64[2] ids) => (float y) {
            e = Gather(table, ids)  n = BatchNormalization(e, scale, bias, mean, var)  d = ai.graphcore.Detach(n)
            h = Cast<to = 16>(n)  wide = Cast<to = 1>(h)  s = Add(wide, d)  y = ReduceSum<keepdims = 0>(s)
        }""",
        table=normal(3, 2),
        scale=np.float32([2, 3]),
        bias=normal(2),
        mean=normal(2),
        var=np.ones(2, np.float32),
    )
    model = popxl.from_onnx(proto)
    info = popxl.transforms.autodiff(model.graph, grads_required=list(model.trainable().values()))
    assert list(model.trainable()) == ["table", "scale", "bias"]

    def build():
        return ops.call(info.graph, 1.0, inputs_dict=info.inputs_dict(model.call_with_info([2, 2])))

    gradients = dict(zip([t.name for t in info.outputs], run_main(model.ir, build, []), strict=True))
    np.testing.assert_allclose(gradients["table"], [[0, 0], [0, 0], [4, 6]], rtol=1e-4)
    np.testing.assert_allclose(gradients["bias"], [2, 2])


def imported_gradients(proto, feeds):
    """The gradients of the sum of the first output, for the float inputs and then the weights."""
    model = popxl.from_onnx(proto, feeds)
    wanted = [t for t in model.graph.inputs if t.dtype.is_floating_point]
    y = model.graph.outputs[0]
    info = popxl.transforms.autodiff(model.graph, [y], wanted)

    def build(*inputs):
        site = model.call_with_info(*inputs)
        return ops.call(info.graph, np.ones(y.shape), inputs_dict=info.inputs_dict(site))

    return run_main(model.ir, build, [np.asarray(feeds[name]) for name in model.inputs]), model


def check_against_pytorch(proto, feeds, function):
    found, model = imported_gradients(proto, feeds)
    arrays = [*(feeds[name] for name in model.inputs), *model.weights.values()]
    leaves = [torch.tensor(x, requires_grad=x.dtype.kind == "f") for x in arrays]
    expected = torch.autograd.grad(function(*leaves).sum(), [t for t in leaves if t.requires_grad])
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=2e-4, atol=2e-5)
    return model


FLAT, ZEROS, X = np.ones((1, 1, 3, 4), np.float32), np.zeros((1, 1, 2, 2), np.float32), normal(4, 3)
QUERY, MASK = normal(1, 1, 2, 4), np.array([[True, False], [False, False]])


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes", "function"),
    [
        ("Max", [FLAT, FLAT], {}, torch.maximum),
        ("Min", [FLAT, FLAT], {}, torch.minimum),
        ("ReduceMax", [FLAT], {}, torch.amax),
        ("ReduceMin", [FLAT], {}, torch.amin),
        ("GlobalMaxPool", [FLAT], {}, torch.amax),
        ("MaxPool", [FLAT], {"kernel_shape": [2, 2], "pads": [1] * 4}, lambda x: F.max_pool2d(x, 2, 1, 1)),
        ("Clip", [FLAT, np.float32(1), np.float32(1)], {}, lambda x, low, high: x + 0 * (low + high)),
        ("GlobalLpPool", [ZEROS], {}, torch.linalg.vector_norm),
        ("LpPool", [ZEROS], {"kernel_shape": [2, 2]}, torch.linalg.vector_norm),
        ("Mod", [7 * X, np.abs(normal(3))], {"fmod": 1}, torch.fmod),
        ("ai.graphcore.Fmod", [7 * X, np.abs(normal(3))], {}, torch.fmod),
        ("ai.graphcore.Remainder", [7 * X, np.abs(normal(3))], {}, torch.remainder),
        (
            "BatchNormalization",
            [X, X[0], X[1], X[2], np.abs(X[3])],
            {},
            lambda x, scale, bias, mean, var: (x - mean) / (var + 1e-5).sqrt() * scale + bias,
        ),
        ("Attention", [QUERY, QUERY, QUERY, MASK], {}, F.scaled_dot_product_attention),
    ],
)
def test_ties_zeros_and_masked_rows(op_type, inputs, attributes, function):
    check_against_pytorch(*single(op_type, 1 if "." in op_type else 23, inputs, **attributes), function)


SCAN = """g (float[3] start, float[N, 3] xs) => (float[N, 3] ys) {
    last, ys = Scan(start, xs) <num_scan_inputs = 1, body = b (float[3] h, float[3] x) => (float[3] n, float[3] y) {
        m = MatMul(h, w)  s = Add(m, x)  top = ReduceSum<keepdims = 0>(x)  is_high = Greater(top, zero)
        n = If(is_high) <then_branch = t () => (float[3] a) { a = Tanh(s) },
                         else_branch = e () => (float[3] b) { b = Sin(s) }>
        y = Mul(n, x)
    }>
}"""


@pytest.mark.parametrize("length", [3, 300])
def test_a_scan_with_a_branch(length):
    def scan(hidden, xs, w):
        ys = []
        for x in xs:
            hidden = (torch.tanh if x.sum() > 0 else torch.sin)(hidden @ w + x)
            ys.append(hidden * x)
        return torch.stack(ys)

    proto = parse(SCAN, w=normal(3, 3) / 3, zero=np.float32(0))
    model = check_against_pytorch(proto, {"start": normal(3), "xs": normal(length, 3)}, scan)
    assert ("repeat" in kinds(model.graph)) == (length == 300)


@pytest.mark.parametrize("most", [2, 6, 400])
def test_the_trips_after_an_exit_add_nothing(most):
    """One more trip would take the root of a negative number."""

    def loop(x, step):
        for _ in range(most):
            x = x.sqrt() - step[0]
            if x < 0:
                break
        return x

    proto = parse(
        """g (float x) => (float y) {
            y = Loop(most, yes, x) <body = b (int64 i, bool c, float h) => (bool on, float n) {
                r = Sqrt(h)  s = Squeeze(step)  n = Sub(r, s)  on = GreaterOrEqual(n, zero)
            }>
        }""",
        most=most,
        yes=True,
        step=np.float32([1]),
        zero=np.float32(0),
    )
    check_against_pytorch(proto, {"x": np.float32(50)}, loop)


def test_padding_reaches_no_gradient_of_a_long_recurrence():
    def rnn(x, lengths, w, r):
        hidden, total = torch.zeros(1, 2), 0
        for step in x[:290]:
            hidden = torch.tanh(step @ w[0].T + hidden @ r[0].T)
            total = total + hidden
        return total

    x = normal(300, 1, 2)
    x[290:] = np.nan
    inputs = [x, normal(1, 2, 2), normal(1, 2, 2) / 3, None, np.int32([290])]
    check_against_pytorch(*single("RNN", 14, inputs, constants=[1, 2], hidden_size=2), rnn)
