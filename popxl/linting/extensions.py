"""Uses of what only this implementation has."""

from __future__ import annotations

from collections.abc import Iterator

from popxl import dtypes, ops
from popxl._ir import Family, Graph, Op
from popxl._ir.op import GRADIENT_TAG, PORTABLE_TAG
from popxl.dtype_sets import COMPLEX
from popxl.linting.finding import Finding
from popxl.ops import collectives, var_updates
from popxl.ops.logic import PROMOTION_TAG
from popxl.ops.repeat import REPEAT

# The names in Graphcore's `popxl.ops`. Any other of our public ops is an extension.
SHARED_OPS = frozenset(
    """abs add add_ argmax argmin average_pool batch_norm_inference call cast ceil clip concat concat_ conditional
    conv conv_pow2scaled conv_transpose conv_transpose_pow2scaled cos create_random_seed cumsum detach detach_ div
    dropout dynamic_slice dynamic_update dynamic_update_ equal exp exp_ flatten flatten_ floor fmod gather gelu
    gelu_ geluerf geluerf_ greater group_norm grouped_scatter_reduce groupedgather histogram host_load host_store
    identity increment_mod increment_mod_ init interpolate io_tile_copy ipu_copy isfinite isinf isnan l1 l2
    lamb_square layer_norm log log2 logical_and logical_not logical_or logsum logsumexp matmul matmul_pow2scaled
    max max_pool maximum mean median min mul negate nll_loss nll_loss_with_softmax_grad onehot pow
    pow2scale_cast_from_fp8 pow2scale_cast_to_fp8 print_tensor prod random_normal random_uniform relu relu_
    remote_code_load remote_load remote_load_ remote_store repeat reshape reshape_ roi_align scaled_add scaled_add_
    scatter scatter_reduce shaped_dropout sign sin slice slice_ softmax split split_random_seed sqrt squeeze sub
    subsample sum sumsquare swish swish_ tanh tied_gather topk transpose transpose_ where""".split()  # noqa: SIM905
)
_MISSING_DTYPES = COMPLEX | {dtypes.int64, dtypes.uint64, dtypes.float64, dtypes.bfloat16}


def _is_promotion(op: Op | None) -> bool:
    return op is not None and bool(op.tag(PROMOTION_TAG))


def _is_linear_resize(op: Op) -> bool:
    return op.is_a(ops.interpolate) and op.attributes["mode"] == "linear"


def _mixes_factors(op: Op) -> bool:
    """A tensor `b` may go with the default `a`."""
    if "a" in op.input_names:
        return "b" not in op.input_names
    return "b" in op.input_names and op.attributes["a"] != 1


def _settings(op: Op) -> Iterator[str]:
    """The arguments of a shared op that only this implementation takes."""
    attributes, is_pool = op.attributes, op.is_a(ops.max_pool, ops.average_pool)
    if op.is_a(ops.slice, ops.slice_) and any(abs(r.step) > 1 and len(r) > 1 for r in attributes["ranges"]):
        yield "a step other than 1 or -1"
    if op.is_a(ops.equal, ops.greater) and any(_is_promotion(t.producer) for t in op.inputs):
        yield "operands of different dtypes"
    if op.is_a(ops.maximum) and len({t.shape for t in op.inputs}) > 1:
        yield "operands of different shapes"
    if (is_pool or op.is_a(ops.conv_transpose)) and set(attributes.get("dilation", ())) - {1}:
        yield "a dilation"
    if is_pool and (max(attributes["in_dilations"]) > 1 or any(attributes["out_pads"])):
        yield "in_dilations or out_pads"
    if attributes.get("coordinate_transformation_mode") == "tf_crop_and_resize":
        yield '"tf_crop_and_resize"'
    if _is_linear_resize(op) and op.inputs[0].dtype is not dtypes.float32:
        yield 'mode="linear" in a dtype other than float32'
    if op.is_a(var_updates.accumulate_, var_updates.accumulate_square_) and attributes.get("f") == 0:
        yield "a factor of 0"
    if op.is_a(ops.scaled_add, ops.scaled_add_) and _mixes_factors(op):
        yield "one factor a tensor and the other a number"
    if op.is_a(ops.roi_align) and attributes.get("sampling_ratio") == 0:
        yield "a sampling_ratio of 0"
    if op.is_a(ops.batch_norm_inference) and op.inputs[0].rank < 3:
        yield "an input of rank 2"
    if op.family is Family.CONDITIONAL and op.modified_inputs:
        yield "a by-reference input"
    if op.definition is REPEAT and len(set(op.inputs)) < len(op.inputs):
        yield "one tensor given twice"
    if op.definition.sites and len(set(op.modified_inputs)) < len(op.modified_inputs):
        yield "one tensor given twice by reference"
    if attributes.get("output_shape") == "new_axis" and (attributes["axis"] or not op.inputs[0].rank):
        yield "a new inner axis" if attributes["axis"] else "a scalar"
    if attributes.get("sum_gradients"):
        yield "sum_gradients"
    if (
        op.is_a(collectives.replicated_slice)
        and attributes["axis"]
        and op.outputs[0].rank < op.inputs[0].rank
    ):
        yield "an inner axis as long as the group"
    if op.family is Family.COLLECTIVE and not op.definition.grouped and attributes["op"] != "add":
        yield f'op="{attributes["op"]}" (it always adds)'
    elif attributes.get("op") == "mul":
        yield 'op="mul" (it computes the mean)'


def _lacks(op: Op) -> Iterator[str]:
    if op.definition.on_tiles:
        yield f"has no popxl.tiles, which {op.kind} is from"
    elif op.family is Family.CUSTOM:
        yield f"has no custom_op, which {op.kind.removeprefix('custom.')} is"
    elif op.kind not in SHARED_OPS and callable(getattr(ops, op.kind, None)):
        yield f"has no ops.{op.kind}"
    elif op.is_a(collectives.replicated_permute, collectives.replicated_all_to_all):
        yield f"has no ops.collectives.{op.kind}"
    for setting in _settings(op):
        yield f"does not support {op.kind} with {setting}"
    if not (op.definition.sites or op.definition.view or _is_promotion(op)):
        for dtype in dict.fromkeys(t.dtype for t in op.outputs if t.dtype in _MISSING_DTYPES):
            yield f"cannot compute in {dtype.name} on an IPU"


def _lacks_in_gradients(graph: Graph) -> Iterator[tuple[Op, str]]:
    # The ops that Graphcore's autodiff silently skips, and those on which it fails.
    skipped = (
        *(ops.reshape_, ops.flatten_, ops.transpose_, ops.ipu_copy, ops.io_tile_copy, ops.scaled_add),
        *(ops.conv_transpose, ops.increment_mod, ops.lamb_square, ops.nll_loss_with_softmax_grad),
        *(collectives.replicated_all_reduce, var_updates.adam_updater, var_updates.lamb_updater),
    )
    failing = (
        *(ops.slice_, ops.dynamic_slice, ops.dynamic_update),
        *(ops.batch_norm_inference, collectives.replicated_reduce_scatter),
    )
    for op in graph.differentiated_ops:
        if op.tag(GRADIENT_TAG):
            yield op, "cannot differentiate a gradient graph"
        elif op.is_a(*skipped) or op.family is Family.REPEAT:
            yield op, f"silently passes no gradient through {op.kind}"
        elif op.is_a(*failing) or _is_linear_resize(op):
            yield op, f"cannot differentiate {op.kind}"


def extensions_used(graph: Graph) -> Iterator[Finding]:
    """Ops, arguments, dtypes and gradients that Graphcore's PopXL lacks."""
    written = (op for op in graph.ops if not op.tag(GRADIENT_TAG))
    found = [*((op, lack) for op in written for lack in _lacks(op)), *_lacks_in_gradients(graph)]
    for op, lack in found:
        if not op.tag(PORTABLE_TAG):
            yield Finding("extension", f"Graphcore's PopXL {lack}", op.source)
