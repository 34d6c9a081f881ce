"""Makes NumPy and SciPy give large arrays that cost nothing, for a script that `popxl profile` will not run."""

from __future__ import annotations

import functools
import inspect
import math
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from popxl._base.imports import after_import
from popxl._base.source import is_library, is_user_module

Skips = Callable[[int], bool]  # told the bytes that are about to be made

_LARGE = 1 << 16  # elements. Smaller arrays are always real

# The position of `size` among the arguments. With None, they are all sizes.
_DRAWS = {
    **dict.fromkeys(("rand", "randn")),
    **dict.fromkeys(("random", "random_sample", "standard_normal"), 0),
    **dict.fromkeys(("normal", "uniform", "randint", "integers"), 2),
}


class Blank(np.ndarray[Any, Any]):
    """Its elements all share one place. Casts and elementwise arithmetic give another, and writes are lost."""

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        if method == "__call__" and ufunc.nout == 1 and ufunc.signature is None:
            if isinstance(out := options.get("out", [None])[0], Blank):
                return out
            if out is None and "where" not in options:
                samples = [x if np.isscalar(x) else np.ndarray(0, np.asarray(x).dtype) for x in inputs]
                return blank(np.broadcast_shapes(*map(np.shape, inputs)), ufunc(*samples, **options).dtype)
        if "out" in options:
            options["out"] = tuple(map(_plain, options["out"]))
        return getattr(ufunc, method)(*map(_plain, inputs), **options)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if function in (np.save, np.savez, np.savez_compressed):
            self.tofile()
        return super().__array_function__(function, types, args, kwargs)

    def __setitem__(self, key: Any, value: Any) -> None:
        pass

    def astype(self, dtype: Any, *args: Any, **kwargs: Any) -> Any:
        """A blank of that dtype."""
        return blank(self.shape, dtype)

    def copy(self, order: Any = None) -> Any:
        """Another blank."""
        return blank(self.shape, self.dtype)

    def flush(self) -> None:
        """It may stand for a mapped file."""

    def tofile(self, *args: Any, **kwargs: Any) -> None:
        """Refuse, since a later run would take the file for real weights."""
        raise RuntimeError(
            "this array cannot be saved: popxl profile gave it no values, as the weights do not fit"
        )


def _plain(x: Any) -> Any:
    return np.asarray(x) if isinstance(x, Blank) else x


def blank(shape: Any, dtype: Any) -> Blank:
    """An array of zeros that takes no memory."""
    sizes = tuple(np.atleast_1d(shape).tolist())
    return Blank(sizes, dtype, bytearray(np.dtype(dtype).itemsize), strides=(0,) * len(sizes))


def _large_bytes(shape: Any, dtype: Any) -> int:
    """0 for a small array, for wide integers, from which sizes may be worked out, and for bad arguments."""
    try:
        count, element = math.prod(np.atleast_1d(shape).tolist()), np.dtype(dtype)
        suits_weights = element.kind == "f" or element.name in ("bfloat16", "int8", "uint8")
        return count * element.itemsize if suits_weights and isinstance(count, int) and count >= _LARGE else 0
    except (TypeError, ValueError):
        return 0


def _argument(
    args: tuple[Any, ...], kwargs: dict[str, Any], position: int, name: str, default: Any = None
) -> Any:
    return args[position] if position < len(args) else kwargs.get(name, default)


def _skippable(draw: Any, name: str, skips: Skips, is_method: bool = False) -> Any:
    @functools.wraps(draw)
    def drawn(*args: Any, **kwargs: Any) -> Any:
        own, position = args[is_method:], args[0].numargs + 2 if name == "rvs" else _DRAWS[name]
        shape = own if position is None else _argument(own, kwargs, position, "size")
        dtype = (
            _argument(own, kwargs, (position or 0) + 1, "dtype")
            if name not in ("rvs", "rand", "randn")
            else None
        )
        dtype = dtype or (int if "int" in name else float)
        nbytes = 0 if shape is None or "out" in kwargs else _large_bytes(shape, dtype)
        return blank(shape, dtype) if nbytes and skips(nbytes) else draw(*args, **kwargs)

    drawn.__module__, drawn.__qualname__ = "numpy.random", name  # where pickle finds it
    return drawn


def _skippable_generator(real: type, skips: Skips) -> type:
    """NumPy's generators cannot be changed, so this is a subclass, of which the real ones count as instances."""

    class Inclusive(type):
        def __instancecheck__(cls, instance: object) -> bool:
            return (
                isinstance(instance, real) if real in cls.__bases__ else super().__instancecheck__(instance)
            )

    draws = {
        name: _skippable(getattr(real, name), name, skips, True) for name in _DRAWS if hasattr(real, name)
    }
    return Inclusive(real.__name__, (real,), {**draws, "__module__": "numpy.random"})


def _skippable_mapping(open_file: Any, skips: Skips) -> Any:
    """A new file is not made, so that no later run finds zeros in it, and one that exists is not changed."""
    signature = inspect.signature(open_file)

    @functools.wraps(open_file)
    def opened(*args: Any, **kwargs: Any) -> Any:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        given = bound.arguments
        if given["mode"] in ("w+", "write"):
            if (nbytes := _large_bytes(given["shape"], given["dtype"])) and skips(nbytes):
                return blank(given["shape"], given["dtype"])
        elif given["mode"] in ("r+", "readwrite") and skips(0):
            given["mode"] = "c"
        return open_file(*bound.args, **bound.kwargs)

    return opened


def _skippable_fill(fill: Any, skips: Skips) -> Any:
    """Only for the script's own calls, since libraries may need true storage."""
    name = fill.__name__

    @functools.wraps(fill)
    def filled(*args: Any, **kwargs: Any) -> Any:
        frame = sys._getframe(1)
        module, file = (frame.f_globals.get(key) or "" for key in ("__name__", "__file__"))
        is_passed_in = is_library(module) and name not in frame.f_code.co_names  # as an initialiser
        if is_passed_in or (is_user_module(module) and "-packages" not in file):
            shape, dtype = (
                _argument(args, kwargs, 0, "shape"),
                _argument(args, kwargs, 1 + (name == "full"), "dtype"),
            )
            if name == "full" and dtype is None:
                dtype = np.asarray(_argument(args, kwargs, 1, "fill_value")).dtype
            if (nbytes := _large_bytes(shape, dtype)) and skips(nbytes):
                return blank(shape, dtype)
        return fill(*args, **kwargs)

    return filled


def install(skips: Skips) -> None:
    """Have what makes large arrays ask `skips` first. While it says no, each gives what it always does."""
    for name in ("empty", "zeros", "ones", "full"):
        setattr(np, name, _skippable_fill(getattr(np, name), skips))
    random: Any = np.random
    for name in _DRAWS.keys() & vars(random).keys():
        setattr(random, name, _skippable(getattr(random, name), name, skips))
    default_rng = random.default_rng
    random.Generator, random.RandomState = (
        _skippable_generator(real, skips) for real in (random.Generator, random.RandomState)
    )

    @functools.wraps(default_rng)
    def skippable_rng(seed: Any = None) -> Any:
        made = default_rng(seed)
        return made if made is seed else random.Generator(made.bit_generator)

    def replace_rvs(stats: Any) -> None:
        stats.rv_continuous.rvs = _skippable(stats.rv_continuous.rvs, "rvs", skips, True)

    random.default_rng = skippable_rng
    after_import("scipy.stats", replace_rvs)
    np.memmap.__new__ = _skippable_mapping(np.memmap.__new__, skips)  # type: ignore[method-assign]
    np.lib.format.open_memmap = _skippable_mapping(np.lib.format.open_memmap, skips)
