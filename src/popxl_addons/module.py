"""Modules: graph builders that own named variables."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from typing import Any

import popxl
from popxl import ReplicaGrouping, Tensor
from popxl.source import names_user_line
from popxl_addons import variable_factory
from popxl_addons.dot_tree import DotTree, Key, as_tree, key_path
from popxl_addons.graph import GraphWithNamedArgs
from popxl_addons.graph_cache import GraphCache
from popxl_addons.initial_values import DataSource
from popxl_addons.named_tensors import NamedTensors
from popxl_addons.recording import current_recording, recording
from popxl_addons.variable_factory import NamedVariableFactories, VariableFactory

__all__ = ["Module"]


def _scoped(build: Callable[..., Any]) -> Callable[..., Any]:
    """Make a child's `build` open its name scope, once however many base classes it goes through."""

    @functools.wraps(build)
    def scoped(self: Module, /, *args: Any, **kwargs: Any) -> Any:
        if self._building:
            return build(self, *args, **kwargs)
        self._building = True
        try:
            with popxl.name_scope(self._scope) if self._scope else nullcontext():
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

    _children: dict[str, Module]
    _replaceable: set[str]  # the children that `build` assigned, as it will again if it is traced again
    _scope: str | None = None
    _building = False
    _is_list = False
    _graph_cache: GraphCache | None = None

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        module = super().__new__(cls)
        module.__dict__.update(_children={}, _replaceable=set())
        return module

    def __init__(self, cache: bool | GraphCache | None = False, grad_inlining_error: str = "error") -> None:
        if cache:
            self._graph_cache = cache if isinstance(cache, GraphCache) else GraphCache()

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        cls.build = _scoped(cls.build)  # type: ignore[method-assign]

    @names_user_line
    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, Module):
            if name in self._children and name not in self._replaceable:
                raise ValueError(f"{type(self).__name__} already has a child called {name!r}")
            if self._building:
                self._replaceable.add(name)
            self._children[name], value._scope = value, name
        super().__setattr__(name, value)

    @names_user_line
    def create_graph(self, *args: Any, **kwargs: Any) -> tuple[NamedVariableFactories, GraphWithNamedArgs]:
        """Trace `build` into a new graph of the current Ir.

        Returns the factories of the variables, and the graph with its inputs for them under the same keys.
        Those inputs follow the tensor arguments.
        """
        if self._graph_cache is None:
            return self._trace(args, kwargs)
        factories, graph = self._graph_cache.remember(
            "module", self, args, kwargs, lambda: self._trace(args, kwargs)
        )
        return factories.copy(), graph.copy()

    def _trace(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[NamedVariableFactories, GraphWithNamedArgs]:
        with recording(self) as record:
            graph = popxl.gir().create_graph(self, *args, **kwargs)
        factories, inputs = record.variables(graph)
        return factories, GraphWithNamedArgs(graph, inputs, from_module=self)

    def _record(self, name: Key, factories: Any, inputs: Any, overwrite: bool = False) -> None:
        record = current_recording()
        if record is not None:
            record.add(self, name, factories, inputs, overwrite)

    @names_user_line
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
        return self.add_variable_factory(name, factory, overwrite)

    @names_user_line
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

    @names_user_line
    def add_variable_factory(self, name: str, variable_f: VariableFactory, overwrite: bool = False) -> Tensor:
        """Add a named input for a factory that exists."""
        tensor = variable_f.create_input()
        self._record(name, variable_f, tensor, overwrite)
        return tensor

    @names_user_line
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
    @names_user_line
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
    def from_variable_factories(cls, inputs: NamedVariableFactories) -> Module:
        """A module with an input of the current graph for each factory, as attributes under the same keys."""
        module = Module()
        for key, value in zip(inputs.keys(), inputs.values(), strict=True):
            add = module.add_variable_inputs if isinstance(value, DotTree) else module.add_variable_factory
            setattr(module, key, add(key, value))
        return module

    def get(self, key: Key) -> Any:
        """The attribute or, in a list, the child with this name or index."""
        if isinstance(key, int) and self._is_list:
            return list(self._children.values())[key]
        return getattr(self, str(key))

    def __getitem__(self, key: Key) -> Any:
        return self.get(key)

    def __iter__(self) -> Iterator[Module]:
        if not self._is_list:
            raise AttributeError(f"{type(self).__name__} cannot be iterated: only Module.from_list can")
        return iter(self._children.values())
