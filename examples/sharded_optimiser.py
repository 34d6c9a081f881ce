"""Trains on four replicas with Adam, whose state is sharded across them and kept off the chip.

Adam holds two moments for every weight, and plain data parallelism repeats them on every replica. Here each
replica keeps a quarter of them, in a remote buffer. It receives a quarter of the averaged gradient, updates that
quarter of the weight, and gathers the other three from its peers.

    python examples/sharded_optimiser.py
"""

import numpy as np

import popxl
from popxl import ops
from popxl.ops import collectives, var_updates

LEARNING_RATE, BETA1, BETA2, EPSILON = 0.02, 0.9, 0.999, 1e-8
FIRST_MOMENT, SECOND_MOMENT = 0, 1  # entries of a weight's remote buffer


def loss_of(x: popxl.Tensor, labels: popxl.Tensor, w1: popxl.Tensor, w2: popxl.Tensor) -> popxl.Tensor:
    """The mean cross-entropy of a two-layer network over this replica's samples."""
    return ops.nll_loss(ops.softmax(ops.gelu(x @ w1) @ w2, axis=1), labels)


def adam_step(weight: popxl.Tensor, gradient: popxl.Tensor) -> popxl.Tensor:
    """Update `weight` from this replica's gradient. Returns the Session's handle for the first moment."""
    state = popxl.replica_sharded_buffer(weight.shape, weight.dtype, entries=2)
    zeros = np.zeros(weight.shape, np.float32)
    handle = popxl.remote_replica_sharded_variable(zeros, state, FIRST_MOMENT, name="first_moment")
    popxl.remote_replica_sharded_variable(zeros, state, SECOND_MOMENT, name="second_moment")
    step = popxl.variable(0.0, name="step")

    # Shards are flat, and padded if the weight does not divide evenly.
    gradient_shard = collectives.replicated_reduce_scatter(
        gradient, op="mean", configure_output_for_replicated_tensor_sharding=True
    )
    m, v = ops.remote_load(state, FIRST_MOMENT), ops.remote_load(state, SECOND_MOMENT)
    var_updates.accumulate_moving_average_(m, gradient_shard, BETA1)
    var_updates.accumulate_moving_average_square_(v, gradient_shard, BETA2)
    ops.remote_store(state, FIRST_MOMENT, m)
    ops.remote_store(state, SECOND_MOMENT, v)
    direction = var_updates.adam_updater(
        m, v, time_step=step, weight_decay=0.0, beta1=BETA1, beta2=BETA2, epsilon=EPSILON
    )

    # A shard remembers the shape of the whole, its `meta_shape`, and the gather restores that.
    weight_shard = ops.scaled_add(collectives.replica_sharded_slice(weight), direction, b=-LEARNING_RATE)
    var_updates.copy_var_update_(weight, collectives.replicated_all_gather(weight_shard))
    return handle


def train(
    weights: list[np.ndarray], inputs: np.ndarray, labels: np.ndarray, replicas: int = 4
) -> tuple[list[float], list[np.ndarray], list[np.ndarray]]:
    """A step for each batch of `inputs`. Returns the losses, the new weights and their first moments."""
    _, batch, features = inputs.shape
    ir = popxl.Ir(replication=replicas)
    with ir.main_graph, popxl.in_sequence():
        input_stream = popxl.h2d_stream((batch // replicas, features), popxl.float32, name="inputs")
        label_stream = popxl.h2d_stream((batch // replicas,), popxl.int32, name="labels")
        loss_stream = popxl.d2h_stream((), popxl.float32, name="loss")
        variables = [popxl.variable(weight, name="weight") for weight in weights]

        x, y = ops.host_load(input_stream), ops.host_load(label_stream)
        forward = ir.create_graph(loss_of, x, y, *variables)
        backward = popxl.transforms.autodiff(forward, grads_required=forward.inputs[2:])
        site = ops.call_with_info(forward, x, y, *variables)
        ops.host_store(loss_stream, site.outputs[0])
        gradients = ops.call(backward.graph, popxl.constant(1.0), inputs_dict=backward.inputs_dict(site))
        moments = [adam_step(*pair) for pair in zip(variables, gradients, strict=True)]

    losses = []
    with popxl.Session(ir, "ipu_model") as session:
        for batch_inputs, batch_labels in zip(inputs, labels, strict=True):
            feeds = {
                input_stream: batch_inputs.reshape(replicas, *input_stream.shape),
                label_stream: batch_labels.reshape(replicas, *label_stream.shape),
            }
            losses.append(float(session.run(feeds)[loss_stream].mean()))
    # The Session puts the shards together, so a checkpoint does not depend on the number of replicas.
    read = session.get_tensor_data
    return losses, [read(variable) for variable in variables], [read(moment) for moment in moments]


def main() -> None:
    """Learn which quadrant a point is in."""
    rng = np.random.default_rng(0)
    points = rng.normal(size=(200, 32, 2)).astype(np.float32)
    quadrants = ((points > 0) @ [1, 2]).astype(np.int32)
    weights = [rng.normal(0, 0.3, shape).astype(np.float32) for shape in [(2, 16), (16, 4)]]
    losses, _, _ = train(weights, points, quadrants)
    print(f"the loss falls from {losses[0]:.4f} to {losses[-1]:.4f}")


if __name__ == "__main__":
    main()
