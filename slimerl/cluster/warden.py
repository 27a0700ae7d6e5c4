"""Runs a command, and leaves nothing of it behind: `python -m slimerl.cluster.warden FOLDER COMMAND...`.

When the command ends, or our standard input closes because our parent is gone, every descendant is killed,
and their shared-memory files and FOLDER (unless empty) are removed.
"""

import contextlib
import ctypes
import os
import re
import select
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import psutil

PR_SET_PDEATHSIG, PR_SET_CHILD_SUBREAPER = 1, 36
SHARED_MEMORY = Path("/dev/shm")


def start(command: list[str], scratch: str = "", **options: Any) -> subprocess.Popen[bytes]:
    """In a session of its own, so that a terminal's Ctrl-C reaches only the driver."""
    argv = [sys.executable, "-m", __name__, scratch, *command]
    return subprocess.Popen(argv, stdin=subprocess.PIPE, start_new_session=True, **options)


def stop(warden: subprocess.Popen[bytes]) -> None:
    assert warden.stdin
    warden.stdin.close()
    with contextlib.suppress(subprocess.TimeoutExpired):
        warden.wait(25)


def how_it_ended(status: int) -> str:
    number = -status if status < 0 else status - 128
    return (
        f"was killed by {signal.Signals(number).name}" if 0 < number < 32 else f"exited with status {status}"
    )


def main(scratch: str, command: list[str]) -> int:
    prctl = ctypes.CDLL(None).prctl
    prctl(PR_SET_CHILD_SUBREAPER, 1)  # orphans stay our descendants
    signal.signal(signal.SIGTERM, lambda *_: None)  # a scheduler signals everyone; the driver saves first
    older, mapped, looked = set(SHARED_MEMORY.iterdir()), set[Path](), 0.0
    child = subprocess.Popen(
        command, stdin=subprocess.DEVNULL, preexec_fn=lambda: prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    )
    status = None
    while status is None and not select.select([0], [], [], 0.2)[0]:
        while (reaped := os.waitpid(-1, os.WNOHANG))[0]:
            if reaped[0] == child.pid:
                status = os.waitstatus_to_exitcode(reaped[1])
                break
        if time.monotonic() - looked > 2 and set(SHARED_MEMORY.iterdir()) - older - mapped:
            mapped, looked = mapped | _mapped_by(_descendants()), time.monotonic()
    mapped |= _mapped_by(_descendants())
    for _ in range(4):  # one may fork while it is being killed
        descendants = _descendants()
        for process in descendants:
            with contextlib.suppress(psutil.Error):
                process.kill()
        psutil.wait_procs(descendants, timeout=5)
    # A file that a living process still maps is not ours. An engine maps its trainer's CUDA IPC files, and
    # without them the next engine could not take the weights.
    for path in mapped - older - _mapped_by(psutil.process_iter() if mapped - older else ()):
        path.unlink(missing_ok=True)
    if scratch:
        shutil.rmtree(scratch, ignore_errors=True)
    if status is None:
        return 0
    return 128 - status if status < 0 else status  # a signal, as a shell reports it


def _descendants() -> list[psutil.Process]:
    return psutil.Process().children(recursive=True)


def _mapped_by(processes: Iterable[psutil.Process]) -> set[Path]:
    found: set[Path] = set()
    for process in processes:
        with contextlib.suppress(OSError):
            maps = Path(f"/proc/{process.pid}/maps").read_text()
            found.update(map(Path, re.findall(rf"{SHARED_MEMORY}/\S+$", maps, re.MULTILINE)))
    return found


if __name__ == "__main__":
    sys.exit(main(sys.argv[1], sys.argv[2:]))
