"""Runs a deep network that keeps its weights off the chip, and loads them a layer at a time.

All the layers share one graph, and their weights are the entries of one remote buffer. In each phase the IO
tiles load the next layer while the compute tiles run the current one, so the chip holds two layers however
deep the network is. The code of each graph is loaded just ahead of its use too.

    python examples/phased_execution.py
"""

import numpy as np

import popxl
from popxl import ops


def layer(x: popxl.Tensor, weight: popxl.Tensor) -> popxl.Tensor:
    """One residual layer."""
    return x + ops.tanh(x @ weight)


def head(x: popxl.Tensor) -> popxl.Tensor:
    """The probability of each class."""
    return ops.softmax(x, axis=1)


def infer(weights: np.ndarray, inputs: np.ndarray) -> np.ndarray:
    """The network's output for a batch. `weights` has the shape (layers, width, width)."""
    ir = popxl.Ir()
    ir.options.numIOTiles = 32

    def phase(x: popxl.Tensor, weight: popxl.Tensor, following: popxl.Tensor) -> list[popxl.Tensor]:
        with popxl.io_tile_exchange():
            arriving = ops.remote_load(buffer, following)
        (x,) = ops.call(layer_graph, x, weight)  # needs nothing from the load, so the two overlap
        weight = ops.io_tile_copy(arriving)
        with popxl.io_tiles():
            return [x, weight, following + 1]

    with ir.main_graph, popxl.in_sequence():
        source = popxl.h2d_stream(inputs.shape, popxl.float32, name="inputs")
        sink = popxl.d2h_stream(inputs.shape, popxl.float32, name="probabilities")
        buffer = popxl.remote_buffer(weights.shape[1:], popxl.float32, entries=len(weights))
        for entry, data in enumerate(weights):
            popxl.remote_variable(data, buffer, entry, name=f"weight{entry}")
        layer_graph = ir.create_graph(
            layer, source.spec, popxl.TensorSpec(buffer.tensor_shape, popxl.float32)
        )
        head_graph = ir.create_graph(head, source.spec)

        # The first layer has nothing to hide behind. Its transfers share one exchange.
        with popxl.io_tile_exchange():
            x, weight = ops.host_load(source), ops.remote_load(buffer, 0)
        x, weight = ops.io_tile_copy(x), ops.io_tile_copy(weight)
        ops.remote_code_load(layer_graph, "executable")

        following = popxl.constant(1, popxl.uint32)
        phase_graph = ir.create_graph(phase, x, weight, following)
        x, weight, _ = ops.repeat(phase_graph, len(weights) - 1, x, weight, following)
        (x,) = ops.call(layer_graph, x, weight)

        ops.remote_code_load(head_graph, "executable")
        ops.host_store(sink, *ops.call(head_graph, x))

    with popxl.Session(ir, "ipu_model") as session:
        return session.run({source: inputs})[sink]


def main() -> None:
    """Run 24 layers, and compare with NumPy."""
    rng = np.random.default_rng(0)
    weights = rng.normal(0, 0.03, (24, 128, 128)).astype(np.float32)
    x = rng.normal(size=(8, 128)).astype(np.float32)
    found = infer(weights, x)
    for weight in weights:
        x = x + np.tanh(x @ weight)
    expected = np.exp(x) / np.exp(x).sum(axis=1, keepdims=True)
    print(f"{weights.nbytes:,} bytes of weights, loaded {weights[0].nbytes:,} at a time")
    print(f"largest difference from NumPy: {np.abs(found - expected).max():.1e}")


if __name__ == "__main__":
    main()
