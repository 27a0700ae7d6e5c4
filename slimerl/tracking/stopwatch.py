"""Times the phases of a step."""

import contextlib
import time
from collections import defaultdict
from collections.abc import Iterator

from slimerl.tracking.phases import Phases

# Those that the console names. Generation and evaluation announce themselves, with their counts.
SHOWN = {
    "train": "training",
    "update_weights": "updating weights",
    "probe": "checking weights",
    "save_model": "saving",
    "sleep": "offloading",
    "wake_up": "waking",
}


class Stopwatch:
    def __init__(self) -> None:
        self.phases = Phases()
        self._seconds: dict[str, float] = defaultdict(float)
        self._lap = time.perf_counter()

    @contextlib.contextmanager
    def __call__(self, phase: str) -> Iterator[None]:
        start = time.perf_counter()
        with self.phases(SHOWN[phase]) if phase in SHOWN else contextlib.nullcontext():
            yield
        self._seconds[phase] += time.perf_counter() - start

    def lap(self) -> dict[str, float]:
        """The metrics since the last lap."""
        start, self._lap = self._lap, time.perf_counter()
        seconds, self._seconds = self._seconds | {"step": self._lap - start}, defaultdict(float)
        return {f"perf/{phase}_time": value for phase, value in seconds.items()}
