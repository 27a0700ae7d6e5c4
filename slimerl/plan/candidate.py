"""Judges one layout of a job: whether it fits its machines with a margin, and how long a step takes."""

from dataclasses import dataclass

from slimerl.config.architecture import Architecture
from slimerl.config.options import OPTIONS, Config
from slimerl.plan.choices import SEARCHED_OPTIONS, Choice, applied, as_flags
from slimerl.plan.cost.generation import engines_of
from slimerl.plan.cost.machine import Machine, machine_of
from slimerl.plan.cost.step import StepEstimate, estimate_step
from slimerl.plan.describe import fits
from slimerl.plan.hardware import Hardware
from slimerl.plan.memory import CUDA_CONTEXTS, gpu_peaks, weights_on_a_rank
from slimerl.plan.plan import Plan
from slimerl.plan.planner import make_plan
from slimerl.plan.workload import Workload
from slimerl.types.errors import UsageError

FULLEST = 0.9  # of a GPU; the rest is for fragments, NCCL's buffers and experts that get more tokens


@dataclass(frozen=True, kw_only=True)
class Candidate:
    """A layout that fits."""

    config: Config  # with the layout's options
    choice: Choice  # what the search added
    plan: Plan
    peaks: dict[str, int]  # bytes on a GPU, by role
    host: int  # bytes of the fullest node
    samples: int  # how many samples of the longest length all engines run at once
    estimate: StepEstimate

    @property
    def flags(self) -> str:
        """The layout as a command line."""
        changed = self.config.changed()
        searched = {name: self.config.value_of(name) for name in SEARCHED_OPTIONS if name in changed}
        others = {name: value for name, value in self.choice.items() if name not in SEARCHED_OPTIONS}
        placement = {name: value for name, value in others.items() if name in OPTIONS}
        return as_flags(placement | searched | others)

    @property
    def seconds(self) -> tuple[float, float]:
        """The key that orders layouts: the step, and then the sum of its parts."""
        estimate = self.estimate
        return estimate.step, estimate.generation + estimate.training + estimate.sync


@dataclass(frozen=True, kw_only=True)
class Job:
    """All that a Plan is made from."""

    config: Config
    model: Architecture
    hardware: Hardware
    workload: Workload
    asynchronous: bool = False

    @property
    def machine(self) -> Machine:
        return machine_of(self.config, self.hardware)

    @property
    def room(self) -> float:
        """The bytes of a GPU that a layout may plan to use."""
        return FULLEST * self.machine.memory - CUDA_CONTEXTS

    def plan(self, config: Config) -> Plan:
        """Return the Plan of this job under other options."""
        return make_plan(config, self.model, self.hardware, self.workload, self.asynchronous)

    def judge(self, choice: Choice) -> Candidate | None:
        """Return the layout of this choice, if the Plan accepts it and it fits."""
        config = applied(self.config, choice)
        try:
            plan = self.plan(config)
        except UsageError:
            return None
        peaks = gpu_peaks(plan.memory, plan.trainer, plan.generation)
        host = self._host_memory(plan)
        if max([*peaks.values(), _during_an_update(plan)]) > self.room:
            return None
        if host > self.hardware.largest.host_memory or not fits(plan, self.hardware):
            return None
        engines = engines_of(config, plan, self.machine)
        if engines and not engines.samples:
            return None
        return Candidate(
            config=config,
            choice=choice,
            plan=plan,
            peaks=peaks,
            host=host,
            samples=engines.samples if engines else 0,
            estimate=estimate_step(config, plan, self.machine, self.asynchronous),
        )

    def _host_memory(self, plan: Plan) -> int:
        """Return the host memory of the fullest node."""
        node_size = self.hardware.largest.gpus
        trainer = 0
        if plan.trainer:
            trainer = plan.memory["trainer"].host * plan.reservation.bundles[0]
        engines = 0
        if "engine" in plan.memory:
            engines = plan.memory["engine"].host * min(len(plan.engine_slots), node_size)
        shares_nodes = _takes_turns(plan) or len(self.hardware.nodes) == 1
        return trainer + engines if shares_nodes else max(trainer, engines)


def _takes_turns(plan: Plan) -> bool:
    return bool(plan.generation and any(engine.colocated for engine in plan.generation.engines))


def _during_an_update(plan: Plan) -> int:
    """Return the bytes of a GPU on which both sides hold their weights, or 0 if they share none."""
    if not plan.trainer or not _takes_turns(plan):
        return 0
    trainer = weights_on_a_rank(plan.model, plan.trainer, plan.device) + plan.memory["trainer"].update
    return plan.memory["engine"].resident + trainer
