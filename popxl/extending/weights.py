"""Moving large weights in and out with no second copy in memory."""

from popxl._base.file_backing import mapped_bytes, spilled
from popxl._base.pages import in_pieces, release_pages
from popxl._ir.tensor.stored_data import HandedOver
from popxl.session.session import edit_variable, peek_variables

__all__ = [
    "HandedOver",
    "edit_variable",
    "in_pieces",
    "mapped_bytes",
    "peek_variables",
    "release_pages",
    "spilled",
]
