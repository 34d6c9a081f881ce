"""What every back end does when a run pauses for the host."""

from __future__ import annotations

from collections.abc import Iterable

from popxl.compiler import Instruction
from popxl.errors import BadValueError, DeviceApplicationError
from popxl.utils import Array


def serve_host_call(instruction: Instruction, replica: int, arrays: Iterable[Array]) -> None:
    """Call the handler of a `call_host` for a global replica index. A value that it refuses is blamed on the op."""
    try:
        instruction.attributes["handler"](replica, *arrays)
    except BadValueError as error:
        scope = "/".join(instruction.origin.name_scopes)
        error.args = (f"{instruction.origin}{f' (in {scope})' * bool(scope)} {error}",)
        raise
    except DeviceApplicationError as error:
        error.args = (f"{instruction.origin}, on replica {replica}: {error}",)
        raise
