"""Saves and loads variables by name, as safetensors."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

import popxl
from popxl.dtype_sets import numeric_dtype
from popxl.extending import (
    PathLike,
    cast_array,
    gather_replicas,
    is_one_instances_rows,
    peek_variables,
    release_pages,
    spilled,
    user_line,
)
from popxl.tensor import Variable
from popxl.utils import Array, to_numpy
from popxl_addons._shared import abridged, have_same_bytes, logger
from popxl_addons.dot_tree import DotTree, Named, flattened
from popxl_addons.saving.matching import ONE_INSTANCES_ROWS, fitted, writable
from popxl_addons.saving.safetensors_files import (
    DEFAULT_NAME,
    StoredWeights,
    WeightsError,
    with_standard_dtype,
    write_file,
)

__all__ = ["WeightsError", "WeightsReport", "load_weights", "read_weights", "save_weights"]

Rename = Callable[[str], str | None] | Mapping[str, str | None]


@dataclass
class WeightsReport:
    """How stored weights matched the variables. Names are those after renaming.

    Attributes:
        loaded: The variables that had a fitting array.
        missing: The variables that had no array, apart from those that are not `persistent`.
        unexpected: The arrays that had no variable.
        misshapen: The array's shape and the variable's, where they differ.
        mistyped: Why the variable's dtype cannot hold the array, where it cannot.
        conflicting: The names of a tied variable's arrays, where those differ.
    """

    loaded: list[str] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)
    unexpected: list[str] = field(default_factory=list)
    misshapen: dict[str, tuple[tuple[int, ...], tuple[int, ...]]] = field(default_factory=dict)
    mistyped: dict[str, str] = field(default_factory=dict)
    conflicting: dict[str, list[str]] = field(default_factory=dict)

    @property
    def ok(self) -> bool:
        """Whether every variable and every array found its match."""
        return not (self.missing or self.unexpected or self.misshapen or self.mistyped or self.conflicting)

    def __str__(self) -> str:
        misshapen = [
            f"{name} is stored as {list(found)}, but the variable is {list(wanted)}"
            + (" (its transpose)" if found[::-1] == wanted else "")
            for name, (found, wanted) in self.misshapen.items()
        ]
        problems = {
            "missing": abridged(self.missing),
            "unexpected": abridged(self.unexpected),
            "misshapen": abridged(misshapen, "; "),
            "mistyped": abridged((f"{name} {why}" for name, why in self.mistyped.items()), "; "),
            "conflicting": abridged(
                (
                    f"{' and '.join(names)} are tied, but stored with different values"
                    for names in self.conflicting.values()
                ),
                "; ",
            ),
        }
        total = sum(map(len, (self.loaded, self.missing, self.misshapen, self.mistyped, self.conflicting)))
        lines = [f"  {kind}: {names}" for kind, names in problems.items() if names]
        return "\n".join([f"{len(self.loaded)} of {total} variables match", *lines])


def named_variables(variables: Named) -> dict[str, Variable]:
    """A tree or dict of variables as a checked, flat dict."""
    flat = flattened(variables, "the variables")
    for name, variable in flat.items():
        if not isinstance(variable, Variable):
            raise TypeError(
                f"{name} must be a variable, as from `init` or `init_remote`, but is {variable!r}"
            )
    return flat


def values_to_save(session: popxl.Session, variables: Mapping[str, Variable]) -> dict[str, Array]:
    """The variables' data by name, with a warning if it is older than the last run."""
    data = peek_variables(session, variables.values())
    gathered = gather_replicas(variables.values(), again=session.is_attached)
    if not session.is_attached and not all(variable.in_sync_with_ipu for variable in variables.values()):
        logger.warning(
            "the save at %s misses the latest runs, because the session has weights_to_host_on_exit=False. "
            "Save inside `with session:`",
            user_line(),
        )
    return {name: gathered.get(variable, data[variable]) for name, variable in variables.items()}


def _converted(array: Array, dtype: popxl.dtype) -> Array:
    """`array` in another dtype. A float may be rounded, and any other change is an OverflowError."""
    source, target = with_standard_dtype(array), numeric_dtype(dtype)
    if source.dtype != target:
        if source.dtype.kind == "c" and not dtype.is_complex:
            raise OverflowError(f"is complex, but the variable is {dtype.name}")
        stored = source.dtype.name
        source = to_numpy(source, popxl.float32) if stored.startswith("float8") else source
        with np.errstate(all="ignore"):
            array = cast_array(source, target)
            if dtype.is_floating_point or dtype.is_complex:
                # float8 has no infinity, and turns one into NaN.
                kept = (np.isfinite(array) == np.isfinite(source)) & (np.isnan(array) == np.isnan(source))
                if source.dtype.kind in "iu":
                    kept &= array.real.astype(source.dtype) == source
            else:
                kept = array == source
        if not kept.all():
            raise OverflowError(
                f"holds the {stored} value {source[~kept].flat[0]}, which {dtype.name} cannot"
            )
    return array.view(dtype.as_numpy())


def _renamed(names: Iterable[str], rename: Rename | None) -> dict[str, str]:
    """The old name for each new one."""
    old_names: dict[str, str] = {}
    for old in names:
        new = rename(old) if callable(rename) else (rename or {}).get(old, old)
        if new is not None and old_names.setdefault(new, old) != old:
            raise ValueError(f"both {old_names[new]} and {old} are renamed to {new}")
    return old_names


def _prefix(variable: Variable, key: str) -> str:
    """What a larger tree has put before the variable's own name."""
    ends = [name for name in (*variable.aliases, variable.name) if f".{key}".endswith(f".{name}")]
    return key.removesuffix(max(ends, key=len)) if ends else ""


class _Source:
    """Stored arrays under their new names.

    Attributes:
        unused: The names that no variable has taken yet.
    """

    def __init__(self, arrays: Mapping[str, Any], rename: Rename | None, keys: Collection[str]) -> None:
        self._arrays, self._keys = arrays, keys
        self._old_names = _renamed(arrays, rename)
        self.unused = dict.fromkeys(self._old_names)

    def _read(self, name: str) -> Array | None:
        return _host_array(self._arrays[self._old_names[name]]) if name in self._old_names else None

    def take(self, variable: Variable, keys: list[str]) -> dict[str, Array]:
        """The variable's arrays by name: those under its keys and aliases, or else the one that it assembles."""
        aliases = (_prefix(variable, key) + alias for key in keys for alias in variable.aliases)
        names = list(dict.fromkeys([*keys, *(alias for alias in aliases if alias not in self._keys)]))
        found = {name: array for name in names if (array := self._read(name)) is not None}

        def read_part(name: str) -> Array | None:
            names.append(_prefix(variable, keys[0]) + name)
            return None if (part := self._read(names[-1])) is None else _editable(part)

        if not found and variable.assemble and (whole := variable.assemble(read_part)) is not None:
            found[keys[0]] = spilled(np.asarray(whole))
        for name in names if found else ():
            self.unused.pop(name, None)
        return found


def _host_array(data: Any) -> Array:
    return to_numpy(np.asarray(data) if isinstance(data, np.memmap) else data, downcast=False, copy=False)


def _editable(array: Array) -> Array:
    """For a user's function, a copy of what may be a view of a file."""
    if array.flags.writeable:
        return array
    copy = np.array(array)
    release_pages(array)
    return copy


def read_weights(path: PathLike, *, mapped: bool = False) -> Mapping[str, Array]:
    """The arrays in a safetensors file, an index of shards, or a directory that holds either.

    Each is read when it is asked for, in its stored dtype. bfloat16 and float8 use the types of `ml_dtypes`.

    With `mapped`, they are read-only views of the files. A variable that is made from one reads it in place.
    """
    return StoredWeights(Path(path).expanduser(), mapped)


def load_weights(
    session: popxl.Session,
    variables: Named,
    source: PathLike | Named,
    strict: bool = True,
    *,
    rename: Rename | None = None,
    transform: Callable[[str, Array], Any] | None = None,
) -> WeightsReport:
    """Write each variable from the array of the same name, cast to its dtype. An error changes no variable.

    An array may also have one of the variable's `aliases`. A variable that is not `persistent` needs none.

    Args:
        session: A session of the variables' Ir, attached or not.
        variables: A tree or dict of variables.
        source: A path as for `read_weights`, or a tree or dict of arrays, such as a PyTorch `state_dict()`.
        strict: Raise WeightsError unless the report is `ok`. Otherwise load what fits, if any name matches.
        rename: A function or dict from a stored name to a variable's name, or to None to ignore the array.
        transform: `transform(name, array)` gives the data for the variable `name`, for example transposed.
    """
    targets = named_variables(variables)
    where = os.fspath(source) if isinstance(source, str | os.PathLike) else None
    arrays: Any = source if where is None else read_weights(where, mapped=True)
    arrays = arrays.to_dict() if isinstance(arrays, DotTree) else arrays
    if not isinstance(arrays, Mapping):
        raise TypeError(
            f"the source must be a path, or a tree or dict of arrays, not {type(source).__name__}"
        )
    stored = _Source(arrays, rename, targets)
    keys_of: dict[Variable, list[str]] = {}
    for key, variable in targets.items():
        keys_of.setdefault(variable, []).append(key)
    report, data, has_match = WeightsReport(), {}, False
    for variable, keys in keys_of.items():
        found, values = stored.take(variable, keys), []
        has_match |= bool(found)
        if not found and variable.persistent:
            report.missing += keys
        for name, given in found.items():
            key = name if name in keys else keys[0]
            array = given if transform is None else _host_array(transform(key, _editable(given)))
            if where and is_one_instances_rows(variable, array):
                raise WeightsError(f"{name} in {where} {ONE_INSTANCES_ROWS}")
            array = fitted(variable, array)
            if array.shape not in (variable.shape_on_host, variable.shape_retrieved):
                report.misshapen[key] = (array.shape, variable.shape_on_host)
                continue
            try:
                array = _converted(array, variable.dtype)
                # Nothing is written until all is checked, so what had to be computed waits on disk.
                values.append(array if np.may_share_memory(array, given) else spilled(array))
            except OverflowError as error:
                report.mistyped[key] = str(error)
            release_pages(given)
        if not all(have_same_bytes(values[0], other) for other in values[1:]):
            report.conflicting[keys[0]] = list(found)
        elif found and len(values) == len(found):
            data[variable] = values[0]
            report.loaded += keys
    report.unexpected = list(stored.unused)
    if not report.ok and (strict or (targets and not has_match)):
        advice = (
            "Pass strict=False to load those that do"
            if has_match
            else "No name matches: map them with rename="
        )
        refusal = WeightsError(
            f"the weights{f' in {where}' if where else ''} do not fit, so none was loaded: {report}\n{advice}"
        )
        refusal.report = report
        raise refusal
    session.write_variables_data(writable(data), by_replica=True)
    return report


def save_weights(
    session: popxl.Session, variables: Named, path: PathLike, *, metadata: Mapping[str, str] | None = None
) -> Path:
    """Write the variables' current values to a safetensors file, which is replaced all at once.

    A `path` that is a directory or ends in `/` means `model.safetensors` in it. Returns the file's path.
    """
    named = named_variables(variables)
    file = Path(path).expanduser()
    if file.is_dir() or os.fspath(path).endswith("/"):
        file /= DEFAULT_NAME
    write_file(file, values_to_save(session, named), metadata or {})
    return file
