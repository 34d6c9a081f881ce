"""Reads a torch optimiser as the settings of one of popxl_addons' optimisers."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

import popxl
from poptorch import optim
from poptorch.errors import require
from poptorch.optim.base import EXTRAS, check_accum_types
from poptorch.optim.optimizers import MAX_WEIGHT_NORM
from popxl_addons import optimizers
from popxl_addons.optimizers.settings import range_problem

Group = Mapping[str, Any]
DTYPES = {torch.float32: popxl.float32, torch.float16: popxl.float16}

# PopTorch's name for each number in `ipu_param`.
PARAM_NAMES = {
    "lr": "learningRate",
    "weight_decay": "weightDecay",
    "momentum": "momentum",
    "dampening": "dampening",
    "velocity_scaling": "velocityScaling",
    "beta1": "beta1",
    "beta2": "beta2",
    "eps": "eps",
    "alpha": "alpha",
    "max_weight_norm": "maxWeightNorm",
}
_ADAM_STATE = {"first_order": "Accl1___", "second_order": "Accl2___", "step": "Step___"}


def _sgd(group: Group, extras: Group) -> dict[str, Any]:
    settings = {key: group[key] for key in ("momentum", "dampening", "nesterov")}
    if extras["use_combined_accum"]:
        settings["velocity_scaling"] = group["velocity_scaling"]
    return settings | {"always_dampen": True, "velocity_dtype": DTYPES[extras["velocity_accum_type"]]}


def _adam(group: Group, extras: Group) -> dict[str, Any]:
    if group.get("amsgrad"):
        raise ValueError("amsgrad=True is not supported on the IPU")
    beta1, beta2 = group["betas"]
    return {
        "beta1": beta1,
        "beta2": beta2,
        "eps": group["eps"],
        "first_order_dtype": DTYPES[extras["first_order_momentum_accum_type"]],
        "second_order_dtype": DTYPES[extras["second_order_momentum_accum_type"]],
    }


def _coupled_adam(group: Group, extras: Group) -> dict[str, Any]:
    return _adam(group, extras) | {"decoupled_weight_decay": group.get("decoupled_weight_decay", False)}


def _lamb(group: Group, extras: Group) -> dict[str, Any]:
    limit = MAX_WEIGHT_NORM if group["max_weight_norm"] is None else group["max_weight_norm"]
    return _adam(group, extras) | {"max_weight_norm": limit, "bias_correction": extras["bias_correction"]}


def _rmsprop(group: Group, extras: Group) -> dict[str, Any]:
    return {key: group[key] for key in ("alpha", "eps", "momentum", "centered")} | {
        "tf_variant": extras["use_tf_variant"],
        "squares_dtype": DTYPES[extras["first_order_momentum_accum_type"]],
        "average_dtype": DTYPES[extras["second_order_momentum_accum_type"]],
    }


class Kind(NamedTuple):
    """One of the five optimisers.

    Attributes:
        classes: PopTorch's class, and last the one that all of its kind derive from.
        rule: The optimiser on the device.
        settings: Those of the rule that are not common to all kinds, from a group and the extra attributes.
        prefixes: What stands before a parameter's name in `ipu_state`, for each slot of the rule.
    """

    classes: tuple[type, ...]
    rule: Callable[..., optimizers.Optimizer]
    settings: Callable[[Group, Group], dict[str, Any]]
    prefixes: Mapping[str, str]


# AdamW is ahead of Adam, which it derives from.
KINDS = {
    "SGD": Kind((optim.SGD, torch.optim.SGD), optimizers.SGD, _sgd, {"velocity": "Accl___"}),
    "AdamW": Kind((optim.AdamW, torch.optim.AdamW), optimizers.AdamW, _adam, _ADAM_STATE),
    "Adam": Kind((optim.Adam, torch.optim.Adam), optimizers.Adam, _coupled_adam, _ADAM_STATE),
    "RMSprop": Kind(
        (optim.RMSprop, torch.optim.RMSprop),
        optimizers.RMSprop,
        _rmsprop,
        {"squares": "Accl1___", "average": "Accl2___", "velocity": "Accl3___"},
    ),
    "LAMB": Kind((optim.LAMB,), optimizers.LAMB, _lamb, _ADAM_STATE),
}


def kind_of(optimizer: object) -> str:
    """The key in `KINDS`."""
    name = next((name for name, kind in KINDS.items() if isinstance(optimizer, kind.classes)), "")
    if not name:
        require(
            False, f"unsupported optimizer type {type(optimizer).__name__}: use one of {', '.join(KINDS)}"
        )
    return name


class Hyperparameters(NamedTuple):
    """An optimiser's values at one moment.

    Attributes:
        kind: The key in `KINDS`.
        groups: The rule's settings for each group, and last for the parameters that are in none. The floats live in
            variables, and the rest decide what is compiled. Without a momentum there is no velocity.
        extras: The attributes that hold for all groups.
    """

    kind: str
    groups: list[dict[str, Any]]
    extras: dict[str, Any]

    @classmethod
    def of(cls, optimizer: torch.optim.Optimizer) -> Hyperparameters:
        """Read and check them."""
        name = kind_of(optimizer)
        is_ours = isinstance(optimizer, optim.Optimizer)
        given = vars(optimizer) if is_ours else {}
        extras = {key: default if given.get(key) is None else given[key] for key, default in EXTRAS.items()}
        check_accum_types(extras)
        extras["loss_scaling"] = _number("loss_scaling", extras["loss_scaling"])
        extras["max_grad_norm"] = float(extras["max_grad_norm"])
        if not extras["max_grad_norm"] > 0:
            raise ValueError(f"max_grad_norm must be above 0, not {extras['max_grad_norm']}")
        keeps_momentum = is_ours and not given["variable_attrs"].isConstant("momentum")
        groups = []
        for own in (*optimizer.param_groups, optimizer.defaults):
            group = optimizer.defaults | own
            found = {key: group.get(key, 0) for key in ("lr", "weight_decay", "maximize")}
            found |= KINDS[name].settings(group, extras)
            for key, value in found.items():
                if key in PARAM_NAMES:
                    found[key] = _number(key, value)
                elif not key.endswith("_dtype"):
                    found[key] = bool(value)
            if found.get("momentum") == 0 and not keeps_momentum:
                del found["momentum"]
            groups.append(found)
        is_uniform = len({group.get("centered") for group in groups[:-1]}) == 1
        require(is_uniform, "the groups of an RMSprop must all be centered, or all not")
        return cls(name, groups, extras)


def _number(name: str, value: Any) -> float:
    try:
        number = float(value)
    except (TypeError, ValueError):
        raise TypeError(f"the optimiser's {name} must be a number, not {value!r}") from None
    # A schedule may end just below 0, and torch takes that.
    if not (name == "lr" and math.isfinite(number)) and (problem := range_problem(name, number)):
        raise ValueError(f"the optimiser's {name} {problem}")
    return number
