"""Runs a trained classifier of handwritten digits with float8 weights and activations.

float8_143 spans only 2**-10 to 240, so each tensor is multiplied by a power of two that fits it into that
range. Weights are scaled and cast once, on the host. Activations are cast on the device, with scales that are
calibrated on sample data. `matmul_pow2scaled` undoes both scales before it rounds its result to float16.

    pip install scikit-learn
    python examples/float8_inference.py
"""

from typing import NamedTuple

import numpy as np

import popxl
from popxl import ops
from popxl.fp8_utils import host_fp8_mse_scale, host_pow2scale_cast_to_fp8

FORMAT = popxl.float8_143
LARGEST = 240


class Layer(NamedTuple):
    """A dense layer, ready for the device. The scales are exponents of two."""

    weight: np.ndarray
    bias: np.ndarray
    weight_scale: int
    input_scale: int


def quantise(weights: list[np.ndarray], biases: list[np.ndarray], samples: np.ndarray) -> list[Layer]:
    """Cast a ReLU network's weights to float8, and choose each layer's input scale from the samples."""
    layers, x = [], samples
    for weight, bias in zip(weights, biases, strict=True):
        _, weight_scale = host_fp8_mse_scale(weight.astype(np.float32), FORMAT)
        _, input_scale = host_fp8_mse_scale(x.astype(np.float32), FORMAT)
        narrow = host_pow2scale_cast_to_fp8(weight, FORMAT, weight_scale, nan_on_overflow=False)
        layers.append(Layer(narrow, bias.astype(np.float16), weight_scale, input_scale))
        x = np.maximum(x @ weight + bias, 0)
    return layers


def dense(x: popxl.Tensor, layer: Layer) -> popxl.Tensor:
    """`x @ weight + bias`, from float16 to float16, with both factors in float8."""
    # The device's cast overflows to NaN, and new data may exceed anything in the samples.
    limit = LARGEST / 2**layer.input_scale
    x = ops.pow2scale_cast_to_fp8(ops.clip(x, -limit, limit), popxl.constant(layer.input_scale), FORMAT)
    weight = popxl.variable(layer.weight, FORMAT, name="weight")
    undo_scales = popxl.constant(-layer.input_scale - layer.weight_scale)
    return ops.matmul_pow2scaled(x, weight, undo_scales) + popxl.variable(layer.bias, name="bias")


def infer(layers: list[Layer], inputs: np.ndarray) -> np.ndarray:
    """The logits for a batch of inputs."""
    ir = popxl.Ir()
    with ir.main_graph:
        source = popxl.h2d_stream(inputs.shape, popxl.float16, name="inputs")
        x = ops.host_load(source)
        for index, layer in enumerate(layers):
            with popxl.name_scope(f"layer{index}"):
                x = dense(ops.relu(x) if index else x, layer)
        logits = popxl.d2h_stream(x.shape, x.dtype, name="logits")
        ops.host_store(logits, x)
    with popxl.Session(ir, "ipu_model") as session:
        return session.run({source: inputs.astype(np.float16)})[logits]


def main() -> None:
    """Train a small network with scikit-learn, and compare its accuracy before and after quantising."""
    from sklearn.datasets import load_digits
    from sklearn.model_selection import train_test_split
    from sklearn.neural_network import MLPClassifier

    images, labels = load_digits(return_X_y=True)
    train, test, train_labels, test_labels = train_test_split(images / 16, labels, random_state=0)
    model = MLPClassifier((64, 32), learning_rate_init=0.01, tol=0.01, random_state=0).fit(
        train, train_labels
    )

    layers = quantise(model.coefs_, model.intercepts_, train)
    for index, layer in enumerate(layers):
        print(f"layer {index}: inputs scaled by 2**{layer.input_scale}, weights by 2**{layer.weight_scale}")
    print(f"float64 accuracy: {model.score(test, test_labels):.1%}")
    print(f"float8 accuracy: {np.mean(infer(layers, test).argmax(axis=1) == test_labels):.1%}")


if __name__ == "__main__":
    main()
