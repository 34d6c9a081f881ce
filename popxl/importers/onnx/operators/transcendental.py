"""Elementary functions."""

from __future__ import annotations

import numpy as np

from popxl import ops
from popxl.importers.onnx.operators.arithmetic import unary
from popxl.importers.onnx.values import cast, widened

unary("Acos", ops.acos)
unary("Acosh", ops.acosh)
unary("Asin", ops.asin)
unary("Asinh", ops.asinh)
unary("Atan", ops.atan)
unary("Atanh", ops.atanh)
unary("Cos", ops.cos, np.cos)
unary("Cosh", ops.cosh)
unary("Erf", lambda x: cast(ops.erf(widened(x) if x.dtype.is_int else x), x.dtype))
unary("Exp", ops.exp, np.exp)
unary("Expm1", ops.expm1)
unary("Log", ops.log, np.log)
unary("Log1p", ops.log1p)
unary("Sin", ops.sin, np.sin)
unary("Sinh", ops.sinh)
unary("Sqrt", ops.sqrt, np.sqrt)
unary("Tan", ops.tan)
unary("Tanh", ops.tanh, np.tanh)
