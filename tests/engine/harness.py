"""Runs single kernels on NumPy arrays, whose strides become the operands' strides."""

import _popxl_engine
import ml_dtypes
import numpy as np

FLOAT8_NAMES = {
    np.dtype(ml_dtypes.float8_e4m3fnuz): "float8_143",
    np.dtype(ml_dtypes.float8_e5m2fnuz): "float8_152",
}


def dtype_name(dtype):
    return FLOAT8_NAMES.get(np.dtype(dtype), np.dtype(dtype).name)


def in_native_dtype(array):
    """bfloat16 as float32, for the functions of NumPy that mistake its NaN or lack a loop for it."""
    array = np.asarray(array)
    return array.astype(np.float32) if array.dtype == ml_dtypes.bfloat16 else array


def assert_equal(actual, expected):
    np.testing.assert_array_equal(in_native_dtype(actual), in_native_dtype(expected))


def kernel_runner(name, reads=(), writes=(), attributes=None, map=None):
    """Load one kernel and return a function that runs it. A tuple among the arrays is a ready operand."""
    plan, owners = _popxl_engine.Plan(1), {}

    def operand(array):
        if isinstance(array, tuple):
            return array
        owner = array
        while isinstance(owner.base, np.ndarray):
            owner = owner.base
        if id(owner) not in owners:
            owners[id(owner)] = plan.add_slot(owner.nbytes, 8, writable=True, external=True), owner
        offset = array.ctypes.data - owner.ctypes.data if array.size else 0
        strides = [stride // array.itemsize for stride in array.strides]
        return owners[id(owner)][0], offset, dtype_name(array.dtype), array.shape, strides

    if map is not None:
        inputs, steps, results, outputs = map
        map = [operand(a) for a in inputs], steps, results, [operand(a) for a in outputs]
    plan.begin_function([])
    plan.kernel(name, [operand(a) for a in reads], [operand(a) for a in writes], attributes or {}, map)
    executor = _popxl_engine.Executor(plan)
    for slot, owner in owners.values():
        executor.bind(slot, 0, owner.ravel(order="K"))
    return lambda: executor.run([], [], 1)


def run_kernel(*args, **kwargs):
    kernel_runner(*args, **kwargs)()
