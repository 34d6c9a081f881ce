import torch
from torch.nn import functional

import popxl
from popxl import ops
from popxl.errors import DTypeError, ShapeError
from tests.ops.table import UNCHECKED, Case, Input, Reject, between, given, positive

NOT_FLOAT = Reject(DTypeError, dtype="int32")
NARROW = Input((3, 67), between(999, 1001))  # E[x²] - E[x]² would lose every digit of its variance


def in_groups(groups, eps=1e-5):
    def oracle(t, weight, bias):
        rows = t.reshape(len(t), groups, t.shape[1:].numel() // groups)
        z = functional.layer_norm(rows, rows.shape[-1:], eps=eps).reshape(t.shape)
        return (z.movedim(1, -1) * weight + bias).movedim(-1, 1)

    return oracle


def in_strided_groups(t, weight, bias):
    order = torch.tensor([0, 2, 4, 1, 3, 5])
    return functional.group_norm(t[:, order], 2, weight[order], bias[order])[:, order.argsort()]


def with_strided_groups(op, *tensors):
    y = op(*tensors, num_groups=2)
    popxl.gcg().ir.options.groupNormStridedChannelGrouping = True  # it is read when the Ir is compiled
    return y


def layer_norm(t, weight, bias):
    return functional.layer_norm(t, weight.shape, weight, bias)


def rms_norm(eps=1e-5):
    return lambda t, weight: functional.rms_norm(t, weight.shape, weight, eps)


def batch_norm_inference(eps=1e-5):
    def oracle(t, *parameters):
        scale, bias, mean, var = (p.reshape(-1, *[1] * (t.ndim - 2)) for p in parameters)
        return (t - mean) / (var + eps).sqrt() * scale + bias

    return oracle


def batch_norm_training(eps=1e-5):
    def oracle(t, scale, bias):
        var, mean = torch.var_mean(t, (0, *range(2, t.ndim)), correction=0)
        return functional.batch_norm(t, None, None, scale, bias, training=True, eps=eps), mean, var

    return oracle


def with_statistics(shape, var_shape=None):
    channels = shape[1:2]
    return [shape, channels, channels, channels, Input(var_shape or channels, positive)]


CASES = [
    Case(
        ops.group_norm,
        lambda t, weight, bias: functional.group_norm(t, 3, weight, bias),
        [(2, 6, 3, 5), (6,), (6,)],
        {"num_groups": 3},
        also=["float64"],
        saves=2,
        rejects=[
            NOT_FLOAT,
            Reject(ShapeError, num_groups=4, match="6 channels"),
            Reject(ShapeError, num_groups=0),
            Reject(TypeError, num_groups=1.5),
            Reject(TypeError, eps="small"),
            Reject(ShapeError, [(6,), (6,), (6,)], match="rank"),
            Reject(ShapeError, [(2, 6), (3,), (6,)], match="weight"),
            Reject(ShapeError, [(2, 6), (6,), (1, 6)], match="bias"),
            Reject(DTypeError, [(2, 6), Input((6,), dtype="float16"), (6,)]),
        ],
    ),
    Case(ops.group_norm, in_groups(2, 0.5), [(3, 8), (8,), (8,)], {"num_groups": 2, "eps": 0.5}, twice=False),
    Case(ops.group_norm, layer_norm, [(3, 8), (8,), (8,)], {"num_groups": 1}, name="one_group", twice=False),
    Case(ops.group_norm, in_groups(2), [(0, 4, 3), (4,), (4,)], {"num_groups": 2}, twice=False),
    Case(
        ops.group_norm,
        in_strided_groups,
        [(2, 6, 5), (6,), (6,)],
        call=with_strided_groups,
        name="strided_groups",
        twice=False,
    ),
    Case(
        ops.layer_norm,
        layer_norm,
        [(3, 67), (67,), (67,)],
        also=["float64"],
        saves=2,
        rejects=[NOT_FLOAT, Reject(ShapeError, [(2, 3, 5), (5,), (5,)], match="axis 1")],
    ),
    Case(ops.layer_norm, in_groups(1, 0.5), [(2, 3, 5), (3,), (3,)], {"eps": 0.5}, twice=False),
    Case(ops.layer_norm, layer_norm, [NARROW, (67,), (67,)], name="large_mean", twice=False),
    Case(ops.layer_norm, layer_norm, [(0, 5), (5,), (5,)], twice=False),
    Case(
        ops.layer_norm,
        lambda t, weight, bias: bias.expand_as(t),
        [given([[0.1] * 7, [1234.5] * 7]), (7,), (7,)],
        {"eps": 1e-12},
        name="constant_rows",
        gradient=UNCHECKED,
    ),
    Case(
        ops.rms_norm,
        rms_norm(),
        [(2, 3, 67), (67,)],
        also=["float64"],
        saves=2,
        rejects=[NOT_FLOAT, Reject(ShapeError, [(), ()]), Reject(ShapeError, [(2, 3, 5), (3,)])],
    ),
    Case(ops.rms_norm, rms_norm(), [(3, 0), (0,)], twice=False),
    Case(ops.rms_norm, rms_norm(0.5), [(5,), (5,)], {"eps": 0.5}, twice=False),
    Case(ops.rms_norm, rms_norm(), [NARROW, (67,)], name="squares_beyond_float16", twice=False),
    Case(
        ops.batch_norm_inference,
        batch_norm_inference(),
        with_statistics((2, 3, 4, 5)),
        also=["float64"],
        rejects=[NOT_FLOAT, Reject(ShapeError, with_statistics((2, 3, 4), (4,)), match="var")],
    ),
    Case(
        ops.batch_norm_inference,
        batch_norm_inference(0.5),
        with_statistics((4, 3)),
        {"epsilon": 0.5, "momentum": 0.1},
        twice=False,
    ),
    Case(
        ops.batch_norm_training,
        batch_norm_training(),
        [(2, 3, 4, 5), (3,), (3,)],
        also=["float64"],
        saves=2,
        rejects=[NOT_FLOAT, Reject(ShapeError, [(2, 3, 4), (4,), (3,)], match="scale")],
    ),
    Case(
        ops.batch_norm_training,
        batch_norm_training(0.5),
        [NARROW, (67,), (67,)],
        {"epsilon": 0.5},
        twice=False,
    ),
    Case(
        ops.batch_norm_training,
        batch_norm_training(),
        [(4, 3, 5), *[Input((3,), dtype="float32")] * 2],
        name="float32_parameters",
        dtypes=["float16", "bfloat16"],
        results=[None, "float32", "float32"],
    ),
]
