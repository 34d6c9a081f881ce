"""Runs a function of popxl's tensors on torch tensors, with its gradient."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

import popxl
from poptorch.errors import as_poptorch_errors
from popxl import Tensor, ops
from popxl.extending import plain_array
from popxl.importers.torch.tracing.export import to_torch

Build = Callable[..., Sequence[Tensor]]


@as_poptorch_errors()
def _run(build: Build, tensors: Sequence[Any]) -> list[Any]:
    ir, data, streams = popxl.Ir(), {}, []
    with ir.main_graph, popxl.in_sequence():
        for t in tensors:
            data[popxl.h2d_stream(tuple(t.shape), popxl.dtype.as_dtype(t.dtype))] = plain_array(t)
        for result in build(*map(ops.host_load, data)):
            streams.append(popxl.d2h_stream(result.shape, result.dtype))
            ops.host_store(streams[-1], result)
    with popxl.Session(ir, "cpu") as session:
        results = session.run(data)
    return [to_torch(results[stream]) for stream in streams]


class _Function(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, build: Build, *operands: Any) -> tuple[Any, ...]:
        ctx.build = build
        ctx.save_for_backward(*operands)
        return tuple(_run(build, operands))

    @staticmethod
    @torch.autograd.function.once_differentiable  # type: ignore[untyped-decorator]
    def backward(ctx: Any, *incoming: Any) -> tuple[Any, ...]:
        operands, is_wanted = ctx.saved_tensors, ctx.needs_input_grad[1:]

        def gradients(*given: Tensor) -> Sequence[Tensor]:
            arguments, slopes = given[: len(operands)], given[len(operands) :]

            def forward(arguments: list[Tensor]) -> list[Tensor]:
                return [ops.identity(t) for t in ctx.build(*arguments)]

            graph = popxl.gir().create_graph(forward, list(arguments))
            seeds = {t: g for t, g in zip(graph.outputs, slopes, strict=True) if t.dtype.is_floating_point}
            wanted = [t for t, needed in zip(graph.inputs, is_wanted, strict=True) if needed]
            info = popxl.transforms.autodiff(graph, list(seeds), wanted)
            site = ops.call_with_info(graph, *arguments)
            backward = ops.call_with_info(info.graph, *seeds.values(), inputs_dict=info.inputs_dict(site))
            found = info.fwd_graph_ins_to_grad_parent_outs(backward)
            return [found[t] for t in wanted]

        found = iter(_run(gradients, [*operands, *incoming]))
        return None, *(next(found) if needed else None for needed in is_wanted)


def run_eagerly(build: Build, operands: Sequence[Any]) -> list[Any]:
    """The results of `build`, which is compiled for this call alone."""
    return list(_Function.apply(build, *operands))
