"""Modules: graph builders that own named variables."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

import popxl
from popxl import ReplicaGrouping, Tensor
from popxl.extending import names_user_line, open_blocks, user_line
from popxl_addons import hand_gradients, variable_factory
from popxl_addons.dot_tree import DotTree, Key, as_tree, key_path
from popxl_addons.graph import GraphWithNamedArgs
from popxl_addons.graph_cache import GraphCache, tensor_arguments
from popxl_addons.initial_values import DataSource
from popxl_addons.named_tensors import NamedTensors
from popxl_addons.recording import current_recording, recording
from popxl_addons.variable_factory import NamedVariableFactories, VariableFactory

__all__ = ["Module"]

TensorsOf = Callable[[GraphWithNamedArgs], Iterable[Tensor]] | None

# The depths of the open name scopes that are those of lists of modules.
_lists: ContextVar[tuple[int, ...]] = ContextVar("popxl_addons_lists", default=())


@contextmanager
def _name_scopes(names: Iterable[str]) -> Iterator[None]:
    with ExitStack() as scopes:
        for name in names:
            scopes.enter_context(popxl.name_scope(name))
        yield


@contextmanager
def _list_scopes(names: list[str]) -> Iterator[None]:
    start = len(open_blocks().name_scopes)
    token = _lists.set((*_lists.get(), *range(start, start + len(names))))
    try:
        with _name_scopes(names):
            yield
    finally:
        _lists.reset(token)


def _drop_lists_from_names(inputs: Iterable[Tensor]) -> None:
    """Graphcore's addons give a list no scope, and programs find inputs by the names that result."""
    scopes = [f"{name}/" for name in open_blocks().name_scopes]
    short = "".join(scope for depth, scope in enumerate(scopes) if depth not in _lists.get())
    for t in inputs if _lists.get() else ():
        popxl.editing.rename(t, short + t.name.removeprefix("".join(scopes)))


def _scoped(build: Callable[..., Any]) -> Callable[..., Any]:
    """Make a child's `build` open its name scope, once however many base classes it goes through."""

    @functools.wraps(build)
    def scoped(self: Module, /, *args: Any, **kwargs: Any) -> Any:
        if self._building:
            return build(self, *args, **kwargs)
        self._building = True
        try:
            scopes = self._scopes()
            with _list_scopes(scopes[:-1]), _name_scopes(scopes[-1:]):
                return build(self, *args, **kwargs)
        finally:
            self._building = False

    return scoped


class Module(popxl.Module):
    """Subclass it and write `build`, which asks for its variables with `add_variable_input`.

    A module assigned to an attribute is a child: calling it builds it in the current graph, and its variables
    appear under the attribute's name.

    Args:
        cache: Make `create_graph` reuse its graphs. A `GraphCache` can be shared between modules.
        grad_inlining_error: What inlining a module that has `build_grad` does: "error", "warning" or "none".
    """

    aux: Any = hand_gradients.PerModule(hand_gradients.Aux)
    var_grad: Any = hand_gradients.PerModule(hand_gradients.VariableGradients)

    _scope: str | None = None
    _list: Module | None = None  # the `from_list` that it is an item of
    _building = False
    _is_list = False
    _grad_inlining_error = "error"
    _graph_cache: GraphCache | None = None

    # Made on first use, so that children can be assigned before `Module.__init__` has run, or without it.
    @functools.cached_property
    def _children(self) -> dict[str, Module]:
        return {}

    @functools.cached_property
    def _replaceable(self) -> set[str]:
        """The children that `build` assigned, as it will again if it is traced again."""
        return set()

    def __init__(self, cache: bool | GraphCache | None = False, grad_inlining_error: str = "error") -> None:
        if grad_inlining_error not in ("error", "warning", "warn", "none"):
            raise ValueError(
                f'grad_inlining_error must be "error", "warning" or "none", not {grad_inlining_error!r}'
            )
        if cache and self.has_build_grad:
            raise ValueError(f"{type(self).__name__} has build_grad, so its graphs cannot be cached")
        self._grad_inlining_error = grad_inlining_error
        if cache:
            self._graph_cache = cache if isinstance(cache, GraphCache) else GraphCache()

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        # An inherited `build` is left alone, unless it comes from a mixin: a copy here would hide other bases'.
        owner = next(base for base in cls.__mro__ if "build" in vars(base))
        if owner is cls or not issubclass(owner, popxl.Module):
            cls.build = _scoped(cls.build)  # type: ignore[method-assign]

    @names_user_line
    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, Module):
            if name in self._children and name not in self._replaceable:
                raise ValueError(f"{type(self).__name__} already has a child called {name!r}")
            if self._building:
                self._replaceable.add(name)
            self._children[name], value._scope = value, name
            vars(value)["_list"] = self if self._is_list else None  # assigning would make it a child
        super().__setattr__(name, value)

    if not TYPE_CHECKING:  # a type checker keeps the base's, which has the signature of `build`

        def __call__(self, *args: Any, **kwargs: Any) -> Any:
            """Run `build` in the current graph."""
            record = current_recording()
            if self.has_build_grad and (record is None or record.root is not self):
                self._object_to_inlining()
            return self.build(*args, **kwargs)

    def _scopes(self) -> list[str]:
        """Its name in its parent, after those of the lists that it is in, which are never built themselves."""
        return [*(self._list._scopes() if self._list is not None else ()), *filter(None, [self._scope])]

    def _object_to_inlining(self) -> None:
        message = (
            f"{type(self).__name__} is inlined at {user_line()}, so its build_grad will not be used. Call it with "
            'self.call_module(child)(...), or give it grad_inlining_error="none"'
        )
        if self._grad_inlining_error == "error":
            raise Exception(message)
        if self._grad_inlining_error != "none":
            warnings.warn_explicit(message, UserWarning, *user_line())

    def build_grad(self, *args: Any, **kwargs: Any) -> Any:
        """Override it to write the gradient by hand. It takes a gradient for each output.

        It reads what `build` saved in `self.aux`, sets `self.var_grad[name]` for each variable, and returns the
        gradients of the other required inputs.
        """
        raise NotImplementedError(f"{type(self).__name__} has no build_grad")

    @property
    def has_build_grad(self) -> bool:
        """Whether the class overrides `build_grad`."""
        return type(self).build_grad is not Module.build_grad

    def create_graph(self, *args: Any, **kwargs: Any) -> tuple[NamedVariableFactories, GraphWithNamedArgs]:
        """Trace `build` into a new graph of the current Ir.

        Returns the factories of the variables, and the graph with its inputs for them under the same keys.
        Those inputs follow the tensor arguments.
        """
        if self._graph_cache is None:
            factories, graph = self._trace(args, kwargs)
        else:
            cached = self._graph_cache.remember(
                "module", self, args, kwargs, lambda: self._trace(args, kwargs)
            )
            factories, graph = cached[0].copy(), cached[1].copy()
        if (outer := current_recording()) is not None:
            outer.grad_infos.update(graph.called_graphs_grad_info)
        return factories, graph

    def _trace(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[NamedVariableFactories, GraphWithNamedArgs]:
        with recording(self) as record:
            graph = popxl.gir().create_graph(self, *args, **kwargs)
        factories, inputs = record.variables(graph)
        graph.differentiable = not self.has_build_grad
        return factories, GraphWithNamedArgs(graph, inputs, None, self, record.aux, record.grad_infos)

    def create_grad_graph(
        self,
        graph: GraphWithNamedArgs,
        grads_provided: Iterable[Tensor] | None = None,
        grads_required: Iterable[Tensor] | None = None,
    ) -> GraphWithNamedArgs:
        """Trace `build_grad` for a graph of this module, whose outputs gain the tensors in `aux`.

        By default, gradients are provided for all outputs and required for all inputs.
        """
        return hand_gradients.gradient_graph(self, graph, grads_provided, grads_required)

    def call_module(
        self,
        module: Module,
        name: str | None = None,
        autodiff: bool | str = "auto",
        grads_provided: TensorsOf = None,
        grads_required: TensorsOf = None,
    ) -> Callable[..., tuple[Tensor, ...]]:
        """A function that calls `module` as a graph of its own, and returns a tuple of its outputs.

        Args:
            module: The child.
            name: Where its variables go, by default under its class's name.
            autodiff: Whether to build its gradient now, for the autodiff of this module's graph to use. "auto"
                does so if it has `build_grad`. "build_grad" and "autodiff" also choose the method.
            grads_provided: Picks tensors from the child's graph. The default is its outputs.
            grads_required: The same. The default is its inputs.
        """
        if not isinstance(module, Module):
            raise TypeError(f"call_module needs a Module, not {type(module).__name__}")
        if autodiff not in (True, False, "auto", "build_grad", "autodiff"):
            raise ValueError(f'autodiff must be a bool, "auto", "build_grad" or "autodiff", not {autodiff!r}')

        def call(*args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
            factories, graph = module.create_graph(*args, **kwargs)
            outputs, record = graph._own_outputs, current_recording()
            if module.has_build_grad if autodiff == "auto" else autodiff:
                gradient = graph.autodiff(
                    grads_provided(graph) if grads_provided else outputs,
                    grads_required(graph) if grads_required else None,
                    method=autodiff if isinstance(autodiff, str) else "auto",
                )
                if record is not None:
                    record.grad_infos[graph.graph] = gradient.grad_graph_info
            key = type(module).__name__ if name is None else name
            inputs = self.add_variable_inputs(key, factories) if factories.len_flat() else None
            with _name_scopes(module._scopes() if name is None else [name]):  # cached graphs are shared
                return graph.bind(inputs).call(*tensor_arguments(module, args, kwargs))[: len(outputs)]

        return call

    def _record(self, name: Key, factories: Any, inputs: Any, overwrite: bool = False) -> None:
        _drop_lists_from_names([inputs] if isinstance(inputs, Tensor) else inputs.values_flat())
        if (record := current_recording()) is not None:
            record.add(self, name, factories, inputs, overwrite)

    def add_variable_input(
        self,
        name: str,
        data_iter: DataSource,
        dtype: popxl.dtype | None = None,
        by_ref: bool = False,
        replica_grouping: ReplicaGrouping | None = None,
        overwrite: bool = False,
    ) -> Tensor:
        """Add a named input, and a factory of variables for it. The arguments are those of `VariableFactory`."""
        key_path(name)
        factory = VariableFactory(data_iter, dtype, name, by_ref, replica_grouping)
        return self.add_variable_factory(factory, name, overwrite)

    def add_replica_sharded_variable_input(
        self,
        name: str,
        data_iter: DataSource,
        dtype: popxl.dtype | None = None,
        by_ref: bool = False,
        replica_grouping: ReplicaGrouping | None = None,
        shard_over: int | None = None,
    ) -> Tensor:
        """As `add_variable_input`, for one of `shard_over` flat shards (by default, the group size)."""
        tensor, factory = variable_factory.add_replica_sharded_variable_input(
            name, data_iter, dtype, by_ref, replica_grouping, shard_over
        )
        self._record(name, factory, tensor)
        return tensor

    def add_variable_factory(
        self, variable_f: VariableFactory, name: Key | None = None, overwrite: bool = False
    ) -> Tensor:
        """Add a named input for a factory that exists. `name` defaults to the factory's."""
        if not isinstance(variable_f, VariableFactory):
            raise TypeError(f"the VariableFactory comes first, and then its name, not {variable_f!r}")
        name = variable_f.name if name is None else name
        if name is None:
            raise ValueError("the factory has no name, so give add_variable_factory one")
        key = ".".join(key_path(name))
        tensor = variable_f.create_input(None if variable_f.name else key)
        self._record(name, variable_f, tensor, overwrite)
        return tensor

    def add_variable_inputs(
        self, name: Key, variable_f: NamedVariableFactories, overwrite: bool = False
    ) -> NamedTensors:
        """Add an input for each factory, under `name`. Bind a child's graph to them to call it with new variables."""
        key_path(name)
        if not isinstance(variable_f, DotTree):
            raise TypeError(f"expected the factories from create_graph, not {type(variable_f).__name__}")
        inputs = as_tree(NamedTensors, variable_f.map(lambda factory: factory.create_input()))
        self._record(name, variable_f, inputs, overwrite)
        return inputs

    @classmethod
    def from_list(cls, sub_modules: Iterable[Module]) -> Module:
        """A module with the children "0", "1", ..., which can be indexed and iterated."""
        container = Module()
        container._is_list = True
        for index, child in enumerate(sub_modules):
            if not isinstance(child, Module):
                raise TypeError(f"from_list needs modules, but item {index} is a {type(child).__name__}")
            setattr(container, str(index), child)
        return container

    @classmethod
    def from_variable_factories(cls, inputs: Iterable[VariableFactory] | NamedVariableFactories) -> Module:
        """A module with an input of the current graph for each factory, as attributes under a tree's keys.

        Those of a list have the keys "0", "1", ..., and can be indexed and iterated.
        """
        module = Module()
        if not isinstance(inputs, DotTree):
            module._is_list = True
            inputs = NamedVariableFactories.from_dict(dict(enumerate(inputs)))
        for key, value in zip(inputs.keys(), inputs.values(), strict=True):
            if isinstance(value, DotTree):
                setattr(module, key, module.add_variable_inputs(key, as_tree(NamedVariableFactories, value)))
            else:
                setattr(module, key, module.add_variable_factory(value, key))
        return module

    def _items(self) -> list[Any]:
        """A list's children or inputs."""
        return list(self._children.values()) or [item for key, item in vars(self).items() if key.isdecimal()]

    def get(self, key: Key) -> Any:
        """The attribute or, in a list, the item with this name or index."""
        if isinstance(key, int) and self._is_list:
            return self._items()[key]
        return getattr(self, str(key))

    def __getitem__(self, key: Key) -> Any:
        return self.get(key)

    def __iter__(self) -> Iterator[Any]:
        if not self._is_list:
            raise AttributeError(f"{type(self).__name__} cannot be iterated: only Module.from_list can")
        return iter(self._items())
