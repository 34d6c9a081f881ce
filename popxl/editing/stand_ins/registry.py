"""The one table of stand-ins, which every front end reads."""

from __future__ import annotations

import contextlib
import importlib
import inspect
import os
import runpy
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from popxl._ir import Tensor
from popxl.errors import CoreError
from popxl.ops import identity

F = TypeVar("F", bound=Callable[..., Any])

FILES_VARIABLE = "POPXL_STAND_INS"


class StandIn(NamedTuple):
    """A registered function, and the name of the op that it stands for."""

    op: str
    function: Callable[..., Any]

    def apply(
        self, inputs: Sequence[Tensor | None], ordered: Sequence[Any], named: Mapping[str, Any], outputs: int
    ) -> tuple[Tensor, ...]:
        """Add it to the current graph, with attributes in order and by name. It must give `outputs` or more."""
        signature = inspect.signature(self.function)
        # Keyword-only attributes stay apart from optional inputs, even when the caller gives them in order.
        keywords = [p.name for p in signature.parameters.values() if p.kind is p.KEYWORD_ONLY]
        args, kwargs = (inputs, dict(zip(keywords, ordered, strict=False)))
        if len(ordered) > len(keywords):
            args, kwargs = [*inputs, *ordered], {}
        try:
            signature.bind(*args, **kwargs, **named)
        except TypeError as error:
            raise TypeError(
                f"the stand-in for {self.op} takes {signature}, but is given {len(inputs)} inputs and the "
                f"attributes {[*ordered, *named]}: {error}"
            ) from None
        returned = self.function(*args, **kwargs, **named)
        results = returned if isinstance(returned, list | tuple) else () if returned is None else (returned,)
        if len(results) < outputs or not all(isinstance(t, Tensor) for t in results):
            raise CoreError(
                f"the stand-in for {self.op} must return {outputs} tensor{'s' * (outputs != 1)}, not {returned!r}"
            )
        # An op's results are new tensors, so that a write to one leaves the inputs alone.
        return tuple(identity(t) if any(t is given for given in inputs) else t for t in results)


_BY_BINDING: dict[str, dict[str, StandIn]] = {}
_BY_DOMAIN: dict[str, dict[str, StandIn]] = {}


def stand_in(op: str, *, binding: str | None = None, domain: str | None = None) -> Callable[[F], F]:
    """Decorate a function or `custom_op` that runs in place of a C++ custom op. A later one replaces it.

    It gets the op's input tensors in order, with None for a skipped one, and then the op's attributes. It returns
    a tensor or a sequence of them.

    Args:
        op: The op's class in its binding, or its type in ONNX.
        binding: The module that a PopXL program imports, in any package. A dotted name picks out one package's.
        domain: The op's ONNX domain, for `from_onnx` and PopART's `customOp`. Give either or both.
    """
    places = [place for place in (binding, domain) if place is not None]
    if not places or not all(isinstance(name, str) for name in (op, *places)):
        raise TypeError(
            'stand_in needs the op\'s name and its binding or ONNX domain, as in stand_in("MyOp", binding="my_binding")'
        )

    def register(function: F) -> F:
        if not callable(function):
            raise TypeError(f"stand_in decorates a function or a custom_op, not {function!r}")
        if binding is not None:
            _BY_BINDING.setdefault(binding, {})[op] = StandIn(op, function)
        if domain is not None:
            _BY_DOMAIN.setdefault("" if domain == "ai.onnx" else domain, {})[op] = StandIn(op, function)
        return function

    return register


def find_stand_in(op: str, domain: str) -> StandIn | None:
    """The stand-in for an operator of an ONNX domain, if one is registered."""
    _load_named_files()
    return _BY_DOMAIN.get("" if domain == "ai.onnx" else domain, {}).get(op)


def stand_ins_of(module: str) -> dict[str, StandIn]:
    """The ops of the binding with this full name. A registration that gives more of the name wins."""
    _load_named_files()
    parts = module.split(".")
    endings = (".".join(parts[start:]) for start in reversed(range(len(parts))))
    return {op: found for name in endings for op, found in _BY_BINDING.get(name, {}).items()}


def stand_in_advice(ops: Sequence[tuple[str, str]], place: str = "domain") -> str:
    """The lines to write for ops that have no stand-in. Each is a name and its `"domain"` or `"binding"`."""
    definitions = (
        f"    @popxl.stand_in({op!r}, {place}={where!r})\n"
        "    def _(x, *, attribute):  # the op's inputs, then its attributes\n"
        "        return ...  # its outputs, made with popxl.ops\n\n"
        for op, where in ops
    )
    return (
        f"A Python function can stand in for a C++ custom op:\n\n    import popxl\n\n{''.join(definitions)}"
        f"Run these lines first, or save them as stand_ins.py and set {FILES_VARIABLE}=stand_ins.py"
    )


_loaded: set[str] = set()
_first_folder = ""  # the program may leave it before the first look-up
with contextlib.suppress(OSError):
    _first_folder = os.getcwd()


def _load_named_files() -> None:
    """Run what the variable names. That waits for the first look-up, when all of popxl can be imported."""
    for name in os.environ.get(FILES_VARIABLE, "").split(os.pathsep):
        if not name or name in _loaded:
            continue
        _loaded.add(name)
        try:
            if name.endswith(".py"):
                runpy.run_path(os.path.join(_first_folder, name))
            else:
                importlib.import_module(name)
        except Exception as error:
            _loaded.remove(name)
            raise CoreError(f"{FILES_VARIABLE} names {name!r}, which cannot be run: {error!r}") from error
