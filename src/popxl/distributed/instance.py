"""What `popxl run` starts in each process: it joins the job, runs the script, and ends the job if that fails."""

from __future__ import annotations

import json
import os
import runpy
import sys
from collections.abc import Sequence

from popxl.distributed import job
from popxl.launch import REPLICAS_VARIABLE


def command(replicas: int, script: str, arguments: Sequence[str]) -> list[str]:
    """The command line of one instance. The script's is packed, because mpirun would act on a lone colon."""
    return [sys.executable, "-m", __spec__.name, str(replicas), json.dumps([script, *arguments])]


def _run(replicas: str, packed: str) -> None:
    os.environ[REPLICAS_VARIABLE] = replicas
    job.join()
    script, *arguments = json.loads(packed)
    sys.argv = [os.path.abspath(script), *arguments]
    sys.path[0] = os.path.dirname(os.path.realpath(script))
    try:
        runpy.run_path(sys.argv[0], run_name="__main__")
    except SystemExit as request:
        if request.code is None or request.code == 0:
            raise
        if not isinstance(request.code, int):
            print(request.code, file=sys.stderr)
        _fail(request.code % 256 or 1 if isinstance(request.code, int) else 1)
    except BaseException as error:
        trace = error.__traceback__
        while trace is not None and trace.tb_frame.f_code.co_filename != sys.argv[0]:
            trace = trace.tb_next
        sys.excepthook(type(error), error.with_traceback(trace), trace)
        _fail(130 if isinstance(error, KeyboardInterrupt) else 1)  # the script may have replaced the hook


def _fail(status: int) -> None:
    job.abort(status)
    sys.exit(status)


if __name__ == "__main__":
    _run(*sys.argv[1:])
