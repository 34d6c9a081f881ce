"""Runs the code in a release's docs on today's popxl: `python -m tests.docs.released [commit]`.

Code that raises is a failure. Output that differs is only shown, since messages and listings may improve.
"""

import difflib
import os
import subprocess
import sys
import tempfile
import traceback

from tests.docs.pages import ROOT, with_real_listings

RELEASE = "220a175"


def git(*arguments):
    return subprocess.check_output(["git", *arguments], cwd=ROOT, text=True)


def main(commit=RELEASE):
    failed = []
    for name in git("ls-tree", "-r", "--name-only", commit, "README.md", "docs").splitlines():
        if not name.endswith(".md"):
            continue
        page = git("show", f"{commit}:{name}")
        with tempfile.TemporaryDirectory() as folder:  # some pages write files
            os.chdir(folder)
            try:
                now = with_real_listings(page)
                sys.stdout.writelines(
                    difflib.unified_diff(page.splitlines(True), now.splitlines(True), name, name, n=0)
                )
            except Exception:
                traceback.print_exc()
                failed.append(name)
            os.chdir(ROOT)
    sys.exit(f"These pages no longer run: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main(*sys.argv[1:])
