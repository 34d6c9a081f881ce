"""Runs the Python of a page as one script. `python -m tests.docs.pages` rewrites the pages' listings."""

import contextlib
import io
import os
import re
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [
    p for p in (ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))) if "```python\n" in p.read_text()
]

# A Python block, and the text block that may follow it at once to show what it prints.
_BLOCK = re.compile(r"^(```python\n(?P<code>.*?)^```\n)(?P<listing>\n```text\n.*?^```\n)?", re.M | re.S)


def with_real_listings(text):
    """The page with each listing replaced by what its block prints."""
    namespace, lines_so_far = {"__name__": "page"}, 0

    def run(block):
        nonlocal lines_so_far
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            exec(compile("\n" * lines_so_far + block["code"], "page.py", "exec"), namespace)
        lines_so_far += block["code"].count("\n")
        return block[1] + (f"\n```text\n{printed.getvalue()}```\n" if block["listing"] else "")

    return _BLOCK.sub(run, text)


if __name__ == "__main__":
    for page in PAGES:
        with tempfile.TemporaryDirectory() as folder:  # some pages write files
            os.chdir(folder)
            page.write_text(with_real_listings(page.read_text()))
