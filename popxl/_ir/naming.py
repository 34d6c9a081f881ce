"""What an op's results are called.

Programs pair weights with gradients by sorting both by name, after sharding, casting or copying some of them. So
an op that only carries a tensor on names its result after that tensor, as in `w#cast`, and the two sort alike.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from popxl._ir.op_kind import Family

if TYPE_CHECKING:
    from popxl._ir.op import Op
    from popxl._ir.tensor.base import Tensor

# It sorts below letters, digits and `_ . / : -`, so `w1#cast` stays ahead of `w10` and `w1__t0`, as `w1` is.
LINK = "#"

# A name that has this many links gives up its last for the next one, so that a chain's names do not grow with it.
# The link of one of several results is all that tells it from the others, and is kept for longer.
_MOST_LINKS, _MOST_LINKS_OF_SEVERAL = 3, 8


def its_operand(op: Op, index: int) -> Tensor:
    """For `OpKind.named_after`: the first operand or, of a list, the one at the result's position."""
    return op.inputs[index if op.definition.variadic else 0]


def its_callees_output(op: Op, index: int) -> Tensor:
    """For `OpKind.named_after`: what the called graph returns for the result."""
    callee = op._callees()[0]
    return callee.graph._outputs[callee.outputs[index]]


def names_of_result(op: Op, index: int) -> tuple[str, str | None]:
    """A new result's name and, if that is made from another name, the one that it would have had otherwise."""
    kind, scopes, position = op.definition, "/".join((*op.name_scopes, "")), f".{index}" if index else ""
    plain = scopes + (op.result_name or f"{kind.name}:{op.id}{position}")
    if op.result_name:
        # A load often has the name of its variable, and the suffix of a clash would put `w1` behind `w10`.
        is_named_twice = kind.family is Family.REMOTE_TRANSFER and op.graph._is_taken(plain)
        return (_numbered(op, f"{plain}{LINK}{kind.name}"), plain) if is_named_twice else (plain, None)
    namesake = kind.named_after(op, index) if kind.named_after else None
    if namesake is None:
        return plain, None
    if kind.sites:  # only the scopes tell one call's results from another's
        return _numbered(op, f"{scopes}{_stem(namesake)}{LINK}{kind.name}"), plain
    return _numbered(op, f"{_stem(namesake)}{LINK}{kind.name}{position}"), plain


def _stem(t: Tensor) -> str:
    if t.producer is None or t._plain_name is None:
        return t.name
    most = _MOST_LINKS_OF_SEVERAL if len(t.producer.outputs) > 1 else _MOST_LINKS
    return t.name if t.name.count(LINK) < most else t.name.rpartition(LINK)[0]


def _numbered(op: Op, name: str) -> str:
    """`name`, `name:2`, ..., `name::10`, which sort as they are made.

    The Ir's count of clashes is left alone, since programs match variables by the names that it gives them.
    """
    uses = op.graph._name_uses
    uses[name] = count = uses.get(name, 0) + 1
    while op.graph._is_taken(free := name if count == 1 else f"{name}{':' * len(str(count))}{count}"):
        uses[name] = count = count + 1
    return free
