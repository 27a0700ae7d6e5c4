"""Finds the files in /dev/shm that processes leave behind when they are killed."""

import contextlib
import os
import re
import time
from collections.abc import Callable, Iterable
from pathlib import Path

import psutil

FOLDER = Path("/dev/shm")
# By inode, since a semaphore is mapped under a temporary name.
WRITABLE_MAPPING = re.compile(rf" rw.s \S+ \S+ (\d+) +{FOLDER}/".encode())
LOOK_AGAIN_SECONDS = 2


class SharedFiles:
    """Those that appear from now on, directly in /dev/shm, and that these processes map for writing.

    So a model or a data set that a user keeps there is never among them.
    """

    def __init__(self, pids: Callable[[], Iterable[int]]) -> None:
        self._pids, self._older = pids, _listing()
        self._ours, self._unclaimed, self._owners, self._looked = set[Path](), set[Path](), set[int](), 0.0

    def poll(self) -> None:
        """Cheap while no file is new. A dead process shows no mappings, so call it often."""
        unclaimed = _listing() - self._older - self._ours
        if unclaimed - self._unclaimed or (
            unclaimed and time.monotonic() - self._looked > LOOK_AGAIN_SECONDS
        ):
            self.look()
        self._unclaimed = unclaimed

    def look(self) -> None:
        pids = set(self._pids())
        self._ours |= _mapped(_listing() - self._older, pids)
        self._owners |= pids
        self._looked = time.monotonic()

    def remove(self) -> None:
        # torch's files exist only during a weight update, which may be shorter than a poll.
        brief = {path for pid in self._owners for path in FOLDER.glob(f"torch_{pid}_*")}
        files = (self._ours | brief) - self._older
        # An engine maps files of its trainer, which needs them for the next engine.
        for path in files - _mapped(files, psutil.pids()):
            path.unlink(missing_ok=True)


def _listing() -> set[Path]:
    return set(FOLDER.iterdir())


def _mapped(files: set[Path], pids: Iterable[int]) -> set[Path]:
    by_inode, inodes = {}, set[int]()
    for path in files:
        with contextlib.suppress(FileNotFoundError):
            by_inode[os.lstat(path).st_ino] = path
    for pid in pids if by_inode else ():
        with contextlib.suppress(OSError):
            inodes.update(map(int, WRITABLE_MAPPING.findall(Path(f"/proc/{pid}/maps").read_bytes())))
    return {by_inode[inode] for inode in inodes & by_inode.keys()}
