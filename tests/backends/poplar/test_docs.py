"""Keeps the table of refusals in the manual current. `python -m tests.backends.poplar.test_docs` rewrites it."""

import re
from pathlib import Path

from popxl.backends.poplar.support import REFUSALS

PAGE = Path(__file__).parents[3] / "docs" / "poplar.md"


def with_current_refusals(text):
    rows = ["| What | In | Because |\n", "|---|---|---|\n"]
    for refusal in REFUSALS:
        names = ", ".join(sorted(dtype.name for dtype in refusal.dtypes))
        rows.append(f"| {refusal.subject} | {names} | {refusal.reason} |\n")
    text, count = re.subn(r"(?<=writes this table -->\n\n)(\|.*\n)+", "".join(rows), text)
    assert count == 1
    return text


def test_the_page_lists_what_the_back_end_refuses():
    assert with_current_refusals(PAGE.read_text()) == PAGE.read_text()


if __name__ == "__main__":
    PAGE.write_text(with_current_refusals(PAGE.read_text()))
