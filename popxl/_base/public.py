"""What is public, and the one place where its errors are made to name the user's line."""

from __future__ import annotations

import contextlib
import importlib
import inspect
import sys
from types import FunctionType, ModuleType
from typing import Any

from popxl._base.source import add_library, is_library, names_user_line

# The modules that programs and libraries may import. The API pages and the check of the clients' imports read this.
PUBLIC_MODULES = (
    "popxl",
    "popxl.backends",
    "popxl.compiler",
    "popxl.compiler.listing",
    "popxl.context",
    "popxl.dtype_sets",
    "popxl.dtypes",
    "popxl.editing",
    "popxl.errors",
    "popxl.extending",
    "popxl.fp8_utils",
    "popxl.graph",
    "popxl.importers",
    "popxl.importers.onnx",
    "popxl.ir",
    "popxl.model",
    "popxl.module",
    "popxl.ops",
    "popxl.ops.call",
    "popxl.ops.checks",
    "popxl.ops.collectives",
    "popxl.ops.collectives.collectives",
    "popxl.ops.composite",
    "popxl.ops.conv",
    "popxl.ops.define",
    "popxl.ops.utils",
    "popxl.ops.var_updates",
    "popxl.random_seed",
    "popxl.remote_buffer",
    "popxl.replica_grouping",
    "popxl.session",
    "popxl.streams",
    "popxl.tensor",
    "popxl.tensorlocation",
    "popxl.testing",
    "popxl.tiles",
    "popxl.transforms",
    "popxl.transforms.autodiff",
    "popxl.tuning",
    "popxl.utils",
)

# Python calls these on its own account, and often.
_PLAIN_METHODS = {"__del__", "__eq__", "__getattr__", "__hash__", "__iter__", "__repr__", "__setattr__"}

_EXPORTING = {"__all__", "__path__"}  # a module with either has exports
_wrappers: dict[FunctionType, Any] = {}  # so that a function has one, however many modules export it


def public_names(module: ModuleType) -> list[str]:
    """A module's `__all__`. Without one, a package exports what it imports, and a file what it defines."""
    if hasattr(module, "__all__"):
        return list(module.__all__)
    members = {name: value for name, value in vars(module).items() if name[0] != "_"}
    if hasattr(module, "__path__"):
        return sorted(name for name, value in members.items() if not isinstance(value, ModuleType))
    return [name for name, value in members.items() if getattr(value, "__module__", None) == module.__name__]


def register_library(package: str) -> None:
    """Call this last in a library's `__init__`, with `__name__`.

    Errors, listings and profiles then pass over the library's frames and name its user's line. That line is added
    to the errors of the names that its packages export, and that its loaded modules list in `__all__`. A module
    that is loaded later registers itself.
    """
    add_library(package)
    for name, module in list(sys.modules.items()):
        if f"{name}.".startswith(f"{package}.") and (name == package or vars(module).keys() & _EXPORTING):
            _wrap_exports(module)


def wrap_public_modules() -> None:
    """Wrap popxl's own exports. The ONNX importer needs an extra, so it registers itself when it is imported."""
    for name in PUBLIC_MODULES:
        if name != "popxl.importers.onnx":
            _wrap_exports(importlib.import_module(name))


def _wrap_exports(module: ModuleType) -> None:
    """Make the errors of a module's public functions, methods and setters name the user's line."""
    for name in public_names(module):
        value = vars(module).get(name)
        if isinstance(value, type):
            for owner in value.__mro__:
                if is_library(owner.__module__):
                    _wrap_members(owner)
        elif isinstance(value, FunctionType) and not hasattr(value, "kind"):  # an op explains its own errors
            setattr(module, name, _wrapped(value))
            definer, own_name = sys.modules[value.__module__], value.__name__
            if vars(definer).get(own_name) is value:  # where pickle looks for it
                setattr(definer, own_name, _wrapped(value))


def _wrap_members(owner: type) -> None:
    for name, member in list(vars(owner).items()):
        if name in _PLAIN_METHODS or (name[0] == "_" and not name.endswith("__")):
            continue
        if isinstance(member, FunctionType):
            setattr(owner, name, _wrapped(member))
        elif isinstance(member, classmethod | staticmethod):
            setattr(owner, name, type(member)(_wrapped(member.__func__)))
        elif isinstance(member, property) and member.fset is not None:
            setattr(owner, name, member.setter(_wrapped(member.fset)))


def _wrapped(function: Any) -> Any:
    if function not in _wrappers and is_library(getattr(function, "__module__", None) or ""):
        block = getattr(function, "__wrapped__", None)
        is_block = inspect.isgeneratorfunction(block)  # a context manager, which runs only on entry
        wrapper = contextlib.contextmanager(names_user_line(block)) if is_block else names_user_line(function)  # type: ignore[arg-type]
        _wrappers[function] = _wrappers[wrapper] = wrapper  # type: ignore[index]
    return _wrappers.get(function, function)
