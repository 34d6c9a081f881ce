"""Ops that reach the host in the middle of a graph."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch._subclasses import FakeTensor
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

import popxl
from poptorch.errors import Error
from poptorch.ops.checks import check_tensors, device_dtype, listed, types_of
from poptorch.tracing import state
from popxl import Tensor
from popxl.extending import host_function, plain_array, print_format, print_formatted, user_line
from popxl.importers.torch.tracing.export import to_torch
from popxl.utils import Array


def ipu_print_tensor(
    tensor: Any,
    title: str = "",
    print_gradient: bool = True,
    summarise_threshold: int = 1000,
    edge_items: int = 3,
    max_line_width: int = 80,
    digits: int = 4,
    float_format: str = "auto",
    separator: str = ", ",
    open_bracket: str = "(",
    close_bracket: str = ")",
) -> Any:
    """An identity that, compiled, writes `title: values` to standard error at each execution, if its result is used.

    In training the gradient follows as `<title>_gradient`. The other options are `popxl.ops.print_tensor`'s.
    """
    check_tensors("ipu_print_tensor", tensor=tensor)
    sizes = summarise_threshold, edge_items, max_line_width, digits
    try:
        style = print_format(*sizes, float_format, separator, open_bracket, close_bracket)
    except (KeyError, TypeError, ValueError) as error:
        raise Error(f"poptorch.ipu_print_tensor: {error.args[0]}") from None
    if not state.is_tracing():
        return tensor
    return state.built(lambda t: print_formatted(t, str(title or t.id), print_gradient, style), [tensor])[0]


class _OnZeros(TorchFunctionMode):  # type: ignore[misc]
    """Puts zeros in the place of fake tensors, which the model's weights are while it is traced."""

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = pytree.tree_map_only(
            FakeTensor, lambda t: torch.zeros(t.shape, dtype=t.dtype), (args, kwargs or {})
        )
        return function(*args, **kwargs)


class CPU:
    """Wraps a function or module so that it runs on the host, in the middle of an inference model.

    It is called once on zeros at compilation, and then for each micro-batch of each replica. It takes tensors, and
    returns one or several, always of the same shapes and dtypes.

    Args:
        layer_to_call: The function or module.
        ID: What errors call it.
    """

    def __init__(self, layer_to_call: Callable[..., Any], ID: str) -> None:
        if not callable(layer_to_call):
            raise Error(f"poptorch.CPU needs a function or a module, not {type(layer_to_call).__name__}")
        self._layer_to_call, self._ID = layer_to_call, ID

    def _results(self, tensors: Sequence[Any]) -> list[Any]:
        with torch.no_grad():
            return listed(self._layer_to_call(*tensors), f"the result of the CPU op {self._ID}")

    def _on_zeros(self, types: Sequence[tuple[Any, Any]]) -> list[tuple[tuple[int, ...], Any]]:
        with _OnZeros():
            results = self._results([torch.zeros(shape, dtype=dtype) for shape, dtype in types])
        return [(tuple(t.shape), device_dtype(t)) for t in results]

    def __call__(self, *tensors: Any) -> Any:
        """The function's result. Compiled, that is a tensor, or a list if there are several."""
        trace, line = state.current(), user_line()
        listed(tensors, f"each argument of the CPU op {self._ID}")
        if trace is None:
            return self._layer_to_call(*tensors)
        if trace.training:
            raise Error(f"the CPU op {self._ID} has no gradient, so only an inference model can have it")
        with ThreadPoolExecutor(1) as untraced:  # every mode of the trace belongs to this thread
            types = untraced.submit(self._on_zeros, [(t.shape, t.dtype) for t in tensors]).result()
        if not types:
            raise Error(f"the CPU op {self._ID} must return a tensor")

        def on_host(_: int, *arrays: Array) -> list[Array]:
            results = self._results(list(map(to_torch, arrays)))
            if [(t.shape, device_dtype(t)) for t in results] != types:
                zeros = [torch.empty(shape, dtype=dtype) for shape, dtype in types]
                raise Error(
                    f"the CPU op {self._ID} returns {types_of(results)}, but at compilation {types_of(zeros)}",
                    line,
                )
            narrowed = [t.to(device_dtype(t)) for t in results]
            if any(
                t.dtype is torch.int64 and (t != fit).any() for t, fit in zip(results, narrowed, strict=True)
            ):
                raise Error(f"the CPU op {self._ID} returns an integer that does not fit int32", line)
            return list(map(plain_array, narrowed))

        def build(*operands: Tensor) -> Sequence[Tensor]:
            specs = [popxl.TensorSpec(shape, popxl.dtype.as_dtype(dtype)) for shape, dtype in types]
            return host_function(on_host, operands, specs)

        results = state.built(build, tensors, types)
        return results[0] if len(results) == 1 else results
