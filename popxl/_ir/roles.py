"""What a tensor's memory is for, as the code that makes it says. Only profiles read this."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Literal, NamedTuple, TypeVar, get_args

from popxl._ir.graph import Graph
from popxl._ir.op_kind import Family
from popxl._ir.tensor.base import Tensor

Role = Literal["weights", "gradients", "optimiser state", "stashes", "temporaries", "code"]
ROLES: tuple[Role, ...] = get_args(Role)

_ROLE_TAG = "roles"  # a Label for some of an op's results, by position. As a tag, it survives cloning

T = TypeVar("T", bound=Tensor)


class Label(NamedTuple):
    """A role, and the name and line of the tensor whose values the storage keeps, if it keeps another's."""

    role: Role
    name: str = ""
    source: str = ""


def set_role(t: T, role: Role, of: Tensor | None = None) -> T:
    """Say what a tensor's memory is for, so that profiles count it there. It changes no result, and returns `t`.

    The role is also that of the tensor's views and copies, and of the arguments or the remote buffer it comes from.

    Args:
        t: A variable, a graph's input or an op's result.
        role: `"weights"`, `"gradients"`, `"optimiser state"`, `"stashes"` or `"temporaries"`.
        of: For a stash, the activation that it keeps, whose name and line it then has in profiles.
    """
    if not isinstance(t, Tensor) or not isinstance(of, Tensor | None):
        raise TypeError(f"set_role needs a tensor, not {of if isinstance(t, Tensor) else t!r}")
    if role not in ROLES or role == "code":
        raise ValueError(f"a tensor's role is one of {', '.join(map(repr, ROLES[:-1]))}, not {role!r}")
    label = Label(role)
    if of is not None:
        kept = _computed(of)  # a load is often named after its stream, and so numbered to keep it unique
        label = Label(role, re.sub(r"(__t\d+)+$", "", kept.name), str(kept.source))
    if (op := t.producer) is None:
        t._label = label
    else:
        op.tags[_ROLE_TAG] = {**op.tag(_ROLE_TAG, {}), op.outputs.index(t): label}
    return t


def labels(graph: Graph) -> Iterator[tuple[Tensor, Label]]:
    """The graph's tensors that have been given a role."""
    yield from ((t, t._label) for t in graph.tensors if t._label)
    for op in graph.ops:
        if _ROLE_TAG in op.tags:
            yield from (
                (op.outputs[i], label) for i, label in op.tags[_ROLE_TAG].items() if i < len(op.outputs)
            )


def _computed(t: Tensor) -> Tensor:
    """The tensor that has the same values first: before any copies and views, and inside any calls."""
    while (op := t.producer) is not None:
        if op.family is Family.CALL:
            earlier = op.sites[0][0].returned[op.outputs.index(t)]
            if earlier.producer is None:
                break
        elif len(op.inputs) == 1 and (
            op.definition.view or op.definition.copies or op.family is Family.DEVICE_COPY
        ):
            earlier = op.inputs[0]
        else:
            break
        t = earlier
    return t
