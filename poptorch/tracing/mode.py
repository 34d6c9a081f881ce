"""The function mode, which sees each torch call of `forward` before the importer does."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch._subclasses import fake_tensor
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.overrides import TorchFunctionMode

from poptorch.errors import Error
from poptorch.tracing import types
from poptorch.tracing.host_tensors import HostTensors, untraced, written_operand
from poptorch.tracing.losses import LOSS_FUNCTIONS, marked
from poptorch.weights import notice_use

_Tensor = torch.Tensor

VALUE_ERRORS = (
    GuardOnDataDependentSymNode,
    fake_tensor.DataDependentOutputException,
    fake_tensor.DynamicOutputShapeException,
)
NEEDS_VALUE = (
    "Python needs a tensor's value here, for a number, a condition or a shape, but that is known only when the model "
    "runs. Use torch.where, poptorch.cond or poptorch.dynamic_slice"
)
_READS_VALUES = {
    getattr(_Tensor, name)
    for name in ["item", "tolist", "numpy", "__array__", "__bool__", "__int__", "__float__", "__index__"]
}


def _one_hot(tensor: Any, num_classes: int = -1) -> Any:
    """Tracing accepts int32, but the kernel that folds a constant does not."""
    return torch.nn.functional.one_hot(tensor.long() if tensor.dtype is torch.int32 else tensor, num_classes)


def _pack(*_: Any, **__: Any) -> Any:
    raise Error("the shape of a packed sequence depends on values. Pass the padded one, and mask the results")


_REPLACEMENTS = {
    torch._pack_padded_sequence: _pack,
    _Tensor.double: _Tensor.float,
    _Tensor.ipu: lambda t, *_, **__: t,
    torch.nn.functional.one_hot: _one_hot,
}


def _mapped(function: Callable[[Any], Any], value: Any) -> Any:
    """Arguments with a function applied to each leaf. It is much faster than a pytree's."""
    if type(value) in (tuple, list):
        return type(value)(_mapped(function, item) for item in value)
    if type(value) is dict:
        return {key: _mapped(function, item) for key, item in value.items()}
    return function(value)


def _with_tensors(function: Callable[[Any], Any], value: Any) -> Any:
    return _mapped(lambda leaf: function(leaf) if isinstance(leaf, _Tensor) else leaf, value)


def _tensors_in(value: Any) -> list[Any]:
    found: list[Any] = []
    _with_tensors(found.append, value)
    return found


def _narrowed(t: Any) -> Any:
    with torch._C.DisableTorchFunction():
        is_wide = t.dtype is torch.float64
    return t.float() if is_wide else t


class PopTorchMode(TorchFunctionMode):  # type: ignore[misc]
    """Gives torch calls the meaning that they have on an IPU, and marks the losses.

    Args:
        editor: The importer's trace.
        host: The plain tensors that the model reaches.
    """

    def __init__(self, editor: Any, host: HostTensors) -> None:
        super().__init__()
        self._editor, self._host = editor, host

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        host, function = self._host, _REPLACEMENTS.get(function, function)
        args, kwargs = _with_tensors(host.current, _mapped(types.narrowed_setting, (args, kwargs or {})))
        operands = _tensors_in((args, kwargs))
        is_cond = function is torch.ops.higher_order.cond or function is torch.ops.higher_order.while_loop
        is_ours = is_cond or getattr(function, "namespace", None) == "popxl"
        if on_host := list(filter(host.has, operands)):
            with untraced():  # they may be the weights of another module, which is under training
                notice_use(on_host)
            is_eager = len(on_host) == len(operands) and not is_ours
            if is_eager and (result := host.run(function, args, kwargs, operands)) is not NotImplemented:
                return result
            for target in filter(host.has, _tensors_in(written_operand(function, args, kwargs))):
                host.move(target)
            args, kwargs = _with_tensors(lambda t: host.constant(host.current(t)), (args, kwargs))
        if function in _READS_VALUES:
            return self._value(function, args, kwargs)
        if is_cond:
            return function(*map(self._inside, args), **kwargs)
        if is_ours or getattr(function, "__name__", "") == "__get__":
            return function(*args, **kwargs)
        is_loss = function in LOSS_FUNCTIONS
        if cast := (types.loss_cast if is_loss else types.common_float_cast)(function, operands):
            args, kwargs = _with_tensors(cast, (args, kwargs))
        result = self._traced(function, args, kwargs)
        if isinstance(result, _Tensor):
            result = _narrowed(result)
        return marked(result) if is_loss else result

    def _value(self, function: Any, args: Any, kwargs: Any) -> Any:
        """What Python reads from a tensor, which must be a constant."""
        with untraced():
            if (value := self._editor.value_of(args[0])) is None:
                raise Error(NEEDS_VALUE)
            return function(value, *args[1:], **kwargs)

    def _inside(self, value: Any) -> Any:
        """A branch of `torch.cond` that runs in this mode, or any other value as it is."""

        def branch(*operands: Any) -> Any:
            with self:
                return _with_tensors(self._host.constant, value(*operands))

        return branch if callable(value) else value

    def _traced(self, function: Any, args: Any, kwargs: Any) -> Any:
        """Trace a call. If PyTorch refuses it, try the casts that an IPU would not need."""
        start = self._editor.last()
        try:
            return function(*args, **kwargs)
        except VALUE_ERRORS:
            raise Error(NEEDS_VALUE) from None
        except Error:
            raise
        except Exception as error:
            refusal = error
        target = next(iter(_tensors_in(written_operand(function, args, kwargs))), None)
        for cast in types.mending_casts(_tensors_in((args, kwargs)), target):
            self._editor.erase_after(start)
            with contextlib.suppress(Exception):
                new_args, new_kwargs = _with_tensors(lambda t: t if t is target else cast(t), (args, kwargs))  # noqa: B023
                return function(*new_args, **new_kwargs)
        self._editor.erase_after(start)  # `forward` may catch the error and go on
        raise _as_in_eager(function, args, kwargs, refusal)


def _as_in_eager(function: Any, args: Any, kwargs: Any, refusal: Exception) -> Exception:
    """Fake tensors have errors of their own. The user's is the one that real tensors give, if they give any."""
    reason = str(refusal).strip().partition("\n")[0]
    if isinstance(refusal, NotImplementedError):
        return Error(f"this cannot be compiled: {reason}")
    with untraced():
        if not all(isinstance(size, int) for t in _tensors_in((args, kwargs)) for size in t.shape):
            return Error(NEEDS_VALUE)

        def real(t: Any) -> Any:
            return torch.empty_strided(t.shape, t.stride(), dtype=t.dtype).zero_()

        try:
            args, kwargs = _with_tensors(real, (args, kwargs))
            with torch.random.fork_rng(devices=[]):
                function(*args, **kwargs)
        except Exception as error:
            return error.with_traceback(None)
    return Error(
        f"{getattr(function, '__name__', function)} cannot be compiled with these arguments: {reason}"
    )
