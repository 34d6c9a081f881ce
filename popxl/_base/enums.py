"""The base of the enums that programs know from PopART."""

from __future__ import annotations

from enum import Enum, EnumMeta
from typing import TYPE_CHECKING


class _NamesReplacements(EnumMeta):
    if not TYPE_CHECKING:  # a type checker would take any name for a member

        def __getattr__(cls, name):
            members = vars(cls).get("_member_map_", {})
            if name in members:
                return members[name]
            plain = name.replace("_", "").lower()
            for member in members if name.isupper() else ():
                if member.lower() == plain or (plain == "none" and member.startswith("No")):
                    raise AttributeError(f"{cls.__name__}.{name} was removed. Use {cls.__name__}.{member}")
            raise AttributeError(f"{cls.__name__} has no {name!r}. Its members are {', '.join(members)}")


class PascalCaseEnum(Enum, metaclass=_NamesReplacements):
    """An enum whose members were once in capitals. Asking for such a name says what replaced it.

    `int()` gives a member's number, and `auto()` counts from 0, as C++ does.
    """

    @staticmethod
    def _generate_next_value_(name: str, start: int, count: int, last_values: list[int]) -> int:
        return count

    def __int__(self) -> int:
        return int(self.value)
