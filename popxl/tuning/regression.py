"""Gaussian regression, which gives the search a prediction and says how far it may be out."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TypeVar

import numpy as np

from popxl.utils import Array

T = TypeVar("T")


def misfit(covariance: Array, values: Array) -> float:
    """How badly a covariance explains some values: their negative log likelihood, without its constant."""
    root = np.linalg.cholesky(covariance)
    return float(np.square(np.linalg.solve(root, values)).sum() / 2 + np.log(root.diagonal()).sum())


def likeliest(candidates: Iterable[tuple[T, Array]], values: Array) -> T:
    """The first candidate whose covariance explains the values best."""
    return min(candidates, key=lambda candidate: round(misfit(candidate[1], values), 6))[0]


def posterior(covariance: Array, cross: Array, values: Array) -> tuple[Array, Array]:
    """The mean of some unknowns, given their covariance with the values, and R: their covariance falls by R.T @ R."""
    root = np.linalg.cholesky(covariance)
    solved = np.linalg.solve(root, np.column_stack([values, cross.T]))
    return solved[:, 1:].T @ solved[:, 0], solved[:, 1:]
