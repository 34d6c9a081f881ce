"""Draws a seed's network, and how it is run."""

import math

import numpy as np

from tests.property.networks import layers
from tests.property.networks.network import Network, Value
from tests.property.networks.windows import WINDOWS, conv

MOMENTUM, BETA2, ADAM_EPSILON, WEIGHT_DECAY = 0.9, 0.99, 1e-6, 0.1


class Recipe:
    """A step loads an input, and computes `result`. In training that is a loss, and `trained` are then updated.

    With `blocks`, a convolutional network starts as real ones do, with each convolution normalised and activated.

    Attributes:
        shown: The values that the host is sent, and `shown_gradients` those whose gradients it is sent. They
            are few, because what the host sees cannot be fused away.
        called: A range of the nodes that is put in a graph of its own.
        state: For each trained weight, the optimiser's variables.
    """

    def __init__(self, seed, half="float16", blocks=False):
        self.half = half  # the dtype of the nodes that compute in 16 bits
        self.network = net = Network(seed)
        families = [layers.PRODUCTS, layers.NORMS, layers.MOVES, *[layers.ELEMENTWISE] * 2]
        families += [WINDOWS] * (5 if net.convolutional else 0)
        for _ in range(4 if blocks and net.convolutional else 0):
            norm = net.pick(layers.batch_norm, layers.frozen_batch_norm, layers.scale_or_shift)
            for layer in (conv, norm, net.pick(*layers.ELEMENTWISE)):
                net.grow(layer)
        depth = net.rng.randint(2, 8)
        while len(net.features) <= depth:
            net.grow(net.pick(*net.pick(*families)))
        self.result = layers.loss(net, net.features[-1]) if net.training else net.features[-1]
        self.shown = list(dict.fromkeys([self.result, *(x for x in net.features[1:] if net.chance(0.1))]))
        first = net.rng.randrange(len(net.nodes))
        self.called = range(first, net.rng.randint(first + 1, len(net.nodes)) if net.chance(0.4) else first)
        self.wrapping, self.replicas = net.pick("inline", "inline", "call", "repeat"), net.pick(1, 1, 1, 2)
        self.steps = 2 if self.wrapping == "repeat" else 1

        self.trained = [w for w in net.weights if net.training and net.chance(0.8)]
        self.shown_gradients = [x for x in (net.input, *self.trained) if net.training and net.chance(0.4)]
        if net.training and not self.trained:
            self.shown_gradients = [net.input]
        self.optimiser = net.pick("sgd", "momentum", "adam")
        largest = max(math.prod(x.shape) for x in net.features)
        self.rate = 0.005 if self.optimiser == "adam" else 1 / (20 + largest)  # too small to diverge
        self.state = {w: self._optimiser_state(w) for w in self.trained}
        self.variables = [*net.variables, *(x for state in self.state.values() for x in state)]

    def _optimiser_state(self, w):
        """As in mid-training. From zero, Adam would take the sign of a gradient that is only rounding error."""
        normal = self.network.normal
        arrays = {
            "mean": normal(w.shape),
            "square": abs(normal(w.shape)) + 0.5,
            "count": np.array(3, np.float32),
        }
        names = {"sgd": [], "momentum": ["mean"], "adam": list(arrays)}[self.optimiser]
        return [Value(f"{w.name}.{name}", arrays[name].shape, arrays[name]) for name in names]

    def __str__(self):
        def names(values):
            return [value.name for value in values]

        return (
            f"{self.network}\n{self.wrapping} on {self.replicas} replicas, with the nodes in {self.called} called\n"
            f"{self.optimiser} trains {names(self.trained)}\n"
            f"the host sees {names(self.shown)} and the gradients of {names(self.shown_gradients)}"
        )
