"""Runs a recipe on PyTorch in float64: exactly, or with errors put in, to see how far rounding could move it."""

from collections import defaultdict

import numpy as np
import torch

from tests.property.networks.recipe import ADAM_EPSILON, BETA2, MOMENTUM, WEIGHT_DECAY

ERROR = 2.0**-18  # 32 of float32's steps
LEAST_SCALE = 0.05  # where terms of about 1 cancel, their errors remain


class Oracle:
    """Trial 0 is exact. The others disturb every operand and gradient, in pairs of opposite sign.

    So a pair falls on both sides of any kink or rounding boundary that float32 could cross.
    """

    def __init__(self, recipe, trial=0):
        self.recipe, self.sign = recipe, (-1) ** trial if trial else 0
        self.generator = torch.Generator().manual_seed((trial + 1) // 2)

    def run(self, variables, inputs):
        """What the host is sent, by step and replica, and what the variables become. All are keyed by name."""
        recipe, sent = self.recipe, defaultdict(list)
        tensors = {x: torch.tensor(data) for x, data in variables.items()}
        tensors |= {x: t.double() for x, t in tensors.items() if t.is_floating_point()}
        for batches in torch.tensor(inputs).double():
            gradients = [self._replica({**tensors, recipe.network.input: batch}, sent) for batch in batches]
            for w, state in recipe.state.items():
                gradient = sum(each[w] for each in gradients) / recipe.replicas
                self._update(tensors[w], gradient, *(tensors[x] for x in state))
        results = {name: torch.stack(parts).detach().numpy() for name, parts in sent.items()}
        return results | {x.name: tensors[x].numpy().astype(np.float64) for x in variables}

    def _replica(self, tensors, sent):
        recipe = self.recipe
        wanted = list(dict.fromkeys([*recipe.trained, *recipe.shown_gradients]))
        tensors |= {x: tensors[x].detach().requires_grad_() for x in wanted}
        for node in recipe.network.nodes:
            result = node.torch(*(self._operand(tensors[x], node.half) for x in node.arguments))
            tensors[node.result] = self._operand(result, node.half) if node.half else result
        for x in recipe.shown:
            sent[x.name].append(self._operand(tensors[x], half=False))
        if not wanted:
            return {}
        found = torch.autograd.grad(tensors[recipe.result], [tensors[x] for x in wanted])
        gradients = dict(zip(wanted, found, strict=True))
        for x in recipe.shown_gradients:
            sent[f"the gradient of {x.name}"].append(gradients[x])
        return gradients

    def _operand(self, t, half):
        narrow = getattr(torch, self.recipe.half)
        # A 16-bit gradient may be rounded twice, or be made from a rounded result.
        gradient_error = torch.finfo(narrow).eps / 2 if half else ERROR
        if self.sign and t.is_floating_point():
            t = self._disturbed(t, ERROR)
            if t.requires_grad:
                t.register_hook(lambda g: self._disturbed(g, gradient_error))
        return t.to(narrow).double() if half else t

    def _disturbed(self, t, error):
        sizes = t.detach().abs()
        noise = torch.randn(t.shape, generator=self.generator)
        return t + self.sign * noise * (error * (sizes + sizes.mean()) + ERROR * LEAST_SCALE)

    def _update(self, w, gradient, mean=None, square=None, count=None):
        direction = gradient if mean is None else mean.lerp_(gradient, 1 - MOMENTUM)
        if square is not None:
            square.lerp_(gradient**2, 1 - BETA2)
            count += 1
            spread = torch.sqrt(square / (1 - BETA2**count)) + ADAM_EPSILON
            direction = mean / (1 - MOMENTUM**count) / spread + WEIGHT_DECAY * w
        w -= self.recipe.rate * direction
