"""Elementary functions."""

from __future__ import annotations

import numpy as np

from popxl import ops
from popxl.importers import functions
from popxl.importers.onnx.operators.arithmetic import unary
from popxl.importers.onnx.values import cast, widened

unary("Acos", functions.acos)
unary("Acosh", functions.acosh)
unary("Asin", functions.asin)
unary("Asinh", functions.asinh)
unary("Atan", functions.atan)
unary("Atanh", functions.atanh)
unary("Cos", ops.cos, np.cos)
unary("Cosh", functions.cosh)
unary("Erf", lambda x: cast(ops.erf(widened(x) if x.dtype.is_int else x), x.dtype))
unary("Exp", ops.exp, np.exp)
unary("Expm1", functions.expm1)
unary("Log", ops.log, np.log)
unary("Log1p", functions.log1p)
unary("Sin", ops.sin, np.sin)
unary("Sinh", functions.sinh)
unary("Sqrt", ops.sqrt, np.sqrt)
unary("Tan", functions.tan)
unary("Tanh", ops.tanh, np.tanh)
