import collections
import cProfile
import io
import pstats
import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx import helper

import popxl
from popxl import ops
from tests.building import kinds, store
from tests.importers.onnx.running import (
    check_against_onnxruntime,
    normal,
    parse,
    run,
    run_imported,
    run_main,
    run_onnxruntime,
)

X, W, B = normal(3, 4), normal(4, 5), normal(5)


def dense():
    return parse(
        'dense (float["batch", 4] x) => (float["batch", 5] y) { h = MatMul(x, w) s = Add(h, b) y = Mul(s, two) }',
        w=W,
        b=B,
        two=np.float32(2),
        unused=normal(7),
    )


def test_it_unpacks_as_a_graph_of_inputs_then_weights(ir):
    graph, weights = popxl.from_onnx(dense(), {"x": (3, 4)})
    assert graph.ir is ir
    assert [t.name for t in graph.inputs] == ["x", "w", "b"]
    assert list(weights) == ["w", "b"]
    (y,) = run_main(ir, lambda x: ops.call(graph, x, *map(popxl.variable, weights.values())), [X])
    np.testing.assert_allclose(y, (X @ W + B) * 2, rtol=1e-5)


def test_calls_share_the_variables_and_can_replace_some():
    model = popxl.from_onnx(dense(), {"batch": 3})

    def calls(x):
        return *model({"x": x}), *model(X, weights={"b": popxl.constant(np.zeros(5))})

    plain, unbiased = run_main(model.ir, calls, [X])
    assert [v.name for v in model.ir.main_graph.variables] == ["b", "w"]
    np.testing.assert_allclose(plain, (X @ W + B) * 2, rtol=1e-5)
    np.testing.assert_allclose(unbiased, X @ W * 2, rtol=1e-5)
    with model.ir.main_graph:
        with pytest.raises(ValueError, match=r"1 inputs \['x'\], but was given 2"):
            model(X, X)
        with pytest.raises(ValueError, match="no weights named"):
            model(X, weights={"c": X})


def test_every_kind_of_source_gives_the_same_model(tmp_path):
    proto, path = dense(), tmp_path / "a model.bin"
    data = proto.SerializeToString()
    path.write_bytes(data)
    with path.open("rb") as file:
        for source in (proto, data, path, str(path), file, io.BytesIO(data)):
            np.testing.assert_array_equal(popxl.from_onnx(source, {"x": X}).weights["w"], W)
    assert proto.SerializeToString() == data


def test_outputs_weights_and_constants_can_be_chosen():
    model = popxl.from_onnx(
        dense(), {"x": X}, outputs=["h", "y"], weights=["two"], constants={"b": np.ones(5)}
    )
    assert (list(model.weights), model.output_names) == (["two"], ("h", "y"))
    h, y = run_imported(model, {"x": X})
    np.testing.assert_allclose(h, X @ W, rtol=1e-5)
    np.testing.assert_allclose(y, (X @ W + 1) * 2, rtol=1e-5)


def test_shape_arithmetic_leaves_no_ops():
    proto = parse(
        """g (float[N, 6, M] x) => (float[?, ?] y) {
            shape = Shape(x)  first = Gather(shape, zero)  rest = Slice(shape, one, last)
            size = ReduceProd(rest)  real = Cast<to = 1>(size)  root = Sqrt(real)  scaled = Mul(root, factor)
            floored = Floor(scaled)  whole = Cast<to = 7>(floored)  halved = Div(whole, minus)  wide = Neg(halved)
            rows = Unsqueeze(first, axes)  wanted = Concat<axis = 0>(rows, wide)  y = Reshape(x, wanted)
        }""",
        zero=0,
        one=[1],
        last=[2**63 - 1],
        factor=np.float32([12.2]),
        minus=[-2],
        axes=[0],
    )
    model = check_against_onnxruntime(proto, {"x": normal(2, 6, 6)})
    assert (kinds(model.graph), model.weights) == (["reshape"], {})


@pytest.mark.parametrize("downcast", [True, False, None])
def test_int64_indices(downcast):
    proto = parse(
        "g (int64[3] i) => (float[3, 5] y, int64[3] j) { y = Gather(w, i) j = Min(i, most) }",
        w=W,
        most=2**63 - 1,
    )
    feeds = {"i": np.array([3, -1, 0])}
    model = check_against_onnxruntime(proto, feeds, downcast=downcast)
    assert model.inputs["i"].dtype is (popxl.int32 if downcast else popxl.int64)
    again = popxl.from_onnx(proto, downcast=downcast)
    np.testing.assert_array_equal(run_main(again.ir, again, [feeds["i"]])[0], W[[3, -1, 0]])


def test_unsorted_nodes_and_outputs_that_no_node_makes():
    proto = parse(
        "g (float[3, 4] x) => (float[3, 4] y, float[3, 4] x, float[5] b) { y = Neg(h) h = Relu(x) }", b=B
    )
    for found, expected in zip(run(proto, {"x": X}), [-np.maximum(X, 0), X, B], strict=True):
        np.testing.assert_array_equal(found, expected)


def test_sparse_and_bfloat16_weights():
    proto = parse(
        "g (float[2, 2] x) => (float[2, 2] y) { wide = Cast<to = 1>(w) h = Add(x, wide) y = Add(h, s) }"
    )
    proto.graph.initializer.append(helper.make_tensor("w", onnx.TensorProto.BFLOAT16, [2], [1.5, -2]))
    values = onnx.numpy_helper.from_array(np.float32([7]), "s")
    at = onnx.numpy_helper.from_array(np.array([[1, 0]]))
    proto.graph.sparse_initializer.append(helper.make_sparse_tensor(values, at, [2, 2]))
    np.testing.assert_array_equal(run(proto, {"x": np.zeros((2, 2))})[0], [[1.5, -2], [8.5, -2]])


def test_a_models_own_functions():
    functions = """
        <domain: "local", opset_import: ["": 17]>
        Leak <slope: float = 0.5> (x, shape) => (y) { t = LeakyRelu<alpha: float = @slope>(x)  y = Reshape(t, shape) }
        <domain: "local", opset_import: ["": 17, "local": 1]>
        Twice <amount> (x, shape) => (y) { t = local.Leak<slope: float = @amount>(x, shape)  y = local.Leak(t, shape) }
    """
    text = (
        "g (float[3, 4] x) => (float[12] y) { t = Cast<to = 7>(size)  y = local.Twice<amount = 0.25>(x, t) }"
    )
    (y,) = run(parse(text, functions=functions, size=np.float32([12])), {"x": X})
    np.testing.assert_array_equal(y, np.where(X > 0, X, X / 8).ravel())


def test_random_nodes_draw_from_a_seed_input():
    proto = parse(
        """g (float[4000] x) => (float[?] a, float[?] b, bool[?] mask, float[?] n, float[?] u,
        float[?] heads, int32[?, ?] picks) {
            a = Dropout(x, ratio, yes)  b, mask = Dropout(x, ratio, yes)
            n = RandomNormalLike<mean = 3.0, scale = 2.0>(x)  u = RandomUniform<shape = [4000], low = 1.0, high = 3.0>()
            p = Mul(x, ratio)  heads = Bernoulli(p)  picks = Multinomial<sample_size = 4000>(logits)
        }""",
        ratio=np.float32(0.25),
        yes=True,
        logits=np.log(np.float32([[1, 3, 6]])),
    )
    model = popxl.from_onnx(proto)
    assert [t.name for t in model.graph.inputs] == ["x", "random_seed", "logits"]
    a, b, mask, n, u, heads, picks = run_imported(model, {"x": np.ones(4000), "random_seed": [1, 2]})
    np.testing.assert_allclose(b, mask / 0.75)
    assert 0.3 < np.mean((a > 0) != mask) < 0.45  # two independent masks differ in 3/8 of the places
    found = [np.mean(a > 0), a.max(), mask.mean(), n.mean() / 3, n.std() / 2, u.min(), u.max(), heads.mean()]
    np.testing.assert_allclose(found, [0.75, 4 / 3, 0.75, 1, 1, 1, 3, 0.25], atol=0.04)
    np.testing.assert_allclose(np.bincount(picks[0]) / 4000, [0.1, 0.3, 0.6], atol=0.03)


def chain(layers):
    """Each layer also reads the first tensor, and has shape arithmetic and a pattern to fuse."""
    body = "".join(
        f"s{i} = Shape(x) r{i} = Reshape(h{i}, s{i}) m{i} = MatMul(r{i}, w{i}) g{i} = Sigmoid(m{i}) "
        f"a{i} = Mul(m{i}, g{i}) h{i + 1} = Add(a{i}, h0) "
        for i in range(layers)
    )
    weights = {f"w{i}": normal(4, 4, seed=i) / 4 for i in range(layers)}
    return parse(f"g (float[3, 4] x) => (float[3, 4] h{layers}) {{ h0 = Relu(x) {body} }}", **weights)


def test_it_can_be_sharded_and_estimated():
    proto = chain(4)
    model = popxl.from_onnx(proto)
    popxl.transforms.auto_shard(model.graph, 2)
    assert {op.ipu for op in model.graph.ops if op.kind == "matmul"} == {0, 1}
    with model.ir.main_graph:
        (y,) = model(X)
        with popxl.ipu(y.ipu):
            sink = store(y)
    assert popxl.estimate(model.ir).fits
    with popxl.Session(model.ir, "ipu_model") as session:
        np.testing.assert_allclose(session.run()[sink], run_onnxruntime(proto, {"x": X})[0], atol=1e-5)


def test_the_work_is_linear_in_the_node_count():
    def calls(layers):
        proto, profile = chain(layers), cProfile.Profile()
        model = profile.runcall(popxl.from_onnx, proto)
        assert collections.Counter(kinds(model.graph))["swish"] == layers
        return pstats.Stats(profile).total_calls

    calls(1)
    assert calls(400) < 4.1 * calls(100)


def test_popxl_does_not_load_onnx_and_says_when_it_is_missing():
    program = """
import sys, popxl
assert "onnx" not in sys.modules
sys.modules["onnx"] = None
popxl.from_onnx("model.onnx")
"""
    finished = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "ModuleNotFoundError: importing ONNX models needs the onnx package" in finished.stderr


def test_random_nodes_change_with_the_seed():
    text = """g (float[4000] x) => (float[?] n, float[?] u) {
        n = RandomNormal<shape = [4000], mean = 2.0>()  u = RandomUniformLike<high = 4.0>(x)
    }"""
    first, again, other = (
        run_imported(popxl.from_onnx(parse(text)), {"x": np.ones(4000), "random_seed": [0, seed]})
        for seed in (1, 1, 2)
    )
    np.testing.assert_array_equal(first, again)
    assert np.mean(np.equal(first, other)) < 0.01
    np.testing.assert_allclose([np.mean(first, 1), np.std(first, 1)], [[2, 2], [1, 4 / 12**0.5]], atol=0.06)


def test_names_that_are_not_utf8():
    proto = parse("QQ (float[3, 4] x) => (float[3, 4] y) { ZZ = Relu(x)  y = Neg(ZZ) }")
    data = proto.SerializeToString().replace(b"QQ", b"\xe9q").replace(b"ZZ", b"\xe9z")
    np.testing.assert_array_equal(run(data, {"x": X})[0], -np.maximum(X, 0))
