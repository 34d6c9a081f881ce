"""Finds out early that a script's weights exceed this machine's memory, so that none need be made.

Skipping a random draw cannot be undone, and the total is known only once the model is built. So when the first values
grow large, a forked copy of the process, the scout, builds ahead without them and only answers whether they fit.
"""

from __future__ import annotations

import atexit
import contextlib
import enum
import fcntl
import math
import os
import re
import resource
import signal
import stat
import sys
import warnings
import weakref
from pathlib import Path
from typing import Any, NoReturn

from popxl._ir import Ir
from popxl.cli import blanks
from popxl.session import Session

_SCOUT_AFTER = 64 << 20  # bytes of first values
_PATIENCE = 60  # seconds for which the scout may make no weight

# The audit events by which the scout would change something outside itself, apart from opening a file.
_EFFECTS = re.compile(
    r"os\.(chmod|chown|exec|fork|kill|link|mkdir|posix_spawn|remove|rename|rmdir|symlink|system|truncate|utime)"
    r"|shutil\.|socket\.(bind|connect|get|send)|sqlite3\.connect|subprocess\."
)


class _Answer(enum.IntEnum):
    """The scout's exit status. Any other means that it could not go on."""

    TOO_LARGE, FITS, HELD_UP = 101, 102, 103


def memory_limit() -> int:
    """The most bytes that this process could hold: memory and swap, or a lower limit of its own or its container's."""

    def numbers(file: str, pattern: str) -> list[int]:
        with contextlib.suppress(OSError):
            return list(map(int, re.findall(pattern, Path(file).read_text())))
        return []

    swap = 1024 * sum(numbers("/proc/meminfo", r"SwapTotal:\s*(\d+)"))
    groups = (f"/sys/fs/cgroup/{name}" for name in ("memory.max", "memory/memory.limit_in_bytes"))
    memory = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    memory += [limit for file in groups for limit in numbers(file, r"\d+")]
    own = (resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA))
    return min([min(memory) + swap, *(limit for limit in own if limit != resource.RLIM_INFINITY)])


class WeightWatcher:
    """Adds up each Ir's variables.

    Attributes:
        is_too_large: Whether some Ir's exceed the memory. No later array has its true values.
    """

    def __init__(self) -> None:
        self.is_too_large = self._is_scout = self._has_session = False
        self._limit, self._process = memory_limit(), os.getpid()
        self._totals: weakref.WeakKeyDictionary[Ir, int] = weakref.WeakKeyDictionary()
        self._made, self._scout_at = 0, float(_SCOUT_AFTER)
        blanks.install(self._skips_array)

    def skips(self, nbytes: int) -> bool:
        """Whether to leave first values of this size unmade."""
        if self._is_scout:
            signal.alarm(_PATIENCE)
        elif nbytes and not self.is_too_large and os.getpid() == self._process:
            self._made += nbytes
            if (
                self._made > self._scout_at and "mpi4py.MPI" not in sys.modules
            ):  # a fork would share its messages
                self._send_scout()
        return self._is_scout or self.is_too_large

    def count(self, ir: Ir, nbytes: int) -> None:
        """Take note of a new variable."""
        self._totals[ir] = self._totals.get(ir, 0) + nbytes
        if self._totals[ir] > self._limit and self._is_scout:
            os._exit(_Answer.TOO_LARGE)
        if self._totals[ir] > self._limit and not self.is_too_large and os.getpid() == self._process:
            self._give_up_values()

    def start_again(self) -> None:
        """Call this at each Session, since the next program may be larger."""
        self._made, self._scout_at, self._has_session = 0, _SCOUT_AFTER, True

    def _skips_array(self, nbytes: int) -> bool:
        is_batch = self._has_session and nbytes < _SCOUT_AFTER
        return self.skips(0 if is_batch else nbytes)

    def _give_up_values(self) -> None:
        self.is_too_large = True
        print(
            f"popxl profile: the weights exceed the {self._limit / 2**30:.1f} GiB of memory here, so they get no "
            "values, and the script will stop after the report of its next Session",
            file=sys.stderr,
        )

    def _send_scout(self) -> None:
        """It returns in both processes."""
        files = _open_files()
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # of threads: the alarm ends a scout that waits for one
                scout = os.fork()
        except OSError:
            self._scout_at = math.inf
            return
        if scout == 0:
            return self._become_scout(files)
        try:
            answer = os.waitstatus_to_exitcode(os.waitpid(scout, 0)[1])
        except ChildProcessError:  # the script reaps its children itself
            answer = _Answer.FITS
        finally:
            for descriptor, position in files.items():
                if position is not None:  # the two processes share it
                    with contextlib.suppress(OSError):
                        os.lseek(descriptor, position, os.SEEK_SET)
        self._scout_at = math.inf if answer in (_Answer.FITS, -signal.SIGALRM) else 2 * self._made
        if answer == _Answer.TOO_LARGE:
            self._give_up_values()

    def _become_scout(self, files: dict[int, int | None]) -> None:
        """Cut this process off from the world. It ends where it would run anything, or leave a trace."""
        try:
            self._is_scout = sys.dont_write_bytecode = True
            nowhere = os.open(os.devnull, os.O_RDWR)
            for descriptor, position in files.items():
                if position is None:
                    os.dup2(nowhere, descriptor)
            for number in (signal.SIGALRM, signal.SIGINT, signal.SIGTERM, signal.SIGXFSZ):
                signal.signal(number, signal.SIG_DFL)
            for kind in (
                resource.RLIMIT_FSIZE,
                resource.RLIMIT_CORE,
            ):  # for writes from C, which no audit sees
                resource.setrlimit(kind, (0, 0))
            signal.alarm(_PATIENCE)
            if torch := sys.modules.get("torch"):
                torch.set_num_threads(1)  # a fork has none of its pool's threads
            for method in ("__init__", "run", "run_with_outputs"):
                setattr(Session, method, lambda *args, **kwargs: os._exit(_Answer.FITS))
            sys.excepthook = _held_up
            atexit.register(os._exit, _Answer.FITS)
            sys.addaudithook(_stop_at_effects)
        except BaseException:
            _held_up()


def _held_up(*details: object) -> NoReturn:
    os._exit(_Answer.HELD_UP)


def _stop_at_effects(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "open":
        if arguments[2] & (os.O_WRONLY | os.O_RDWR | os.O_CREAT) and arguments[0] != os.devnull:
            _held_up()
    elif _EFFECTS.match(event) and not (event == "os.mkdir" and os.path.isdir(arguments[0])):
        _held_up()


def _open_files() -> dict[int, int | None]:
    """Each open descriptor, with its position if it only reads an ordinary file."""
    files: dict[int, int | None] = {}
    for descriptor in map(int, os.listdir("/dev/fd")):
        with contextlib.suppress(OSError):  # the listing's own is closed by now
            only_reads = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY
            is_plain = only_reads and stat.S_ISREG(os.fstat(descriptor).st_mode)
            files[descriptor] = os.lseek(descriptor, 0, os.SEEK_CUR) if is_plain else None
    return files
