"""Trains a small convolutional network on scikit-learn's digits, and tests it on images that it has not seen.

One run of the Session is one epoch: a `repeat` loads each batch and updates the weights with momentum.

    python examples/cnn.py
"""

import numpy as np

import popxl
from popxl import ops
from popxl.ops import var_updates

LEARNING_RATE, MOMENTUM, BATCH = 0.05, 0.9, 32
SHAPES = {
    "conv1": (16, 1, 3, 3),
    "bias1": (16, 1, 1),
    "conv2": (32, 16, 3, 3),
    "bias2": (32, 1, 1),
    "dense": (32 * 2 * 2, 10),
}
Weights = dict[str, np.ndarray]


def logits_of(images: popxl.Tensor, **weights: popxl.Tensor) -> popxl.Tensor:
    """Two rounds of convolution, ReLU and pooling, then a dense layer. `images` is (batch, 1, 8, 8)."""
    for layer in "12":
        images = ops.conv(images, weights[f"conv{layer}"], padding=(1, 1, 1, 1)) + weights[f"bias{layer}"]
        images = ops.max_pool(ops.relu(images), kernel_size=(2, 2), stride=(2, 2))
    return images.reshape((len(images), -1)) @ weights["dense"]


def train(weights: Weights, images: np.ndarray, labels: np.ndarray, epochs: int) -> Weights:
    """The weights after some passes over the whole batches of the data, of which there must be at least two."""
    steps = len(images) // BATCH
    ir = popxl.Ir()
    ir.num_host_transfers = steps

    def step(*state: popxl.TensorByRef) -> None:
        parameters, velocities = state[: len(weights)], state[len(weights) :]
        x, y = ops.host_load(image_stream), ops.host_load(label_stream)
        forward = ir.create_graph(logits_of, x, **dict(zip(weights, parameters, strict=True)))
        backward = popxl.transforms.autodiff(forward, grads_required=forward.inputs[1:])
        site = ops.call_with_info(forward, x, *parameters)
        _, seed = ops.nll_loss_with_softmax_grad(ops.softmax(site.outputs[0], axis=1), y)
        gradients = ops.call(backward.graph, seed, inputs_dict=backward.inputs_dict(site))
        for parameter, velocity, gradient in zip(parameters, velocities, gradients, strict=True):
            var_updates.accumulator_scale_(velocity, MOMENTUM)
            var_updates.accumulate_(velocity, gradient)
            ops.scaled_add_(parameter, velocity, b=-LEARNING_RATE)

    with ir.main_graph, popxl.in_sequence():
        image_stream = popxl.h2d_stream((BATCH, 1, 8, 8), popxl.float32, name="images")
        label_stream = popxl.h2d_stream((BATCH,), popxl.int32, name="labels")
        variables = {name: popxl.variable(weight, name=name) for name, weight in weights.items()}
        state = [*variables.values(), *(popxl.variable(np.zeros_like(w)) for w in weights.values())]
        ops.repeat(ir.create_graph(step, *state), steps, *state)

    feeds = {
        image_stream: images[: steps * BATCH].reshape(steps, *image_stream.shape),
        label_stream: labels[: steps * BATCH].reshape(steps, BATCH),
    }
    with popxl.Session(ir, "ipu_model") as session:
        for _ in range(epochs):
            session.run(feeds)
    return {name: session.get_tensor_data(variable) for name, variable in variables.items()}


def predict(weights: Weights, images: np.ndarray) -> np.ndarray:
    """The likeliest digit for each image."""
    ir = popxl.Ir()
    with ir.main_graph:
        source = popxl.h2d_stream(images.shape, popxl.float32, name="images")
        sink = popxl.d2h_stream((len(images),), popxl.int32, name="digits")
        constants = {name: popxl.constant(weight, name=name) for name, weight in weights.items()}
        ops.host_store(sink, ops.argmax(logits_of(ops.host_load(source), **constants), dim=1))
    with popxl.Session(ir, "ipu_model") as session:
        return session.run({source: images})[sink]


def initial_weights(rng: np.random.Generator) -> Weights:
    """Small random values."""
    return {name: rng.normal(0, 0.1, shape).astype(np.float32) for name, shape in SHAPES.items()}


def main() -> None:
    """Train on four fifths of the digits, and test on the rest."""
    from sklearn.datasets import load_digits

    digits, rng = load_digits(), np.random.default_rng(0)
    images = (digits.images[:, None] / 16).astype(np.float32)
    held_out, seen = np.split(rng.permutation(len(images)), [len(images) // 5])
    weights = train(initial_weights(rng), images[seen], digits.target[seen], epochs=15)
    print(f"test accuracy: {np.mean(predict(weights, images[held_out]) == digits.target[held_out]):.1%}")


if __name__ == "__main__":
    main()
