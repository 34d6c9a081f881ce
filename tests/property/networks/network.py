"""A network as a list of nodes, each with a popxl form and a PyTorch form, and the means to draw one."""

import functools
import math
import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

SMALL_SIZES = (1, 2, 3, 4, 5, 7, 8, 9, 12, 16, 17)
LARGE_SIZES = (1, 3, 6, 16, 18, 24, 31, 32, 33, 48, 64, 65, 100, 130, 257, 530)


class Unfit(Exception):
    """The layer does not suit this shape, so another is drawn."""


def require(condition):
    if not condition:
        raise Unfit


@dataclass(eq=False)
class Value:
    name: str
    shape: tuple
    data: np.ndarray | None = None  # a variable's first contents


class Node(NamedTuple):
    label: str
    popxl: Callable
    torch: Callable
    arguments: tuple
    result: Value
    half: bool  # whether it computes in the recipe's 16-bit dtype, between casts


class Network:
    """Grows by a layer at a time. Weights are scaled so that the values stay near 1."""

    def __init__(self, seed):
        self.rng, self.arrays = random.Random(seed), np.random.default_rng(seed)
        self.training, self.large, self.mixed = self.chance(0.7), self.chance(0.4), self.chance(0.25)
        self.convolutional = self.chance(0.45)
        self.most_elements = 80_000 if self.large else 3_000
        self.nodes, self.variables, self.weights, self.masks = [], [], [], []
        self.input = Value("x", self._input_shape())
        self.features = [self.input]  # the layers' results, which later layers may use again

    def chance(self, probability):
        return self.rng.random() < probability

    def pick(self, *options):
        return self.rng.choice(options)

    def size(self):
        return self.rng.choice(LARGE_SIZES if self.large else SMALL_SIZES)

    def axis(self, x):
        return self.rng.randrange(len(x.shape))

    def divisor(self, number):
        return self.rng.choice([factor for factor in range(1, number + 1) if number % factor == 0])

    def broadcastable(self, shape):
        """A shape that broadcasts to this one."""
        return tuple(self.pick(1, size, size) for size in shape[self.rng.randrange(len(shape)) :])

    def _input_shape(self):
        rank = self.pick(3, 4, 4, 4, 5) if self.convolutional else self.pick(2, 2, 3, 3, 4)
        while True:
            shape = [self.size() for _ in range(rank)]
            if rank > 2:
                shape[0] = self.pick(1, 2, 3, 4)
            if self.convolutional and rank > 3 and self.chance(0.7):  # room for many channels
                shape[2:] = (self.rng.randint(4, 20) for _ in shape[2:])
            if math.prod(shape) <= self.most_elements:
                return tuple(shape)

    def normal(self, shape, scale=1.0):
        require(math.prod(shape) <= 2 * self.most_elements)
        return (self.arrays.standard_normal(shape) * scale).astype(np.float32)

    def given(self, data):
        """A variable that is never trained."""
        self.variables.append(Value(f"w{len(self.variables)}", data.shape, data))
        return self.variables[-1]

    def weight(self, shape, fan_in=1):
        self.weights.append(self.given(self.normal(shape, fan_in**-0.5)))
        return self.weights[-1]

    def apply(self, name, popxl_form, torch_form, *arguments, may_be_half=False, **settings):
        """Add a node. Both forms are given the settings."""
        samples = [torch.zeros(x.shape) if x.data is None else torch.tensor(x.data) for x in arguments]
        result = Value(f"v{len(self.nodes)}", tuple(torch_form(*samples, **settings).shape))
        require(math.prod(result.shape) <= self.most_elements)
        half = may_be_half and self.mixed and self.chance(0.5)
        listed = [f"{x.name}{list(x.shape)}" for x in arguments] + [f"{k}={v}" for k, v in settings.items()]
        label = f"{name}({', '.join(listed)}){' in 16 bits' * half}"
        forms = (functools.partial(form, **settings) for form in (popxl_form, torch_form))
        self.nodes.append(Node(label, *forms, arguments, result, half))
        return result

    def grow(self, layer):
        """Put a layer on the end, unless it does not fit."""
        lists = self.nodes, self.variables, self.weights, self.masks
        lengths = [len(items) for items in lists]
        try:
            self.features.append(layer(self, self.features[-1]))
        except Unfit:
            for items, length in zip(lists, lengths, strict=True):
                del items[length:]

    def __str__(self):
        return "\n".join(f"{node.result.name} = {node.label}" for node in self.nodes)
