"""The operators of `com.microsoft` and `ai.onnx.ml`, against onnxruntime."""

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

import popxl
from popxl.errors import BadValueError
from popxl.importers.onnx import UnsupportedModelError
from tests.importers.onnx.running import run, run_onnxruntime, single

RNG = np.random.default_rng(0)
F, I32, I64, U8 = np.float32, np.int32, np.int64, np.uint8


def normal(*shape):
    return RNG.standard_normal(shape).astype(F)


def positive(*shape):
    return RNG.uniform(0.01, 0.05, shape).astype(F)


def codes(*shape, dtype=U8):
    """Signed ones keep to 7 bits, since some CPUs saturate the sums of wider products."""
    low, high = {U8: (0, 256), np.int8: (-64, 64), ml_dtypes.int4: (-8, 8), ml_dtypes.uint4: (0, 16)}[dtype]
    return RNG.integers(low, high, shape).astype(dtype)


def coded(*shape, dtype=U8):
    return [codes(*shape, dtype=dtype), F(RNG.uniform(0.01, 0.03)), dtype(120 if dtype is U8 else -3)]


def case(name, inputs, outputs=1, constants=(), **attributes):
    return pytest.param(name, inputs, outputs, constants, attributes, id=name)


def model_of(name, inputs, outputs=1, constants=(), attributes=()):
    domain = (
        "ai.onnx.ml." if name in CLASSICAL_NAMES else "" if name.startswith("Simpl") else "com.microsoft."
    )
    opset = 4 if name == "LabelEncoder" else 1
    proto, feeds = single(domain + name, opset, inputs, outputs, constants)
    proto.graph.node[0].attribute.extend(helper.make_attribute(*each) for each in dict(attributes).items())
    if name == "MultiHeadAttention" and outputs == 4:  # onnxruntime cannot infer it
        proto.graph.output[3].type.tensor_type.elem_type = TensorProto.FLOAT
    del proto.opset_import[: not domain]
    proto.opset_import.append(helper.make_opsetid("", 21))
    if name.startswith("Skip") and outputs == 4:  # onnxruntime's CPU kernel leaves the statistics out
        proto.graph.node[0].output[1:3] = ["", ""]
        del proto.graph.output[1:3]
    return proto, feeds


def n_bits(bits, K, zero=None, groups=False, bias=None, dtype=F):
    blocks = -(-K // 16)
    zeros = {None: None, "packed": codes(3, -(-blocks * bits // 8)), "float": normal(3, blocks) + 2}[zero]
    order = RNG.integers(0, blocks, K).astype(I32) if groups else None
    inputs = [normal(2, 2, K).astype(dtype), codes(3, blocks, 2 * bits), positive(3, blocks).astype(dtype)]
    return case("MatMulNBits", [*inputs, zeros, order, bias], 1, [1, 2], K=K, N=3, bits=bits, block_size=16)


def grouped(length, kept, ends, total, packed=False, extra=(), outputs=3, constants=(6,), **attributes):
    qkv = [normal(len(ends), length, 16 * heads) for heads in (4, 2, 2)]
    qkv = [np.concatenate(qkv, 2), None, None] if packed else qkv
    past = [None if kept is None else normal(len(ends), 2, kept, 16) for _ in "kv"]
    inputs = [*qkv, *past, I32(ends) - 1, I32(total), *extra]
    return case("GroupQueryAttention", inputs, outputs, constants, num_heads=4, kv_num_heads=2, **attributes)


X, ROW, IMAGE = normal(2, 3, 8), normal(8), normal(1, 2, 4, 4)
IDS, MASK = I32([[1, 4, 2], [0, 3, 3]]), I32([[1, 1, 1], [1, 1, 0]])
TABLES = [normal(5, 8), normal(4, 8), normal(2, 8), ROW, normal(8)]
QKV = [X, normal(8, 24), normal(24)]
ANGLES = [normal(9, 8), normal(9, 8)]
OUT = [F(0.031), U8(100)]
CODED_TABLES = [codes(*t.shape) for t in TABLES]

FUSED = [
    case("Gelu", [X]),
    case("BiasGelu", [X, ROW]),
    case("FastGelu", [X, ROW]),
    case("QuickGelu", [X]),
    case("SimplifiedLayerNormalization", [X, ROW], 2, epsilon=0.1),
    case("SimplifiedLayerNormalization", [X, normal(3, 8)], axis=1),
    case("SkipLayerNormalization", [X, normal(2, 3, 8), ROW, normal(8), normal(8)], 4, epsilon=0.1),
    case("SkipLayerNormalization", [X, normal(2, 3, 8), ROW], 1, [0, 1, 2]),
    case("SkipLayerNormalization", [X.astype("f2"), normal(3, 8).astype("f2"), ROW.astype("f2")]),
    case("SkipSimplifiedLayerNormalization", [X, normal(1, 3, 8), ROW, normal(8)], 4, epsilon=0.1),
    case("EmbedLayerNormalization", [IDS, IDS % 2, *TABLES, MASK], 3),
    case("EmbedLayerNormalization", [IDS, None, *TABLES[:2], None, *TABLES[3:], None, I32([[3, 0, 1]])], 2),
    case("FusedMatMul", [X, normal(2, 4, 8)], transB=1, alpha=0.5),
    case("FusedMatMul", [normal(4, 2, 3), normal(4, 2, 5)], transA=1, transBatchA=1, transBatchB=1),
    case("FusedGemm", [X[0], X[1], normal(3)], transB=1, activation="LeakyRelu", activation_alpha=0.3),
    case("FusedConv", [IMAGE, normal(2, 2, 3, 3), normal(2), IMAGE], pads=[1] * 4, activation="Relu"),
    case("FusedConv", [IMAGE, normal(2, 2, 3, 3)], activation="Clip", activation_params=[-1.0, 2.0]),
    case("FusedConv", [IMAGE, normal(2, 2, 1, 1)], activation="HardSigmoid", activation_params=[0.3, 0.4]),
]
ATTENTION = [
    case("Attention", [*QKV, I32([3, 0])], num_heads=2, mask_filter_value=-3.0),
    case("Attention", [*QKV, I32([3, 2, 1, 0]), None, normal(1, 2, 3, 3)], num_heads=2, scale=0.2),
    case("Attention", [*QKV, I32([[1] * 5, [0, 1, 1, 1, 1]]), normal(2, 2, 2, 2, 4)], 2, num_heads=2, unidirectional=1),
    case("Attention", [*QKV, I32(normal(2, 3, 3) > -1)], num_heads=2, qkv_hidden_sizes=[6, 6, 12]),
    case("MultiHeadAttention", [X, normal(2, 4, 8), normal(2, 4, 6), normal(22), I32([4, 2])], num_heads=2),
    case("MultiHeadAttention", [X, normal(2, 2, 5, 4), normal(2, 2, 5, 4), normal(24)], num_heads=2),
    case("MultiHeadAttention", [X, normal(2, 5, 8), normal(2, 5, 8)], num_heads=2, unidirectional=1),
    case(
        "MultiHeadAttention",
        [X, -X, X + 1, None, I32([[1] * 4, [0, 1, 1, 1]]), normal(2, 1, 3, 4), *normal(2, 2, 2, 1, 4)],
        4, num_heads=2, unidirectional=1,
    ),
    grouped(3, None, [3, 3], 3, packed=True, softcap=1.5, scale=0.4),
    grouped(3, 0, [3, 2], 3, extra=ANGLES, do_rotary=1),
    grouped(1, 4, [5, 3], 5, extra=ANGLES, constants=(), do_rotary=1, rotary_interleaved=1, local_window_size=2),
    grouped(2, 7, [5], 5, extra=[*ANGLES, I64([[7, 2]]), normal(1, 4, 2, 5)], do_rotary=1, softcap=2.0),
    grouped(4, 6, [4], 4, extra=[*ANGLES, I64([[2, 3, 4, 5]])], do_rotary=1, local_window_size=2, smooth_softmax=1),
    grouped(1, 6, [3, 4], 4, extra=[None] * 4 + [normal(4)]),
    grouped(3, None, [3, 2], 3, causal=0),
    case("RotaryEmbedding", [normal(2, 3, 32), I64([4]), *ANGLES]),
    case("RotaryEmbedding", [normal(2, 2, 3, 16), I64(IDS), *ANGLES], interleaved=1),
    case("RotaryEmbedding", [normal(2, 3, 40), I64(IDS), *ANGLES], num_heads=2, rotary_embedding_dim=16),
]  # fmt: skip
QUANTISED = [
    n_bits(2, 40, "packed"),
    n_bits(2, 32),
    n_bits(4, 37, "packed", bias=normal(3)),
    n_bits(4, 32, "float"),
    n_bits(4, 48, "float", groups=True),  # with groups, onnxruntime ignores packed zero points
    n_bits(4, 16, dtype=np.float16),
    n_bits(8, 20, "packed"),
    n_bits(8, 16),
    case("GatherBlockQuantized", [codes(5, 24), I64([[4, -2], [7, 0]]), positive(5, 3), codes(5, 2)], block_size=16),
    case("GatherBlockQuantized", [codes(5, 8), I32([1, 3]), positive(5, 2)], block_size=16, bits=2),
    case("GatherBlockQuantized", [codes(5, 20), I32([1, 3]), positive(5, 2)], block_size=16, bits=8),
    case(
        "GatherBlockQuantized",
        [codes(2, 20, dtype=ml_dtypes.int4), I32([17, 3]), positive(2, 2), codes(2, 2, dtype=ml_dtypes.int4)],
        1, [0, 3], block_size=16, gather_axis=1,
    ),
    case(
        "GatherBlockQuantized", [codes(20, 4, dtype=ml_dtypes.uint4), I32(2), positive(2, 4)],
        1, [0], block_size=16, gather_axis=1, quantize_axis=0,
    ),
    case("QuantizeLinear", [X, positive(3) / 100, np.int16([1, 2, 3])], axis=1),
    case("DequantizeLinear", coded(2, 3)),
    case("QLinearAdd", [*coded(2, 3), *coded(3), *OUT]),
    case("QLinearMul", [*coded(2, 3, dtype=np.int8), *coded(2, 1, dtype=np.int8), F(0.01), np.int8(5)]),
    case("QLinearSigmoid", [*coded(9), F(1 / 256), U8(0)]),
    case("QLinearLeakyRelu", [*coded(9), *OUT], alpha=0.2),
    case("QLinearSoftmax", [*coded(2, 3, 2), F(1 / 256), U8(0)], 1, [1, 2, 3, 4], opset=13, axis=1),
    case("QLinearSoftmax", [*coded(2, 3, 2), F(1 / 256), U8(0)], 1, [1, 2, 3, 4], opset=11, axis=1),
    case("QLinearConcat", [*OUT, *coded(2, 3), *coded(2, 1)], axis=-1),
    case("QLinearWhere", [normal(2, 3) > 0, *coded(2, 3), *coded(3), *OUT]),
    case("QLinearAveragePool", [*coded(1, 4, 4, 2), *OUT], kernel_shape=[2, 3], pads=[1] * 4, channels_last=1),
    case("QLinearGlobalAveragePool", [*coded(2, 3, 2, 2), *OUT]),
    case("QGemm", [*coded(4, 2), codes(3, 4), positive(3), codes(3), I32([900, -900, 5])],
         transA=1, transB=1, alpha=0.5),
    case("QGemm", [*coded(2, 4), *coded(4, 3, dtype=np.int8), None, *OUT]),
    case("DynamicQuantizeMatMul", [X, codes(8, 3, dtype=np.int8), positive(3), codes(3, dtype=np.int8), normal(3)]),
    case("DynamicQuantizeMatMul", [0 * X, codes(8, 3), F(0.1)]),
    case("MatMulIntegerToFloat", [codes(2, 3, 8), codes(8, 3), F(0.02), positive(3), U8(99), codes(3), normal(3)]),
    case(
        "QAttention",
        [codes(2, 3, 8), codes(8, 24), normal(24), F(0.01), positive(24) / 4, MASK, U8(128), codes(24)], num_heads=2,
    ),
    case("QEmbedLayerNormalization", [IDS, IDS % 2, *CODED_TABLES, MASK, *positive(5), *codes(5)], 2),
]  # fmt: skip

SAMPLES = np.concatenate([normal(5, 3), np.zeros((1, 3), F), -positive(1, 3)])


def floats(count):
    return normal(count).tolist()


def machine(rows, **attributes):
    shared = {
        "support_vectors": floats(12),
        "kernel_params": [0.4, 0.5, 3.0],
        "coefficients": floats(4 * rows),
    }
    return shared | attributes


CLASSICAL = [
    case("Scaler", [SAMPLES], offset=floats(3), scale=floats(3)),
    case("Scaler", [I64(IDS)], offset=[0.5], scale=[2.0]),
    *(case("Normalizer", [SAMPLES], norm=norm) for norm in ("MAX", "L1", "L2")),
    case("Binarizer", [SAMPLES], threshold=0.2),
    case("Imputer", [np.where(SAMPLES > 0, F(np.nan), SAMPLES)],
         imputed_value_floats=floats(3), replaced_value_float=np.nan),
    case("Imputer", [I64(IDS)], imputed_value_int64s=[9], replaced_value_int64=3),
    case("ArrayFeatureExtractor", [SAMPLES, I64([[2], [0]])]),
    case("ArrayFeatureExtractor", [I64([5, 6, 7]), I64([2, 0, 0, 1])], 1, [0]),
    case("FeatureVectorizer", [SAMPLES, -SAMPLES], inputdimensions=[2, 4]),
    case("OneHotEncoder", [F(IDS)], cats_int64s=[3, 1, 9]),
    case("LabelEncoder", [I64(IDS)], keys_int64s=[3, 1], values_floats=[0.5, 1.5], default_float=7.0),
    case("LabelEncoder", [F([np.nan, 1, 2])], keys_floats=[2.0, np.nan], values_int64s=[2**40, 5]),
    case(
        "LabelEncoder", [I64(IDS)], keys_tensor=numpy_helper.from_array(I64([4, 0])),
        values_tensor=numpy_helper.from_array(I64([8, 9])), default_tensor=numpy_helper.from_array(I64([6])),
    ),
    case("LinearRegressor", [SAMPLES], coefficients=floats(3), intercepts=[0.5]),
    case("LinearRegressor", [SAMPLES], coefficients=floats(6), targets=2, post_transform="SOFTMAX"),
    *(
        case("LinearClassifier", [SAMPLES], 2, coefficients=floats(9), intercepts=[0.0, 0.3, -0.2],
             classlabels_ints=[7, 5, 6], post_transform=transform)
        for transform in ("NONE", "LOGISTIC", "SOFTMAX", "SOFTMAX_ZERO")
    ),
    case("LinearClassifier", [SAMPLES], 2, coefficients=floats(3), intercepts=[0.0], classlabels_ints=[4, 2]),
    case("LinearClassifier", [SAMPLES], 2, coefficients=floats(3), intercepts=[0.1], classlabels_ints=[4, 2],
         post_transform="LOGISTIC"),
    *(case("SVMRegressor", [SAMPLES], **machine(1, kernel_type=k, n_supports=4, rho=[0.1]))
      for k in ("POLY", "SIGMOID")),
    case("SVMRegressor", [SAMPLES], **machine(1, kernel_type="RBF", n_supports=4, rho=[0.1], one_class=1)),
    case("SVMClassifier", [SAMPLES], 2, **machine(2, kernel_type="RBF", vectors_per_class=[1, 2, 1],
                                                 rho=floats(3), classlabels_ints=[3, 1, 2])),
    case("SVMClassifier", [SAMPLES], 2, **machine(1, vectors_per_class=[2, 2], rho=[0.1], classlabels_ints=[0, 1])),
]  # fmt: skip
CLASSICAL_NAMES = {"ZipMap", *(each.id for each in CLASSICAL)}


@pytest.mark.parametrize(
    ("name", "inputs", "outputs", "constants", "attributes"), FUSED + ATTENTION + QUANTISED + CLASSICAL
)
def test_against_onnxruntime(name, inputs, outputs, constants, attributes):
    proto, feeds = model_of(name, inputs, outputs, constants, attributes)
    for found, expected in zip(run(proto, feeds, downcast=False), run_onnxruntime(proto, feeds), strict=True):
        assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
        tolerance = 4e-3 if found.dtype == np.float16 else 1e-4 if found.dtype == F else 0
        np.testing.assert_allclose(found, expected, rtol=tolerance, atol=tolerance)


def test_packed_heads_are_the_same_as_separate_ones():
    packed = normal(2, 3, 2, 3, 4)
    expected = run_onnxruntime(
        *model_of(
            "MultiHeadAttention",
            [packed[:, :, :, i].reshape(2, 3, 8) for i in range(3)],
            1,
            (),
            {"num_heads": 2},
        )
    )
    for inputs in ([packed], [packed[:, :, :, 0].reshape(2, 3, 8), packed[:, :, :, 1:].copy()]):
        found = run(*model_of("MultiHeadAttention", inputs, 1, (), {"num_heads": 2}))
        np.testing.assert_allclose(found, expected, atol=1e-5)


def test_a_4_bit_weight_stays_packed():
    proto, feeds = model_of(*n_bits(4, 32).values)
    weights = popxl.from_onnx(proto, feeds).weights
    assert (weights["i1"].dtype, weights["i1"].nbytes) == (U8, 3 * 32 // 2)


def test_a_zip_map_leaves_the_scores_a_matrix():
    (found,) = run(*model_of("ZipMap", [SAMPLES], attributes={"classlabels_strings": ["a", "b", "c"]}))
    np.testing.assert_array_equal(found, SAMPLES)


@pytest.mark.parametrize(
    ("node", "message"),
    [
        (case("Attention", QKV, num_heads=2, past_present_share_buffer=1), "past_present_share_buffer"),
        (case("Attention", [*QKV, I32([0] * 8)], num_heads=2), r"mask of the shape \(8,\)"),
        (case("MultiHeadAttention", [X, X, X, *[None] * 5, I32(0)], num_heads=2), "takes at most 8"),
        (grouped(1, 4, [5], 5, k_quant_type="PER_TENSOR"), "k_quant_type"),
        (
            case("MatMulNBits", [X, codes(3, 1, 8), positive(3)], K=8, N=4, block_size=16),
            "does not hold 4 rows",
        ),
        (case("FusedGemm", [X[0], X[0].T], activation="ScaledTanh"), "ScaledTanh"),
        (
            case("LinearClassifier", [X[0]], 2, coefficients=floats(16), classlabels_strings=["a", "b"]),
            "integer labels",
        ),
        (case("SVMClassifier", [SAMPLES], 2, **machine(1, prob_a=[1.0])), "prob_a"),
    ],
)
def test_what_is_not_implemented_is_refused(node, message):
    with pytest.raises(UnsupportedModelError, match=message):
        popxl.from_onnx(*model_of(*node.values))


@pytest.mark.parametrize(
    ("node", "message"),
    [
        (grouped(1, 6, [3], 3, constants=()), "give any other in `constants`"),
        (case("OneHotEncoder", [I64(IDS)], cats_int64s=[3, 1], zeros=0), "matching categories"),
    ],
)
def test_bad_values_stop_the_run(node, message):
    with pytest.raises(BadValueError, match=message):
        run(*model_of(*node.values))
