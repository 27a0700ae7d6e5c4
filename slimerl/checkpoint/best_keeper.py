"""Compares each evaluation with the best so far, and saves and exports the weights that beat it.

A new best is saved, then recorded, then exported, and only then may the previous best be deleted. So after a
crash the record names a checkpoint that exists, and a resume can finish what is missing.
"""

from dataclasses import dataclass, replace
from pathlib import Path

from slimerl.checkpoint import folders
from slimerl.checkpoint.best import EXPORT, Best, Criterion, write_best
from slimerl.checkpoint.checkpointer import Checkpointer
from slimerl.config.spelling import suggestion
from slimerl.system.concurrency import in_thread
from slimerl.system.files import writing
from slimerl.types.batch import Metrics
from slimerl.types.errors import UsageError, log


@dataclass(kw_only=True)
class BestKeeper:
    """Does what --keep-best asks. `keep` and `export` need the trainer awake, with the scored weights."""

    criterion: Criterion
    checkpoints: Checkpointer
    root: Path
    best: Best | None

    @property
    def trained(self) -> int:
        return self.checkpoints.progress.trained

    @property
    def has_compared(self) -> bool:
        """Whether an evaluation of the current weights has been compared already."""
        return self.best is not None and self.best.last_evaluation >= self.trained

    @property
    def lacks_export(self) -> bool:
        """Whether the current weights are the best, and a crash has cut their export short."""
        return self.best is not None and not self.best.exported and self.best.trained == self.trained

    def resume(self) -> None:
        """Forget the evaluations after the resumed checkpoint, since their weights are lost."""
        if not self.best:
            return
        self._record(replace(self.best, last_evaluation=min(self.best.last_evaluation, self.trained)))
        if not self.best.exported and not self.lacks_export:
            log.warning(
                f"{self.root / EXPORT} may not hold the best weights; "
                f"`slimerl export` can write them from {self.best.checkpoint}"
            )

    def is_beaten_by(self, metrics: Metrics) -> bool:
        """Tell whether this evaluation makes the current weights the best."""
        if self.has_compared:
            return False
        return self.criterion.prefers(metrics, self.best.score if self.best else None)

    def pass_over(self, metrics: Metrics) -> None:
        """Note an evaluation that is not the best. Refuse a first one that lacks the metric."""
        metric = self.criterion.metric
        if metric not in metrics:
            problem = (
                f"--keep-best {metric}: the evaluation has only {', '.join(sorted(metrics)) or 'no metrics'}"
                + suggestion(metric, metrics)
            )
            if not self.trained:
                raise UsageError(problem)
            log.warning(problem)  # stopping now would lose training
        if self.best:
            self._record(replace(self.best, last_evaluation=self.trained))

    async def keep(self, metrics: Metrics) -> None:
        """Make the current weights the best."""
        previous = self.best
        off_interval = self.checkpoints.saved < self.trained
        folder = await self.checkpoints.save_checkpoint() if self.trained else None
        best = Best(
            criterion=self.criterion,
            score=float(metrics[self.criterion.metric]),
            trained=self.trained,
            checkpoint=folder.name if folder else None,
            off_interval=off_interval,
            exported=False,
            last_evaluation=self.trained,
            run_id=self.checkpoints.run_id,
        )
        self._record(best)
        await self.export()
        if folder and previous:
            await in_thread(self._release, previous, folder)

    async def export(self) -> None:
        """Write the current weights, which are the best, in Hugging Face format."""
        assert self.best
        await self.checkpoints.export_to(self.root / EXPORT)
        self._record(replace(self.best, exported=True))

    def describe(self) -> str:
        """Say what the best score is, and where its weights are."""
        best = self.best
        if not best:
            return f"--keep-best has kept nothing: no evaluation had a finite {self.criterion.metric}"
        where = str(self.root / best.checkpoint) if best.checkpoint else "the starting model"
        return (
            f"{self.criterion} is {best.score:.4g}, after {best.trained} rollouts: "
            f"{where}, exported as {self.root / EXPORT}"
        )

    def _release(self, previous: Best, latest: Path) -> None:
        """Delete the previous best's checkpoint, unless the run would have kept it anyway."""
        options = self.checkpoints.options
        run_id = self.checkpoints.run_id
        with writing(self.root):
            if keep := options.latest_kept:
                folders.prune(latest, keep, run_id, self.checkpoints.spared, options.save_retain_interval)
            elif previous.checkpoint and previous.off_interval:
                folders.discard(self.root / previous.checkpoint, run_id, self.checkpoints.spared)

    def _record(self, best: Best) -> None:
        write_best(self.root, best)
        self.best = best
