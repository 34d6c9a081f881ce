"""`poprun`: the command line of Graphcore's launcher, carried out as `popxl run` does."""

from __future__ import annotations

import argparse
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence

from popxl._base.version import __version__
from popxl.cli.arguments import positive
from popxl.cli.run import find_mpirun, launch

# These set up a partition of a real machine. Each takes one value, as does every `--vipu-` option.
_PARTITION_OPTIONS = (
    "--num-ilds",
    "--remove-partition",
    "--update-partition",
    "--reset-partition",
    "--executable-cache-path",
)

# Command lines are written for Open MPI. These tune it alone, and are followed by so many values.
_OPEN_MPI_ONLY = {"mca": 2, "gmca": 2, "allow-run-as-root": 0, "oversubscribe": 0}


def _parser(argv: Sequence[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="poprun",
        usage="%(prog)s [options] program [argument ...]",
        description="Run a program in several processes, which share its replicas.",
        epilog=f"There are no partitions, so these are ignored: --vipu-*, {', '.join(_PARTITION_OPTIONS)}.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--version", action="version", version=f"poprun of popxl {__version__}")
    add("--num-instances", type=positive, default=1, metavar="N", help="processes (default: 1)")
    add("--num-replicas", type=positive, metavar="R", help="replicas in all of them (default: N)")
    add("--ipus-per-replica", type=positive, default=1, metavar="I", help="for popdist (default: 1)")
    add("-H", "--host", action="append", default=[], metavar="A,B", help="the machines (default: this one)")
    for name in ("--mpi-global-args", "--mpi-local-args"):
        add(name, type=shlex.split, action="extend", default=[], metavar="TEXT", help="more for mpirun")
    add("-v", "--verbose", "--vv", action="count", default=0, help="print the command that is run")
    vipu = {word.partition("=")[0] for word in argv if word.startswith("--vipu-")}
    add(*_PARTITION_OPTIONS, *vipu, dest="partition", help=argparse.SUPPRESS)
    add("command", nargs=argparse.REMAINDER, metavar="program", help="such as python3 train.py")
    return parser


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    parser, words = _parser(argv), list(argv)
    # argparse takes a value such as `--tag-output` for an option, unless `=` joins it to its own.
    for index in range(len(words) - 1):
        if words[index : index + 1] in (["--mpi-global-args"], ["--mpi-local-args"]) and words[index + 1 :]:
            if parser.parse_known_args(words[:index])[0].command:
                break
            words[index : index + 2] = ["=".join(words[index : index + 2])]
    arguments = parser.parse_args(words)
    if arguments.command[:1] == ["--"]:
        del arguments.command[0]
    if not arguments.command:
        parser.error("name a program, as in `poprun --num-instances 2 python3 train.py`")
    return arguments


def _is_mpich() -> bool:
    mpirun = find_mpirun()
    return (
        mpirun is not None and b"HYDRA" in subprocess.run([mpirun, "--version"], capture_output=True).stdout
    )


def _for_mpich(options: Sequence[str]) -> list[str]:
    """Open MPI's options, as MPICH's launcher spells them."""
    words, translated = iter(options), []
    for word in words:
        name = word.lstrip("-") if word.startswith("-") else None
        if name in _OPEN_MPI_ONLY:
            dropped = [word, *(next(words, "") for _ in range(_OPEN_MPI_ONLY[name]))]
            print(f"poprun: MPICH has no use for Open MPI's {shlex.join(dropped)}", file=sys.stderr)
        elif name == "x":  # MPICH passes on the whole environment, so only a new value needs saying
            variable, is_set, value = next(words, "").partition("=")
            translated += ["-genv", f"{variable}={value}"] if is_set else []
        else:
            translated.append("-prepend-rank" if name == "tag-output" else word)
    return translated


def main(argv: Sequence[str] | None = None) -> None:
    """Become the launcher."""
    arguments = _parse(sys.argv[1:] if argv is None else argv)
    program, *rest = arguments.command
    if program in ("python", "python3"):  # the one that has popxl, even if its environment is not activated
        program = sys.executable
    if shutil.which(program) is None:
        sys.exit(f"poprun: there is no program {program!r} that can be run. Start a script with python3")
    options = [*arguments.mpi_global_args, *arguments.mpi_local_args]
    launch(
        "poprun",
        [program, *rest],
        arguments.num_instances,
        arguments.num_replicas,
        ",".join(arguments.host),
        _for_mpich(options) if options and _is_mpich() else options,
        arguments.ipus_per_replica,
        bool(arguments.verbose),
    )


if __name__ == "__main__":
    main()
