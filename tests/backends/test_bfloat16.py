"""bfloat16 is stored narrow, computed in float32 and rounded after each op, on the same kernels as float16."""

import numpy as np
import pytest
import torch

import popxl
from popxl import ops
from popxl.backends import CpuBackend, ReferenceBackend
from tests.building import store
from tests.compiler.programs import optimised

on_each_backend = pytest.mark.parametrize("backend", [CpuBackend(), ReferenceBackend()], ids=lambda b: b.name)


def computed(backend, function, *arguments):
    """`function` of variables that hold the arguments, as float64."""
    ir = popxl.Ir()
    with ir.main_graph:
        sink = store(function(*(popxl.variable(x, downcast=False) for x in arguments)))
    with popxl.Session(ir, options=popxl.CompilationOptions(backend=backend)) as session:
        return session.run()[sink].astype(np.float64)


def network(dtype):
    """A training step with a convolution, a pool, a product, norms, a softmax and a collective."""

    def loss_of(image, kernel, weight, gain):
        rows = ops.max_pool(ops.relu(ops.conv(image, kernel)), (2, 2), (2, 2)).reshape((2, 36))
        hidden = ops.layer_norm(ops.gelu(rows @ weight), gain, gain)
        return ops.sum(ops.log1p(ops.softmax(ops.rms_norm(hidden, gain), 1)))

    ir = popxl.Ir(replication=2)
    with ir.main_graph, popxl.in_sequence():
        shapes = (2, 3, 8, 8), (4, 3, 3, 3), (36, 8), (8,)
        tensors = [popxl.variable(np.ones(shape), dtype) for shape in shapes]
        forward = ir.create_graph(loss_of, *tensors)
        backward = popxl.transforms.autodiff(forward)
        activations = backward.inputs_dict(ops.call_with_info(forward, *tensors))
        for gradient in ops.call(backward.graph, popxl.constant(1, dtype), inputs_dict=activations):
            store(ops.collectives.replicated_all_reduce(gradient))
    return ir


def test_it_gets_the_instructions_that_float16_gets():
    half, brain = (
        [(i.kind.name, len(i.operands)) for function in optimised(network(dtype)) for i in function.body]
        for dtype in (popxl.float16, popxl.bfloat16)
    )
    assert brain == half
    assert {"conv+map", "matmul+map", "softmax+map", "layer_norm", "rms_norm_grad"} <= dict(brain).keys()


@on_each_backend
def test_a_fused_chain_rounds_after_each_op_as_pytorch_does(backend):
    def chain(x, w, bias):
        y = x @ w + bias
        return y * y - bias * y

    generator = torch.Generator().manual_seed(0)
    # The sums are exact in float32 in any order, but too long for bfloat16.
    x, w = (torch.randint(-30, 30, shape, generator=generator).bfloat16() for shape in ((9, 40), (40, 67)))
    bias = (torch.randn(67, generator=generator) * 100).bfloat16()
    expected = chain(x, w, bias)
    assert not expected.equal(chain(x.float(), w.float(), bias.float()).bfloat16())
    np.testing.assert_array_equal(computed(backend, chain, x, w, bias), expected.double())


@on_each_backend
@pytest.mark.parametrize("dtype", [np.float64, np.int32, np.int64])
def test_a_cast_rounds_once(backend, dtype):
    above_a_tie = np.array([1, -1], dtype) * (2**30 + 2**22 + 1)  # float32 would drop the 1
    found = computed(backend, lambda t: ops.cast(t, popxl.bfloat16), above_a_tie)
    assert found.tolist() == [2**30 + 2**23, -(2**30) - 2**23]


@on_each_backend
@pytest.mark.parametrize("name", ["max", "min", "argmax", "argmin", "argsort", "cumsum"])
def test_nan_is_ordered_as_in_float32(backend, name):
    x = torch.tensor([[1, -2, torch.nan, 3, -torch.inf], [-0.5, 4, 4, torch.inf, -8]])
    found, expected = (computed(backend, lambda t: getattr(ops, name)(t, 1), t) for t in (x.bfloat16(), x))
    np.testing.assert_array_equal(found, expected)
