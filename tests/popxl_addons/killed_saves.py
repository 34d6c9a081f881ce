"""Kills a process before each change to the files in a save in turn, and keeps what it leaves behind.

`python -m tests.popxl_addons.killed_saves DIRECTORY SCENARIO` fills DIRECTORY/1, DIRECTORY/2 and so on. It is a script
of its own so that it forks from a process with no other threads.
"""

import itertools
import os
import signal
import sys
from pathlib import Path

import numpy as np

from tests.popxl_addons.sessions import Cursor, counting_session

FILE_EVENTS = {"os.mkdir", "os.rename", "os.remove", "os.rmdir", "os.link", "os.chmod"}


def generation(number):
    """A session whose every part tells its number. Its keys differ from the next generation's."""
    session = counting_session({"shared": np.int32(number), f"only{number}": np.int32(number)})
    session.session_state["steps"], session.dataloader = number, Cursor(number)
    return session


def die_at(operation):
    counter = itertools.count(1)

    def hook(event, arguments):
        changes = arguments[2] & os.O_CREAT if event == "open" else event in FILE_EVENTS
        if changes and next(counter) == operation:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(hook)


def main(root, scenario):
    old, new = generation(1), generation(2)
    os.fsync = lambda descriptor: None  # only a power cut loses what is not on the disk, and waiting is slow
    for operation in itertools.count(1):
        directory = root / str(operation)
        if (child := os.fork()) == 0:
            if scenario == "rotating":
                old.max_checkpoints = 1
                old.save_checkpoint(directory / "old")
                die_at(operation)
                old.save_checkpoint(directory / "new")
            else:
                old.save_checkpoint(directory)
                die_at(operation)
                new.save_checkpoint(directory)
            os._exit(0)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        if status != -signal.SIGKILL:
            return status


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), sys.argv[2]))
