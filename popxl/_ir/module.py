"""Callable objects that build graphs."""

from __future__ import annotations

from typing import Any, ParamSpec, Protocol, TypeVar

P = ParamSpec("P")
R = TypeVar("R", covariant=True)


class _Builds(Protocol[P, R]):
    """Lets a type checker give a module's call the signature of its `build`."""

    def build(self, *args: P.args, **kwargs: P.kwargs) -> R:
        """As `Module.build`."""


class Module:
    """Subclass it and write `build`. `Ir.create_graph` takes an instance as it takes a function.

    Tensors that `build` makes with `graph_input` can be kept as attributes, to be bound at each call.
    """

    def __call__(self: _Builds[P, R], *args: P.args, **kwargs: P.kwargs) -> R:
        """Run `build` in the current graph."""
        return self.build(*args, **kwargs)

    def build(self, *args: Any, **kwargs: Any) -> Any:
        """Add the module's ops to the current graph, and return its outputs."""
        raise NotImplementedError(f"{type(self).__name__} must define `build`")
