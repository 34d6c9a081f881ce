"""Runs a user's script in this process, for the commands that wrap one."""

from __future__ import annotations

import builtins
import os
import sys
import types


def run_as_main(code: bytes, argv: list[str]) -> None:
    """As `python script.py`. An exception is printed with only the script's frames, and exits with status 1.

    runpy cannot give `__file__` in full while it leaves `argv[0]` as it was typed.
    """
    path = os.path.abspath(argv[0])
    main = types.ModuleType("__main__")
    vars(main).update(__file__=path, __builtins__=builtins, __cached__=None)
    sys.modules["__main__"], sys.argv = main, argv
    if not getattr(sys.flags, "safe_path", sys.flags.isolated):
        sys.path[0] = os.path.dirname(os.path.realpath(path))
    try:
        exec(compile(code, path, "exec", dont_inherit=True), vars(main))
    except Exception as error:
        scripts_frames = error.__traceback__ and error.__traceback__.tb_next
        sys.excepthook(type(error), error.with_traceback(scripts_frames), scripts_frames)
        sys.exit(1)
