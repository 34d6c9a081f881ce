"""Trains a classifier of handwritten digits, pipelined by hand over two IPUs.

The network is cut in two. A micro-batch passes through three stages, one per pipeline step:

    stage     IPU   work
    FORWARD    0    the front layers, whose activations wait in stashes
    MIDDLE     1    the back layers, the loss, and the gradients of both
    BACKWARD   0    the gradients of the front layers, from the stashed activations

Each stage has another micro-batch in the same step, so both IPUs are busy at once:

    step       0  1 | 2  3  4  5  6  7 | 8  9
    FORWARD    0  1 | 2  3  4  5  6  7 |
    MIDDLE        0 | 1  2  3  4  5  6 | 7
    BACKWARD        | 0  1  2  3  4  5 | 6  7
            ramp-up | a `repeat`       | flush

Gradients add up over the micro-batches, and Adam takes one step after the flush.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from rich.progress import Progress

import popxl
from popxl import Tensor, TensorByRef, ops
from popxl.editing import set_role
from popxl.ops import var_updates
from popxl.transforms import autodiff

WIDTHS = (64, 128, 128, 128, 10)
FRONT_WEIGHTS = 4  # two matrices and their biases live on IPU 0, and the rest on IPU 1
MICRO_BATCH, MICRO_BATCHES = 16, 8
LEARNING_RATE, BETA1, BETA2, EPSILON = 3e-3, 0.9, 0.999, 1e-8

STAGES = FORWARD, MIDDLE, BACKWARD = range(3)
STASH_DEPTH = BACKWARD - FORWARD + 1

Floats = NDArray[np.float32]
Labels = NDArray[np.int32]


def front_layers(x: Tensor, weights: Sequence[Tensor]) -> Tensor:
    """A dense layer and a GELU for each matrix and bias."""
    for matrix, bias in zip(weights[::2], weights[1::2], strict=True):
        x = ops.gelu(x @ matrix + bias)
    return x


def back_layers(x: Tensor, weights: Sequence[Tensor]) -> Tensor:
    """The same, but the last layer gives the logits."""
    return front_layers(x, weights[:-2]) @ weights[-2] + weights[-1]


def loss_of(x: Tensor, weights: Sequence[Tensor], labels: Tensor) -> Tensor:
    """The cross-entropy of one micro-batch."""
    return ops.nll_loss(ops.softmax(back_layers(x, weights), axis=-1), labels)


class State(NamedTuple):
    """What lasts between pipeline steps. Graphs take it by reference, so they update it in place."""

    weights: list[Tensor]
    gradients: list[Tensor]
    stashes: list[Tensor]  # a ring of STASH_DEPTH slots per activation
    cursors: list[Tensor]  # the slot to write next, and the slot to read next


class Trainer:
    """The program for one optimiser step over MICRO_BATCHES micro-batches."""

    def __init__(self, initial_weights: Sequence[Floats]) -> None:
        self.ir = popxl.Ir()
        self.ir.num_host_transfers = MICRO_BATCHES
        # in_sequence fixes the order of ops, which in-place updates and the pipeline both depend on.
        with self.ir.main_graph, popxl.in_sequence():
            self.images = popxl.h2d_stream((MICRO_BATCH, WIDTHS[0]), popxl.float32, "images")
            self.labels = popxl.h2d_stream((MICRO_BATCH,), popxl.int32, "labels")
            self.losses = popxl.d2h_stream((), popxl.float32, "losses")
            self.weights: list[Tensor] = [
                popxl.variable(w, name=f"weight{i}") for i, w in enumerate(initial_weights)
            ]
            self.differentiate()
            state = self.create_state()
            self.create_stages(state)
            self.run_pipeline(state)
            for index, (weight, gradient) in enumerate(zip(state.weights, state.gradients, strict=True)):
                with popxl.ipu(0 if index < FRONT_WEIGHTS else 1), popxl.name_scope("adam"):
                    adam_step(weight, gradient)

    def differentiate(self) -> None:
        """Trace each half of the network into a graph, and derive the graph of its gradients."""
        with popxl.ipu(0), popxl.name_scope("front"):
            self.front = self.ir.create_graph(front_layers, self.images.spec, self.weights[:FRONT_WEIGHTS])
        self.hidden = self.front.outputs[0].spec
        with popxl.ipu(1), popxl.name_scope("back"):
            self.back = self.ir.create_graph(
                loss_of, self.hidden, self.weights[FRONT_WEIGHTS:], self.labels.spec
            )
        self.front_grad = autodiff(self.front, grads_required=self.front.inputs[1:])
        self.back_grad = autodiff(self.back, grads_required=self.back.inputs[:-1])
        # Besides a gradient, the front's gradient graph takes forward values. All but the weights must wait.
        self.stashed = [t for t in self.front_grad.inputs[1:] if t not in self.front.inputs[1:]]

    def create_state(self) -> State:
        """Variables for the summed gradients and the stashes."""
        return State(
            self.weights,
            [zeros(w.shape, f"{w.name}_gradient") for w in self.weights],
            [set_role(zeros((STASH_DEPTH, *t.shape), "stash"), "stashes", of=t) for t in self.stashed],
            [popxl.variable([0], popxl.uint32, name) for name in ("write_cursor", "read_cursor")],
        )

    def create_stages(self, state: State) -> None:
        """A graph per stage, which the ramp-up, the steady state and the flush all share."""

        def forward_stage(images: Tensor, *tensors: TensorByRef) -> Tensor:
            weights, _, stashes, (write, _) = regroup(tensors, state)
            site = ops.call_with_info(self.front, images, weights[:FRONT_WEIGHTS])
            for stash, activation in zip(stashes, self.stashed, strict=True):
                ops.dynamic_update_(stash, write, site.graph_to_parent(activation), [0], [1], no_overlap=True)
            ops.increment_mod_(write, 1, STASH_DEPTH)
            return site.outputs[0]

        def middle_stage(hidden: Tensor, labels: Tensor, *tensors: TensorByRef) -> tuple[Tensor, Tensor]:
            weights, gradients, _, _ = regroup(tensors, state)
            site = ops.call_with_info(self.back, hidden, weights[FRONT_WEIGHTS:], labels)
            activations = self.back_grad.inputs_dict(site)
            d_hidden, *d_weights = ops.call(self.back_grad.graph, 1 / MICRO_BATCHES, inputs_dict=activations)
            for total, part in zip(gradients[FRONT_WEIGHTS:], d_weights, strict=True):
                var_updates.accumulate_(total, part)
            return site.outputs[0], d_hidden

        def backward_stage(d_hidden: Tensor, *tensors: TensorByRef) -> None:
            weights, gradients, stashes, (_, read) = regroup(tensors, state)
            values = dict(zip(self.front.inputs[1:], weights[:FRONT_WEIGHTS], strict=True))
            for stash, activation in zip(stashes, self.stashed, strict=True):
                slot = ops.dynamic_slice(stash, read, [0], [1], no_overlap=True)
                values[activation] = slot.reshape_(activation.shape)
            ops.increment_mod_(read, 1, STASH_DEPTH)
            activations = [values[t] for t in self.front_grad.inputs[1:]]
            d_weights = ops.call(self.front_grad.graph, d_hidden, activations)
            for total, part in zip(gradients[:FRONT_WEIGHTS], d_weights, strict=True):
                var_updates.accumulate_(total, part)

        tensors = flatten(state)
        with popxl.ipu(0):
            self.forward_stage = self.ir.create_graph(forward_stage, self.images.spec, *tensors)
            self.backward_stage = self.ir.create_graph(backward_stage, self.hidden, *tensors)
        with popxl.ipu(1):
            self.middle_stage = self.ir.create_graph(middle_stage, self.hidden, self.labels.spec, *tensors)

    def advance(
        self, hidden: Tensor, d_hidden: Tensor, state: list[TensorByRef], active: Collection[int]
    ) -> tuple[Tensor, Tensor]:
        """One pipeline step of the active stages. It takes and returns the two tensors in flight between IPUs.

        Transfers make all IPUs wait, so the loads come first and the copies last. The stages between overlap.
        """
        if FORWARD in active:
            with popxl.ipu(0):
                images = ops.host_load(self.images)
        if MIDDLE in active:
            with popxl.ipu(1):
                labels = ops.host_load(self.labels)

        if FORWARD in active:
            (next_hidden,) = ops.call(self.forward_stage, images, state)
        if MIDDLE in active:
            loss, next_d_hidden = ops.call(self.middle_stage, hidden, labels, state)
        if BACKWARD in active:
            ops.call(self.backward_stage, d_hidden, state)

        if MIDDLE in active:
            with popxl.ipu(1):
                ops.host_store(self.losses, loss)
            d_hidden = next_d_hidden.copy_to_ipu(0)
        if FORWARD in active:
            hidden = next_hidden.copy_to_ipu(1)
        return hidden, d_hidden

    def run_pipeline(self, state: State) -> None:
        """Ramp up, repeat the steady state, and flush."""
        tensors = flatten(state)
        with popxl.ipu(1):
            hidden = ops.init(self.hidden.shape, self.hidden.dtype)
        with popxl.ipu(0):
            d_hidden = ops.init(self.hidden.shape, self.hidden.dtype)

        for last in STAGES[:-1]:
            hidden, d_hidden = self.advance(hidden, d_hidden, tensors, STAGES[: last + 1])
        body = self.ir.create_graph(self.advance, hidden, d_hidden, tensors, STAGES)
        hidden, d_hidden = ops.repeat(body, MICRO_BATCHES - len(STAGES) + 1, hidden, d_hidden, tensors)
        for first in STAGES[1:]:
            hidden, d_hidden = self.advance(hidden, d_hidden, tensors, STAGES[first:])

    def step(self, session: popxl.Session, images: Floats, labels: Labels) -> float:
        """Train on one batch, and return its mean loss."""
        inputs = {
            self.images: images.reshape(MICRO_BATCHES, MICRO_BATCH, -1),
            self.labels: labels.reshape(MICRO_BATCHES, MICRO_BATCH),
        }
        return float(session.run(inputs)[self.losses].mean())


def flatten(state: State) -> list[Tensor]:
    """The state as one list of arguments."""
    return [t for group in state for t in group]


def regroup(tensors: Sequence[Tensor], like: State) -> State:
    """Undo `flatten`."""
    remaining = iter(tensors)
    return State(*([next(remaining) for _ in group] for group in like))


def zeros(shape: Sequence[int], name: str) -> Tensor:
    """A float32 variable of zeros."""
    return popxl.variable(np.zeros(shape, np.float32), name=name)


def adam_step(weight: Tensor, gradient: Tensor) -> None:
    """Update a weight from its summed gradient, and clear that for the next batch."""
    m, v = zeros(weight.shape, f"{weight.name}_m"), zeros(weight.shape, f"{weight.name}_v")
    step = zeros((), f"{weight.name}_step")
    var_updates.accumulate_moving_average_(m, gradient, BETA1)
    var_updates.accumulate_moving_average_square_(v, gradient, BETA2)
    update = var_updates.adam_updater(
        m, v, time_step=step, weight_decay=0.0, beta1=BETA1, beta2=BETA2, epsilon=EPSILON
    )
    ops.scaled_add_(weight, update, b=-LEARNING_RATE)
    var_updates.accumulator_zero_(gradient)


def initial_weights(rng: np.random.Generator) -> list[Floats]:
    """A matrix and a bias per layer."""
    weights = []
    for inputs, outputs in pairwise(WIDTHS):
        weights.append(rng.normal(0, inputs**-0.5, (inputs, outputs)).astype(np.float32))
        weights.append(np.zeros(outputs, np.float32))
    return weights


def predict(weights: Sequence[Floats], images: Floats) -> Labels:
    """The likeliest digit of each image, from a second program with the weights as constants."""
    ir = popxl.Ir()
    with ir.main_graph:
        source = popxl.h2d_stream(images.shape, popxl.float32)
        digits = popxl.d2h_stream((len(images),), popxl.int32)
        logits = back_layers(ops.host_load(source), [popxl.constant(w) for w in weights])
        ops.host_store(digits, ops.argmax(logits, dim=1))
    with popxl.Session(ir, "ipu_model") as session:
        return session.run({source: images})[digits]


def load_digits() -> list[NDArray[Any]]:
    """Training images, test images, training labels and test labels, from scikit-learn's copy of UCI's digits."""
    from sklearn import datasets, model_selection

    images, labels = datasets.load_digits(return_X_y=True)
    data = (images / 16).astype(np.float32), labels.astype(np.int32)
    return list(model_selection.train_test_split(*data, test_size=0.2, stratify=labels, random_state=0))


def main(epochs: int = 40) -> popxl.Session:
    """Train, print the accuracy on the held-out images, and return the training session."""
    train_images, test_images, train_labels, test_labels = load_digits()
    rng = np.random.default_rng(0)
    trainer = Trainer(initial_weights(rng))
    batch = MICRO_BATCH * MICRO_BATCHES
    with popxl.Session(trainer.ir, "ipu_model") as session, Progress(transient=True) as progress:
        for epoch in progress.track(range(1, epochs + 1), description="training"):
            order = rng.permutation(len(train_images))
            batches = order[: len(order) // batch * batch].reshape(-1, batch)
            losses = [trainer.step(session, train_images[chosen], train_labels[chosen]) for chosen in batches]
            if epoch in (1, epochs) or epoch % 5 == 0:
                print(f"epoch {epoch:2}: loss {np.mean(losses):.4f}")
    weights = [session.get_tensor_data(w) for w in trainer.weights]
    print(f"test accuracy: {np.mean(predict(weights, test_images) == test_labels):.1%}")
    return session


if __name__ == "__main__":
    main()
