"""The packages that are built on popxl take host data from the same sources as popxl does."""

import ml_dtypes
import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

import popart
import popxl
import popxl_addons as addons
from popxl.errors import ModelImportError
from popxl_addons import array_munging as munging
from tests.base.test_to_numpy import SOURCES, VALUES, every_source
from tests.building import refused, values
from tests.importers.onnx.running import parse, run_imported
from tests.popart.models import ready, run

MUNGING = {
    "handle_negative_axis": (lambda x: munging.handle_negative_axis(x, -1), 1),
    "pad_axis": (lambda x: munging.pad_axis(x, 4, 1), np.pad(VALUES, [(0, 0), (0, 1)])),
    "repeat": (lambda x: munging.repeat(x, 2), [VALUES, VALUES]),
    "repeat_axis": (lambda x: munging.repeat_axis(x, 2), [*VALUES, *VALUES]),
    "repeat_shard": (lambda x: munging.repeat_shard(x, 2, 1, 0), [VALUES, VALUES]),
    "shard": (lambda x: munging.shard(x, 2, 0), VALUES[:, None]),
    "shard2D": (lambda x: munging.shard2D(x, 2, 3, 0, 1), VALUES.reshape(6, 1, 1)),
    "split2D": (lambda x: munging.split2D(x, 2, 3, 0, 1), VALUES.reshape(2, 3, 1, 1)),
    "squeeze_safe": (munging.squeeze_safe, VALUES),
    "tensor_parallel_input": (lambda x: munging.tensor_parallel_input(x, 1, 2), VALUES),
    "tensor_parallel_output": (lambda x: munging.tensor_parallel_output(x, 1, 1, 2, [3]), VALUES),
    "unshard": (lambda x: munging.unshard(x, 0), VALUES.ravel()),
    "unshard2D": (lambda x: munging.unshard2D(x, 2, 1, 0, 0), VALUES.ravel()),
    "unshard_arrays": (lambda x: munging.unshard_arrays([x], 0), VALUES.ravel()),
}


def as_float32(result):
    return np.asarray(result).astype(np.float32)


def scaling():
    return parse("scaling (float[2, 3] x, float[2, 3] by) => (float[2, 3] y) { y = Mul(x, by) }")


@every_source
def test_array_munging(make):
    for name in munging.__all__:
        function, expected = MUNGING[name]
        assert_array_equal(as_float32(function(make())), as_float32(expected), err_msg=name, strict=True)


@pytest.mark.parametrize("data", [["a", "b"], VALUES.astype(ml_dtypes.bfloat16), VALUES.astype(">f8")])
def test_array_munging_keeps_any_dtype(data):
    assert munging.repeat(data, 2).dtype == np.asarray(data).dtype


@every_source
def test_the_first_gradient_of_backward(ir, make):
    w = popxl.variable(np.ones_like(VALUES))
    assert values(addons.backward([w * 2], w, [make()])) == [(2 * VALUES).tolist()]


@pytest.mark.parametrize("name", [name for name in SOURCES if name != "lists"])
def test_popart_weights_and_constants(name):
    make, builder = SOURCES[name], popart.Builder()
    total = builder.aiOnnx.add([builder.addInitializedInputTensor(make()), builder.aiOnnx.constant(make())])
    assert_array_equal(run(ready(builder, [total]), {})[total], 2 * VALUES, strict=True)


@pytest.mark.parametrize(
    "make",
    [*SOURCES.values(), lambda: torch.tensor(VALUES).to(torch.float8_e4m3fnuz)],
    ids=[*SOURCES, "float8"],
)
def test_onnx_constants(make):
    (y,) = run_imported(popxl.from_onnx(scaling(), constants={"by": make()}), {"x": VALUES})
    assert_array_equal(y, VALUES**2, strict=True)


@pytest.mark.parametrize("value", ["many", [[1], [1, 2]], {}])
def test_an_onnx_constant_that_is_no_array(value):
    with refused(ModelImportError, r"constants\['by'\] must be an array of float32"):
        popxl.from_onnx(scaling(), constants={"by": value})
