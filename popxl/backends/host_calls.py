"""What every back end does when a run pauses for the host."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from popxl.compiler import Instruction
from popxl.compiler.location import PAUSED_AT, CallStack, current_location, location_of
from popxl.errors import BadValueError, DeviceApplicationError
from popxl.ops.transfers import Reply
from popxl.utils import Array


def serve_host_call(
    instruction: Instruction, replica: int, arrays: Iterable[Array], stack: Callable[[], CallStack] = tuple
) -> bytes | None:
    """Call the handler of a `call_host` for a global replica index. A value that it refuses is blamed on the op.

    It returns the handler's `Reply`, if any. `stack` is called only if the handler fails or asks for its location.
    """
    token = PAUSED_AT.set(lambda: location_of(instruction, replica, stack()))
    try:
        returned = instruction.attributes["handler"](replica, *arrays)
        return returned.data if isinstance(returned, Reply) else None
    except BadValueError as error:
        location = current_location()
        vars(error).update(location._asdict(), iterations=location.iterations)
        error.args = (location.describe(str(error)),)
        raise
    except DeviceApplicationError as error:
        error.args = (f"{instruction.origin}, on replica {replica}: {error}",)
        raise
    finally:
        PAUSED_AT.reset(token)
