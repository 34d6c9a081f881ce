"""What `popxl run` starts in each process: it joins the job, runs the script, and ends the job if that fails."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from popxl._base.script import run_as_main
from popxl.distributed import job
from popxl.distributed.launch import REPLICAS_VARIABLE


def command(replicas: int, script: str, arguments: Sequence[str]) -> list[str]:
    """The command line of one instance. The script's is packed, because mpirun would act on a lone colon."""
    return [sys.executable, "-m", __spec__.name, str(replicas), json.dumps([script, *arguments])]


def _run(replicas: str, packed: str) -> None:
    os.environ[REPLICAS_VARIABLE] = replicas
    job.join()
    argv = json.loads(packed)
    try:
        run_as_main(Path(argv[0]).read_bytes(), argv)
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
