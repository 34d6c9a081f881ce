"""A dense layer that multiplies in float8."""

from __future__ import annotations

import math
from typing import NamedTuple

import popxl
from popxl import ReplicaGrouping, Tensor, ops
from popxl.extending import portable
from popxl.ops.utils import cast_if_needed
from popxl_addons.layers.linear import Linear
from popxl_addons.ops.fp8_amax_scale import LARGEST_SCALE, format_of, fp8_amax_scale
from popxl_addons.ops.fp8_mse_scale import fp8_mse_scale

__all__ = ["LinearFP8"]

_METRICS = {"amax": fp8_amax_scale, "mse": fp8_mse_scale}


class _Scaled(NamedTuple):
    """A float8 matrix that holds its values times `2**log2_scale`."""

    values: Tensor
    log2_scale: Tensor

    def transposed(self) -> _Scaled:
        return self._replace(values=self.values.T_)


class LinearFP8(Linear):
    """`Linear` with its operands rounded to float8_143, and the output's gradient to float8_152.

    Products have float16's precision. Each tensor is first scaled by a power of two, which `scale_metric` chooses:
    `"amax"`, `"mse"`, or `"manual_scale"` for `2**scale`. The layer has a `build_grad`, so use it through
    `call_module`.
    """

    def __init__(
        self,
        out_features: int,
        bias: bool = True,
        scale_metric: str = "amax",
        scale: int = 0,
        replica_grouping: ReplicaGrouping | None = None,
    ) -> None:
        super().__init__(out_features, bias, replica_grouping)
        if scale_metric not in (*_METRICS, "manual_scale"):
            raise ValueError(f"scale_metric must be 'amax', 'mse' or 'manual_scale', not {scale_metric!r}")
        if scale not in range(-LARGEST_SCALE, LARGEST_SCALE + 1):
            raise ValueError(
                f"scale must be an integer from {-LARGEST_SCALE} to {LARGEST_SCALE}, not {scale}"
            )
        self.scale_metric, self.scale = scale_metric, scale

    def _rounded(self, t: Tensor, dtype: popxl.dtype) -> _Scaled:
        metric = _METRICS.get(self.scale_metric)
        log2_scale = metric(t, dtype) if metric else popxl.constant(self.scale, popxl.int32)
        # Overflow gives NaN, and the least squared error may give up a few large values.
        limit = 2.0 ** ops.cast(-log2_scale, popxl.float32) * float(format_of(dtype).max)
        clipped = ops.maximum(ops.minimum(cast_if_needed(t, popxl.float32), limit), -limit)
        return _Scaled(
            ops.pow2scale_cast_to_fp8(clipped.reshape_((-1, t.shape[-1])), log2_scale, dtype), log2_scale
        )

    def _product(self, lhs: _Scaled, rhs: _Scaled, dtype: popxl.dtype) -> Tensor:
        wanted = -(lhs.log2_scale + rhs.log2_scale)
        if dtype is popxl.float16 or self.scale_metric not in _METRICS:
            # Two scales can sum to more than the matmul takes, as they do for a gradient of zeros.
            applied = ops.clip(wanted, -LARGEST_SCALE, LARGEST_SCALE)
        else:  # the result may lie outside float16's range, so the matmul gets a scale that keeps its own inside
            largest = math.prod(float(format_of(t.values.dtype).max) for t in (lhs, rhs)) * len(rhs.values)
            applied = popxl.constant(max(15 - math.frexp(largest)[1], -LARGEST_SCALE), popxl.int32)
        product = ops.cast(ops.matmul_pow2scaled(lhs.values, rhs.values, applied), popxl.float32)
        return cast_if_needed(product * 2.0 ** ops.cast(wanted - applied, popxl.float32), dtype)

    @portable()
    def build(self, x: Tensor) -> Tensor:
        """Apply the layer. Only float8 values are kept for the gradient."""
        weight = self._rounded(self._add_weight(x), popxl.float8_143)
        rows = self._rounded(x, popxl.float8_143)
        self.aux["x"], self.aux["x_scale"] = rows
        self.aux["weight"], self.aux["weight_scale"] = weight
        return self._biased(self._product(rows, weight, x.dtype).reshape_((*x.shape[:-1], self.out_features)))

    @portable()
    def build_grad(self, dLdy: Tensor) -> Tensor:
        """The gradient of the input. Those of the parameters go in `var_grad`."""
        rows, weight = (_Scaled(self.aux[name], self.aux[f"{name}_scale"]) for name in ("x", "weight"))
        dy = self._rounded(dLdy, popxl.float8_152)
        self.var_grad["weight"] = self._product(rows.transposed(), dy, dLdy.dtype)
        if self.bias:
            self.var_grad["bias"] = ops.sum(dLdy.reshape_((-1, self.out_features)), 0)
        return self._product(dy, weight.transposed(), dLdy.dtype).reshape_((*dLdy.shape[:-1], -1))
