"""What the launchers start in each process: it joins the job, runs the program, and ends the job if that fails."""

from __future__ import annotations

import getopt
import json
import os
import re
import runpy
import subprocess
import sys
from collections.abc import Mapping, Sequence

from popxl._base.script import run_as_main
from popxl.distributed import job


def command(variables: Mapping[str, str], program: Sequence[str]) -> list[str]:
    """The command line of one instance. The program's is packed, because mpirun would act on a lone colon."""
    is_python = re.fullmatch(r"python[\d.]*t?", os.path.basename(program[0])) or program[0] == sys.executable
    python, kind, argv = (_split(program) if is_python else None) or ([sys.executable], "program", program)
    return [*python, "-m", __spec__.name, json.dumps([variables, kind, argv])]


def _split(program: Sequence[str]) -> tuple[list[str], str, list[str]] | None:
    """Python with its own options, whether it runs a `"script"`, `"-m"` or `"-c"`, and that with its arguments."""
    for end in range(2, len(program) + 1):  # what follows `-m module` is not Python's
        try:
            options, rest = getopt.getopt(list(program[1:end]), "bBdEIOPqRsSuvW:X:m:c:")
        except getopt.GetoptError:  # an option's value may come next
            continue
        words = [flag + value for flag, value in options]
        if options and options[-1][0] in ("-m", "-c"):
            return [program[0], *words[:-1]], options[-1][0], [options[-1][1], *program[end:]]
        if rest:
            if not os.path.isfile(rest[0]):
                break
            return [program[0], *words], "script", [*rest, *program[end:]]
    return None


def _execute(kind: str, argv: list[str]) -> None:
    if kind == "program":  # it joins the job itself, through the launcher's open files
        if not job.launcher_ignores_early_exits():
            os.execvp(argv[0], argv)
        sys.exit(subprocess.call(argv, close_fds=False))
    job.join()
    if kind == "-m":
        sys.argv = argv
        runpy.run_module(argv[0], run_name="__main__", alter_sys=True)
    elif kind == "-c":
        run_as_main(argv[0].encode(), ["-c", *argv[1:]])
    else:
        with open(argv[0], "rb") as script:
            code = script.read()
        run_as_main(code, argv)


def _run(packed: str) -> None:
    variables, kind, argv = json.loads(packed)
    os.environ.update(variables)
    try:
        _execute(kind, argv)
    except SystemExit as request:
        if request.code is None or request.code == 0:
            raise
        if not isinstance(request.code, int):
            print(request.code, file=sys.stderr)
        _fail(request.code % 256 or 1 if isinstance(request.code, int) else 1)
    except BaseException as error:
        sys.excepthook(type(error), error, error.__traceback__)
        _fail(130 if isinstance(error, KeyboardInterrupt) else 1)  # the script may have replaced the hook


def _fail(status: int) -> None:
    job.abort(status)
    sys.exit(status)


if __name__ == "__main__":
    _run(*sys.argv[1:])
