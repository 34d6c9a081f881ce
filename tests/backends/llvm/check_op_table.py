"""Every row of the op table, as a kernel, gives with LLVM what it gives on the engine. It is too slow for every run."""

import numpy as np
import pytest

import popxl
from popxl import ops, tiles
from popxl.dtype_sets import numeric_dtype
from popxl.errors import CoreError
from tests.building import store
from tests.ops import checks
from tests.ops.programs import popxl_dtype
from tests.ops.table import COMPLEX, as_list, ipu_cases
from tests.property.kernels import outcome

ROWS = [case for _, case in ipu_cases() if case.replicas == 1]


@pytest.mark.parametrize("case", ROWS, ids=str)
def test_a_row_as_a_kernel(case):
    for dtype in {*case.dtypes, *case.also}.difference(COMPLEX):
        ir, feeds, function = popxl.Ir(), {}, checks.form(case, case.op)
        with ir.main_graph, popxl.in_sequence():
            rows = [tiles.put(popxl.constant([0]), [0])]
            for array in checks.make_inputs(case, dtype):
                stream = popxl.h2d_stream((1, *array.shape), popxl_dtype(array))
                feeds[stream] = array[None].view(stream.dtype.as_numpy())
                rows.append(tiles.put(ops.host_load(stream), [0]))
            try:
                results = tiles.map(lambda _, *ts: as_list(function(*ts)), *rows)  # noqa: B023
            except (CoreError, ValueError) as error:  # a transfer or a variable, which no kernel may hold
                pytest.skip(str(error))
            streams = [store(t.tensor) for t in results]
        found, expected = (
            [np.asarray(results[s]).view(numeric_dtype(s.dtype)) for s in streams]
            for results in (outcome(ir, feeds), outcome(ir, feeds, disabled=["jit"]))
        )
        checks.assert_results({f"LLVM in {dtype}": found}, expected, 0 if case.exact else 2 * case.tolerance)
