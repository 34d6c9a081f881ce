"""The third level of IR: what one tile does in a compute set, as loops over its own arrays.

`docs/loop-ir.md` describes it. The LLVM and Poplar back ends each print it.
"""
