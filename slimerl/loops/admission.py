"""Lets engines serve once they have the current weights."""

from dataclasses import dataclass

from slimerl.engine.dispatcher import Dispatcher
from slimerl.engine.state import Engine
from slimerl.tracking.stopwatch import Stopwatch
from slimerl.update_weight.probes import take_probes


@dataclass(frozen=True, kw_only=True)
class Admission:
    """The last step of every weight update, in a trainer's turn or after an engine's start."""

    dispatcher: Dispatcher
    watch: Stopwatch
    has_trainer: bool
    """Without a trainer, engines keep the weights that they loaded, and those are always current."""
    takes_probes: bool
    """Whether each engine first samples a few tokens, which the trainer later checks against its weights."""

    async def admit(self, engines: list[Engine]) -> None:
        """Let each engine serve if it has the pool's version of the weights, or a frozen model."""
        pool = self.dispatcher.pool
        if not self.has_trainer:
            pool.admit(engines)
            return
        current = [engine for engine in engines if engine.version == pool.version]
        if self.takes_probes:
            with self.watch("probe"):
                await pool.call_each(current, lambda engine: take_probes(self.dispatcher, engine))
        frozen = [engine for engine in engines if engine.frozen]
        pool.admit(current + frozen)
