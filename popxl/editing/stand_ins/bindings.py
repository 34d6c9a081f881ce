"""Imports a C++ binding against PopART as a module of stand-ins, and leaves every other module alone."""

from __future__ import annotations

import functools
import os
import re
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ExtensionFileLoader, ModuleSpec, PathFinder
from importlib.util import module_from_spec
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

from popxl._base.imports import after_import
from popxl.editing.stand_ins.registry import StandIn, stand_in_advice, stand_ins_of

_USES_POPART = re.compile(
    r"""^\s*#\s*include\s*[<"]popart/|libraries.*['"]popart['"]|"createOpInGraph\"""", re.MULTILINE
)
_CLASS_NAME = re.compile(r'\(\s*\w+\s*,\s*"(?!\w*Params")([A-Z]\w*)"')  # as in py::class_<...>(m, "MyOp")


class BindingFinder:
    """The finder and the loader. `op_class` makes what a binding exports for one op."""

    def __init__(self, op_class: Callable[[StandIn], object]) -> None:
        self._op_class = op_class

    def install(self) -> None:
        """Get ahead of Python's own finders, and of cppimport's compiler whenever that is imported."""
        sys.meta_path.insert(0, self)
        after_import("cppimport", self._guard)

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        """A spec if the module is a binding. An unregistered one is refused when it is loaded."""
        file = f"{name.rpartition('.')[2]}.cpp"
        sources = (os.path.join(f, file) for f in (sys.path if path is None else path) if isinstance(f, str))
        source = next(filter(os.path.isfile, sources), None)
        if source is None:
            return None
        # An op's Python file is often named like its C++. What PopART once built cannot be loaded.
        ordinary = PathFinder.find_spec(name, path)
        if ordinary is not None and not isinstance(ordinary.loader, ExtensionFileLoader):
            return None
        return self._spec(name, source)

    def create_module(self, spec: ModuleSpec) -> None:
        """An ordinary module will do."""

    def exec_module(self, module: ModuleType) -> None:
        """Ops are looked up at each use, so a later registration counts."""
        name = module.__name__
        if not stand_ins_of(name):
            assert module.__spec__ and module.__spec__.origin
            source = module.__spec__.origin
            ops = dict.fromkeys(_CLASS_NAME.findall(_text(source))) or ["NameOfTheOpClass"]
            raise ImportError(
                f"{source} needs PopART's C++ library, which this implementation does not have. {_advice(name, *ops)}",
                name=name,
                path=source,
            )
        vars(module)["__getattr__"] = functools.partial(self._member, name)

    def _spec(self, name: str, source: str) -> ModuleSpec | None:
        is_binding = _USES_POPART.search(_text(source)) or stand_ins_of(name)
        return ModuleSpec(name, self, origin=source) if is_binding else None  # type: ignore[arg-type]

    def _member(self, module: str, name: str) -> object:
        if found := stand_ins_of(module).get(name):
            return self._op_class(found)
        if name.endswith("Params"):  # a struct of attributes, which the stand-in gets whole
            return SimpleNamespace
        raise AttributeError(f"{module} has no stand-in for {name}. {_advice(module, name)}")

    def _guard(self, cppimport: Any) -> None:
        """cppimport's hook always takes first place, and builds through this function, as does `cppimport.imp`."""
        build = getattr(cppimport, "imp_from_filepath", None)
        if build is None:
            return

        @functools.wraps(build)
        def import_file(filepath: str, fullname: str | None = None) -> Any:
            spec = self._spec(fullname or Path(filepath).stem, filepath)
            if spec is None:
                return build(filepath, fullname)
            module = module_from_spec(spec)
            self.exec_module(module)
            return module

        cppimport.imp_from_filepath = import_file


def _text(source: str) -> str:
    try:
        return Path(source).read_text("latin-1")
    except OSError:
        return ""


def _advice(module: str, *ops: str) -> str:
    return stand_in_advice([(op, module.rpartition(".")[2]) for op in ops], "binding")
