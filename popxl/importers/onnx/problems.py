"""Why nodes cannot be imported."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

from popxl.editing import stand_in_advice
from popxl.errors import ModelImportError, UnsupportedOpError

NO_CONVERTER = "the operator is not supported"


class UnsupportedNode(NamedTuple):
    """A node that cannot be imported. One with no name goes by that of its first output."""

    name: str
    op_type: str
    domain: str
    reason: str

    @property
    def operator(self) -> str:
        """The op type, after its domain unless that is ONNX's own."""
        return f"{self.domain}.{self.op_type}" if self.domain else self.op_type

    def __str__(self) -> str:
        return f"{self.operator} {self.name!r}: {self.reason}"


class UnsupportedModelError(ModelImportError, UnsupportedOpError):
    """Some nodes cannot be imported. `nodes` has an `UnsupportedNode` for each."""

    nodes: tuple[UnsupportedNode, ...] = ()

    @classmethod
    def listing(cls, nodes: Iterable[UnsupportedNode]) -> UnsupportedModelError:
        """The error whose message names all these nodes, with a line for each operator and reason."""
        listed = tuple(nodes)
        groups: dict[tuple[str, str], list[str]] = {}
        for node in listed:
            groups.setdefault((node.operator, node.reason), []).append(repr(node.name))
        lines = [f"\n  {kind} {', '.join(names)}: {reason}" for (kind, reason), names in groups.items()]
        if custom := {(n.op_type, n.domain) for n in listed if n.domain and n.reason == NO_CONVERTER}:
            lines.append(f"\n{stand_in_advice(sorted(custom))}")
        error = cls(f"{len(listed)} node{'s' * (len(listed) != 1)} cannot be imported:{''.join(lines)}")
        error.nodes = listed
        return error


class Unknown(NamedTuple):
    """Stands for a value that could not be worked out, so that the nodes after it can still be checked."""

    at_run_time: bool  # whether it depends on the values of the model's inputs, and not just on their shapes


STRINGS = Unknown(at_run_time=False)  # this very object stands for a tensor of strings


class Blocked(Exception):
    """A node needs an `Unknown`, whose cause has been reported already."""


def any_unknown(values: Iterable[Any]) -> bool:
    """Whether one of the values is an `Unknown`."""
    return any(type(value) is Unknown for value in values)
