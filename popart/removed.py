"""The spellings that PopART dropped. Each fails with a message that names its replacement."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")

_LOSS = "builder.aiGraphcore.{}, and pass its output as `loss`. It reduces by Mean unless told otherwise"

_REPLACEMENTS = {
    "popart.L1Loss": _LOSS.format("l1loss"),
    "popart.NllLoss": _LOSS.format("nllloss"),
    "popart.IdentityLoss": _LOSS.format("identityloss"),
    "popart.PrepareDeviceException": "popart.OutOfMemoryException",
    "Session.updateOptimizer": "updateOptimizerFromHost",
    "Session.optimizerFromHost": "updateOptimizerFromHost for new values. prepareDevice uploads the first ones",
    "SessionOptions.ignoreData": "syntheticDataMode = SyntheticDataMode.Zeros",
    "SessionOptions.enableVirtualGraphs": "virtualGraphMode = VirtualGraphMode.Manual",
    "SessionOptions.autoVirtualGraph": "virtualGraphMode = VirtualGraphMode.Auto",
}

_KEYWORDS = {
    "losses": "`loss=`, the id of one scalar, in a TrainingSession. An InferenceSession takes no loss",
    "dataFeed": "`dataFlow=`",
    "passes": "`patterns=`",
}


def no_attribute(owner: str, name: str, advice: str = "") -> AttributeError:
    """The error for a name that `owner` lacks, with its replacement if it once had it."""
    if replacement := _REPLACEMENTS.get(f"{owner}.{name}"):
        return AttributeError(f"{owner}.{name} was removed. Use {replacement}")
    return AttributeError(f"{owner} has no attribute {name!r}{advice}")


def no_export(name: str) -> AttributeError | ImportError:
    """The error for the package's `__getattr__`. `from popart import` would discard an AttributeError's words."""
    error = no_attribute("popart", name)
    is_import = sys._getframe(2).f_code.co_name == "_handle_fromlist"
    return ImportError(str(error)) if is_import and f"popart.{name}" in _REPLACEMENTS else error


def refuses_removed_keywords(function: Callable[P, R]) -> Callable[P, R]:
    """Make a session's constructor explain the keywords that it no longer takes."""

    @functools.wraps(function)
    def checked(*args: P.args, **kwargs: P.kwargs) -> R:
        if removed := [
            f"`{name}=` was removed. Use {use}" for name, use in _KEYWORDS.items() if name in kwargs
        ]:
            raise TypeError(". ".join(removed))
        return function(*args, **kwargs)

    return checked
