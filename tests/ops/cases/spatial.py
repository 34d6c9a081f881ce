import itertools
import math

import numpy as np
import torch
from torch.nn import functional

from popxl import ops
from popxl.errors import DTypeError, ShapeError
from tests.ops.table import FROM_ORACLE, UNCHECKED, Case, Input, Reject, distinct, given, on_arrays


def padded(t, padding, value=0.0):
    rank = t.dim() - 2
    ends = [padding[side + axis] for axis in reversed(range(rank)) for side in (0, rank)]
    return functional.pad(t, ends, value=value)


def convolution(padding=None, stride=1, dilation=1, groups=1):
    def oracle(t, weight):
        convolve = getattr(functional, f"conv{t.dim() - 2}d")
        return convolve(padded(t, padding or [0] * 6), weight, None, stride, 0, dilation, groups)

    return oracle


def transposed(crop, stride=1, dilation=1, groups=1):
    """The full result, less `crop` at the starts and ends. A negative crop adds zeros."""

    def oracle(t, weight):
        convolve = getattr(functional, f"conv_transpose{t.dim() - 2}d")
        return padded(convolve(t, weight, None, stride, 0, 0, groups, dilation), [-n for n in crop])

    return oracle


def pooling(combine, kernel, stride=None, padding=None, dilation=None, spread=None, frame=None):
    """Visits each window in turn, and combines the real elements that it holds."""
    rank = len(kernel)
    stride, dilation, spread = (values or [1] * rank for values in (stride, dilation, spread))
    padding, frame = (values or [0] * 2 * rank for values in (padding, frame))

    def members(axis, size):
        line = [None] * (spread[axis] * (size - 1) + 1)
        line[:: spread[axis]] = range(size)
        line = [None] * padding[axis] + line + [None] * padding[rank + axis]
        span = dilation[axis] * (kernel[axis] - 1) + 1
        starts = range(0, len(line) - span + 1, stride[axis])
        return [[i for i in line[s : s + span : dilation[axis]] if i is not None] for s in starts]

    def oracle(t):
        axes = [members(axis, size) for axis, size in enumerate(t.shape[2:])]
        values = [
            combine(t[(..., *np.ix_(*held))].flatten(2), 2) if all(held) else t.new_zeros(t.shape[:2])
            for held in itertools.product(*axes)
        ]
        return padded(torch.stack(values, 2).reshape(*t.shape[:2], *map(len, axes)), frame)

    return oracle


def aligned(bins, scale, ratio):
    def samples(low, high, count, size):
        """A row per bin, with the weight of each element."""
        width = ((high - low) * scale).clamp(min=1) / count
        n = ratio or math.ceil(width.item())
        at = low * scale + (torch.arange(count * n).double().reshape(count, n, 1) + 0.5) / n * width
        return ((1 - (torch.arange(size) - at.clamp(0, size - 1)).abs()).relu() * (at <= size)).mean(1)

    def oracle(t, rois, images):
        height, width = t.shape[2:]
        return torch.stack(
            [
                samples(y1, y2, bins[0], height) @ t[image] @ samples(x1, x2, bins[1], width).T
                for (x1, y1, x2, y2), image in zip(rois, images, strict=True)
            ]
        )

    return oracle


def conv(name, t, weight, oracle=None, fields=None, **kwargs):
    fields = {"twice": False, "saves": 2, **(fields or {})}
    return Case(
        ops.conv, oracle or convolution(**kwargs), [t, weight], kwargs, name=name, tolerance=2, **fields
    )


def conv_transpose(name, t, weight, crop, fields=None, **kwargs):
    oracle = transposed(crop, **{key: kwargs[key] for key in {"stride", "dilation", "groups"} & set(kwargs)})
    return Case(ops.conv_transpose, oracle, [t, weight], kwargs, name=name, **(fields or VALUES))


def pools(name, shape, expected, fields=None, **kwargs):
    """A row for each pool. `expected` has the arguments of `pooling`."""
    return [
        Case(op, pooling(combine, *expected), [shape], kwargs, name=name, data=distinct, **(fields or ONCE))
        for op, combine in [(ops.max_pool, torch.amax), (ops.average_pool, torch.mean)]
    ]


PLATEAUS = Input((2, 2, 5, 6), lambda rng, shape, dtype: rng.integers(-1, 2, shape))
UNEVEN_WINDOW = {"kernel_size": (3, 2), "stride": (2, 1), "padding": (1, 1, 1, 1), "dilation": (1, 2)}


def pool_with_indices(t):
    return functional.max_pool2d(t.double(), (3, 2), (2, 1), 1, (1, 2), return_indices=True)


def resize(name, shape, factors, oracle, fields=None, **kwargs):
    kwargs["scale_factor"] = factors
    return Case(ops.interpolate, oracle, [shape], kwargs, name=name, **(fields or VALUES))


def torch_resize(factors, mode, **kwargs):
    return lambda t: functional.interpolate(t, scale_factor=factors, mode=mode, **kwargs)


ONCE = {"twice": False}
VALUES = {"dtypes": ["float32"], "gradient": UNCHECKED}
IMAGE, FILTERS = (2, 4, 6, 7), (6, 4, 3, 2)
BAD_FILTERS = [
    Reject(ShapeError, groups=0),
    Reject(ShapeError, [(2, 4), (4, 4)]),
    Reject(ShapeError, [IMAGE, (4, 4, 3)]),
    Reject(ShapeError, [IMAGE, (6, 3, 3, 2)], match="4 channels"),
    Reject(ShapeError, stride=(0, 1)),
    Reject(ValueError, pad_type="same"),
    Reject(ValueError, partials_types=["double"]),
    Reject(DTypeError, dtype="float8_143"),
    Reject(DTypeError, [IMAGE, Input((4, 4, 1, 1), dtype="float16")]),
]
BAD_CONVS = [
    *BAD_FILTERS,
    Reject(ShapeError, groups=2),
    Reject(ShapeError, stride=(1,)),
    Reject(ShapeError, padding=(1, 1)),
    Reject(ShapeError, dilation=(1, 1, 1)),
    Reject(ShapeError, dilation=(9, 1), match="spans"),
]
BAD_TRANSPOSES = [
    *BAD_FILTERS,
    Reject(ShapeError, output_shape=(9, 9), pad_type="valid"),
    Reject(ShapeError, output_shape=(9, 9, 9)),
    Reject(ShapeError, padding=(99,)),
]
BAD_POOLS = [
    Reject(ShapeError, kernel_size=(2,)),
    Reject(ShapeError, kernel_size=(2, 99)),
    Reject(ShapeError, [(4, 4)]),
    Reject(KeyError, auto_pad="same"),
    Reject(DTypeError, dtype="float8_143"),
]
BAD_RESIZES = [
    Reject(ShapeError, scale_factor=(2, 2)),
    Reject(ShapeError, scale_factor=(1, 1, 0, math.nan)),
    Reject(ValueError, mode="area"),
    Reject(ValueError, nearest_mode="up"),
    Reject(ValueError, coordinate_transformation_mode="corners"),
    Reject(DTypeError, dtype="int32"),
]
HINTS = {"available_memory_proportions": [0.3], "partials_types": ["half"], "enable_conv_dithering": [1]}
SPARSE = {"stride": (2, 1), "padding": (1, 0, 2, 3), "dilation": (1, 2)}
SPREAD = {"dilation": (2,), "in_dilations": (3,), "out_pads": (1, 2), "padding": (1,)}
CORNERS = {"coordinate_transformation_mode": "align_corners"}
# Inside, tiny, over each far edge, and far before the image.
BOXES = given([[1, 2, 9, 7], [3, 3, 3.5, 3], [6, 5, 19.5, 17], [-41, -30.5, 5, 3]])
# The same kinds, with no sample on a pixel's centre, where the gradient of a box has a kink.
SHIFTED = given([[1.1, 2.3, 9.2, 7.4], [3.2, 3.3, 3.7, 3.3], [6.1, 5.2, 19.6, 17.3], [-41, -30.5, 5.3, 3.1]])
IMAGES = given([1, 0, 1, 0], "uint32")

CASES = [
    conv(
        "2d",
        IMAGE,
        FILTERS,
        fields={"twice": True, "also": ["float64", "int32"], "rejects": BAD_CONVS},
        **SPARSE,
    ),
    conv("groups", IMAGE, (6, 2, 3, 3), groups=2, padding=(1, 1, 1, 1)),
    conv("depthwise", IMAGE, (4, 1, 3, 3), groups=4, stride=(2, 2)),
    conv("1d_defaults", (2, 3, 9), (2, 3, 4), convolution(), **HINTS),
    conv("3d", (1, 2, 4, 5, 3), (3, 2, 2, 2, 1), stride=(1, 3, 2), padding=(1, 0, 0, 0, 2, 1)),
    conv("empty_tuples", IMAGE, FILTERS, convolution(), VALUES, stride=(), padding=(), dilation=()),
    conv("no_images", (0, 2, 3), (2, 2, 2)),
    *[
        conv(mode, IMAGE, FILTERS, convolution(padding, (2, 4), (2, 1)), VALUES, pad_type=mode, **arguments)
        for arguments in [{"stride": (2, 4), "dilation": (2, 1), "padding": (1, 1, 1, 1)}]
        for mode, padding in [("same_upper", (1, 0, 2, 0)), ("same_lower", (2, 0, 1, 0)), ("valid", None)]
    ],
    conv_transpose(
        "2d", IMAGE, (4, 3, 3, 2), (1, 0, 1, 3), {"rejects": BAD_TRANSPOSES}, output_padding=(1,), **SPARSE
    ),
    conv_transpose(
        "1d_groups", (2, 4, 5), (4, 3, 2), (0, -2), ONCE, stride=(3,), groups=2, output_padding=(2,)
    ),
    conv_transpose("3d_ignores_pad_type", (1, 2, 2, 3, 2), (2, 1, 2, 2, 2), [0] * 6, pad_type="same_upper"),
    *[
        conv_transpose(mode, (1, 2, 5), (2, 2, 3), crop, pad_type=mode, **arguments)
        for arguments in [{"stride": (2,), "output_shape": (9,), "output_padding": (1,), "padding": (4, 4)}]
        for mode, crop in [("same_upper", (2, 0)), ("same_lower", (1, 1)), ("not_set", (1, 1))]
    ],
    conv_transpose("larger", (1, 2, 5), (2, 2, 3), (-2, -1), ONCE, output_shape=(10,)),
    conv_transpose(
        "full_shape", IMAGE, (4, 3, 3, 2), (1, 0, 2, -3), padding=(1,), output_shape=(2, 3, 5, 11)
    ),
    *pools(
        "2d",
        IMAGE,
        [(3, 2), *SPARSE.values()],
        {"rejects": BAD_POOLS, "also": ["float64"]},
        kernel_size=(3, 2),
        **SPARSE,
    ),
    *pools("3d_defaults", (1, 2, 3, 4, 3), [(2, 3, 1)], kernel_size=(2, 3, 1), auto_pad=None),
    *pools("global", (2, 3, 4, 4), [(4, 4)], {**ONCE, "also": ["float64"]}, kernel_size=(4, 4)),
    *pools("spread", (1, 2, 5), [(2,), None, (1, 0), (2,), (3,), (1, 2)], kernel_size=(2,), **SPREAD),
    *pools(
        "ceil",
        (1, 2, 5, 5),
        [(2, 2), (2, 3), (1, 0, 2, 0)],
        kernel_size=(2, 2),
        stride=(2, 3),
        padding=(1, 0, 1),
        ceil_mode=True,
    ),
    *pools(
        "ceil_keeps_empty",
        (1, 2, 5),
        [(2,), (2,), (1, 2)],
        kernel_size=(2,),
        stride=(2,),
        padding=(1, 1),
        ceil_mode=True,
    ),
    *pools(
        "same",
        (1, 2, 6),
        [(3,), (2,), (1, 0)],
        VALUES,
        kernel_size=(3,),
        stride=(2,),
        auto_pad="same_lower",
        ceil_mode=True,
    ),
    Case(
        ops.max_pool,
        lambda t: functional.max_pool1d(t.double(), 3, 1, 1).to(t.dtype),
        [given([[[-5, -2, -2, -7]]])],
        {"kernel_size": (3,), "padding": (1, 1), "storage_order": "column"},
        name="ties",
        also=["int8"],
        gradient=lambda g, t: g @ g.new_tensor([[0, 1, 0, 0], [0, 1, 1, 0], [0, 1, 1, 0], [0, 0, 1, 0]]),
    ),
    Case(
        ops.max_pool_breaking_ties,
        lambda t: pool_with_indices(t)[0],
        [PLATEAUS],
        UNEVEN_WINDOW,
        also=["int8"],
    ),
    Case(
        ops.argmax_pool,
        lambda t: pool_with_indices(t)[1],
        [PLATEAUS],
        UNEVEN_WINDOW,
        also=["int8"],
        results=["int32"],
        gradient=UNCHECKED,
        rejects=[Reject(ShapeError, kernel_size=(2,)), Reject(DTypeError, dtype="bool")],
    ),
    resize(
        "linear",
        (1, 2, 4, 5),
        (1, 1, 1.5, 0.6),
        torch_resize((1.5, 0.6), "bilinear"),
        {"rejects": BAD_RESIZES},
        mode="linear",
    ),
    resize("cubic", (1, 2, 4, 5), (1, 1, 2, 1.5), torch_resize((2, 1.5), "bicubic"), ONCE, mode="cubic"),
    resize(
        "corners",
        (1, 2, 4),
        (1, 1, 2),
        torch_resize(2, "linear", align_corners=True),
        mode="linear",
        **CORNERS,
    ),
    resize("nearest", (2, 3), (2, 0.7), lambda t: t[[0, 0, 1, 1]][:, [0, 2]], {"also": ["int32"]}),
    *[
        resize(
            mode,
            (3,),
            (2,),
            on_arrays(lambda t, at=at: t[at]),
            nearest_mode=mode,
            coordinate_transformation_mode="asymmetric",
        )
        for mode, at in [
            ("round_prefer_floor", [0, 0, 1, 1, 2, 2]),
            ("round_prefer_ceil", [0, 1, 1, 2, 2, 2]),
            ("floor", [0, 0, 1, 1, 2, 2]),
            ("ceil", [0, 1, 1, 2, 2, 2]),
        ]
    ],
    *[
        resize(mode, (4, 2), (0.25, 2), oracle, mode="linear", coordinate_transformation_mode=mode)
        for mode, oracle in [
            ("pytorch_half_pixel", lambda t: t[:1] @ t.new_tensor([[4, 3, 1, 0], [0, 1, 3, 4]]) / 4),
            ("tf_crop_and_resize", lambda t: t[:1] @ t.new_tensor([[3, 2, 1, 0], [0, 1, 2, 3]]) / 3),
        ]
    ],
    *[
        Case(
            ops.roi_align,
            aligned((2, 3), 0.5, ratio),
            [(2, 3, 5, 6), boxes, IMAGES],
            {"output_size": (2, 3), "spatial_scale": 0.5, "sampling_ratio": ratio},
            name=f"ratio_{ratio}_{name}",
            gradient=gradient,
            twice=False,
            rejects=[
                Reject(ShapeError, [(3, 5, 6), BOXES, IMAGES]),
                Reject(ShapeError, [IMAGE, (4,), IMAGES]),
                Reject(ShapeError, [IMAGE, BOXES, given([[0]], "uint32")]),
                Reject(ShapeError, output_size=(2,)),
                Reject(DTypeError, [IMAGE, BOXES, (4,)]),
            ],
        )
        for ratio in (2, 0)
        for name, boxes, gradient in [("exact", BOXES, UNCHECKED), ("shifted", SHIFTED, FROM_ORACLE)]
    ],
]
