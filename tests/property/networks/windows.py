"""The layers that slide a window over one to three spatial axes."""

import math

import torch
import torch.nn.functional as F

from popxl import ops
from tests.property.networks.layers import untied
from tests.property.networks.network import require


def _spatial_rank(x):
    require(len(x.shape) > 2)
    return len(x.shape) - 2


def _each(net, count, *options):
    return tuple(net.pick(*options) for _ in range(count))


def _padded(x, padding, fill=0.0):
    """popxl lists the starts and then the ends. Negative widths crop."""
    rank = x.ndim - 2
    return F.pad(x, [width for axis in reversed(range(rank)) for width in padding[axis::rank]], value=fill)


def _spans(kernel, dilation):
    return [(taps - 1) * step + 1 for taps, step in zip(kernel, dilation, strict=True)]


def _require_a_place(x, kernel, padding, dilation):
    for axis, span in enumerate(_spans(kernel, dilation)):
        require(span <= x.shape[2 + axis] + sum(padding[axis :: len(kernel)]))


def _plain(rank, taps):
    """The kernel and the settings of a window that keeps the image's size."""
    ones = (1,) * rank
    return (taps,) * rank, {"stride": ones, "padding": (taps // 2,) * 2 * rank, "dilation": ones, "groups": 1}


def _filters(net, x):
    """The number of filters, their kernel and the settings."""
    rank, channels = _spatial_rank(x), x.shape[1]
    kernel, settings = _plain(rank, net.pick(1, 3))
    if net.chance(0.6):
        kernel = _each(net, rank, 1, 2, 3, 3, 5)
        settings["stride"], settings["dilation"] = _each(net, rank, 1, 1, 2, 3), _each(net, rank, 1, 1, 2)
        settings["padding"] = _each(net, 2 * rank, 0, 0, 1, 2)
    settings["groups"] = groups = net.pick(1, 1, channels, net.divisor(channels))
    filters = net.pick(channels, net.size()) if groups == 1 else groups * net.pick(1, 1, 2, 5)
    return filters, kernel, settings


def _convolved(net, x, filters, kernel, settings):
    def torch_form(x, w, padding, **settings):
        return getattr(F, f"conv{x.ndim - 2}d")(_padded(x, padding), w, **settings)

    _require_a_place(x, kernel, settings["padding"], settings["dilation"])
    each = (x.shape[1] // settings["groups"], *kernel)
    w = net.weight((filters, *each), math.prod(each))
    return net.apply("conv", ops.conv, torch_form, x, w, may_be_half=True, **settings)


def conv(net, x):
    return _convolved(net, x, *_filters(net, x))


def wide_3x3(net, x):
    """With enough channels for Winograd's method."""
    require(len(x.shape) == 4)
    if x.shape[1] < 16:
        x = _convolved(net, x, net.pick(16, 19, 32), *_plain(2, 1))
    kernel, settings = _plain(2, 3)
    settings["padding"] = net.pick(settings["padding"], _each(net, 4, 0, 1, 2))
    return _convolved(net, x, net.pick(16, 17, 24, 40, 70), kernel, settings)


def conv_transpose(net, x):
    def torch_form(x, w, padding, **settings):
        whole = getattr(F, f"conv_transpose{x.ndim - 2}d")(x, w, **settings)
        return _padded(whole, [-width for width in padding])

    filters, kernel, settings = _filters(net, x)
    for axis, span in enumerate(_spans(kernel, settings["dilation"])):
        whole = (x.shape[2 + axis] - 1) * settings["stride"][axis] + span
        require(whole > sum(settings["padding"][axis :: len(kernel)]))
    fan_in = x.shape[1] // settings["groups"] * math.prod(kernel)
    w = net.weight((x.shape[1], filters // settings["groups"], *kernel), fan_in)
    return net.apply("conv_transpose", ops.conv_transpose, torch_form, x, w, may_be_half=True, **settings)


def _max_pool(x, padding, **window):
    return getattr(F, f"max_pool{x.ndim - 2}d")(_padded(x, padding, -math.inf), **window)


def _average_pool(x, padding, **window):
    """Padding does not count."""
    average = getattr(F, f"avg_pool{x.ndim - 2}d")
    return average(_padded(x, padding), **window) / average(_padded(torch.ones_like(x), padding), **window)


def pool(net, x):
    rank = _spatial_rank(x)
    kernel = _each(net, rank, 1, 2, 2, 3)
    padding = tuple(net.pick(0, taps // 2) for taps in kernel * 2)
    _require_a_place(x, kernel, padding, (1,) * rank)
    window = {"kernel_size": kernel, "stride": net.pick(kernel, _each(net, rank, 1, 2)), "padding": padding}
    if net.chance(0.5):
        form = ops.max_pool_breaking_ties if x.shape[1] % 2 else ops.max_pool
        return net.apply("max_pool", form, _max_pool, untied(net, x), **window)
    return net.apply("average_pool", ops.average_pool, _average_pool, x, may_be_half=True, **window)


WINDOWS = (conv, conv, wide_3x3, conv_transpose, pool, pool)
