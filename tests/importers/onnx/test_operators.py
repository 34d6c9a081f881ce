"""What the node tests leave out: old opsets, attributes in combination and `ai.graphcore`."""

import itertools

import numpy as np
import onnx
import pytest
from onnx import helper

import popxl
from tests.importers.onnx.running import check_against_onnxruntime, normal, run, single


def check(*arguments, **attributes):
    check_against_onnxruntime(*single(*arguments, **attributes))


IMAGE, CUBE = normal(2, 4, 7, 6), normal(2, 3, 4)
STATISTICS = [normal(4), normal(4, seed=1), normal(4, seed=2), np.abs(normal(4, seed=3))]

OLD = [
    ("Softmax", 7, [CUBE], {}),
    ("LogSoftmax", 11, [CUBE], {"axis": 0}),
    ("Hardmax", 11, [CUBE], {}),
    ("Clip", 7, [CUBE], {"min": -0.5}),
    ("Slice", 9, [CUBE], {"starts": [1, -3], "ends": [100, -1], "axes": [0, 2]}),
    ("Pad", 7, [CUBE], {"pads": [0, 1, -1, 0, 2, 1], "value": 1.5}),
    ("Squeeze", 11, [CUBE[:1, :, :1]], {"axes": [-1]}),
    ("Unsqueeze", 11, [CUBE], {"axes": [4, 0]}),
    ("Split", 11, [CUBE], {"outputs": 2, "split": [1, 2], "axis": 1}),
    ("TopK", 9, [CUBE], {"outputs": 2, "k": 2}),
    ("ReduceSum", 11, [CUBE], {"axes": [0, -1], "keepdims": 0}),
    ("Dropout", 7, [CUBE], {"ratio": 0.3}),
    ("BatchNormalization", 7, [IMAGE, *STATISTICS], {}),
    ("BatchNormalization", 7, [CUBE, *[np.abs(normal(3, 4, seed=i)) for i in range(4)]], {"spatial": 0}),
    ("Upsample", 7, [IMAGE], {"scales": [1.0, 1.0, 2.0, 1.5]}),
    ("Upsample", 9, [IMAGE, np.float32([1, 1, 2, 3])], {"mode": "linear", "constants": [1]}),
    ("Resize", 10, [IMAGE, np.float32([1, 1, 0.6, 1.7])], {"constants": [1]}),
    ("Resize", 10, [IMAGE, np.float32([1, 1, 0.6, 1.7])], {"constants": [1], "mode": "linear"}),
    ("Scatter", 9, [CUBE, np.array([[[1, -1]]]), normal(1, 1, 2)], {"axis": 2}),
    (
        "RoiAlign",
        10,
        [IMAGE, np.float32([[-3, 1, 4, 5], [2, 2, 9, 2.2]]), [1, 0]],
        {"sampling_ratio": 2, "output_width": 3},
    ),
]


@pytest.mark.parametrize(
    ("op_type", "opset", "inputs", "attributes"), OLD, ids=[f"{c[0]}-{c[1]}" for c in OLD]
)
def test_old_opsets(op_type, opset, inputs, attributes):
    check(op_type, opset, inputs, **attributes)


@pytest.mark.parametrize("step", [1, 2, -1, -3, -(2**63)])
def test_slice_bounds(step):
    bounds = [-(2**63), -6, -2, 0, 3, 5, 2**40]
    for start, end in itertools.product(bounds, bounds):
        check("Slice", 13, [normal(5), [start], [end], [0], [step]], constants=[1, 2, 3, 4])


@pytest.mark.parametrize(
    "padding",
    [{"pads": [1, 0, 2, 1]}, {"auto_pad": "SAME_UPPER"}, {"auto_pad": "SAME_LOWER"}, {"auto_pad": "VALID"}],
)
@pytest.mark.parametrize("strides", [[1, 1], [3, 2]])
def test_windows(padding, strides):
    options = {"strides": strides, **padding}
    check("Conv", 11, [IMAGE, normal(6, 2, 3, 2), normal(6)], group=2, **options)
    check("ConvTranspose", 11, [IMAGE, normal(4, 3, 4, 3), normal(6)], group=2, **options)
    for flag in (0, 1):
        pool = {"kernel_shape": [3, 2], "ceil_mode": flag if "pads" in padding else 0, **options}
        check("MaxPool", 12, [IMAGE], 2, storage_order=flag, **pool)
        check("LpPool", 18, [IMAGE], p=3, **pool)
        for counted in (0, 1):
            check("AveragePool", 19, [IMAGE], count_include_pad=counted, **pool)


@pytest.mark.parametrize("coordinates", ["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"])
@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_resize(mode, coordinates):
    options = {"mode": mode, "coordinate_transformation_mode": coordinates, "nearest_mode": "floor"}
    check("Resize", 13, [IMAGE, None, None, [2, 4, 3, 13]], constants=[3], **options)
    check("Resize", 13, [IMAGE, None, np.float32([1, 1, 3, 0.5])], constants=[2], **options)


@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize(
    ("op_type", "gates", "options"),
    [
        ("RNN", 1, {"activations": ["LeakyRelu"], "activation_alpha": [0.3]}),
        ("GRU", 3, {"clip": 0.8}),
        ("GRU", 3, {"linear_before_reset": 1}),
        ("LSTM", 4, {"clip": 0.8}),
        (
            "LSTM",
            4,
            {
                "input_forget": 1,
                "activations": ["HardSigmoid", "Softsign", "Tanh"],
                "activation_alpha": [0.3],
                "activation_beta": [0.4],
            },
        ),
    ],
)
def test_recurrent_layers(op_type, gates, options, direction):
    count, width = 1 + (direction == "bidirectional"), gates * 3
    options = {name: x * count if isinstance(x, list) else x for name, x in options.items()}
    inputs = [normal(5, 2, 4), normal(count, width, 4), normal(count, width, 3), normal(count, 2 * width)]
    inputs += [np.int32([3, 5]), normal(count, 2, 3)]
    inputs += [normal(count, 2, 3, seed=1), normal(count, 9)] if op_type == "LSTM" else []
    check(op_type, 14, inputs, 2 + (op_type == "LSTM"), hidden_size=3, direction=direction, **options)


def test_a_long_recurrence_is_a_loop():
    inputs = [normal(300, 2, 4), normal(2, 9, 4), normal(2, 9, 3), normal(2, 18), np.int32([280, 300])]
    options = {"hidden_size": 3, "direction": "bidirectional"}
    check("GRU", 14, inputs, 2, **options)
    assert len(popxl.from_onnx(single("GRU", 14, inputs, 2, **options)[0]).graph.ops) < 100


@pytest.mark.parametrize("constants", [[], [1], [0, 1]])
@pytest.mark.parametrize("exponent", [-3, [-2, -2, -1, 3]])
def test_negative_powers_of_integers(exponent, constants):
    check("Pow", 15, [[1, -1, 2, -2], exponent], constants=constants)


def test_integer_products_are_exact_beyond_float32():
    rng = np.random.default_rng(0)
    a, b = (rng.integers(200, 256, shape, np.uint8) for shape in [(2, 1001), (1001, 3)])
    expected = a.astype(np.int64) @ (b.astype(np.int64) - 1)
    assert expected.min() > 2**25
    np.testing.assert_array_equal(
        run(*single("MatMulInteger", 10, [a, b, np.uint8(0), np.uint8(1)]))[0], expected
    )
    (y,) = run(*single("ConvInteger", 10, [a[:, :, None], b.T[:, :, None], np.uint8(0), np.uint8(1)]))
    np.testing.assert_array_equal(y[:, :, 0], expected)


@pytest.mark.parametrize("to", ["BFLOAT16", "FLOAT8E4M3FN", "FLOAT8E5M2", "FLOAT8E5M2FNUZ"])
def test_casts_round_as_ml_dtypes_does(to):
    values = np.arange(2**16, dtype=np.uint16).view(np.float16).astype(np.float32)
    element_type = getattr(onnx.TensorProto, to)
    (found,) = run(*single("Cast", 19, [values], to=element_type, saturate=0))
    with np.errstate(all="ignore"):
        expected = values.astype(helper.tensor_dtype_to_np_dtype(element_type)).astype(np.float32)
    np.testing.assert_array_equal(found, expected)


def test_scatters_with_repeated_indices_on_an_inner_axis():
    indices = np.array([[[0, 0, -1]], [[2, 1, 2]]])
    for reduction in ("add", "mul", "max"):
        check("ScatterElements", 18, [CUBE, indices, normal(2, 1, 3)], axis=2, reduction=reduction)
    check("GatherElements", 13, [CUBE, indices], axis=2)
    check("GatherND", 13, [CUBE, indices[:, :, 1:]], batch_dims=1)


PROBS, LABELS = np.float32([[0.2, 0.8], [0.5, 0.5], [0.9, 0.1]]), np.int32([1, 0, 1])
GROUPS = IMAGE.reshape(4, -1)
NORMALISED = ((GROUPS - GROUPS.mean(1)[:, None]) / np.sqrt(GROUPS.var(1) + 1e-5)[:, None]).reshape(
    IMAGE.shape
)
ROW, WINDOW = np.float32([1, 2, 3, 4]), {"axes": [0], "sizes": [2]}

GRAPHCORE = [
    ("L1", [CUBE], {"lambda": 0.5}, [np.abs(CUBE).mean() / 2]),
    ("L1", [CUBE], {"lambda": 2.0, "reduction": "None"}, [np.abs(CUBE) * 2]),
    ("IdentityLoss", [CUBE], {"reduction": "Sum"}, [CUBE.sum()]),
    ("Nll", [PROBS, LABELS], {"ignoreIndex": 0}, [-np.log([0.8, 0.1]).mean()]),
    ("Nll", [PROBS, LABELS], {"inputIsLogProbability": 1, "reduction": "None"}, [[-0.8, -0.5, -0.1]]),
    ("Gelu", [CUBE], {}, [0.5 * CUBE * (1 + np.tanh(0.7978845608 * (CUBE + 0.044715 * CUBE**3)))]),
    ("GeluErf", [np.float32([1])], {}, [[0.8413447]]),
    (
        "GroupNormalization",
        [IMAGE, *STATISTICS[:2]],
        {"num_groups": 2},
        [
            NORMALISED * STATISTICS[0][:, None, None] + STATISTICS[1][:, None, None],
            GROUPS.mean(1),
            (GROUPS.var(1) + 1e-5) ** -0.5,
        ],
    ),
    ("Detach", [CUBE], {}, [CUBE]),
    ("Nop", [CUBE], {}, [CUBE]),
    ("Scale", [CUBE], {"scale": 3.0}, [CUBE * 3]),
    ("ScaledAdd", [CUBE, CUBE], {"scale0": 3.0, "scale1": -1.0}, [CUBE * 2]),
    ("Init", [], {"shape": [2], "data_type": onnx.TensorProto.INT32, "init_type": 1}, [[0, 0]]),
    ("Subsample", [CUBE], {"strides": [1, 2, 3]}, [CUBE[:, ::2, ::3]]),
    ("Reverse", [CUBE], {"dimensions": [0, 2]}, [CUBE[::-1, :, ::-1]]),
    ("Reshape", [CUBE], {"shape": [6, -1]}, [CUBE.reshape(6, 4)]),
    ("Swish", [CUBE], {}, [CUBE / (1 + np.exp(-CUBE))]),
    ("Expm1", [CUBE], {}, [np.expm1(CUBE)]),
    ("Log1p", [ROW], {}, [np.log1p(ROW)]),
    ("Round", [CUBE], {}, [np.rint(CUBE)]),
    ("Atan2", [CUBE, -ROW], {}, [np.arctan2(CUBE, -ROW)]),
    ("Fmod", [CUBE, ROW], {}, [np.fmod(CUBE, ROW)]),
    ("Remainder", [CUBE, ROW], {}, [np.remainder(CUBE, ROW)]),
    ("DynamicSlice", [ROW, np.uint32([1])], WINDOW, [[2, 3]]),
    ("DynamicZero", [ROW, np.uint32([1])], WINDOW, [[1, 0, 0, 4]]),
    ("DynamicUpdate", [ROW, np.uint32([1]), ROW[2:]], WINDOW, [[1, 3, 4, 4]]),
    ("DynamicAdd", [ROW, np.uint32([1]), ROW[2:]], WINDOW, [[1, 5, 7, 4]]),
]


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes", "expected"), GRAPHCORE, ids=[c[0] for c in GRAPHCORE]
)
def test_graphcore_operators(op_type, inputs, attributes, expected):
    results = run(*single(f"ai.graphcore.{op_type}", 1, inputs, len(expected), **attributes))
    for found, wanted in zip(results, expected, strict=True):
        assert found.shape == np.shape(wanted)
        np.testing.assert_allclose(found, wanted, rtol=1e-5, atol=1e-6)


def test_only_graphcores_group_norm_follows_the_option_for_strided_groups():
    standard, graphcore = popxl.Ir(), popxl.Ir()
    for ir in (standard, graphcore):
        ir.options.groupNormStridedChannelGrouping = True
    inputs = [IMAGE, *STATISTICS[:2]]
    check_against_onnxruntime(*single("GroupNormalization", 21, inputs, num_groups=2), ir=standard)
    _, mean, _ = run(*single("ai.graphcore.GroupNormalization", 1, inputs, 3, num_groups=2), ir=graphcore)
    np.testing.assert_allclose(mean, [x[group::2].mean() for x in IMAGE for group in (0, 1)], atol=1e-6)
