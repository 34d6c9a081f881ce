"""The engine's own forms of batch norm, of a pool that breaks ties, and of a convolution's update."""

import numpy as np
import pytest
import torch
from torch.nn import functional

import popxl
from popxl import ops
from popxl.backends import CpuBackend
from popxl.compiler.memory import lifetimes
from tests.building import store, values
from tests.compiler.programs import built, optimised


def gradients(forward, inputs, seeds):
    graph = popxl.gir().create_graph(forward, *inputs)
    site, info = ops.call_with_info(graph, *inputs), popxl.transforms.autodiff(graph)
    return *site.outputs, *ops.call(info.graph, *seeds, inputs_dict=info.inputs_dict(site))


@pytest.mark.parametrize(
    ("shape", "dtype", "mean", "error"),
    [
        ((5, 19, 7, 9), "float32", 1e5, 2e-6),
        ((300, 9), "float32", 0, 2e-6),
        ((3, 8, 50), "float16", 99, 1e-3),
    ],
)
def test_batch_norm_and_the_gradients_of_its_three_results(ir, shape, dtype, mean, error):
    rng, axes, vector = np.random.default_rng(0), (0, *range(2, len(shape))), shape[1:2]
    arrays = [rng.standard_normal(each) for each in (shape, vector, vector) * 2]
    arrays = [array.astype(dtype) for array in (arrays[0] + mean, *arrays[1:])]
    x, scale, bias, *seeds = (torch.tensor(array).double().requires_grad_() for array in arrays)
    results = functional.batch_norm(x, None, None, scale, bias, True), x.mean(axes), x.var(axes, correction=0)
    expected = *results, *torch.autograd.grad(results, (x, scale, bias), seeds)
    tensors = list(map(popxl.variable, arrays))
    found = values(*gradients(lambda *ts: ops.batch_norm_training(*ts), tensors[:3], tensors[3:]))
    for result, wanted in zip(found, expected, strict=True):
        np.testing.assert_allclose(result, wanted.detach(), rtol=0, atol=error * wanted.abs().max().item())


def test_a_step_stores_neither_deviations_nor_positions_nor_the_weights_gradient():
    def forward(x, w, scale):
        y = ops.relu(ops.batch_norm_training(ops.conv(x, w), scale, scale)[0])
        return ops.max_pool_breaking_ties(y, (2, 2), (2, 2))

    def step(_):
        shapes = (2, 3, 6, 6), (8, 3, 3, 3), (8,), (2, 8, 2, 2)
        x, w, scale, seed = (popxl.variable(np.ones(shape, np.float32)) for shape in shapes)
        with popxl.in_sequence():
            ops.scaled_add_(w, gradients(forward, (x, w, scale), [seed])[-2], b=-0.1)

    kinds = [instruction.kind.name for function in optimised(built(step)) for instruction in function.body]
    assert kinds.count("channel_moments") == 2
    assert {"max_pool_taps", "max_pool_taps_grad+map", "conv_weight_grad+map"} <= set(kinds)
    assert not {"sum", "put_along_axis_"} & set(kinds)


@pytest.mark.parametrize("disabled", [(), "recompute"])
@pytest.mark.parametrize(
    "activations", [(ops.tanh, torch.tanh), (ops.swish, functional.silu)], ids=["tanh", "swish"]
)
def test_a_deep_network_keeps_one_image_for_each_layer_and_trains_as_pytorch_does(activations, disabled):
    """The gradient of tanh reads its result, and that of swish its operand."""
    layers, shape, rng = 12, (3, 8, 9, 7), np.random.default_rng(0)
    image, seed = rng.standard_normal((2, *shape), np.float32)
    arrays = [rng.normal(0.1, 0.5, each).astype(np.float32) for each in [(8, 8, 3, 3), 8, 8] * layers]

    def forward(x, *weights):
        for at in range(0, len(weights), 3):
            w, scale, bias = weights[at : at + 3]
            x = activations[0](ops.batch_norm_training(ops.conv(x, w, padding=(1,) * 4), scale, bias)[0])
        return x

    def torch_step(arrays):
        x, weights = torch.tensor(image).double(), [torch.tensor(a).double().requires_grad_() for a in arrays]
        for at in range(0, len(weights), 3):
            w, scale, bias = weights[at : at + 3]
            x = functional.conv2d(x, w, padding=1)
            x = activations[1](functional.batch_norm(x, None, None, scale, bias, True))
        found = torch.autograd.grad(x, weights, torch.tensor(seed).double())
        return [(w - 0.1 * g).detach() for w, g in zip(weights, found, strict=True)]

    ir = popxl.Ir()
    with ir.main_graph, popxl.in_sequence():
        x, dy, *weights = map(popxl.variable, (image, seed, *arrays))
        y, *found = gradients(forward, (x, *weights), [dy])
        for w, gradient in zip(weights, found[-len(weights) :], strict=True):
            ops.scaled_add_(w, gradient, b=-0.1)
        store(y)
    options = popxl.CompilationOptions(backend=CpuBackend(), disabled=disabled, verify_passes=True)
    body = options.backend.optimise(popxl.compiler.compile(ir, options), options).body
    spans = [span for buffer, span in lifetimes(body).items() if buffer.size == image.size]
    held = max(sum(first <= at <= last for first, last in spans) for at in range(len(body)))
    assert held >= 2 * layers if disabled else held <= layers + 10  # the last few layers keep all theirs
    with popxl.Session(ir, options=options) as session:
        for start in (arrays, [-array for array in arrays]):
            session.write_variables_data(dict(zip(weights, start, strict=True)))
            session.run()
            for w, wanted in zip(weights, torch_step(start), strict=True):
                np.testing.assert_allclose(session.get_tensor_data(w), wanted, rtol=0, atol=2e-4)
