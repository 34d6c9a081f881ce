"""Trains residual MLP blocks on eight replicas: each block is split four ways, and each batch two ways.

A block is `x + gelu(x @ up) @ down`. A replica holds some columns of `up` and the matching rows of `down`, so it
computes one term of the product, and an all-reduce adds the terms. Autodiff sees only the local part, and the
collectives go around the calls.

                         shard 0   shard 1   shard 2   shard 3
    first half-batch        0         1         2         3       <- a tensor-parallel group
    second half-batch       4         5         6         7
                            ^ a data-parallel group

    python examples/tensor_parallel.py
"""

import numpy as np

import popxl
from popxl import ops
from popxl.ops.collectives import replicated_all_reduce

SHARDS, COPIES = 4, 2
LEARNING_RATE = 0.2

Block = tuple[np.ndarray, np.ndarray]  # up, down


def local_term(x: popxl.Tensor, up: popxl.Tensor, down: popxl.Tensor) -> popxl.Tensor:
    """What one shard of the hidden units adds to the block's result."""
    return ops.gelu(x @ up) @ down


def train(blocks: list[Block], inputs: np.ndarray, targets: np.ndarray) -> tuple[list[float], list[Block]]:
    """A step on the mean squared error for each batch, shaped (steps, batch, width). Returns losses and weights."""
    _, batch, width = inputs.shape
    ir = popxl.Ir(replication=SHARDS * COPIES)
    tensor_parallel = ir.replica_grouping(group_size=SHARDS)
    data_parallel = tensor_parallel.transpose()

    def sharded(weight: np.ndarray, axis: int) -> popxl.Tensor:
        # A variable's groups are the replicas that hold the same value. Its data has an entry per group.
        return popxl.variable(np.stack(np.split(weight, SHARDS, axis)), replica_grouping=data_parallel)

    with ir.main_graph, popxl.in_sequence():
        input_stream = popxl.h2d_stream((batch // COPIES, width), popxl.float32, name="inputs")
        target_stream = popxl.h2d_stream(input_stream.shape, popxl.float32, name="targets")
        loss_stream = popxl.d2h_stream((), popxl.float32, name="loss")
        variables = [(sharded(up, axis=1), sharded(down, axis=0)) for up, down in blocks]
        forward = ir.create_graph(local_term, input_stream.spec, *variables[0])
        backward = popxl.transforms.autodiff(forward)

        x, sites = ops.host_load(input_stream), []
        for up, down in variables:
            sites.append(ops.call_with_info(forward, x, up, down))
            x = x + replicated_all_reduce(sites[-1].outputs[0], group=tensor_parallel)
        error = x - ops.host_load(target_stream)
        ops.host_store(loss_stream, replicated_all_reduce(ops.mean(error * error), "mean", data_parallel))

        dx = error * (2 / error.nelms)
        for site, weights in zip(reversed(sites), reversed(variables), strict=True):
            dx_term, *gradients = ops.call(backward.graph, dx, inputs_dict=backward.inputs_dict(site))
            dx = dx + replicated_all_reduce(dx_term, group=tensor_parallel)
            for weight, gradient in zip(weights, gradients, strict=True):
                ops.scaled_add_(
                    weight, replicated_all_reduce(gradient, "mean", data_parallel), b=-LEARNING_RATE
                )

    def per_replica(samples: np.ndarray) -> np.ndarray:
        return np.stack(np.split(samples, COPIES))[tensor_parallel.assignment]

    losses = []
    with popxl.Session(ir, "ipu_model") as session:
        for samples, wanted in zip(inputs, targets, strict=True):
            outputs = session.run({input_stream: per_replica(samples), target_stream: per_replica(wanted)})
            losses.append(float(outputs[loss_stream][0]))
    read = session.get_tensor_data
    return losses, [(np.hstack(read(up)), np.vstack(read(down))) for up, down in variables]


def main() -> None:
    """Fit two blocks to the absolute value."""
    rng = np.random.default_rng(0)
    inputs = rng.normal(size=(300, 32, 8)).astype(np.float32)
    blocks = [(rng.normal(0, 0.2, (8, 64)), rng.normal(0, 0.1, (64, 8))) for _ in range(2)]
    losses, _ = train(blocks, inputs, np.abs(inputs))
    print(f"the loss falls from {losses[0]:.4f} to {losses[-1]:.4f}")


if __name__ == "__main__":
    main()
