"""Runs a command, and leaves nothing of it behind: `python -m slimerl.cluster.reaper FOLDER COMMAND...`.

When the command ends, or our standard input closes because our parent is gone, every descendant is killed,
and their shared-memory files and FOLDER (unless empty) are removed. With no arguments, it waits for its
parent to go, and removes that one's shared-memory files.
"""

import contextlib
import ctypes
import os
import select
import shutil
import signal
import subprocess
import sys
from typing import Any

import psutil

from slimerl.cluster.shared_memory import SharedFiles

PR_SET_PDEATHSIG, PR_SET_CHILD_SUBREAPER = 1, 36


def start(command: list[str], scratch: str = "", **options: Any) -> subprocess.Popen[bytes]:
    return _spawn([scratch, *command], **options)


def start_for_this_process() -> subprocess.Popen[bytes]:
    return _spawn([])


def _spawn(arguments: list[str], **options: Any) -> subprocess.Popen[bytes]:
    """In a session of its own, so that a terminal's Ctrl-C reaches only the driver."""
    argv = [sys.executable, "-m", __name__, *arguments]
    return subprocess.Popen(argv, stdin=subprocess.PIPE, start_new_session=True, **options)


def stop(reaper: subprocess.Popen[bytes]) -> None:
    assert reaper.stdin
    reaper.stdin.close()
    with contextlib.suppress(subprocess.TimeoutExpired):
        reaper.wait(25)


def how_it_ended(status: int) -> str:
    number = -status if status < 0 else status - 128
    return (
        f"was killed by {signal.Signals(number).name}" if 0 < number < 32 else f"exited with status {status}"
    )


def main(arguments: list[str]) -> int:
    parent = os.getppid()
    signal.signal(signal.SIGTERM, lambda *_: None)  # a scheduler signals everyone; the driver saves first
    if survivor := os.fork():  # Ray kills an actor's children with it, but not their children
        status = os.waitstatus_to_exitcode(os.waitpid(survivor, 0)[1])
    else:
        status = _run(arguments[0], arguments[1:]) if arguments else _outlive(parent)
    return 128 - status if status < 0 else status  # a signal, as a shell reports it


def _run(scratch: str, command: list[str]) -> int:
    prctl = ctypes.CDLL(None).prctl
    prctl(PR_SET_CHILD_SUBREAPER, 1)  # orphans stay our descendants
    files = SharedFiles(lambda: (process.pid for process in _descendants()))
    child = subprocess.Popen(
        command, stdin=subprocess.DEVNULL, preexec_fn=lambda: prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    )
    status = None
    while status is None and _parent_lives():
        while (reaped := os.waitpid(-1, os.WNOHANG))[0]:
            if reaped[0] == child.pid:
                status = os.waitstatus_to_exitcode(reaped[1])
                break
        files.poll()
    files.look()
    for _ in range(4):  # one may fork while it is being killed
        descendants = _descendants()
        for process in descendants:
            with contextlib.suppress(psutil.Error):
                process.kill()
        psutil.wait_procs(descendants, timeout=5)
    files.remove()
    if scratch:
        shutil.rmtree(scratch, ignore_errors=True)
    return status or 0


def _outlive(parent: int) -> int:
    files = SharedFiles(lambda: [parent])
    while _parent_lives():
        files.poll()
    files.look()
    files.remove()
    return 0


def _parent_lives() -> bool:
    """Takes a moment if it does."""
    return not select.select([0], [], [], 0.2)[0]


def _descendants() -> list[psutil.Process]:
    return psutil.Process().children(recursive=True)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
