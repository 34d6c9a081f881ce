"""Attention runs in strips that store no scores, and gives what its separate ops give."""

from unittest import mock

import _popxl_engine
import numpy as np
import pytest
import torch

import poptorch
import popxl
from popxl import ops
from popxl.backends import CpuBackend
from popxl.backends.cpu.attention_stages import gradient_bound
from popxl.compiler import compile as compile_ir
from tests.building import store
from tests.importers.onnx.running import run as run_onnx
from tests.importers.onnx.running import single

RNG = np.random.default_rng(0)


def operands(queries, keys, depth, width=7, batch=(2, 3), dtype=np.float32):
    """q, k, v and the result's gradient."""
    shapes = (queries, depth), (keys, depth), (keys, width), (queries, width)
    return [RNG.standard_normal((*batch, *shape)).astype(dtype) for shape in shapes]


def attend(mask=lambda scores: scores, after=lambda weights: weights):
    return lambda q, k, v: after(ops.softmax(mask(q @ k.transpose((0, 1, 3, 2)) * 0.25), -1)) @ v


class Step:
    """A function's result and its gradients, with and without the optimisation."""

    def __init__(self, function, arrays, wanted=slice(None), between=lambda *inputs: None):
        self.ir = popxl.Ir()
        with self.ir.main_graph, popxl.in_sequence():
            self.sources = [popxl.h2d_stream(a.shape, popxl.dtype.as_dtype(a)) for a in arrays]
            *inputs, dy = map(ops.host_load, self.sources)
            forward = self.ir.create_graph(lambda *ts: function(*ts), *inputs)
            backward = popxl.transforms.autodiff(forward, forward.outputs[:1], forward.inputs[wanted])
            site = ops.call_with_info(forward, *inputs)
            between(*inputs)
            gradients = ops.call(backward.graph, dy, inputs_dict=backward.inputs_dict(site))
            self.results = [store(t) for t in (site.outputs[0], *gradients)]
        self.options = popxl.CompilationOptions(backend=CpuBackend(), verify_passes=True)
        self.body = self.options.backend.optimise(compile_ir(self.ir, self.options), self.options).body
        self.kernels = [instruction for instruction in self.body if instruction.kind.name == "attention"]

    def check(self, *runs, tolerance=1e-5):
        """Returns the results of the last run."""
        found = []
        for options in (popxl.CompilationOptions(disabled="attention"), self.options):
            with popxl.Session(self.ir, options=options) as session:
                outputs = [session.run(dict(zip(self.sources, arrays, strict=True))) for arrays in runs]
            found.append([output[stream].astype(np.float64) for output in outputs for stream in self.results])
        for plain, fused in zip(*found, strict=True):
            size = abs(plain[np.isfinite(plain)]).max(initial=0)
            np.testing.assert_allclose(fused, plain, atol=tolerance * size, rtol=0)
        return found[1][-len(self.results) :]


@pytest.mark.parametrize(
    ("queries", "keys", "depth", "width", "batch"),
    [(3, 2, 1, 1, (2, 3)), (53, 131, 67, 70, (2, 3)), (97, 300, 5, 17, (3, 3)), (401, 77, 9, 33, (1, 2))],
)
def test_values_and_gradients_agree_with_pytorch(queries, keys, depth, width, batch):
    arrays = operands(queries, keys, depth, width, batch)
    place = np.arange(keys) - np.arange(queries)[:, None] * keys // queries
    bias = np.where((place > 0) | (place < -70), -np.inf, place / 64).astype(np.float32)
    step = Step(attend(lambda scores: scores + bias), arrays)
    assert len(step.kernels) == 2
    assert all(kernel.attributes["gradient_bound"] for kernel in step.kernels)
    assert step.kernels[1].attributes["resumes"] == (keys <= 2 * depth)
    *inputs, dy = (torch.tensor(a, dtype=torch.float64, requires_grad=True) for a in arrays)
    y = torch.nn.functional.scaled_dot_product_attention(*inputs, torch.tensor(bias).double(), scale=0.25)
    for actual, expected in zip(step.check(arrays), (y, *torch.autograd.grad(y, inputs, dy)), strict=True):
        np.testing.assert_allclose(actual, expected.detach(), atol=2e-5)


@pytest.mark.parametrize(("dtype", "depth"), [(np.float32, 8), (np.float32, 80), (np.float16, 8)])
def test_skipping_masked_keys_hides_nothing(dtype, depth):
    q, k, v, dy = operands(60, 150, depth, batch=(1, 2), dtype=dtype)
    causal = np.where(np.tri(60, 150), 0, -1e4).astype(dtype)
    ordinary = {"q": q, "k": k, "v": v, "mask": causal, "dy": dy}

    def changed(name, index, value):
        arrays = {key: array.copy() for key, array in ordinary.items()}
        arrays[name][index] = value
        return list(arrays.values())

    least = np.finfo(dtype).min
    runs = [
        changed("k", (0, 0, 140, 0), 6e4),  # outweighs the mask
        changed("v", (0, 0, 140), 6e4),  # overflows float16 in the gradient
        *(changed(name, (0, 1, -1, 0), x) for name in ("q", "k", "v", "dy") for x in (np.inf, np.nan)),
        *(changed("mask", 7, x) for x in (-np.inf, least, -1e4)),  # a row is wholly masked
        *(changed("mask", (7, column), x) for column in (0, 149) for x in (np.inf, np.nan, -3)),
        changed("mask", np.s_[:, :70], least),
    ]
    step = Step(masked, runs[0], slice(3))
    assert [kernel.attributes["gradient_bound"] > 0 for kernel in step.kernels] == [True, True]
    step.check(*runs, tolerance=2e-3)


def floats(*values):
    return [popxl.constant(value, popxl.float32) for value in values]


def seed():
    return popxl.constant(np.array([1, 2], np.uint32))


def merged_heads(q, k, v):
    scores = q.reshape((6, 40, -1)) @ k.reshape((6, 40, -1)).transpose((0, 2, 1))
    return (
        ops.softmax(scores.reshape((2, 3, 40, 40)) + np.tri(40), -1).reshape((6, 40, 40))
        @ v.reshape((6, 40, -1))
    ).reshape(v.shape)


def late_values(q, k, v):
    return ops.softmax(q @ k.transpose((0, 1, 3, 2)), -1) @ ops.tanh(v)


def reused_weights(q, k, v):
    weights = ops.softmax(q @ k.transpose((0, 1, 3, 2)), -1)
    return weights @ v + ops.max(weights, -1, keepdims=True)


FORMS = {
    "dropout": (
        attend(
            lambda s: ops.masked_fill(s, popxl.constant(np.tri(40) == 0), -1e4),
            lambda p: ops.dropout(p, seed(), 0.3),
        ),
        2,
    ),
    "wide softmax": (attend(lambda s: ops.cast(s, popxl.float32), lambda p: ops.cast(p, popxl.float16)), 2),
    "merged heads": (merged_heads, 2),
    "late values": (late_values, 3),
    "reused weights": (reused_weights, 0),
    "reused scores": (attend(lambda s: ops.tanh(s) * 30), 0),
    "transposed scores": (attend(lambda s: s.transpose((0, 1, 3, 2))), 0),
}


@pytest.mark.parametrize("name", FORMS)
def test_other_forms(name):
    arrays = operands(40, 40, 4, dtype=np.float16)
    step = Step(FORMS[name][0], arrays)
    assert len(step.kernels) == FORMS[name][1]
    step.check(arrays, tolerance=1e-3)


def test_float16_rounds_between_the_ops():
    q, k, v, dy = operands(33, 33, 1, dtype=np.float16)
    step = Step(attend(lambda scores: scores + 2000), [q, k, v, dy])  # which leaves whole numbers
    assert len(step.kernels) == 2
    step.check([q, k, v, dy], tolerance=1e-3)


def masked(q, k, v, mask):
    return attend(lambda scores: scores + mask)(q, k, v)


def test_a_mask_that_changes_before_the_gradient_is_not_read_again():
    *inputs, dy = operands(20, 300, 2)
    arrays = [*inputs, np.tri(20, 300, dtype=np.float32), dy]
    step = Step(masked, arrays, slice(3), between=lambda *ts: store(ops.scaled_add_(ts[3], ts[3], b=4.0)))
    assert not step.kernels
    step.check(arrays)


def test_grouped_heads_and_an_expanded_mask_are_not_copied():
    def function(q, k, v, padding):
        k, v = (ops.repeat_interleave(t, 3, 1) for t in (k, v))
        expanded = ops.broadcast_to(padding, (2, 1, 30, 90))
        return masked(q, k, v, ops.where(ops.greater(expanded, *floats(0)), *floats(0, -np.inf)))

    (q, *_, dy), (_, k, v, _) = operands(30, 90, 5, batch=(2, 6)), operands(30, 90, 5, batch=(2, 2))
    arrays = [q, k, v, np.float32([20, 77]).reshape(2, 1, 1, 1) - np.arange(90, dtype=np.float32), dy]
    step = Step(function, arrays, slice(3))
    before = step.body[: step.body.index(step.kernels[0])]
    assert all(i.operands[-1].size <= 180 for i in before if i.kind.name != "host_load")
    step.check(arrays)


@pytest.mark.parametrize("source", ["torch", "onnx"])
def test_imported_attention_skips_keys_and_gives_zeros_for_a_masked_row(source):
    (q, *_), (_, k, v, _) = operands(20, 90, 8, batch=(2, 4)), operands(20, 90, 8, batch=(2, 2))
    mask = np.tri(20, 90, dtype=bool)
    mask[3] = False
    tensors = [torch.tensor(a) for a in (q, k, v, mask)]

    class Module(torch.nn.Module):
        def forward(self, *inputs):
            return torch.nn.functional.scaled_dot_product_attention(*inputs, enable_gqa=True)

    with mock.patch("popxl.backends.cpu.attention.gradient_bound", wraps=gradient_bound) as asked:
        if source == "onnx":
            (y,) = run_onnx(*single("Attention", 23, [q, k, v, mask]))
        else:
            y = poptorch.inferenceModel(Module())(*tensors)
    assert gradient_bound(*asked.call_args.args) > 0
    np.testing.assert_allclose(y, Module()(*tensors), atol=2e-6)


def test_a_single_query_keeps_its_products():
    assert not Step(attend(), operands(1, 2000, 8)).kernels


def test_the_thread_count_changes_nothing():
    arrays = operands(401, 90, 6, batch=(1, 1))
    step, before, found = Step(attend(), arrays), _popxl_engine.thread_count(), []
    try:
        for threads in (1, 3):
            _popxl_engine.set_thread_count(threads)
            found.append(step.check(arrays))
    finally:
        _popxl_engine.set_thread_count(before)
    np.testing.assert_equal(*found)


def test_a_cross_entropy_reads_its_logits_once_each_way():
    logits, labels = (
        RNG.standard_normal((9, 77)).astype(np.float32) * 9,
        RNG.integers(77, size=9, dtype=np.int32),
    )
    logits[0, labels[0] - 1], logits[1, 5], logits[2, 70] = -np.inf, np.nan, np.inf
    arrays = [logits, np.ones(9, np.float32)]
    step = Step(lambda x: ops.cross_entropy(x, popxl.constant(labels), reduction="none"), arrays)
    wide = [i.kind.name for i in step.body if i.operands[0].size == logits.size and "host" not in i.kind.name]
    assert sorted(wide) == ["exp_sums", "softmax+map", "take_along_axis"]
    x = torch.tensor(logits, requires_grad=True)
    loss = torch.nn.functional.cross_entropy(x, torch.tensor(labels).long(), reduction="none")
    for actual, expected in zip(step.check(arrays), (loss, *torch.autograd.grad(loss.sum(), x)), strict=True):
        np.testing.assert_allclose(actual, expected.detach(), rtol=1e-6, atol=1e-6)
