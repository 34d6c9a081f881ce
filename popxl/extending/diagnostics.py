"""Checks of arguments, reports from a run, and errors that name the user's line."""

from popxl._base.arguments import as_int, signature_of
from popxl._base.hints import not_a_tensor
from popxl._base.log import set_level as set_log_level
from popxl._base.public import register_library
from popxl._base.source import SourceLine, is_user_module, names_user_line, user_line
from popxl._compat import refuse
from popxl._ir.context import as_ipu
from popxl.ops.checks import ERASED_TAG
from popxl.ops.print_format import FLOAT_FORMATS
from popxl.ops.printing import print_format, print_formatted
from popxl.ops.transfers import as_check, call_host, host_function

__all__ = [
    "ERASED_TAG",
    "FLOAT_FORMATS",
    "SourceLine",
    "as_check",
    "as_int",
    "as_ipu",
    "call_host",
    "host_function",
    "is_user_module",
    "names_user_line",
    "not_a_tensor",
    "print_format",
    "print_formatted",
    "refuse",
    "register_library",
    "set_log_level",
    "signature_of",
    "user_line",
]
