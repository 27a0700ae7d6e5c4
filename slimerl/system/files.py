"""Writes files so that they survive a crash, and so that a full disk shows its cause."""

import io
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any


def save_tensors(value: Any, path: Path) -> None:
    """As torch.save, which would hide the cause of a failed write."""
    import torch

    torch.save(value, content := io.BytesIO())
    path.write_bytes(content.getbuffer())


def sync_files(paths: Iterable[Path]) -> None:
    """To disk and out of the page cache, which containers count as used memory."""
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
        finally:
            os.close(descriptor)
