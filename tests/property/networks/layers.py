"""The layers without windows. Each takes a network and a value, adds nodes, and returns the last one's result."""

import math
import operator

import numpy as np
import torch
import torch.nn.functional as F

import popxl
from popxl import ops
from popxl.backends import ReferenceBackend
from popxl.importers.recurrence import Stage, run_cell
from tests.building import store
from tests.property.networks.network import require

EPSILON = 0.01  # of the norms: it bounds their gain on a row that hardly varies

ACTIVATIONS = {
    "relu": (ops.relu, F.relu),
    "gelu": (ops.gelu, lambda x: F.gelu(x, approximate="tanh")),
    "geluerf": (ops.geluerf, F.gelu),
    "swish": (ops.swish, F.silu),
    "tanh": (ops.tanh, torch.tanh),
    "sigmoid": (ops.sigmoid, torch.sigmoid),
    "sin": (ops.sin, torch.sin),
    "erf": (ops.erf, torch.erf),
    "clip": (lambda x: ops.clip(x, -0.7, 1.3), lambda x: x.clip(-0.7, 1.3)),
    "bell": (lambda x: ops.exp(-x * x), lambda x: torch.exp(-x * x)),
    "log": (lambda x: ops.log(x * x + 1), lambda x: torch.log(x * x + 1)),
    "softsign": (lambda x: x / ops.sqrt(x * x + 1), lambda x: x / torch.sqrt(x * x + 1)),
}

REDUCTIONS = {
    "sum": (ops.sum, torch.sum),
    "mean": (ops.mean, torch.mean),
    "max": (ops.max, torch.amax),
    "logsumexp": (ops.logsumexp, torch.logsumexp),
}


def _either_form(net, name):
    """An op that copies, or its twin that makes a view."""
    name += net.pick("", "_")
    return name, getattr(ops, name)


def _reshaped(net, x, shape):
    return net.apply(*_either_form(net, "reshape"), torch.reshape, x, shape=tuple(shape))


def _permuted(net, x, order):
    name, form = _either_form(net, "transpose")
    return net.apply(name, lambda x, dims: form(x, dims), torch.permute, x, dims=tuple(order))


def _turned(net, x):
    rank = len(x.shape)
    return _permuted(net, x, (*range(rank - 2), rank - 1, rank - 2))


def _product(net, a, b):
    return net.apply("matmul", ops.matmul, torch.matmul, a, b, may_be_half=True)


def _sum(net, a, b):
    return net.apply("add", operator.add, operator.add, a, b)


def untied(net, x):
    """popxl and PyTorch share a gradient differently among equal maxima, so leave none."""
    return _sum(net, x, net.given(net.normal(x.shape, 0.3)))


def linear(net, x):
    inner, outer = x.shape[-1], net.pick(x.shape[-1], net.size(), net.size())
    if net.chance(0.5):
        y = _product(net, x, net.weight((inner, outer), inner))
    else:
        y = _product(net, x, _turned(net, net.weight((outer, inner), inner)))
    return _sum(net, y, net.weight((outer,))) if net.chance(0.5) else y


def batched_product(net, x):
    batch = net.broadcastable(x.shape)[:-2]
    if net.chance(0.5):
        return _product(net, x, net.weight((*batch, x.shape[-1], net.size()), x.shape[-1]))
    return _product(net, net.weight((*batch, net.size(), x.shape[-2]), x.shape[-2]), x)


def tied_weights(net, x):
    w = net.weight((x.shape[-1], net.size()), x.shape[-1])
    return _product(net, activation(net, _product(net, x, w)), _turned(net, w))


def recurrence(net, x):
    """One graph, run twice, or else a recurrent layer whose steps each get a multiple of the input."""

    def twice(x, w):
        cell = popxl.gir().create_graph(lambda x, w: ops.tanh(x @ w), x, w)
        return (ops.call(cell, *ops.call(cell, x, w), w) if net.training else ops.repeat(cell, 2, x, w))[0]

    def over_time(x, w, is_reversed):
        rows = x.reshape((-1, len(w)))
        inputs = ops.stack([rows / time for time in range(1, 5)])
        stage = Stage(inputs, w, lambda sums, states, extras: [ops.tanh(sums)])
        return ops.mean(run_cell([stage], [rows], is_reversed)[0], 0).reshape(x.shape)

    def unrolled(x, w, is_reversed):
        states = [x]
        for time in range(1, 5)[:: -1 if is_reversed else 1]:
            states.append((x / time + states[-1] @ w.T).tanh())
        return sum(states[1:]) / 4

    w = net.weight((x.shape[-1],) * 2, x.shape[-1])
    if x.shape[-1] > 4:
        return net.apply("recurrent_layer", over_time, unrolled, x, w, is_reversed=bool(len(x.shape) % 2))
    return net.apply("recurrence", twice, lambda x, w: ((x @ w).tanh() @ w).tanh(), x, w)


def _hidden_keys(net, samples, queries, keys):
    """A causal mask, a window, padding or holes. Every query sees a key."""
    ahead = np.arange(keys) - np.arange(queries)[:, None] * keys // queries
    padding = np.arange(keys) > net.arrays.integers(keys, size=(samples, 1, 1, 1))
    holes = (net.arrays.random((samples, 1, 1, keys)) < 0.3) & (np.arange(keys) > 0)
    return net.pick(ahead > 0, ahead > 0, abs(ahead) > net.size(), padding, holes)


def _masked_softmax(net, scores):
    hidden = _hidden_keys(net, scores.shape[0], *scores.shape[2:])
    fill, how = net.pick(-math.inf, -1e4), net.pick("filled", "filled", "added", "expanded", "unmasked")

    def popxl_form(scores, mask, how):
        if how == "expanded":
            mask = ops.cast(ops.broadcast_to(mask, scores.shape), scores.dtype) * -1e4
        masked = ops.masked_fill(scores, mask, fill) if how == "filled" else scores + mask
        return ops.softmax(masked, -1)

    def torch_form(scores, mask, how):
        return scores.masked_fill(mask.abs() > 1 if how == "added" else mask, -math.inf).softmax(-1)

    if how == "unmasked":
        return net.apply("softmax", ops.softmax, torch.softmax, scores, may_be_half=True, axis=-1)
    net.masks.append(net.given(np.float32(hidden * -1e4) if how == "added" else hidden))
    return net.apply("masked_softmax", popxl_form, torch_form, scores, net.masks[-1], how=how)


def attention(net, x):
    """Either the queries or the keys may be weights instead, so that any input can meet a long sequence."""
    *batch, length, width = x.shape
    heads, samples = net.divisor(width), math.prod(batch)
    depth, other = width // heads, net.pick(40, 70, 110, 200)
    learned = net.pick(None, "queries", "keys", "keys")

    def split(fan_in, is_learned):
        if is_learned:
            return net.weight((net.pick(1, samples), heads, other, depth), fan_in // width)
        projected = _product(net, x, net.weight((width, width), fan_in))
        return _permuted(net, _reshaped(net, projected, (samples, length, heads, -1)), (0, 2, 1, 3))

    q = split(width * depth, learned == "queries")
    scores = _product(net, q, _turned(net, split(width, learned == "keys")))
    shares = _masked_softmax(net, _scaled(net, scores, 0.7) if net.chance(0.5) else scores)
    shares = dropout(net, shares) if net.chance(0.2) else shares
    y = _permuted(net, _product(net, shares, split(width, learned == "keys")), (0, 2, 1, 3))
    return _reshaped(net, y, (samples, other, width) if learned == "queries" else x.shape)


def _gathered(net, x, axis, shape):
    indices = net.given(net.arrays.integers(x.shape[axis], size=shape, dtype=np.int32))
    return net.apply(
        "gather", ops.gather, lambda x, at, axis: x[(*[slice(None)] * axis, at.long())], x, indices, axis=axis
    )


def embedding(net, x):
    return _sum(net, x, _gathered(net, net.weight((net.size(), x.shape[-1])), 0, x.shape[:-1]))


def gather(net, x):
    return _gathered(net, x, net.axis(x), (net.size(),))


def _standardised(x, axes):
    return (x - x.mean(axes, keepdim=True)) / torch.sqrt(x.var(axes, correction=0, keepdim=True) + EPSILON)


def _affine(z, scale, bias):
    return (z.movedim(1, -1) * scale + bias).movedim(-1, 1)


def _norm(net, name, popxl_form, standardise, x, **settings):
    def torch_form(x, scale, bias, **settings):
        return _affine(standardise(x, **settings), scale, bias)

    scale, bias = net.weight(x.shape[1:2]), net.weight(x.shape[1:2])
    return net.apply(name, popxl_form, torch_form, x, scale, bias, may_be_half=True, **settings)


def layer_norm(net, x):
    rows = _reshaped(net, x, (-1, x.shape[-1]))
    y = _norm(
        net, "layer_norm", lambda *ts: ops.layer_norm(*ts, EPSILON), lambda x: _standardised(x, 1), rows
    )
    return _reshaped(net, y, x.shape)


def group_norm(net, x):
    def standardise(x, groups):
        return _standardised(x.reshape(len(x), groups, -1), 2).reshape(x.shape)

    def popxl_form(*tensors, groups):
        return ops.group_norm(*tensors, groups, EPSILON)

    return _norm(net, "group_norm", popxl_form, standardise, x, groups=net.divisor(x.shape[1]))


def batch_norm(net, x):
    def popxl_form(*tensors):
        return ops.batch_norm_training(*tensors, EPSILON)[0]

    return _norm(net, "batch_norm", popxl_form, lambda x: _standardised(x, (0, *range(2, x.ndim))), x)


def frozen_batch_norm(net, x):
    channels = x.shape[1:2]
    return net.apply(
        "batch_norm_inference",
        lambda *tensors: ops.batch_norm_inference(*tensors, EPSILON),
        lambda x, w, b, mean, var: _affine(_affine(x, 1, -mean), w / torch.sqrt(var + EPSILON), b),
        x,
        net.weight(channels),
        net.weight(channels),
        net.given(net.normal(channels)),
        net.given(abs(net.normal(channels)) + 0.5),
    )


def rms_norm(net, x):
    def torch_form(x, weight, eps):
        return x / torch.sqrt(x.square().mean(-1, keepdim=True) + eps) * weight

    weight = net.weight(x.shape[-1:])
    return net.apply("rms_norm", ops.rms_norm, torch_form, x, weight, may_be_half=True, eps=EPSILON)


def softmax(net, x):
    def torch_form(x, axis):
        """popxl's takes in the later axes too."""
        return x.flatten(axis).softmax(-1).reshape(x.shape)

    axis = net.pick(-1, net.axis(x))
    y = net.apply("softmax", ops.softmax, torch_form, x, may_be_half=True, axis=axis)
    return _scaled(net, y, math.prod(x.shape[axis:]) ** 0.5)


def log_softmax(net, x):
    return _scaled(
        net, net.apply("log_softmax", ops.log_softmax, torch.log_softmax, x, axis=net.axis(x)), 0.3
    )


def _scaled(net, x, factor):
    return net.apply("scale", lambda x, by: x * by, lambda x, by: x * by, x, by=factor)


def reduction(net, x):
    """Either the result goes on alone, or it is broadcast back over its source."""
    name, axes = net.pick(*REDUCTIONS), tuple(sorted({net.axis(x), net.axis(x)}))
    keepdims = len(x.shape) - len(axes) < 2 or net.chance(0.5)
    source = untied(net, x) if name == "max" else x
    y = net.apply(name, *REDUCTIONS[name], source, axis=axes, keepdims=keepdims)
    if name == "sum":
        y = _scaled(net, y, math.prod(y.shape) / math.prod(x.shape))
    return net.apply("sub", operator.sub, operator.sub, x, y) if keepdims and net.chance(0.8) else y


def activation(net, x):
    name = net.pick("relu", "gelu", *ACTIVATIONS)
    popxl_form, torch_form = ACTIVATIONS[name]
    if not net.training and hasattr(ops, f"{name}_") and net.chance(0.5):  # autodiff refuses writes
        return net.apply(f"{name}_", getattr(ops, f"{name}_"), torch_form, _scaled(net, x, 1.25))
    return net.apply(name, popxl_form, torch_form, x)


def scale_or_shift(net, x):
    form = net.pick(operator.add, operator.mul)
    return net.apply(form.__name__, form, form, x, net.weight(net.broadcastable(x.shape)), may_be_half=True)


def residual(net, x):
    earlier = net.pick(*(value for value in net.features if value.shape == x.shape))
    if net.chance(0.3):
        return net.apply("gate", lambda x, y: x * ops.sigmoid(y), lambda x, y: x * y.sigmoid(), x, earlier)
    if not net.training and net.chance(0.5):
        return net.apply("add_", ops.add_, operator.add, _scaled(net, x, 0.5), earlier)
    return _sum(net, x, earlier)


def through_float16(net, x):
    require(net.mixed)
    return net.apply("identity", lambda x: x, lambda x: x, x, may_be_half=True)


def concat(net, x):
    name, form = _either_form(net, "concat")
    parts = net.rng.sample([x, net.pick(activation, scale_or_shift)(net, x)], 2)
    return net.apply(
        name,
        lambda *ts, axis: form(ts, axis),
        lambda *ts, axis: torch.cat(ts, axis),
        *parts,
        axis=net.axis(x),
    )


def subrange(net, x):
    def torch_form(x, start, stop, step, axis):
        return x.index_select(axis, torch.tensor(range(x.shape[axis])[start:stop:step]))

    axis, step = net.axis(x), net.pick(1, 1, 2, -1)
    start = net.rng.randint(0, x.shape[axis] // 3)
    stop = x.shape[axis] - net.rng.randint(0, x.shape[axis] // 3)
    start, stop = (start, stop) if step > 0 else (stop - 1, None)
    return net.apply(*_either_form(net, "slice"), torch_form, x, start=start, stop=stop, step=step, axis=axis)


def pad(net, x):
    def torch_form(x, pad_width, mode):
        """NumPy pads the elements' numbers, where 0 stands for the fill."""
        numbers = np.pad(np.arange(1, x.numel() + 1).reshape(x.shape), pad_width, mode)
        return F.pad(x.flatten(), (1, 0))[torch.tensor(numbers)]

    widths = tuple((net.pick(0, 0, 1, 2), net.pick(0, 0, 1)) for _ in x.shape)
    mode = net.pick("constant", "constant", "edge", "reflect")
    return net.apply("pad", ops.pad, torch_form, x, pad_width=widths, mode=mode)


def transpose(net, x):
    return _permuted(net, x, net.rng.sample(range(len(x.shape)), len(x.shape)))


def reshape(net, x):
    """Split an axis in two, or merge it with the next."""
    axis = net.axis(x)
    if net.chance(0.5):
        require(len(x.shape) < 5)
        return _reshaped(net, x, (*x.shape[:axis], net.divisor(x.shape[axis]), -1, *x.shape[axis + 1 :]))
    require(len(x.shape) > 2)
    return _reshaped(net, x, (*x.shape[:axis], -1, *x.shape[axis + 2 :]))


def _random(net, name, x, draw, popxl_form, combine):
    """PyTorch is given the numbers that a program of `draw` alone gives on the reference back end."""
    seed, ir = net.given(popxl.create_seeds(net.rng.getrandbits(32))), popxl.Ir()
    with ir.main_graph:
        stream = store(draw(popxl.constant(seed.data)))
    with popxl.Session(ir, options=popxl.CompilationOptions(backend=ReferenceBackend())) as session:
        numbers = torch.tensor(session.run()[stream])
    return net.apply(name, popxl_form, lambda x, seed: combine(x, numbers), x, seed)


def dropout(net, x):
    ratio, shape = net.pick(0.1, 0.5), net.pick(x.shape, x.shape, net.broadcastable(x.shape))

    def dropped(x, seed):
        return ops.dropout(x, seed, ratio) if shape == x.shape else ops.shaped_dropout(x, seed, shape, ratio)

    def mask(seed):
        return dropped(popxl.constant(np.ones(shape, np.float32)), seed)

    return _random(net, f"dropout{list(shape)}", x, mask, dropped, operator.mul)


def noise(net, x):
    op, shape = net.pick(ops.random_uniform, ops.random_normal), net.pick(x.shape, net.broadcastable(x.shape))
    name = f"{op.__name__}{list(shape)}"
    return _random(
        net, name, x, lambda seed: op(seed, shape), lambda x, seed: x + op(seed, shape), operator.add
    )


def loss(net, y):
    """Sums, not means, so that the gradients are near 1 too."""
    if net.chance(0.7):
        factors = net.given(net.normal(y.shape))
        return net.apply("weighted_sum", lambda y, t: ops.sum(y * t), lambda y, t: (y * t).sum(), y, factors)
    logits = _reshaped(net, y, (-1, y.shape[-1]))
    labels = net.given(net.arrays.integers(y.shape[-1], size=logits.shape[0], dtype=np.int32))

    def torch_form(logits, labels, reduction):
        return F.cross_entropy(logits, labels.long(), reduction=reduction)

    return net.apply("cross_entropy", ops.cross_entropy, torch_form, logits, labels, reduction="sum")


PRODUCTS = (linear, linear, batched_product, tied_weights, recurrence, attention)
NORMS = (layer_norm, group_norm, batch_norm, frozen_batch_norm, rms_norm, softmax, log_softmax, reduction)
ELEMENTWISE = (activation, activation, scale_or_shift, residual, residual, through_float16, dropout, noise)
MOVES = (embedding, gather, concat, subrange, pad, transpose, reshape)
