"""Dropout that knows whether it is training."""

from __future__ import annotations

from popxl import Tensor, ops
from popxl_addons.mode import is_training
from popxl_addons.module import Module

__all__ = ["Dropout"]


class Dropout(Module):
    """`ops.dropout` with probability `p` in training. Under `evaluating()` it adds no op and needs no seed."""

    def __init__(self, p: float = 0.5) -> None:
        super().__init__()
        if not 0 <= p <= 1:
            raise ValueError(f"p is a probability, so it must lie in [0, 1], but is {p}")
        self.p = p

    def build(self, x: Tensor, seed: Tensor | None = None) -> Tensor:
        """One seed always gives one mask, so give each use its own from `ops.split_random_seed`."""
        if not self.p or not is_training():
            return x
        if seed is None:
            raise ValueError(
                "Dropout needs a seed to train. For inference, build it under addons.evaluating()"
            )
        return ops.dropout(x, seed, self.p)
