import numpy as np
import pytest

from tests.importers.onnx.running import parse, run

X, B = np.arange(12, dtype=np.float32).reshape(1, 3, 2, 2), np.float32([1, 2, 3])


@pytest.mark.parametrize(
    ("node", "expected"),
    [
        ("Sub<broadcast = 1, axis = 1>(x, b)", X - B[:, None, None]),
        ("Mul<broadcast = 0>(x, x)", X * X),
        ("Dropout<is_test = 1>(x)", X),
        ("Upsample<height_scale = 2.0, width_scale = 3.0>(x)", X.repeat(2, 2).repeat(3, 3)),
    ],
)
def test_attributes_that_opset_7_dropped(node, expected):
    model = parse(f"g (float[1, 3, 2, 2] x) => (y) {{ y = {node} }}", opset=6, b=B)
    np.testing.assert_array_equal(run(model, {"x": X})[0], expected)


@pytest.mark.parametrize("width", [2, 3])
def test_a_vector_of_slopes_has_one_for_each_channel(width):
    x = -np.ones((1, 3, width), np.float32)
    model = parse(f"g (float[1, 3, {width}] x) => (y) {{ y = PRelu(x, b) }}", opset=6, b=B)
    np.testing.assert_array_equal(run(model, {"x": x})[0], x * B[:, None])
