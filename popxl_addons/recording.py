"""What modules ask for while one of them is traced."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NamedTuple

import popxl
from popxl.transforms import GradGraphInfo
from popxl_addons._shared import assigned, logger
from popxl_addons.dot_tree import DotTree, Key, as_tree, key_path
from popxl_addons.named_tensors import NamedTensors
from popxl_addons.variable_factory import NamedVariableFactories, VariableFactory

if TYPE_CHECKING:
    from popxl_addons.module import Module


class _Variable(NamedTuple):
    factory: VariableFactory
    tensor: popxl.Tensor


class Recording:
    """The named inputs of one `Module.create_graph`. It lasts only that long, so modules can be traced again."""

    def __init__(self, root: Module) -> None:
        self.root = root
        self.aux: dict[str, Any] = {}
        self.grad_infos: dict[popxl.Graph, GradGraphInfo] = {}  # of the graphs below with their own gradients
        # By identity, since a module may define its own hash for caching.
        self._own: dict[int, DotTree[_Variable]] = defaultdict(DotTree)
        self._overwritten: dict[int, list[str]] = defaultdict(list)
        self._alive: dict[int, Module] = {}

    def add(self, module: Module, name: Key, factories: Any, inputs: Any, overwrite: bool) -> None:
        """Record a factory and its input, or a tree of each, as the module's own."""
        own, key = self._own[id(module)], ".".join(key_path(name))
        self._alive[id(module)], is_tree = module, isinstance(factories, DotTree)
        if overwrite:
            self._overwritten[id(module)].append(key)
        elif (key in own and isinstance(own[key], DotTree) == is_tree) or (
            key in module._children and not is_tree
        ):
            raise ValueError(
                f"{type(module).__name__} already has a variable or child called {key!r}. Calling a module twice "
                "does not share its variables: trace it once with create_graph, and call that graph twice"
            )
        if is_tree:
            tensors = iter(inputs.values_flat())
            value: Any = factories.map(lambda factory: _Variable(factory, next(tensors)))
        else:
            value = _Variable(factories, inputs)
        if overwrite:
            own.insert(key, value, overwrite=True)
        else:
            own._merge(key_path(key), value)

    def variables(self, graph: popxl.Graph) -> tuple[NamedVariableFactories, NamedTensors]:
        """The factories and inputs of the root and its children."""
        tree = self._gather(self.root, ())
        self._warn_of_non_children(graph, {variable.tensor for variable in tree.values_flat()})
        for name, variable in tree.to_dict().items():
            if variable.tensor not in graph:
                raise ValueError(
                    f"the variable {name!r} was added to {variable.tensor.graph.name}, not to {graph.name}. "
                    "Trace a module that has variables with its own create_graph"
                )
        return (
            as_tree(NamedVariableFactories, tree.map(lambda variable: variable.factory)),
            as_tree(NamedTensors, tree.map(lambda variable: variable.tensor)),
        )

    def _warn_of_non_children(self, graph: popxl.Graph, named: set[popxl.Tensor]) -> None:
        for key, module in self._alive.items():
            own = [variable.tensor for variable in self._own[key].values_flat()]
            if own and named.isdisjoint(own) and own[0] in graph:
                logger.warning(
                    "the variables of the %s that is built at %s are left out, because it is not a child of %s. "
                    "Assign it to an attribute, or a list of them with Module.from_list",
                    type(module).__name__,
                    own[0].source,
                    type(self.root).__name__,
                )

    def _gather(self, module: Module, above: tuple[int, ...]) -> DotTree[_Variable]:
        above += (id(module),)
        tree: DotTree[_Variable] = DotTree()
        for name, child in module._children.items():
            if id(child) not in above:  # a child may keep its parent in an attribute
                tree.insert(name, self._gather(child, above))
        for key in self._overwritten[id(module)]:
            if key in tree:
                tree.pop(key)
        tree._merge([], self._own[id(module)])
        return tree


_current: ContextVar[Recording | None] = ContextVar("popxl_addons_recording", default=None)

current_recording = _current.get


@contextmanager
def recording(root: Module) -> Iterator[Recording]:
    """Record for one trace. A trace inside it has a record of its own."""
    record = Recording(root)
    with assigned(_current, record):
        yield record
