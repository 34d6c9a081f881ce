"""Ordered trees whose leaves have dotted names."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Generic, TypeVar

__all__ = ["DotTree", "to_mapping"]

K = TypeVar("K")
V = TypeVar("V")
Tree = TypeVar("Tree", bound="DotTree[Any]")
Key = str | int

_OWN: Any = None  # the key of the leaf `a` in the subtree that holds `a.b`


def key_path(key: Key) -> list[str]:
    """The checked segments of a key that is about to be stored."""
    if isinstance(key, numbers.Integral):
        if key < 0:
            raise ValueError(f"a numeric key cannot be negative, but is {key}")
        return [str(int(key))]
    if not isinstance(key, str):
        raise TypeError(f"a key must be a string or an int, not {key!r}")
    return key.split(".")


def _shown(entry: Any) -> Any:
    """What a key gives: its own leaf if it has one, even if longer keys start with it."""
    return entry._map.get(_OWN, entry) if isinstance(entry, DotTree) else entry


class DotTree(Generic[V]):
    """A tree in insertion order. `tree.a.b`, `tree["a.b"]` and `tree.get("a.b")` are the same leaf or subtree.

    A key is any text, in which dots nest. Numeric keys are stored as strings, and a negative index counts back
    from the largest. If `a` is a leaf beside `a.b`, the second is a top-level entry, found by its whole name.
    """

    __iter__ = None  # or Python would iterate by indexing

    def __init__(self, /, **kwargs: Any) -> None:
        self._map: dict[str, Any] = {}
        for key, value in kwargs.items():
            self.insert(key, value)

    def __getattr__(self, key: str) -> Any:
        entries = self.__dict__.get("_map", {})
        if key not in entries:
            raise AttributeError(f"{type(self).__name__} has no {key!r}. Its keys are {list(entries)}")
        return _shown(entries[key])

    def __getitem__(self, key: Key) -> Any:
        owner, segment = self._locate(key)
        return _shown(owner._map[segment])

    def __contains__(self, key: Key) -> bool:
        try:
            self._locate(key)
        except KeyError:
            return False
        return True

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *filter(str.isidentifier, self._map)]

    def __repr__(self) -> str:
        entries = ", ".join(f"{key}={value!r}" for key, value in self._entries())
        return f"{type(self).__name__}({entries})"

    def _entries(self) -> Iterator[tuple[str, Any]]:
        for key, value in self._map.items():
            if key is not _OWN:
                yield key, (shown := _shown(value))
                if shown is not value:
                    yield from ((f"{key}.{rest}", child) for rest, child in value._entries())

    def _locate(self, key: Key) -> tuple[DotTree[V], str]:
        """The node that holds a key's last segment, and that segment."""
        if isinstance(key, numbers.Integral) and key < 0:
            index = max((int(name) for name in self._map if name.isdecimal()), default=-1) + 1 + int(key)
            path = [str(index)]
        else:
            path = str(key).split(".")
        owner = node = self
        for segment in path:
            if not isinstance(node, DotTree) or segment not in node._map:
                raise _MissingKey(key, node if isinstance(node, DotTree) else owner)
            owner, node = node, node._map[segment]
        return owner, path[-1]

    def get(self, key: Key) -> Any:
        """The leaf or subtree under a key. KeyError if there is none."""
        return self[key]

    def insert(self, key: Key, value: Any, overwrite: bool = False) -> None:
        """Store a leaf, or a subtree itself (not a copy).

        The key's first segment must be new, unless `overwrite`. A dotted key then goes into copies of the
        subtrees on its path, so that their other holders see no change.
        """
        *parents, last = path = key_path(key)
        if path[0] in self._map and not overwrite:
            raise ValueError(f"the key {path[0]!r} is already in use: pass overwrite=True to replace it")
        node = self
        for segment in parents:
            old, new = node._map.get(segment), type(self)()
            if isinstance(old, DotTree):
                new._map.update(old._map)
            elif segment in node._map:
                new._map[_OWN] = old
            node._map[segment] = new
            node = new
        node._map[last] = value

    def update(self, values: DotTree[V], overwrite: bool = False) -> None:
        """Insert copies of another tree's top-level entries. If one clashes, none is inserted."""
        if not isinstance(values, DotTree):
            raise TypeError(f"update needs a tree, not {type(values).__name__}: use from_dict to make one")
        if not overwrite and (clashes := [key for key in values._map if key in self._map]):
            raise ValueError(f"the keys {clashes} are already in use: pass overwrite=True to replace them")
        self._map.update(values.copy()._map)

    def pop(self, key: Key) -> Any:
        """Remove a leaf or subtree, and return it."""
        owner, segment = self._locate(key)
        entry = owner._map[segment]
        if _shown(entry) is not entry and len(entry._map) > 1:
            return entry._map.pop(_OWN)
        return _shown(owner._map.pop(segment))

    def _clear(self) -> None:
        """Remove every leaf in place, and keep the nodes."""
        self._map = {key: value for key, value in self._map.items() if isinstance(value, DotTree)}
        for subtree in self._map.values():
            subtree._clear()

    def copy(self: Tree) -> Tree:
        """New nodes with the same leaves."""
        return self.map(lambda leaf: leaf)

    def map(self: Tree, fn: Callable[[Any], Any]) -> Tree:
        """A tree of the same class and form, with `fn` of each leaf."""
        mapped = type(self)()
        for key, value in self._map.items():
            mapped._map[key] = value.map(fn) if isinstance(value, DotTree) else fn(value)
        return mapped

    def filter_keys(self: Tree, keys: Iterable[Key]) -> Tree:
        """A tree with only these keys."""
        keys = list(keys)
        return self.pack(keys, [self[key] for key in keys])

    def keys(self) -> list[str]:
        """The top-level keys."""
        return [key for key, _ in self._entries()]

    def values(self) -> list[Any]:
        """The top-level leaves and subtrees."""
        return [value for _, value in self._entries()]

    def len(self) -> int:
        """The number of top-level entries."""
        return len(self.keys())

    def _leaves(self, prefix: str = "") -> Iterator[tuple[str, V]]:
        for key, value in self._map.items():
            if isinstance(value, DotTree):
                yield from value._leaves(f"{prefix}{key}.")
            else:
                yield prefix[:-1] if key is _OWN else prefix + key, value

    def to_dict(self) -> dict[str, V]:
        """The leaves by dotted name, depth first."""
        return dict(self._leaves())

    def keys_flat(self) -> list[str]:
        """The dotted names of the leaves, depth first."""
        return list(self.to_dict())

    def values_flat(self) -> list[V]:
        """The leaves, depth first."""
        return list(self.to_dict().values())

    def len_flat(self) -> int:
        """The number of leaves."""
        return len(self.to_dict())

    def to_mapping(self, values: DotTree[K]) -> dict[V, K]:
        """A dict from this tree's leaf to the other's, for each dotted name that both have."""
        theirs = values.to_dict()
        return {leaf: theirs[name] for name, leaf in self._leaves() if name in theirs}

    def unpack(self) -> tuple[list[str], list[V]]:
        """The dotted names, sorted as text, and their leaves."""
        leaves = self.to_dict()
        names = sorted(leaves)
        return names, [leaves[name] for name in names]

    @classmethod
    def pack(cls: type[Tree], keys: Iterable[Key], values: Iterable[Any]) -> Tree:
        """A tree from dotted names and their leaves or subtrees. It undoes `unpack`."""
        tree = cls()
        for key, value in zip(keys, values, strict=False):
            tree._merge(key_path(key), value)
        return tree

    @classmethod
    def from_dict(cls: type[Tree], d: Mapping[Any, Any]) -> Tree:
        """A tree from a dict of dotted names, which may share prefixes."""
        return cls.pack(d.keys(), d.values())

    def _merge(self, path: list[str], value: Any) -> None:
        """Add a leaf, or the contents of a tree, to this tree's own nodes."""
        is_tree = isinstance(value, DotTree)
        node = self
        for segment in path if is_tree else path[:-1]:
            if not isinstance(node._map.get(segment), DotTree):
                subtree = type(self)()
                if segment in node._map:
                    subtree._map[_OWN] = node._map[segment]
                node._map[segment] = subtree
            node = node._map[segment]
        if is_tree:
            for key, child in value._map.items():
                self._merge(path if key is _OWN else [*path, key], child)
            return
        last = path[-1]
        if isinstance(node._map.get(last), DotTree):
            node, last = node._map[last], _OWN
        if last in node._map:
            raise ValueError(f"the key {'.'.join(path)!r} is already in use")
        node._map[last] = value


class _MissingKey(KeyError):
    """Lists the keys that do exist, but only if it is shown: a failed `in` must stay cheap."""

    def __str__(self) -> str:
        return f"there is no {self.args[0]!r}. The keys at that level are {self.args[1].keys()}"


Named = DotTree[Any] | Mapping[str, Any]


def flattened(named: Named, what: str) -> dict[str, Any]:
    """A tree or a dict as a dict by dotted name."""
    if isinstance(named, DotTree):
        return named.to_dict()
    if not isinstance(named, Mapping):
        raise TypeError(f"{what} must be a named tree or a dict by name, not {type(named).__name__}")
    return {str(name): value for name, value in named.items()}


def as_tree(cls: type[Tree], tree: DotTree[Any]) -> Tree:
    """A copy of a tree, with nodes of another class."""
    copied = cls()
    copied._merge([], tree)
    return copied


def to_mapping(key: DotTree[K], value: DotTree[V]) -> dict[K, V]:
    """A dict from the first tree's leaf to the second's, for each dotted name that both have."""
    return key.to_mapping(value)
