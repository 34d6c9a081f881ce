"""The exceptions that popxl raises beside Python's own."""

from typing import Any


class UndefinedValue(Exception):
    """A property, such as a tensor's IPU, cannot be worked out yet."""


class CoreError(Exception):
    """The program is not valid. Programs also know it as `popart.popart_exception`."""


class ShapeError(CoreError):
    """An op was given shapes or axes that it cannot use."""


class DTypeError(CoreError):
    """An op was given dtypes that it cannot use."""


class GradientError(CoreError):
    """A graph cannot be differentiated as asked."""


class InplaceAmbiguityError(CoreError):
    """Nothing orders an in-place write against another use of the same elements."""


class UnsupportedOpError(CoreError):
    """The back end can neither run an op nor decompose it."""


class ModelImportError(CoreError):
    """A model of another framework cannot be read, or cannot become a graph."""


class InternalError(CoreError):
    """popxl broke one of its own rules. This is a bug in popxl, not in the program."""


class RunError(CoreError):
    """A run could not start or finish. Programs also know it as `popart.popart_runtime_error`."""


class BadValueError(RunError):
    """A run met an index or a label out of range, or a NaN or an infinity that it was asked to stop at.

    Attributes:
        kind: The kind of the op at fault.
        source: Its `file` and `line`.
        name_scopes: The scopes of the whole chain of calls and then the op's own, outermost first.
        calls: That chain, outermost first. Each has a `kind`, `source`, `name_scopes` and, for a loop, `iteration`.
        iterations: The iteration of each of its loops, outermost first.
        ipu: The op's IPU, within its replica.
        replica: The global index of the replica.
        micro_batch: In a pipeline, a batch serialisation or a trainer's step, the micro-batch, from 0.
        stage: In a pipeline, the stage.
        trap: Under `enableFloatingPointChecks`, `"overflow"`, `"divide"` or `"invalid"`.
    """

    kind: str | None = None
    source: Any = None
    name_scopes: tuple[str, ...] = ()
    calls: tuple[Any, ...] = ()
    iterations: tuple[int, ...] = ()
    ipu: int | None = None
    replica: int | None = None
    micro_batch: int | None = None
    stage: int | None = None
    trap: str | None = None


class PartialRunError(RunError):
    """A run was cut short and could not be undone, so the device holds half an update."""


class OutOfMemoryError(CoreError):
    """The program cannot fit the chip. Programs also know it as `popart.OutOfMemoryException`.

    Attributes:
        findings: What a Session found not to fit, without the advice on how to run the program anyway.
    """

    def __init__(self, *args: object, findings: tuple[str, ...] = ()) -> None:
        super().__init__(*args)
        self.findings = findings

    def getSummaryReport(self) -> str:
        """What does not fit, and what would help."""
        return str(self)

    def getProfilePath(self) -> str:
        """Empty, because no profile is written unless it is asked for."""
        return ""


class DeviceError(Exception):
    """A fault of the device. Programs also know it as `popart.poplar_exception`."""


class DeviceRuntimeError(DeviceError):
    """A fault of the device during a run, or `popart.poplar_runtime_error`."""


class DeviceApplicationError(DeviceRuntimeError):
    """The program met a value that it cannot go on with, or `popart.poplar_application_runtime_error`."""
