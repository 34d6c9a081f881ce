"""The names that programs use of PopTorch's compiled module."""

from poptorch.errors import Error, RecoverableError, UnrecoverableError
from poptorch.tracing.state import is_tracing as isCompilingWithDispatcher

__all__ = ["Error", "RecoverableError", "UnrecoverableError", "isCompilingWithDispatcher"]
