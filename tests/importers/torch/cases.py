"""Functions and layers to compare with PyTorch. An operand is a shape, or a tensor. Floats get gradients."""

import math

import torch
import torch.nn.functional as F
from torch import nn

M, V = (3, 4), (4,)
IMAGE, LINE, VOLUME = (2, 4, 7, 6), (2, 4, 7), (1, 2, 4, 5, 4)
TIES = torch.tensor([[1.0, 1, 0, -1], [0, 2, 2, 2], [-1, 0, 1, 6]])
UNIT = torch.tensor([-0.99, -0.6, -1e-6, 0, 1e-3, 0.3, 0.9])
WIDE = torch.tensor([-200, -30, -3, -1, -1e-6, 0, 0.4, 1, 3, 30, 200])
INTS = torch.tensor([[7, -7, 0, 3], [2**40, 5, -1, 2], [1, 1, 9, -4]])
ROWS, LABELS = torch.tensor([2, 0, 2]), torch.tensor([3, -100, 0])
PICKS = torch.tensor([[0, 2, 1], [2, 0, 1]])
MASK = torch.tensor([[True, False, True, True], [False] * 4, [False, True, True, False]])
HEADS = [(2, 4, 3, 5), (2, 4, 4, 5), (2, 4, 4, 6)]
attention = F.scaled_dot_product_attention


def each(*functions):
    return lambda *operands: [function(*operands) for function in functions]


def written(x, y):
    x = x.clone()
    x[0] = y
    x[1:, ::2] += 1
    x[:, 1].mul_(2)
    x.T[3].zero_()
    x.diagonal().add_(y[:3])
    return x.relu_()


def put(x, index, value, accumulate=False):
    return x.index_put((index,), value, accumulate)


def assigned(x, rows, mask, y):
    x = x * 1
    x[mask] = 0.5
    x[rows[:2], -1] = y[:2]
    x[:, rows[:2]] = y[:3, None]
    return x


def without_gradient(x, y):
    with torch.no_grad():
        scale = x.sum() * y
    return x * scale + x.detach() * x


ELEMENTWISE = {
    "arithmetic": (lambda x, y: (x + y, x.sub(y, alpha=2), 2 - x, x * y, x / y, 3 / y, -x, x.abs()), M, V),
    "promotion": (
        lambda i, x, m: (i + x, i / 2, i * 0.5, m + m, m * i, m + 1, x.double() + x),
        INTS,
        M,
        MASK,
    ),
    "division": (lambda i: (i // 3, i % -3, i.fmod(3), i.div(-2, rounding_mode="trunc"), i.floor()), INTS),
    "remainders": (lambda x, y: (x % y, x.fmod(y), x.div(y, rounding_mode="floor")), M, V),
    "powers": (lambda x, y: (x**2, x**3, x.abs() ** -0.5, 2**x, x.abs() ** y, x.exp2()), M, V),
    "integer powers": (lambda i: (i.clamp(-1, 2) ** i.clamp(-3, 3).flip(0), (-1) ** -i.clamp(0, 5)), INTS),
    "rounding": (each(torch.floor, torch.ceil, torch.round, torch.trunc, torch.sign, torch.frac), WIDE),
    "logarithms": (lambda x: each(torch.log, torch.log2, torch.log10, torch.sqrt, torch.rsqrt)(x.exp()), M),
    "near zero": (lambda x: (x.log1p() * 1e6, x.expm1() * 1e6, x.sinh() * 1e6), UNIT[2:4]),
    "inverses": (each(torch.asin, torch.acos, torch.atanh, torch.log1p, torch.erf, torch.erfc), UNIT),
    "angles": (each(torch.sin, torch.cos, torch.tan, torch.atan, torch.asinh, torch.tanh), WIDE),
    "hyperbolic": (lambda x: (x.sinh(), x.cosh(), (x.abs() + 1.1).acosh(), x.expm1()), M),
    "tails": (
        lambda x: (x.erfc().log(), x.double().erfc().log(), (x * 89 / 9).cosh(), (x * -89 / 9).sinh()),
        torch.tensor([-3, 1.4, 1.6, 2.1, 4, 9]),
    ),
    "shrinking": (
        each(F.softshrink, F.hardshrink, F.hardswish, F.hardsigmoid, F.relu6),
        torch.arange(-6, 13) / 2,
    ),
    "atan2": (torch.atan2, TIES, TIES.flip(0) - 1),
    "ties": (
        lambda x, y: (x.maximum(y), x.min(y), x.clamp(0, 1), x.clamp(max=y), x.clamp_min(0)),
        TIES,
        TIES[0],
    ),
    "comparisons": (lambda x, i: (x > 0, x <= i, i == 2**40, i < 0.5, x != 1, i >= 1, x.isnan()), TIES, INTS),
    "logic": (
        lambda m, i: (~m, m & (i > 0), m ^ m[0], i | 5, ~i, i << 2, i >> 1, m.logical_or(i)),
        MASK,
        INTS,
    ),
    "choices": (lambda x, m: (x.where(m, 2.0), x.masked_fill(m, -math.inf), torch.where(m, 1, 0)), M, MASK),
    "smooth": (
        each(F.gelu, F.silu, F.mish, F.softplus, F.logsigmoid, F.elu, F.selu, F.celu, F.sigmoid),
        WIDE,
    ),
    "piecewise": (each(F.relu, F.relu6, F.leaky_relu, F.hardtanh, F.hardswish, F.hardsigmoid), WIDE * 0.9),
    "decomposed": (each(F.softsign, F.tanhshrink, F.softshrink, F.glu, torch.nan_to_num, F.normalize), M),
    "ternary": (lambda x, y: (x.lerp(y, 0.3), x.addcmul(y, x, value=2), x.logaddexp(y), F.prelu(x, y)), M, V),
    "signs": (lambda x, y: (x.copysign(-y.detach()), (-y).signbit()), M, TIES),
    "tanh gelu": (lambda x: F.gelu(x, approximate="tanh"), M),
    "casts": (lambda x, i: (x.long(), x.bool(), i.float(), i.int(), x.half().float()), TIES * 1.5, INTS),
    "no gradient": (without_gradient, M, V),
}

SHAPES = {
    "views": (lambda x: (x.view(2, -1), x.T.reshape(-1), x[None].squeeze(), x.unflatten(1, (2, 2)), x.mT), M),
    "orders": (lambda x: (x.permute(2, 0, -2), x.movedim(0, 2), x.flip(0, 2), x.roll((2, -1), (1, 2))), LINE),
    "slices": (lambda x: (x[-1], x[:, 1:-1:2], x[..., 5:99], x[:, :0], x.narrow(1, 1, 2)), LINE),
    "joins": (
        lambda x, i: (torch.cat([x, i, x[:0]]), torch.stack([x, x], -1), torch.hstack([x, x])),
        M,
        PICKS.repeat(1, 2)[:, :4],
    ),
    "splits": (lambda x: (x.chunk(3, -1), x.split([1, 3], 1)[1], x.unbind(), x.tensor_split(3, 1)), LINE),
    "repeats": (lambda x: (x.expand(2, -1, 4), x.repeat(2, 1, 2), x.repeat_interleave(2, 1), x.tile(2)), M),
    "triangles": (lambda x: (x.tril(), x.triu(1), x.diagonal(1), x[0].diag(), x[:, :3].trace()), M),
    "windows": (lambda x: (x.unfold(2, 3, 2), F.unfold(x, 2, padding=1), F.pixel_shuffle(x, 2)), IMAGE),
    "strided": (lambda x: (x * 1).as_strided((2, 3), (1, 2), 1), M),
    "pads": (
        lambda x: [F.pad(x, (1, 2, 2, 0), mode) for mode in ("reflect", "replicate", "circular")],
        IMAGE,
    ),
    "crops": (lambda x: (F.pad(x, (-1, 2), value=3), F.pad(x, (1, -2), "reflect")), LINE),
    "factories": (
        lambda x: x + torch.arange(4) * torch.eye(3, 4) + x.new_full((4,), 2) + torch.ones_like(x),
        M,
    ),
    "constant": (lambda x: (torch.zeros_like(x), x * torch.tensor([1.0, 2]).sum().item()), M),
    "items": (lambda x, i: (x * x.max().item(), x[i[0] - 3]), M, ROWS),
    "masked_scatter": (torch.masked_scatter, M, MASK, (2, 4)),
    "writes": (written, M, V),
    "index": (lambda x, i: (x[:, i], x[:, i, :, -i], x[:, i, i[:, None]], x[..., [0, -1]]), IMAGE, ROWS),
    "lookups": (lambda x, i: (x.gather(1, i), x.index_select(1, i[0]), x.take(i), F.one_hot(i, 3)), M, PICKS),
    "assignment": (assigned, M, ROWS, MASK, V),
    "accumulation": (
        lambda x, i, y: (put(x, i, y, True), x.index_add(0, i, x), x.index_fill(1, i, 2)),
        M,
        ROWS,
        V,
    ),
    "scatters": (
        lambda x, i, y: (x.scatter(1, i, y), x.scatter(0, i, 2), x.scatter_add(0, i, y)),
        M,
        PICKS,
        (2, 3),
    ),
    "scatter_reduce": (
        lambda x, i, y: [
            x.scatter_reduce(0, i.expand(4, 3).T, y, how, include_self=own)
            for how, own in [("sum", False), ("mean", True), ("mean", False), ("amax", True), ("amin", False)]
        ],
        M,
        ROWS,
        TIES,
    ),
    "sums": (
        lambda x, m: (x.sum(), x.sum((0, -1), True), x.mean(1), m.sum(1), x.prod(0), x.sum().sum(0)),
        M,
        MASK,
    ),
    "extremes": (
        lambda x: (x.max(), x.amax(1), x.amin((0, 1)), *x.max(1), *x.min(0, True), x.argmax()),
        TIES,
    ),
    "spread": (lambda x: (x.var(), x.std(1), *torch.var_mean(x, 0, correction=0), x.logsumexp(1)), M),
    "norms": (lambda x: (x.norm(), x.norm(1, 0), x.norm(3, 1), x.norm(math.inf), (x * 0).norm()), M),
    "truth": (lambda m, x: (m.any(), m.all(1), m.any(0, True), x.all(0), m.cumsum(1)), MASK, TIES),
    "sorts": (
        lambda x: (*x.sort(0, True), x.argsort(), *x.topk(2), *x.kthvalue(2), *x.median(1), x.cumsum(1)),
        M,
    ),
    "medians": (
        lambda x, m: (
            x.median(),
            x.masked_fill(m, math.nan).median().detach(),
            *x.masked_fill(m, math.nan).median(1),
        ),
        M,
        MASK,
    ),
    "softmax": (lambda x: (x.softmax(1), x.softmax(-1), x.log_softmax(0), F.softmin(x, 2)), LINE),
    "while_loop": (
        lambda x: torch.while_loop(
            lambda t, _: t.abs().sum() > 1, lambda t, _: (t.sin() / 2, t + x), (x, x * 3)
        )[1],
        M,
    ),
    "branches": (lambda x: torch.cond(x.sum() > 0, lambda t: t.sin(), lambda t: t * 2, (x,)), M),
}

LAYERS = {
    "products": (
        lambda x, y: (x @ y, x @ x.T, y @ y, x[None].bmm(x.T[None]), y.outer(y), F.linear(x, y)),
        M,
        V,
    ),
    "addmm": (lambda x, y: (y.addmm(x.T, x, beta=2, alpha=3), torch.einsum("ij,j,kj->ki", x, y, x)), M, V),
    "conv": (nn.Conv2d(4, 6, (3, 2), (2, 1), (1, 2), (1, 2), groups=2), IMAGE),
    "conv same": (nn.Conv1d(4, 3, 3, padding="same", dilation=2), LINE),
    "conv unbatched": (nn.Conv2d(2, 3, 3, padding=1, padding_mode="reflect"), LINE),
    "conv 3d": (nn.Conv3d(2, 2, 2, bias=False), VOLUME),
    "conv transpose": (nn.ConvTranspose2d(4, 2, 3, 2, 1, output_padding=1, groups=2), IMAGE),
    "max pool": (lambda x: (F.max_pool2d(x, 3, 2, 1), F.max_pool1d(x[0], 2, 3, 1, 2, ceil_mode=True)), IMAGE),
    "max pool ties": (lambda x: F.max_pool2d(x[None], 2, 1, 1, return_indices=True), TIES),
    "max pool 3d": (nn.MaxPool3d(2, ceil_mode=True), VOLUME),
    "avg pool": (
        lambda x: [
            F.avg_pool2d(x, 3, 2, 1, ceil, counted, divisor)
            for ceil, counted, divisor in [
                (False, True, None),
                (True, True, None),
                (True, False, None),
                (True, False, 5),
            ]
        ],
        IMAGE,
    ),
    "adaptive": (lambda x: [F.adaptive_avg_pool2d(x, size) for size in (1, (7, 3), (3, 4))], IMAGE),
    "adaptive max": (
        lambda x: (*F.adaptive_max_pool2d(x, (3, 4), True), F.adaptive_max_pool1d(x[0], 1)),
        IMAGE,
    ),
    "nearest": (nn.Upsample(scale_factor=1.5), IMAGE),
    "bilinear": (nn.Upsample((9, 4), mode="bilinear"), IMAGE),
    "antialias": (lambda x: F.interpolate(x, (3, 4), mode="bicubic", antialias=True), IMAGE),
    "sampling": (
        lambda x, grid: [
            F.grid_sample(x, grid, padding_mode=m, align_corners=True) for m in ("border", "reflection")
        ],
        IMAGE,
        torch.tensor([[-1, 0.3], [1, 1], [0.1, -1], [-1.3, 0.45]]).expand(2, 1, 4, 2),
    ),
    "bilinear form": (nn.Bilinear(4, 4, 2), M, M),
    "cdist": (torch.cdist, M, (2, 4)),
    "bags": (
        lambda w, i, at: [
            F.embedding_bag(i.flatten(), w, at, mode=m, padding_idx=1) for m in ("sum", "mean", "max")
        ],
        M,
        PICKS,
        torch.tensor([0, 2, 2]),
    ),
    "layer norm": (nn.LayerNorm((4, 7)), LINE),
    "plain norms": (lambda x: (F.layer_norm(x, (7,)), F.rms_norm(x, (4, 7)), F.instance_norm(x)), LINE),
    "group norm": (nn.GroupNorm(2, 4), IMAGE),
    "rms norm": (nn.RMSNorm(7), LINE),
    "batch norm": (nn.BatchNorm2d(4, momentum=0.3), IMAGE),
    "batch norm eval": (nn.BatchNorm1d(4).eval(), M),
    "batch norm untracked": (nn.BatchNorm1d(4, affine=False, track_running_stats=False), LINE),
    "instance norm": (nn.InstanceNorm1d(4, affine=True, track_running_stats=True), LINE),
    "weight norm": (nn.utils.parametrizations.weight_norm(nn.Linear(4, 2)), M),
    "spectral norm": (nn.utils.parametrizations.spectral_norm(nn.Linear(4, 2)), M),
    "embedding": (nn.Embedding(3, 5, padding_idx=0), PICKS),
    "attention": (lambda *qkv: (attention(*qkv), attention(*qkv, is_causal=True, scale=0.3)), *HEADS),
    "masked attention": (attention, *HEADS, MASK),
    "biased attention": (attention, *HEADS, M),
    "grouped attention": (lambda q, k, v: attention(q, k[:, :2], v[:, :2], enable_gqa=True), *HEADS),
    "lstm": (nn.LSTM(7, 3, 2, batch_first=True, bidirectional=True), LINE),
    "lstm projected": (nn.LSTM(4, 3, bias=False, proj_size=2), M),
    "gru": (nn.GRU(7, 3, 2), LINE, (2, 4, 3)),
    "rnn": (nn.RNN(7, 3, nonlinearity="relu"), LINE),
    "lstm cell": (nn.LSTMCell(4, 2), M),
    "gru cell": (nn.GRUCell(4, 2), M),
    "cross entropy": (lambda x, y: [F.cross_entropy(x, y, reduction=r) for r in ("mean", "none")], M, LABELS),
    "no labels": (F.cross_entropy, M, torch.full((3,), -100)),
    "by frequency": (nn.Embedding(3, 5, padding_idx=1, scale_grad_by_freq=True), ROWS),
    "pixel classes": (F.cross_entropy, (2, 4, 3), PICKS),
    "smoothed": (nn.CrossEntropyLoss(torch.rand(4), label_smoothing=0.1), M, LABELS),
    "soft labels": (lambda x, y: F.cross_entropy(x, y.softmax(1)), M, M),
    "nll": (nn.NLLLoss(reduction="sum"), M, LABELS),
    "distances": (each(F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.huber_loss, F.cosine_similarity), M, M),
    "binary": (
        lambda x, y: (
            F.binary_cross_entropy_with_logits(x, y * 1.0),
            F.binary_cross_entropy(x.sigmoid(), y * 1.0),
        ),
        TIES,
        MASK,
    ),
    "divergence": (lambda x, y: F.kl_div(x, y.softmax(1), reduction="batchmean"), M, M),
}

GAPS = torch.tensor([[1.0, math.nan, 0, -1], [math.nan] * 3 + [2], [-1, 0, 1, 6]])
STATISTICS = {
    "scans": (lambda x: (*x.cummax(1), *x.cummin(0), x.cumprod(1), x.logcumsumexp(-1)), TIES),
    "special": (each(torch.lgamma, torch.special.erfcx, torch.special.i0e), torch.tensor([-1.5, 0.3, 4, 25])),
    "quantiles": (lambda x: (x.erfinv(), torch.special.ndtri(x / 2 + 0.5)), UNIT),
    "skipping nan": (lambda x, y: (torch.fmax(x, y), torch.fmin(y, x), *x.nanmedian(1)), GAPS, TIES),
    "floats": (lambda x: (x.hypot(x.flip(0) * 1e30) / 1e30, *x.detach().frexp()), WIDE),
    "searches": (
        lambda x, i: (torch.searchsorted(x[1], x, side="right"), torch.bucketize(i, x[1]), torch.isin(i, x)),
        TIES,
        INTS,
    ),
    "counts": (
        lambda i, x: (
            i.bincount(minlength=4),
            torch.bincount(i, x[:, 0].detach(), 3),
            x.repeat_interleave(i, 0, output_size=4),
            x.take(i - 1),
            *x.mode(),
        ),
        ROWS,
        TIES,
    ),
    "reducing writes": (
        lambda x, y, i: (
            x.index_reduce(0, i, y, "amax", include_self=False),
            y.scatter_reduce(0, i[:, None], x, "prod"),
            x.detach().scatter(1, i[None], 3, reduce="multiply"),
        ),
        TIES,
        M,
        ROWS,
    ),
    "any distance": (
        lambda x: [*(torch.cdist(x, x[:2] * 1, p) for p in (0, 0.5, math.inf)), F.pdist(x, 3)],
        TIES,
    ),
    "ctc": (
        lambda x, y, n: [
            F.ctc_loss(x.log_softmax(2), y + 1, n + 3, n + 1, zero_infinity=True),
            F.ctc_loss(x[:, 0].log_softmax(1), y[0] + 1, (5,), (3,), reduction="none"),
        ],
        (5, 2, 4),
        PICKS,
        ROWS[:2],
    ),
    "gaussian": (lambda x, y: (F.gaussian_nll_loss(x, y, x[:, 0].abs(), full=True), x.cov()), M, M),
    "volume sampling": (lambda x, grid: F.grid_sample(x, grid, align_corners=False), VOLUME, (1, 1, 2, 3, 3)),
    "fake quantisation": (
        lambda x, i: (
            torch.fake_quantize_per_tensor_affine(x, 0.3, 2, 0, 7),
            torch.fake_quantize_per_tensor_affine(x, (i[0] + 1) / 7, i[2].int(), 0, 7),
            torch.fake_quantize_per_channel_affine(x, (i + 1) / 7, i.int(), 0, -4, 3),
        ),
        TIES,
        ROWS,
    ),
}

FAMILIES = {"elementwise": ELEMENTWISE, "shapes": SHAPES, "layers": LAYERS, "statistics": STATISTICS}
