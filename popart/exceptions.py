"""popxl's exceptions under PopART's names, and those that only hardware raises."""

from popxl import errors

popart_exception = errors.CoreError
popart_internal_exception = errors.InternalError
popart_runtime_error = errors.RunError
OutOfMemoryException = errors.OutOfMemoryError
poplar_exception = errors.DeviceError
poplar_runtime_error = errors.DeviceRuntimeError
poplar_application_runtime_error = errors.DeviceApplicationError


class poplibs_exception(Exception):
    """A fault in Graphcore's libraries. popxl raises `popart_exception` where they would raise this."""


class poplar_system_runtime_error(errors.DeviceRuntimeError):
    """A fault of the hardware."""


class poplar_recoverable_runtime_error(poplar_system_runtime_error):
    """A fault of the hardware that a reset mends."""


class poplar_unrecoverable_runtime_error(poplar_system_runtime_error):
    """A fault of the hardware that a reset does not mend."""


class poplar_unknown_runtime_error(poplar_system_runtime_error):
    """A fault of the hardware with no known cause."""
