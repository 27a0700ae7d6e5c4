"""Defines the Plan: which roles exist, where they run and what they do. `planner.make_plan` builds it."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from slimerl.config.architecture import Architecture
from slimerl.config.engine_groups import FrozenModel
from slimerl.config.options import Config
from slimerl.config.options.training import ParallelOptions
from slimerl.plan.lengths import Lengths
from slimerl.types.objective import RankHooks
from slimerl.types.trainer import Role

type Device = Literal["cpu", "cuda"]
type Transport = Literal["ipc", "broadcast", "disk"]
type Source = Literal["engines", "replay", "supervised", "plugin"]

SAMPLING_MASKS = "rollout_top_p_token_ids"  # the field of a sample with the tokens that top-p and top-k left
FP8_BLOCK = 128  # rows and columns of an engine's weight that share one scale
# Threads that spin while they wait make a job many times slower once anything else wants a core.
ON_A_CPU = {"TORCH_COMPILE_DISABLE": "1", "OMP_WAIT_POLICY": "PASSIVE"}


@dataclass(frozen=True)
class Slot:
    """One GPU, or on a CPU one process, of a bundle. A bundle lies on one node."""

    bundle: int
    index: int


@dataclass(frozen=True)
class Reservation:
    """What a job takes from Ray."""

    device: Device
    bundles: tuple[int, ...]  # the slots in each
    spread: bool = False  # the bundles go to different nodes, where there is a choice
    single_gpu: bool = False  # every process runs on the first GPU, and so reserves only a CPU

    @property
    def resource(self) -> str:
        """Ray's name for what a slot is."""
        return "GPU" if self.device == "cuda" and not self.single_gpu else "CPU"

    @property
    def slots(self) -> list[Slot]:
        """Every slot, bundle by bundle."""
        return [Slot(bundle, index) for bundle, size in enumerate(self.bundles) for index in range(size)]


@dataclass(frozen=True)
class ProcessSettings:
    """The variables that a role's processes start with."""

    variables: dict[str, str]
    memory_saver: bool = False  # torch_memory_saver joins whatever LD_PRELOAD the node has
    defaults: dict[str, str] = field(default_factory=dict)  # variables that the user's own values replace
    ordinary_segments: bool = False  # expandable_segments is taken out of the allocator's settings


@dataclass(frozen=True)
class Packing:
    """How samples are packed into micro-batches."""

    max_tokens: int  # unique tokens in a micro-batch, over all CP ranks
    max_samples: int | None
    share_prefixes: bool
    whole_samples: bool = False  # also run the tokens that no loss token depends on
    tokens_that_fit: int | None = None  # the most that a micro-batch's GPUs can hold; None on a CPU
    user_set_budget: bool = False  # if so, only a sample above `max_tokens` lets a micro-batch grow
    lockstep_ranks: int = 1  # each run of this many DP ranks swaps tokens, and so waits for its slowest
    pipelined: bool = False

    def most_tokens(self, longest: int, longest_prompt: int) -> int:
        """Return the most unique tokens in a micro-batch of a group, given its longest sample and prompt.

        The longest sample runs whole in any case. The micro-batch gets extra room of a quarter of the
        prompt's length. Samples that share a long prompt can then run together, and compute it only once.
        """
        if self.user_set_budget and longest <= self.max_tokens:
            return self.max_tokens
        room = 0
        if self.share_prefixes and self.max_samples != 1:
            room = longest + longest_prompt // 4
        if self.tokens_that_fit is not None:
            room = min(room, self.tokens_that_fit)
        return max(self.max_tokens, longest, room)


@dataclass(frozen=True)
class LoraPlan:
    """The adapter that a run trains."""

    rank: int
    alpha: float
    targets: tuple[str, ...]  # the last part of each Hugging Face module's name
    parameters: int
    merges: bool  # engines get merged weights, and not the adapter
    base_stays: bool = False  # offloaded engines keep their frozen weights on the GPU, and free only the rest

    def peft_config(self, targets: list[str]) -> dict[str, Any]:
        """Return PEFT's adapter_config.json for this adapter on the modules `targets`."""
        return {
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "r": self.rank,
            "lora_alpha": self.alpha,
            "target_modules": targets,
        }


@dataclass(frozen=True)
class TrainerPlan:
    """What the trainer holds and computes."""

    slots: tuple[Slot, ...]  # by rank
    parallel: ParallelOptions
    data_parallel: int
    packing: Packing
    whole_sequences: bool  # the loss sees all log-probs of a sequence at once, so logits are computed twice
    steps_per_rollout: int | None  # None if a replayed rollout's size decides it
    skip_zero_advantages: bool
    head_start: bool  # gradients of finished groups are accumulated while the stragglers run
    old_policy_from: int | None  # the first step of a rollout that needs a pass of the old policy
    reference: bool
    critic: bool
    teacher: bool
    offload: bool  # the trainer moves to host memory between its turns
    keep_host_buffers: bool  # the host memory that offloading uses stays allocated
    optimizer_on_host: bool
    max_logprob_gap: float | None  # None if the run has no engines whose log-probs could be checked
    max_restarts: int
    process: ProcessSettings
    transformer_engine: bool
    cudnn_attention: bool
    deep_ep: bool  # tokens reach their experts by DeepEP, and not by all-to-all
    fp8: str | None  # the format, if matrix products run in FP8
    vision_tower: bool  # the first stage holds the tower, and sends it with the other weights
    trains_vision_tower: bool
    mtp: bool  # the last stage holds the multi-token prediction layer, and trains it
    lora: LoraPlan | None


@dataclass(frozen=True)
class EnginePlan:
    """One engine: where it runs, and how it gets weights."""

    name: str
    slots: tuple[Slot, ...]  # by TP rank; none if it is external
    address: str | None  # if it is external
    transport: Transport | None  # None: it gets no updates, and keeps the weights that it has
    colocated: bool  # it runs on the trainer's devices
    server_flags: dict[str, tuple[str, ...]] = field(default_factory=dict)
    frozen: FrozenModel | None = None  # the model that it serves in place of the policy


@dataclass(frozen=True)
class GenerationPlan:
    """The engines, and how rollouts are generated on them."""

    engines: tuple[EnginePlan, ...]
    offload: bool  # the engines free their GPU memory for the trainer's turn
    fp8: bool  # the policy's engines hold their projections in FP8, and each update is quantised
    delta: bool  # an update sends only what changed, to each engine that holds the update before it
    updates_drafts: bool  # an update also has the multi-token prediction layer, for engines that draft
    start_after_trainer: bool  # an engine sizes its cache by the GPU memory that it finds free
    staleness: int  # the most weight updates between sampling a token and training on it
    bounds_age: bool  # If false, as by default in train.py, a partial rollout goes on however old it is.
    keeps_full: bool  # a new group starts whenever a group's worth of samples has ended
    checkpoints_finished_groups: bool  # a checkpoint keeps the groups that were sampled ahead of it
    samples_as_arrays: bool  # only the trainer reads a sample's tokens, so they need not be Python lists
    remote_teacher: bool  # a teacher at --rm-url scores each sample
    probe_weights: bool  # a rollout may hold no token that the current weights sampled
    plugins_choose_sampling: bool  # if so, a request may need any of an engine's samplers
    longest_request: int  # tokens that an engine's context must hold
    process: ProcessSettings

    @property
    def devices(self) -> int:
        """The devices of the policy's engines. An external engine counts as one."""
        return sum(len(engine.slots) or 1 for engine in self.engines if not engine.frozen)


@dataclass(frozen=True)
class Memory:
    """Estimated bytes for one process of a role. On a CPU all of it is host memory."""

    resident: int  # on the device, between turns too unless offloaded
    working: int  # on the device, during its turn
    host: int
    unreleased: int = 0  # on the device even while offloaded
    update: int = 0  # on the device in place of `working`, during a weight update

    @property
    def peak(self) -> int:
        """The most that the process has on the device."""
        return self.resident + max(self.working, self.update)


@dataclass(frozen=True)
class Plan:
    """Everything about a run that is decided before it starts."""

    device: Device
    model: Architecture
    max_context: int  # the most tokens in a sample
    lengths: Lengths  # what the estimates of memory and time assume
    replays_sampling: bool  # a log-prob is over the tokens that top-p and top-k left, where those are known
    # The optional fields of a sample that travel to the trainer. Each maps to what requires it, for an
    # error to name, or to "" if a sample may lack it.
    trained_fields: dict[str, str]
    keeps_samples: bool  # a rollout's samples are kept until it ends, and not dropped group by group
    deterministic: bool  # a run repeats to the bit, whatever its timing
    source: Source
    reservation: Reservation
    trainer: TrainerPlan | None
    generation: GenerationPlan | None
    memory: dict[str, Memory]  # of "trainer" and "engine", where the run starts them
    notes: tuple[str, ...]
    warnings: tuple[str, ...]
    export_dtype: str | None = None  # `slimerl export` computes nothing, so any type serves on a CPU

    @property
    def dtype(self) -> str:
        """The type of the weights, by torch's name."""
        return self.export_dtype or dtype_on(self.device)

    @property
    def adapter(self) -> LoraPlan | None:
        """The adapter, if weight updates send the adapter and not merged weights."""
        lora = self.trainer.lora if self.trainer else None
        return lora if lora and not lora.merges else None

    @property
    def engine_slots(self) -> list[Slot]:
        """The slots of all engines that the run starts."""
        if not self.generation:
            return []
        return [slot for engine in self.generation.engines for slot in engine.slots]

    @property
    def deep_ep_slots(self) -> list[Slot]:
        """The slots of the engines that carry tokens to their experts by DeepEP."""
        engines = self.generation.engines if self.generation else ()
        users = [engine for engine in engines if engine.server_flags.get("moe-a2a-backend") == ("deepep",)]
        return [slot for engine in users for slot in engine.slots]

    @property
    def offloaded_slots(self) -> list[Slot]:
        """The slots on which a process loads torch_memory_saver."""
        slots: list[Slot] = []
        if self.trainer and self.trainer.offload:
            slots += self.trainer.slots
        if self.generation and self.generation.offload:
            slots += self.engine_slots
        return slots


@dataclass(frozen=True)
class TrainerSetup:
    """All that a trainer rank is told when it starts."""

    config: Config
    plan: Plan
    hooks: RankHooks
    run_dir: Path
    hf_folder: Path
    weights: dict[Role, Path]  # a Hugging Face folder or a Megatron checkpoint for each model
    resumed: frozenset[Role]  # the models that load our own checkpoint, with their optimizer's state
    total_steps: int
    end_token: int | None = None  # the token that ends each turn in SFT, at which an export must stop
    chat_template: str | None = None  # an export gets this template in place of the checkpoint's
    base: Path | None = None  # under LoRA, the frozen weights of a resumed policy
    initial_adapter: Path | None = None  # a PEFT adapter that a fresh run starts from
    origin: Path | None = None  # the Hugging Face model that the run began with, if not --hf-checkpoint
    fresh_optimizer: bool = False  # the resumed models load only their weights
    trains: bool = True  # if not, the rank holds no gradients and no optimizer


def dtype_on(device: Device) -> str:
    """Return the type of the weights on a device, by torch's name."""
    return "bfloat16" if device == "cuda" else "float32"
