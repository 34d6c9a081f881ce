"""Fourier transforms, as products with a matrix of waves. The last axis holds a real and an imaginary part."""

from __future__ import annotations

import numpy as np

from popxl import Tensor, ops
from popxl.importers.axes import moved
from popxl.importers.onnx.node import Node
from popxl.importers.onnx.registry import operator
from popxl.importers.onnx.values import along, cast, sliced
from popxl.ops.checks import check_axis
from popxl.ops.utils import widened_to_float
from popxl.utils import Array

_LONGEST = 4096  # the matrix grows with the square of the length


def _transformed(signal: Tensor, length: int, inverse: int, onesided: int) -> Tensor:
    """The transform along the last axis but one, which is cut or filled with zeros to suit `length`."""
    if not 1 <= length <= _LONGEST:
        raise ValueError(f"the length of a transform must be from 1 to {_LONGEST}, not {length}")
    half, parts = length // 2 + 1, signal.shape[-1]
    given = min(signal.shape[-2], half if inverse and onesided else length)
    turns = np.outer(np.arange(given), np.arange(half if onesided and not inverse else length)) % length
    waves = np.exp((2j if inverse else -2j) * np.pi / length * turns) / (length if inverse else 1)
    if inverse and onesided:  # each frequency also stands for its mirror image
        waves[1 : (length + 1) // 2] *= 2
    by_part = np.stack([waves, 1j * waves][:parts], 1)
    matrix = np.stack([by_part.real, by_part.imag][: 1 if inverse and onesided else 2], -1)
    rows = widened_to_float(sliced(signal, -2, 0, given)).reshape((-1, given * parts))
    spectrum = rows @ matrix.reshape(given * parts, -1)
    return cast(spectrum, signal.dtype).reshape((*signal.shape[:-2], *matrix.shape[2:]))


@operator("DFT")
def _dft(
    node: Node,
    x: Tensor,
    length: Array | None = None,
    axis: Array | None = None,
    *,
    inverse: int = 0,
    onesided: int = 0,
) -> Tensor:
    at = check_axis((1 if node.opset < 20 else -2) if axis is None else axis.item(), x.rank)
    natural = 2 * (x.shape[at] - 1) if inverse and onesided else x.shape[at]
    spectrum = _transformed(moved(x, at, -2), natural if length is None else length.item(), inverse, onesided)
    return moved(spectrum, -2, at)


@operator("STFT", in_float32=True)
def _stft(
    node: Node,
    x: Tensor,
    step: Array,
    window: Tensor | None = None,
    length: Array | None = None,
    *,
    onesided: int = 1,
) -> Tensor:
    x = x if x.rank == 3 else ops.unsqueeze(x, 2)  # PyTorch exports a real signal without its last axis
    size = length.item() if length is not None else x.shape[1] if window is None else window.nelms
    starts = np.arange(0, x.shape[1] - size + 1, step.item())
    frames = ops.gather(x, node.positions(np.add.outer(starts, np.arange(size))), 1)
    return _transformed(frames if window is None else frames * along(window, 0, 2), size, 0, onesided)
