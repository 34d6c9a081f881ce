"""Every op. Each adds a node to the current graph; a trailing underscore means a view or an in-place write."""

from popxl.ops import collectives, subscript, utils, var_updates
from popxl.ops.activations import gelu, gelu_, geluerf, geluerf_, relu, relu_, sigmoid, softmax, swish, swish_
from popxl.ops.arithmetic import (
    abs,
    add,
    add_,
    ceil,
    clip,
    div,
    floor,
    fmod,
    increment_mod,
    increment_mod_,
    maximum,
    minimum,
    mul,
    negate,
    pow,
    round,
    sign,
    sub,
)
from popxl.ops.assign import init
from popxl.ops.bits import bitcast, bitwise_and, bitwise_not, bitwise_or, bitwise_xor, shift_left, shift_right
from popxl.ops.call import CallSiteInfo, call, call_with_info
from popxl.ops.casts import cast, detach, detach_, identity
from popxl.ops.categories import histogram, onehot
from popxl.ops.collectives.primitives import replication_index
from popxl.ops.conditional import conditional, conditional_with_info
from popxl.ops.contraction import einsum, sparse_matmul
from popxl.ops.conv import PadType, conv, conv_transpose
from popxl.ops.division import floor_divide, remainder
from popxl.ops.dynamic import dynamic_slice, dynamic_update, dynamic_update_
from popxl.ops.factors import scaled_add, scaled_add_
from popxl.ops.float8 import (
    conv_pow2scaled,
    conv_transpose_pow2scaled,
    matmul_pow2scaled,
    pow2scale_cast_from_fp8,
    pow2scale_cast_to_fp8,
)
from popxl.ops.gathers import gather_nd, groupedgather, tied_gather
from popxl.ops.indexing import gather, take_along_axis
from popxl.ops.linear_algebra import matmul
from popxl.ops.logic import (
    equal,
    greater,
    greater_equal,
    isfinite,
    isinf,
    isnan,
    less,
    less_equal,
    logical_and,
    logical_not,
    logical_or,
    not_equal,
    where,
)
from popxl.ops.logits import cross_entropy, log_softmax
from popxl.ops.losses import nll_loss, nll_loss_with_softmax_grad
from popxl.ops.masks import arange, masked_fill, tril, triu
from popxl.ops.norms import batch_norm_inference, batch_norm_training, group_norm, layer_norm, rms_norm
from popxl.ops.packing import unpack_4bit
from popxl.ops.padding import pad
from popxl.ops.pooling import average_pool, max_pool
from popxl.ops.powers import reciprocal, rsqrt, square
from popxl.ops.printing import print_tensor
from popxl.ops.random import (
    create_random_seed,
    dropout,
    random_normal,
    random_uniform,
    shaped_dropout,
    split_random_seed,
)
from popxl.ops.reductions import (
    argmax,
    argmin,
    cumsum,
    l1,
    l2,
    lamb_square,
    logsum,
    logsumexp,
    max,
    mean,
    min,
    prod,
    sum,
    sumsquare,
)
from popxl.ops.remote import remote_code_load, remote_load, remote_load_, remote_store
from popxl.ops.repeat import repeat, repeat_with_info
from popxl.ops.resampling import interpolate, roi_align
from popxl.ops.rotary import rotary_embedding
from popxl.ops.scatters import grouped_scatter_reduce, scatter, scatter_reduce
from popxl.ops.shapes import (
    broadcast_to,
    concat,
    concat_,
    expand,
    flatten,
    flatten_,
    reshape,
    reshape_,
    split,
    squeeze,
    transpose,
    transpose_,
    unsqueeze,
)
from popxl.ops.slices import slice, slice_, subsample
from popxl.ops.sorting import argsort, median, sort, topk
from popxl.ops.tiling import repeat_interleave, stack, tile
from popxl.ops.transcendental import cos, erf, exp, exp_, log, log2, sin, sqrt, tanh
from popxl.ops.transfers import host_load, host_store, io_tile_copy, ipu_copy

clamp = clip
rename = identity
