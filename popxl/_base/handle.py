"""What the objects that name a part of an Ir have in common."""

from __future__ import annotations

from typing import TypeVar

H = TypeVar("H", bound="Handle")


class Handle:
    """Names something in an Ir. Copying whatever holds it, such as a Module, leaves it naming the same thing."""

    def __copy__(self: H) -> H:
        return self

    def __deepcopy__(self: H, memo: object) -> H:
        return self
