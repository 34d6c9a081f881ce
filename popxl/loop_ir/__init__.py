"""The third level of IR: what one tile does in a compute set, as loops over its own arrays.

`docs/loop-ir.md` describes it. The LLVM and Poplar back ends each print it.
"""

from popxl.loop_ir.lowering import lower_compute_set
from popxl.loop_ir.nodes import Kernel
from popxl.loop_ir.target import OPERATIONS, LoopTarget

__all__ = ["OPERATIONS", "Kernel", "LoopTarget", "lower_compute_set"]
