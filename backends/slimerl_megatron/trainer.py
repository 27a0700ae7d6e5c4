"""One rank of the trainer: holds its models, and answers slimerl's TrainerRank protocol."""

import functools
import math
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from megatron.core import parallel_state
from torch import Tensor

from slimerl.plan.plan import TrainerSetup
from slimerl.system.files import writing
from slimerl.types.batch import MicroBatch
from slimerl.types.delta import DeltaPart
from slimerl.types.trainer import (
    Deviation,
    LinkSpeed,
    Part,
    PassResult,
    Portion,
    Role,
    SendProgress,
    Step,
    TensorInfo,
)
from slimerl_megatron import checkpoint, device, first_gradient, links, lora
from slimerl_megatron.exporter import Exporter
from slimerl_megatron.loading import Model, load_model
from slimerl_megatron.model import own_layers
from slimerl_megatron.models import FAMILIES
from slimerl_megatron.mtp_loss import MtpLoss, embedding_on_the_last_stage
from slimerl_megatron.objectives import LastStage
from slimerl_megatron.offload import Offloader
from slimerl_megatron.packed import PackedBatch
from slimerl_megatron.passes import run_pass
from slimerl_megatron.shards import as_exported, mtp_copies
from slimerl_megatron.update_weight.buckets import Buckets, FlatBuckets
from slimerl_megatron.update_weight.delta import DeltaBuckets, DeltaMaker
from slimerl_megatron.update_weight.outlets import Broadcast, Pipe
from slimerl_megatron.update_weight.quantised import QuantisedBuckets
from slimerl_megatron.update_weight.sender import WeightSender


class MegatronTrainer:
    """Public methods are documented in `slimerl.types.trainer.TrainerRank`."""

    def __init__(self, setup: TrainerSetup) -> None:
        assert setup.plan.trainer
        self.setup = setup
        self.config = setup.config
        self.plan = setup.plan.trainer
        self.device = device.select(setup.plan.device, setup.plan.deterministic)
        self.timeout = timedelta(minutes=self.config.faults.distributed_timeout_minutes)
        self._form_groups()
        self._seed(0)
        if setup.hooks.start:
            setup.hooks.start()

        # Under LoRA, the reference is the policy with its adapters turned off.
        held = [role for role in setup.weights if role != "reference" or not self.plan.lora]
        self.models = {role: load_model(setup, role, self.device, self.save_group) for role in held}
        self.learners = {role: model.learner for role, model in self.models.items() if model.learner}
        self._make_buckets()
        self.offloader = self._offloader() if self.plan.offload else None
        self.writers = self._checkpoint_writers()
        self.saver = ThreadPoolExecutor(1)
        self.saving: list[Future[None]] = []
        self.exporter = Exporter(
            setup=setup,
            model=self.exported,
            adapter=self.exported_adapter,
            group=self._host_group(),
            background=self.saver,
            background_group=self.save_group,
        )
        self.routes: dict[tuple[int, ...], dict[int, Tensor]] = {}  # recorded, by step and sequences
        self.policy_steps = 0
        self.mtp_loss: MtpLoss | None = None  # on the last stage, during a step
        self.trace: torch.profiler.profile | None = None
        peaks = device.take_peak_memory(self.device)
        self.start_peak = {"start_" + name: peak for name, peak in peaks.items()}

    def data_parallel_rank(self) -> int:
        return parallel_state.get_data_parallel_rank()

    def score(self, role: Role, step: Step, batches: list[MicroBatch]) -> PassResult:
        model = self._model(role)
        stage = self._last_stage(role, step)
        if self.setup.hooks.before_score and not step.probe:
            self.setup.hooks.before_score(role, model.network)
        with lora.disabled(model.shards if role == "reference" else []):
            return run_pass(
                model.network,
                self._pack(role, step, batches),
                count=len(batches),
                last_stage=stage.values if role == "critic" else stage.log_probs,
                train=False,
            )

    def begin(self, role: Role, step: Step) -> None:
        learner = self.learners[role]
        self._seed(step.number)
        learner.begin(step.number)
        if self.setup.hooks.before_step:
            self.setup.hooks.before_step(step, learner.ddp, learner.optimizer, learner.scheduler)
        if role != "policy":
            return
        if self.plan.mtp:
            self.mtp_loss = self._mtp_loss()
        self.policy_steps += 1
        # The first step compiles, so it is traced only if there is no other.
        if self.config.debug.profile and self.policy_steps == min(2, self.setup.total_steps):
            self.trace = torch.profiler.profile()
            self.trace.start()

    def accumulate(self, role: Role, step: Step, batches: list[MicroBatch]) -> PassResult:
        stage = self._last_stage(role, step)
        return run_pass(
            self.learners[role].ddp,
            self._pack(role, step, batches),
            count=len(batches),
            last_stage=stage.values if role == "critic" else stage.policy_loss,
            train=True,
            side_loss=self.mtp_loss.accumulate if self.mtp_loss and role == "policy" else None,
        )

    def scale_gradients(self, role: Role, factor: float) -> None:
        for gradients in self.learners[role].gradients():
            gradients.mul_(factor)

    def step(self, role: Role, step: Step) -> PassResult:
        self.mtp_loss = None
        stats = self.learners[role].step()
        stats |= device.take_peak_memory(self.device) | self.start_peak
        self.start_peak = {}
        device.synchronize(self.device)
        self._finish_trace()
        if role == "policy":  # only the later steps still need their recorded routes
            self.routes = {key: routes for key, routes in self.routes.items() if key[0] > step.number}
        return PassResult(stats=stats)

    def first_gradient(self) -> dict[str, np.ndarray]:
        return first_gradient.whole(self.models["policy"], self.config.optimizer.adam_beta1)

    def compare_gradient(self, expected: dict[str, np.ndarray]) -> dict[str, Deviation]:
        return first_gradient.compare(self.models["policy"], self.config.optimizer.adam_beta1, expected)

    def measure_links(self, rounds: list[tuple[str, list[list[int]]]]) -> list[LinkSpeed]:
        return links.measure(rounds, self.device, self.timeout)

    @torch.no_grad()
    def refresh_reference(self) -> None:
        policy = [shard for shard in self.models["policy"].shards if not shard.of_mtp_layer]
        for old, new in zip(self.models["reference"].shards, policy, strict=True):
            old.data.copy_(new.data)

    def offload(self, parts: list[Part]) -> None:
        for part in parts:
            assert self.offloader
            self.offloader.offload(part)
        torch.cuda.empty_cache()

    def onload(self, parts: list[Part]) -> None:
        for part in parts:
            assert self.offloader
            self.offloader.onload(part)

    def save(self, folder: Path) -> None:
        background = self.config.checkpoint.async_save
        for role, writer in self.writers.items():
            own_folder = folder if role == "policy" else folder / role
            write = writer.prepare(own_folder, self.save_group, background)
            if background:
                self.saving.append(self.saver.submit(write))
            else:
                write()

    def finish_save(self, wait: bool) -> bool:
        while self.saving and (wait or self.saving[0].done()):
            self.saving.pop(0).result()
        return not self.saving

    def export(self, folder: Path) -> bool:
        return self.exporter.export(folder, background=False)

    def start_export(self, folder: Path) -> bool:
        return self.exporter.export(folder, background=True)

    def export_is_finished(self) -> bool:
        return self.exporter.is_finished()

    def buckets(self) -> list[list[TensorInfo]]:
        return self.sender.gathered.contents

    def choose_receivers(self, portions: list[Portion | None]) -> int:
        return self.sender.choose_receivers(portions)

    def stage(self, bucket: int, share_as: int | None) -> str | None:
        return self.sender.stage(bucket, share_as)

    def copy_staged(self, bucket: int) -> str:
        return self.sender.buckets.handle(bucket, None)

    def unstage(self) -> None:
        self.sender.unstage(reusable=not self.setup.plan.adapter)

    def open_broadcast(self, name: str, address: str, receivers: int, shared: bool) -> int:
        outlet = Broadcast(name, address, receivers, shared=shared, device=self.device, timeout=self.timeout)
        self.sender.outlets[name] = outlet
        return outlet.port

    def open_pipe(self, name: str | None, share_as: int | None) -> str | None:
        if name is None or share_as is None:
            return None
        outlet = Pipe(share_as)
        self.sender.outlets[name] = outlet
        return outlet.address

    def send_buckets(self, outlets: list[str]) -> SendProgress:
        return self.sender.send_buckets(outlets)

    def close_outlets(self, names: list[str]) -> None:
        self.sender.close_outlets(names)

    def make_delta(self) -> list[DeltaPart]:
        self.choose_delta([])  # the last update may have been cut short
        return self._deltas.make()

    def choose_delta(self, parts: list[DeltaPart]) -> None:
        maker = self._deltas
        self.sender.gathered = DeltaBuckets(maker, parts) if parts else maker.buckets

    def write_delta(self, folder: Path) -> None:
        self._deltas.write(folder)

    @functools.cached_property
    def _deltas(self) -> DeltaMaker:
        return DeltaMaker(self.sender.gathered)

    def _form_groups(self) -> None:
        """Form Megatron's process groups, and one on the CPU for loading and saving."""
        faults = self.config.faults
        sizes = {name: size for name, size in self.plan.parallel if name.endswith("_parallel_size")}
        parallel_state.initialize_model_parallel(
            **sizes, distributed_timeout_minutes=faults.distributed_timeout_minutes
        )
        self.save_group = self._host_group()

    def _host_group(self) -> dist.ProcessGroup:
        """Make a group of all ranks on the CPU, whose deadline allows for a slow disk."""
        return dist.new_group(backend="gloo", timeout=timedelta(seconds=self.config.faults.trainer_timeout))

    def _make_buckets(self) -> None:
        """Lay out what an export gathers, and what a weight update gathers for the engines."""
        policy = self.models["policy"]
        plan = self.setup.plan
        size = self.config.weights.update_weight_buffer_size
        exported = as_exported(policy.shards)
        if self.plan.mtp:
            exported += mtp_copies(policy.shards, plan.model)
        self.exported = Buckets(exported, size, self.save_group, self.device)
        # Making buckets uses `save_group`. Do it now: during an export, a background save may be using it.
        self.exported_adapter = Buckets(policy.adapters or [], math.inf, self.save_group, self.device)
        updated = self.exported
        if FAMILIES[plan.model.family].exported or self.plan.mtp:
            updates_drafts = plan.generation and plan.generation.updates_drafts
            wanted = [shard for shard in policy.shards if updates_drafts or not shard.of_mtp_layer]
            updated = Buckets(wanted, size, self.save_group, self.device)
        gathered: FlatBuckets = updated
        if plan.adapter:  # an engine takes an adapter only in one piece
            sent = lora.adapter_shards(policy.shards, plan.adapter, for_engine=True)
            gathered = Buckets(sent, math.inf, self.save_group, self.device)
        elif plan.generation and plan.generation.fp8:
            gathered = QuantisedBuckets(updated)
        self.sender = WeightSender(gathered)

    def _checkpoint_writers(self) -> dict[Role, checkpoint.Writer]:
        """Return a writer for each model whose weights change."""
        with_optimizer = not self.config.checkpoint.no_save_optim
        writers = {}
        for role, model in self.models.items():
            is_refreshed = role == "reference" and self.config.model.ref_update_interval
            if model.learner or is_refreshed:
                writers[role] = checkpoint.Writer(model.saved, model.learner, with_optimizer)
        return writers

    def _offloader(self) -> Offloader:
        weights = []
        for model in self.models.values():
            weights += [shard.data for shard in model.shards + model.saved]
        optimizer: list[Tensor] = []
        gradients = []
        for learner in self.learners.values():
            for _, _, state in learner.owned():
                optimizer += state.values()
            gradients += learner.gradients()
        tensors = {"weights": weights, "optimizer": optimizer, "gradients": gradients}
        return Offloader(tensors, self.plan.keep_host_buffers)

    def _model(self, role: Role) -> Model:
        if role == "reference" and self.plan.lora:
            return self.models["policy"]
        return self.models[role]

    def _last_stage(self, role: Role, step: Step) -> LastStage:
        model = self._model(role)
        # A teacher's distribution and SFT's targets were not sampled at our temperature.
        sampled = role != "teacher" and self.config.algorithm.loss_type != "sft_loss"
        return LastStage(
            setup=self.setup,
            network=model.network,
            vocab=model.architecture.vocab,
            logit_cap=model.architecture.logit_cap,
            temperature=self.config.sampling.rollout_temperature if sampled else None,
            step=step,
        )

    def _mtp_loss(self) -> MtpLoss | None:
        policy = self.models["policy"]
        embedding = embedding_on_the_last_stage(policy.network)
        if embedding is None:
            return None
        return MtpLoss(
            model=policy,
            embedding=embedding,
            scale=self.config.model.mtp_loss_scaling_factor,
            chunk_size=self.config.batch.log_probs_chunk_size,
        )

    def _pack(self, role: Role, step: Step, batches: list[MicroBatch]) -> Iterator[PackedBatch]:
        """Pack each micro-batch when the schedule asks for it, with the experts that it must keep."""
        model = self._model(role)
        options = self.config.algorithm
        for sequences in batches:
            batch = PackedBatch(
                sequences, model=model.architecture, plan=self.plan, rope=model.rope, device=self.device
            )
            has_routes = any(sequence.routes is not None for sequence in sequences)
            if role == "policy" and (options.use_rollout_routing_replay or has_routes):
                batch.params.routes = batch.engine_routes(
                    model.architecture, own_layers(model.network.config)
                )
            elif role == "policy" and options.use_routing_replay and not step.probe:
                # The first pass over a micro-batch fills this dict, and the later ones read it.
                key = (step.number, *(sequence.index for sequence in sequences))
                batch.params.routes = self.routes.setdefault(key, {})
            yield batch

    def _finish_trace(self) -> None:
        """Stop the profiler, if it runs, and write its trace into the run's folder."""
        trace = self.trace
        if not trace:
            return
        self.trace = None
        trace.stop()
        path = self.setup.run_dir / f"trace-rank-{dist.get_rank()}.json"
        with writing(path):
            trace.export_chrome_trace(str(path))

    def _seed(self, step: int) -> None:
        """Seed the generators from the step's number, so that a resume needs no random state."""
        group = parallel_state.get_tensor_model_parallel_group()
        seed = hash((self.config.model.seed, step, dist.get_rank() // group.size())) % 2**31
        # TP ranks that hold the same tokens must drop out the same values.
        device.seed(seed, self.device, group.rank() if self.plan.parallel.sequence_parallel else 0)
