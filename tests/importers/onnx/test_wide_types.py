"""int64, uint64 and double are computed as the file says."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import popxl
from popxl import ops
from popxl.errors import CoreError, ModelImportError
from tests.building import kinds, store
from tests.importers.onnx.running import normal, parse, run, run_imported, run_main, run_onnxruntime, single

LONG = np.int64([2**40 + 7, -(2**53) - 1, 50000])
THIRD = np.float64([1 / 3, 1e200, 1 + 2**-40])

# Each starts from `p`, positions that are held in 32 bits, or from the int64 input `x`.
INTEGER_NODES = [
    "m = Mul(p, big)  y = Mod(m, prime)",
    "m = Mul(p, prime)  y = Mul(m, prime)",
    "y = Mod(x, prime)",
    "y = Div(x, prime)",
    "y = Max(p, big)",
    "y = Min(x, big)",
    "y = Clip(x, prime, big)",
    "y = Clip(p, , big)",
    "y = Concat<axis = 0>(p, x)",
    "c = Less(p, big)  y = Where(c, p, x)",
    "c = Equal(p, wraps_to_one)  y = Cast<to = 7>(c)",
    "y = Gather(x, p)",
    "g = Gather(p, p)  s = Add(g, top)  y = Add(s, top)",
    "s = Add(p, top)  y = CumSum(s, zero)",
    "y = Pad(p, pads, big)",
    "y = ScatterElements(p, p, x)",
    "s = Add(p, prime)  y = Pow(s, three)",
    "f = Cast<to = 11>(x)  y = Cast<to = 7>(f)",
    "n = Neg(p)  u = Cast<to = 13>(n)  y = Cast<to = 11>(u)",
    "i = Cast<to = 6>(p)  j = Identity(i)  y = Add(j, i)",
    "y = CastLike(big, p)",
    "s = SequenceConstruct(p, x)  y = ConcatFromSequence<axis = 0>(s)",
    "y = local.Scaled(p, big)",
    """c = ReduceMax<keepdims = 0>(p)  is_low = Less(c, big)
    y = If(is_low) <then_branch = t () => (int64[3] a) { a = Identity(p) },
                    else_branch = e () => (int64[3] b) { b = Identity(x) }>""",
    *(
        f"""y = Loop({trips}, , p) <body = b (int64 i, bool c, int64[3] h) => (bool d, int64[3] n)
        {{ d = Identity(c)  s = Mul(i, top)  n = Add(h, s) }}>"""
        for trips in ("three", "many")
    ),
]


@pytest.mark.parametrize("nodes", INTEGER_NODES)
def test_integers_agree_with_onnxruntime(nodes):
    proto = parse(
        f"g (int64[3] x, float[3, 3] scores) => (y) {{ p = ArgMax<keepdims = 0>(scores) {nodes} }}",
        functions='<domain: "local", opset_import: ["": 17]> Scaled (a, b) => (c) { c = Mul(a, b) }',
        **{"big": 2**40 + 1, "prime": 100003, "top": 2**31 - 1, "wraps_to_one": 2**32 + 1},
        **{"zero": 0, "three": 3, "many": 300, "pads": [1, 1]},
    )
    feeds = {"x": LONG, "scores": np.eye(3, dtype=np.float32)[::-1].copy()}
    (expected,) = run_onnxruntime(proto, feeds)
    assert run(proto, feeds)[0].tolist() == expected.tolist()
    assert_array_equal(run(proto, feeds, downcast=False)[0], expected, strict=True)


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes", "expected"),
    [
        ("Add", [np.uint64([2**63]), np.uint64([5])], {}, [2**63 + 5]),
        ("BitShift", [np.uint64([1]), np.uint64([40])], {"direction": "LEFT"}, [2**40]),
        ("Pow", [np.int32([4097]), np.float32([2])], {}, [4097**2]),
        ("Pow", [np.int64([3]), np.int64([39])], {}, [3**39]),
        ("Gemm", [np.int64([[2**40 + 2]]), np.int64([[1]])], {"alpha": 0.5}, [[2**39 + 1]]),
        ("Gemm", [np.int64([[2**60 + 1]]), np.int64([[1]])], {"alpha": 2.0}, [[2**61 + 2]]),
        ("ReduceL2", [np.int32([2**24 + 1])], {}, [2**24 + 1]),
        ("Mul", [THIRD, THIRD[:1]], {}, THIRD * (1 / 3)),
        ("Cast", [THIRD[:1]], {"to": 11}, THIRD[:1]),
        ("Cast", [np.int32([2**24 + 1])], {"to": 11}, [2**24 + 1]),
        ("BitCast", [np.float64([1])], {"to": 7}, [0x3FF << 52]),
    ],
)
@pytest.mark.parametrize("known", ["none", "last", "all"])
def test_inputs_weights_and_constants_keep_their_values(op_type, inputs, attributes, expected, known):
    positions = range({"none": len(inputs), "last": len(inputs) - 1, "all": 0}[known], len(inputs))
    (found,) = run(*single(op_type, 29, inputs, constants=positions, **attributes))
    assert_array_equal(found, np.array(expected, found.dtype if found.dtype.kind != "f" else np.float64))


def hashing():
    text = "g (int64[2] i, double[3] x) => (int64[2] h, double[3] y) { h = Mul(i, prime)  y = Add(x, w) }"
    return parse(text, prime=1000003, w=THIRD)


def test_a_call_takes_32_bit_tensors():
    model = popxl.from_onnx(hashing())
    hashed, y = run_main(model.ir, model, [np.int32([50000, -2]), np.float32([1, 2, 0])])
    assert hashed.tolist() == [50000 * 1000003, -2000006]
    assert_array_equal(y, THIRD + np.float64([1, 2, 0]), strict=True)


def test_a_plain_call_takes_32_bit_integers():
    proto = parse("g (int64[2] i) => (int64[2] h) { h = Mul(i, w) }", w=[1000003, 3])
    graph, weights = popxl.from_onnx(proto, weights=["w"])

    def build(ids):
        return ops.call(graph, ids, popxl.variable(weights["w"]))

    assert run_main(graph.ir, build, [np.int32([50000, -2])])[0].tolist() == [50000 * 1000003, -6]


def test_a_copy_never_stands_in_for_a_reference(ir):
    def count(t: popxl.TensorByRef):
        t += 1

    with pytest.raises(CoreError, match="neither broadcast nor cast"):
        ops.call(ir.create_graph(count, popxl.TensorSpec((), popxl.int64)), popxl.variable(0))


def test_downcast_narrows_inputs_and_doubles_but_no_integer_wraps():
    model = popxl.from_onnx(hashing(), downcast=True)
    assert [t.dtype for t in model.graph.inputs] == [popxl.int32, popxl.float32, popxl.float32]
    assert run_imported(model, {"i": [50000, 1], "x": [0, 0, 0]})[0].tolist() == [50000 * 1000003, 1000003]
    model = popxl.from_onnx(hashing(), downcast=True)
    with pytest.raises(CoreError, match=str(2**32)):
        run_main(model.ir, model, [np.int64([2**32, 0]), np.zeros(3)])
    with pytest.raises(ModelImportError, match="does not fit int32"):
        popxl.from_onnx(parse("g () => (y) { y = Neg(w) }", w=[2**63 - 1]), weights=["w"], downcast=True)


def test_positions_stay_32_bit_until_arithmetic_needs_more(ir, tmp_path):
    proto = parse(
        """g (int64[4] ids) => (int64[2] best, bool[2] is_first) {
            e = Gather(table, ids)  v, at = TopK(e, one)  flat = Flatten<axis = 0>(at)  row = Squeeze(flat)
            best, order = TopK(row, two)  is_first = Equal(best, zero)
        }""",
        table=normal(5, 3),
        one=[1],
        two=[2],
        zero=0,
    )
    model = popxl.from_onnx(proto)
    assert "cast" not in kinds(model.graph)
    best, _ = model(ops.host_load(popxl.h2d_stream((4,), popxl.int32)))
    assert best.dtype is popxl.int32
    store(best)
    assert (popxl.export_poplar(ir, tmp_path) / "CMakeLists.txt").exists()


@pytest.mark.parametrize(
    ("constants", "message"),
    [
        ({"i": [1.5, 2]}, "is int64, which cannot hold 1.5"),
        ({"i": [2**63, 2**63]}, "which cannot hold 9223372036854775808"),
        ({"i": [1, 2, 3]}, r"has the shape \(3,\), but the model declares \[2\]"),
        ({"w": 1.0}, r"has the shape \(\), but the model declares \[3\]"),
    ],
)
def test_constants_must_suit_the_model(constants, message):
    with pytest.raises(ModelImportError, match=message):
        popxl.from_onnx(hashing(), constants=constants)
