"""Runs a module both in PyTorch and through `from_torch`."""

import copy

import numpy as np
import torch
from torch.utils import _pytree as pytree

import popxl
from popxl import ops
from popxl.extending import plain_array
from tests.building import store


class Net(torch.nn.Module):
    """`function(self, x)`, with the weights `w` and `v`. Of the parts, tensors are buffers."""

    def __init__(self, function, **parts):
        super().__init__()
        self.w = torch.nn.Parameter(torch.tensor([0.3, 2.6, -1.2]))
        self.v = torch.nn.Parameter(torch.tensor([1.7, -0.4, 0.9]))
        self.function = function
        for name, part in parts.items():
            setattr(self, name, torch.nn.Buffer(part) if isinstance(part, torch.Tensor) else part)

    def forward(self, x):
        return self.function(self, x)


def tensors_in(value):
    return [t for t in pytree.tree_leaves(value) if isinstance(t, torch.Tensor)]


def run(tensors):
    """What some tensors of the main graph, which is current, hold. They are given and returned by name."""
    streams = {}
    for name, t in tensors.items():
        with popxl.ipu(t.ipu if t.producer else 0):
            streams[name] = store(t)
    with popxl.Session(popxl.gir()) as session:
        outputs = session.run()
    return {name: outputs[stream] for name, stream in streams.items()}


def results_and_gradients(model, site, slopes):
    """The outputs of a call, and as `d name` the gradients that the slopes of some outputs give the weights."""
    found = dict(zip(model.output_names, site.outputs, strict=False))
    seeds = {}
    for name, slope in slopes.items():
        seeds[model.outputs[name]] = seeds.get(model.outputs[name], 0) + slope
    if seeds and (trainable := model.trainable(*seeds)):
        info = popxl.transforms.autodiff(model.graph, list(seeds), list(trainable.values()))
        given = [popxl.constant(seeds[t], t.dtype) for t in info.inputs[: len(seeds)]]
        backward = ops.call_with_info(info.graph, *given, inputs_dict=info.inputs_dict(site))
        gradients = info.fwd_graph_ins_to_grad_parent_outs(backward)
        found |= {f"d {name}": gradients[t] for name, t in trainable.items()}
    return found


def both_ways(module, args=(), kwargs=None, reference=None, **options):
    """The model, and our values and PyTorch's by name: outputs, gradients (`d name`) and buffers after a step."""
    kwargs = kwargs or {}
    model = popxl.from_torch(module, args, kwargs, **options)
    reference = copy.deepcopy(module) if reference is None else reference
    expected = dict(zip(model.output_names, tensors_in(reference(*args, **kwargs)), strict=True))
    slopes = {name: torch.randn_like(t) for name, t in expected.items() if t.requires_grad}
    torch.autograd.backward([expected[name] for name in slopes], list(slopes.values()))
    expected |= {f"d {name}": t.grad for name, t in reference.named_parameters() if t.grad is not None}
    expected |= dict(reference.named_buffers())

    with model.ir.main_graph, popxl.in_sequence():
        found = results_and_gradients(model, model.call_with_info(*args, **kwargs), slopes)
        for name, _ in module.named_buffers():
            with popxl.ipu(model.ipus[name]):
                found[name] = ops.identity(model.variables()[name])
        return model, run(found), {name: plain_array(t) for name, t in expected.items()}


def assert_same(found, expected, tolerance=2e-5):
    assert found.keys() == expected.keys()
    for name, value in expected.items():
        assert (name, found[name].dtype, found[name].shape) == (name, value.dtype, value.shape)
        ours, value = (t.astype(np.float32) if t.dtype == "bfloat16" else t for t in (found[name], value))
        scale = max(np.abs(value[np.isfinite(value)].astype(float)).max(initial=0), 1)
        np.testing.assert_allclose(ours, value, rtol=tolerance, atol=tolerance * scale, err_msg=name)


def check(module, *args, tolerance=2e-5, ipus=None, **kwargs):
    """Assert that outputs, gradients and buffers are PyTorch's, and return the model."""
    model, found, expected = both_ways(module, args, kwargs, ipus=ipus)
    assert_same(found, expected, tolerance)
    return model
