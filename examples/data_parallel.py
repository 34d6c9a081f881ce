"""Trains a classifier on four replicas, each of which sees a quarter of every batch.

The replicas start from the same weights and apply the same averaged gradient, so they never drift apart. The
result is that of one replica with the whole batch.

    python examples/data_parallel.py
"""

import numpy as np

import popxl
from popxl import ops

LEARNING_RATE = 0.5


def loss_of(x: popxl.Tensor, labels: popxl.Tensor, w1: popxl.Tensor, w2: popxl.Tensor) -> popxl.Tensor:
    """The mean cross-entropy of a two-layer network over this replica's samples."""
    return ops.nll_loss(ops.softmax(ops.relu(x @ w1) @ w2, axis=1), labels)


def train(
    weights: list[np.ndarray], inputs: np.ndarray, labels: np.ndarray, replicas: int = 4
) -> tuple[np.ndarray, list[np.ndarray]]:
    """A step for each batch of `inputs`, shaped (steps, batch, features). Returns the losses and new weights."""
    steps, batch, features = inputs.shape
    ir = popxl.Ir(replication=replicas)
    ir.num_host_transfers = steps

    def step(w1: popxl.TensorByRef, w2: popxl.TensorByRef) -> None:
        with popxl.in_sequence():
            x, y = ops.host_load(input_stream), ops.host_load(label_stream)
            forward = ir.create_graph(loss_of, x, y, w1, w2)
            backward = popxl.transforms.autodiff(forward, grads_required=forward.inputs[2:])
            site = ops.call_with_info(forward, x, y, w1, w2)
            gradients = ops.call(backward.graph, popxl.constant(1.0), inputs_dict=backward.inputs_dict(site))
            for weight, gradient in zip((w1, w2), gradients, strict=True):
                average = ops.collectives.replicated_all_reduce(gradient, op="mean")
                ops.scaled_add_(weight, average, b=-LEARNING_RATE)
            ops.host_store(loss_stream, site.outputs[0])

    with ir.main_graph:
        # A stream's shape is that of one transfer on one replica.
        input_stream = popxl.h2d_stream((batch // replicas, features), popxl.float32, name="inputs")
        label_stream = popxl.h2d_stream((batch // replicas,), popxl.int32, name="labels")
        loss_stream = popxl.d2h_stream((), popxl.float32, name="loss")
        variables = [popxl.variable(weight, name="weight") for weight in weights]
        ops.repeat(ir.create_graph(step, *variables), steps, *variables)

    # Host arrays have an axis for the transfers and one for the replicas, unless its size is 1.
    leading = [size for size in (steps, replicas) if size > 1]
    feeds = {
        input_stream: inputs.reshape(*leading, *input_stream.shape),
        label_stream: labels.reshape(*leading, *label_stream.shape),
    }
    with popxl.Session(ir, "ipu_model") as session:
        losses = session.run(feeds)[loss_stream]
    return losses.reshape(steps, replicas).mean(axis=1), [session.get_tensor_data(v) for v in variables]


def main() -> None:
    """Learn which quadrant a point is in, on four replicas and on one."""
    rng = np.random.default_rng(0)
    points = rng.normal(size=(200, 32, 2)).astype(np.float32)
    quadrants = ((points > 0) @ [1, 2]).astype(np.int32)
    weights = [rng.normal(0, 0.3, shape).astype(np.float32) for shape in [(2, 16), (16, 4)]]
    for replicas in (4, 1):
        losses, _ = train(weights, points, quadrants, replicas)
        print(f"replication {replicas}: the loss falls from {losses[0]:.4f} to {losses[-1]:.4f}")


if __name__ == "__main__":
    main()
