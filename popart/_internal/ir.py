"""Every name here is out of scope."""

from typing import NoReturn

from popxl.extending import refuse


def __getattr__(name: str) -> NoReturn:
    refuse(f"popart._internal.ir.{name}")
