"""Gives an object extra behaviour for a while, by switching it to a subclass of its class."""

from __future__ import annotations

import functools
from typing import Any

_set_class = vars(object)["__class__"].__set__


def switch(value: Any, mixin: type) -> None:
    """Give an object the members of `mixin`, in place of those of any earlier one."""
    _set_class(value, _subclass(own_class(value), mixin))


def restore(value: Any, mixin: type) -> None:
    """Take the members of `mixin` away, if the object has them."""
    if vars(type(value)).get("_poptorch_mixin") is mixin:
        _set_class(value, own_class(value))


def own_class(value: Any) -> Any:
    """The class that an object has when it is not switched."""
    kind = type(value)
    return kind.__base__ if "_poptorch_mixin" in vars(kind) else kind


def replace_class(value: Any, kind: type, mixin: type) -> None:
    """Change the class beneath a mixin."""
    _set_class(value, _subclass(kind, mixin))


@functools.lru_cache(maxsize=256)
def _subclass(kind: Any, mixin: type) -> type:
    # The members are copied, since a second base would change the layout, and Python would refuse the switch.
    members = {name: v for name, v in vars(mixin).items() if name not in ("__dict__", "__weakref__")}
    names = {"__module__": kind.__module__, "__qualname__": kind.__qualname__, "__doc__": kind.__doc__}
    subclass: type = type(kind)(
        kind.__name__, (kind,), members | names | {"__slots__": (), "_poptorch_mixin": mixin}
    )
    return subclass
