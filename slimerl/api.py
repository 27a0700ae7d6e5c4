"""Starts a training run from Python."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any


def train(argv: Sequence[str] = (), /, *, asynchronous: bool = False, **options: Any) -> Path | None:
    """Runs a job to its end, and returns its run folder; a dry run prints the Plan and returns None.

    Options are flags in `argv`, or keywords with underscores for dashes, which win. Raises UsageError if
    one is refused, and SlimerlError if the run fails.
    """
    from slimerl.compat.flags import parse
    from slimerl.launch.preview import Preview
    from slimerl.tracking import console

    console.configure(None)
    preview = Preview(parse(argv, options), asynchronous)
    from slimerl.launch.job import dry_run, launch  # a refused flag should not wait for these imports

    if preview.config.debug.dry_run:
        dry_run(preview)
        return None
    return launch(preview)
