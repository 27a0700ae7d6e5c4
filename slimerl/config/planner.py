"""Makes the Plan: the only place where modes interact. A pure function of the options and the hardware."""

from dataclasses import replace

from slimerl.config.architecture import Architecture
from slimerl.config.checks import check_options, longest_context
from slimerl.config.hardware import GIB, Hardware
from slimerl.config.layout import check_split, lay_out
from slimerl.config.memory import CUDA_CONTEXTS, engine_memory, memory_warnings, trainer_memory
from slimerl.config.model_args import check_model_args
from slimerl.config.options import Config, flag
from slimerl.config.options.training import ParallelOptions
from slimerl.config.plan import (
    Device,
    EnginePlan,
    Environment,
    GenerationPlan,
    Memory,
    Packing,
    Plan,
    Reservation,
    Source,
    TrainerPlan,
    Transport,
)
from slimerl.config.server_flags import Flags, server_environment, server_flags
from slimerl.errors import UsageError

DEFAULT_GAP = {"cpu": 0.005, "cuda": 0.2}
DEFAULT_TOKENS = {"cpu": 2048, "cuda": 8192}
RESIDENT_SHARE = 0.4  # a trainer below this share of the card leaves an engine enough to stay beside it
ENGINE_SHARE = 0.8  # of the memory that it finds free; the rest is for its activations and our buckets


def make_plan(config: Config, model: Architecture, hardware: Hardware, asynchronous: bool = False) -> Plan:
    check_options(config, model)
    check_model_args(config.model_flags, model)
    return _Planner(config, model, hardware, asynchronous).plan()


class _Planner:
    def __init__(self, config: Config, model: Architecture, hardware: Hardware, asynchronous: bool) -> None:
        self.config, self.model, self.hardware, self.asynchronous = config, model, hardware, asynchronous
        self.notes = list(config.notes)
        self.changed = config.changed()
        self.device: Device = config.cluster.device or ("cuda" if hardware.gpus else "cpu")
        self.source = self._source()
        self.external = config.engine.rollout_external_engine_addrs if self.source == "engines" else ()
        self.layout = lay_out(
            config,
            hardware,
            self.device,
            trainer=not config.debug.debug_rollout_only,
            engines=self.source == "engines" and not self.external,
            asynchronous=asynchronous,
        )
        self.takes_turns = self.layout.colocated and self.device == "cuda"
        self.context = config.sampling.rollout_max_context_len or longest_context(model)

    def plan(self) -> Plan:
        self._check_mode()
        config, layout, memory = self.config, self.layout, {}
        if self.source == "engines" and (window := self.model.sliding_window or self.context) < self.context:
            self.context = window
            self.notes.append(f"samples end at {window} tokens: SGLang does not slide this model's window")
        trainer = self._trainer() if layout.trainer else None
        if trainer:
            memory["trainer"] = self._trainer_memory(trainer)
        if layout.engines:
            memory["engine"] = engine_memory(self.model, self.device, len(layout.engines[0]), self.context)
        generation = self._generation(trainer, memory) if self.source == "engines" else None
        warnings = memory_warnings(memory, trainer, generation, self.device, self.hardware)
        if trainer and generation:
            warnings += self._learning_warnings()
        spread = config.cluster.actor_num_nodes > 1 or any(
            s[0].bundle != s[-1].bundle for s in layout.engines
        )
        return Plan(
            device=self.device,
            model=self.model,
            max_context=self.context,
            source=self.source,
            reservation=Reservation(
                self.device, layout.bundles, spread, config.debug.debug_single_gpu and self.device == "cuda"
            ),
            trainer=trainer,
            generation=generation,
            memory=memory,
            notes=tuple(self.notes),
            warnings=tuple(warnings),
        )

    def _source(self) -> Source:
        config = self.config
        if config.debug.load_debug_rollout_data:
            return "replay"
        supervised = config.algorithm.loss_type == "sft_loss"
        if supervised and not config.plugins.rollout_function_path:
            return "supervised"
        if config.debug.debug_train_only and not config.plugins.rollout_function_path:
            raise UsageError(
                "--debug-train-only has no engine, so its samples must come from "
                "--load-debug-rollout-data, --loss-type sft_loss or --rollout-function-path"
            )
        return "plugin" if config.debug.debug_train_only else "engines"

    def _unused(self, reason: str, *names: str) -> None:
        if given := [flag(name) for name in names if name in self.changed]:
            self.notes.append(f"{', '.join(given)}: not used, as {reason}")

    def _check_mode(self) -> None:
        config, layout = self.config, self.layout
        trains = config.batch.num_rollout != 0
        if self.source != "replay" and trains:
            if not config.batch.rollout_batch_size:
                raise UsageError("--rollout-batch-size is required")
            if not self.changed & {"prompt_data", "data_source_path", "disable_rollout_global_dataset"}:
                raise UsageError("--prompt-data is required")
        if self.asynchronous and layout.colocated:
            raise UsageError("train_async.py generates while it trains, so it cannot --colocate")
        if not self.asynchronous and config.weights.max_weight_staleness:
            raise UsageError("--max-weight-staleness needs train_async.py")
        if self.external and config.cluster.colocate:
            raise UsageError("--colocate cannot be used with --rollout-external-engine-addrs")
        if not layout.trainer and self.source != "engines":
            raise UsageError("--debug-rollout-only has nothing to generate under --loss-type sft_loss")
        if (
            not trains
            and self.source == "engines"
            and not self.changed
            & {"eval_prompt_data", "eval_config", "eval_function_path", "rollout_function_path", "save_hf"}
        ):
            raise UsageError("--num-rollout 0 only evaluates, and needs --eval-prompt-data or --eval-config")
        if self.source != "engines":
            self._unused("this mode has no engine", "rollout_num_gpus", "rollout_num_gpus_per_engine", "colocate",
                "rollout_external_engine_addrs", "eval_prompt_data", "eval_config", "check_weight_update_equal",
                "update_weight_transport", "max_weight_staleness", "max_logprob_gap")  # fmt: skip
        elif self.external:
            self._unused("the engines are external", "rollout_num_gpus", "rollout_num_gpus_per_engine")
        if config.server_flags and not layout.engines:
            self.notes.append("--sglang-* flags: not used, as this run starts no engine")
        if self.source == "replay":
            self._unused(
                "this is a replay", "prompt_data", "rollout_function_path", "rm_type", "custom_rm_path"
            )
        if not layout.trainer:
            self._unused("this mode has no trainer", "actor_num_nodes", "actor_num_gpus_per_node", "colocate",
                "save", "save_hf", "load", "ref_load", "check_weight_update_equal", "profile")  # fmt: skip
        if not self.takes_turns:
            self._unused("no GPU is taken in turns", "offload", "offload_train", "offload_rollout")
        if self.device == "cpu":
            self._unused("there is no GPU", "optimizer_cpu_offload", "debug_single_gpu")
        if layout.colocated and not config.cluster.colocate:
            self.notes.append("no GPUs are set aside for engines, so they take turns with the trainer")

    def _trainer(self) -> TrainerPlan:
        config, algorithm, slots = self.config, self.config.algorithm, self.layout.trainer
        parallel = self._parallel()
        if config.model.transformer_impl == "transformer_engine" and self.device == "cpu":
            raise UsageError("--transformer-impl transformer_engine needs a GPU")
        custom_loss = algorithm.loss_type == "custom_loss"
        reference = bool(algorithm.kl_coef or algorithm.kl_in_loss or (custom_loss and algorithm.use_kl_loss))
        if algorithm.use_kl_loss and not reference:
            self.notes.append("--kl-loss-coef is 0, so no reference model is loaded or run")
        if config.model.ref_load:
            self.notes.append("a run with no checkpoint to resume starts from the weights of --ref-load")
        # Each of these gives a gradient to samples with no advantage, or may do so.
        other_terms = self.changed & {
            "keep_zero_advantage_samples", "loss_type", "entropy_coef", "kl_coef", "kl_loss_coef", "use_opd",
            "normalize_advantages", "rollout_data_postprocess_path", "custom_tis_function_path",
            "custom_pg_loss_reducer_function_path",
        }  # fmt: skip
        copy = parallel.tensor_model_parallel_size * parallel.pipeline_model_parallel_size
        gap = config.weights.max_logprob_gap or DEFAULT_GAP[self.device]
        restarts = config.faults.max_restarts
        trainer = TrainerPlan(
            slots=slots,
            parallel=parallel,
            data_parallel=len(slots) // copy // parallel.context_parallel_size,
            packing=self._packing(),
            steps_per_rollout=self._steps_per_rollout(),
            skip_zero_advantages=not other_terms
            and algorithm.advantage_estimator in ("grpo", "gspo", "cispo", "rloo"),
            reference=reference,
            critic=algorithm.advantage_estimator == "ppo",
            teacher=bool(algorithm.opd_teacher_load),
            offload=False,
            keep_host_buffers=not config.cluster.disable_weights_backuper,
            optimizer_on_host=config.optimizer.optimizer_cpu_offload and self.device == "cuda",
            max_logprob_gap=gap if self.source == "engines" else None,
            max_restarts=(2 if config.checkpoint.save else 0) if restarts is None else restarts,
            environment=Environment({}),
        )
        offload = self._offloads_trainer(trainer)
        if not offload:
            self._unused("no host copy is kept without offloading", "disable_weights_backuper")
        variables = {"OMP_NUM_THREADS": str(self._threads(len(slots)))}
        if self.device == "cpu":
            variables["TORCH_COMPILE_DISABLE"] = "1"
        environment = Environment(variables | config.cluster.train_env_vars, memory_saver=offload)
        return replace(trainer, offload=offload, environment=environment)

    def _parallel(self) -> ParallelOptions:
        parallel = self.config.parallel
        split = parallel.tensor_model_parallel_size > 1
        if not split:
            self._unused("the TP size is 1", "sequence_parallel")
        elif self.model.experts and not parallel.sequence_parallel:
            self.notes.append("sequence parallelism is on: experts need it under TP")
        update: dict[str, object] = {
            "sequence_parallel": split and bool(parallel.sequence_parallel or self.model.experts)
        }
        if not self.model.experts:
            self._unused("the model has no experts", "expert_tensor_parallel_size")
            update["expert_tensor_parallel_size"] = 1
        if parallel.recompute_granularity == "selective":
            self._unused("attention scores are never stored", "recompute_granularity")
        parallel = parallel.model_copy(update=update)
        check_split(parallel, self.model, len(self.layout.trainer))
        return parallel

    def _packing(self) -> Packing:
        batch = self.config.batch
        exact = not (
            causes := self.changed
            & {"hidden_dropout", "use_rollout_routing_replay", "custom_loss_function_path"}
        )
        if not exact:
            self.notes.append(f"prefix sharing is off: it would change the result under {flag(min(causes))}")
        if batch.use_dynamic_batch_size:
            self._unused("--use-dynamic-batch-size counts only tokens", "micro_batch_size")
        tokens = batch.max_tokens_per_gpu or DEFAULT_TOKENS[self.device]
        return Packing(
            max_tokens=tokens * self.config.parallel.context_parallel_size,
            max_samples=None if batch.use_dynamic_batch_size else batch.micro_batch_size,
            share_prefixes=exact and not batch.disable_prefix_sharing,
            whole_samples="custom_loss_function_path" in causes,
        )

    def _steps_per_rollout(self) -> int | None:
        batch = self.config.batch
        steps, size = batch.num_steps_per_rollout, batch.global_batch_size
        if not batch.rollout_batch_size:
            return steps or (None if size else 1)
        samples = batch.rollout_batch_size * batch.n_samples_per_prompt
        steps = steps or max(samples // (size or samples), 1)
        if samples % steps or samples != steps * (size or samples // steps):
            raise UsageError(
                f"a rollout has {samples} samples (--rollout-batch-size x --n-samples-per-prompt), which "
                "--global-batch-size and --num-steps-per-rollout must divide into equal steps"
            )
        return steps

    def _trainer_memory(self, trainer: TrainerPlan) -> Memory:
        return trainer_memory(self.model, trainer, self.device, self.config.batch.log_probs_chunk_size)

    def _offloads_trainer(self, trainer: TrainerPlan) -> bool:
        cluster = self.config.cluster
        if not self.takes_turns:
            return False
        if cluster.offload or cluster.offload_train is not None:
            return cluster.offload_train is not False
        # A share of the card that the user set for the engine assumes that it has the card to itself.
        claimed = "mem-fraction-static" in self.config.server_flags
        card = self.hardware.largest.gpu_memory or 80 * GIB
        return claimed or self._trainer_memory(trainer).resident > RESIDENT_SHARE * card

    def _threads(self, processes: int) -> int:
        if self.asynchronous:
            processes = sum(self.layout.bundles)
        return max(1, self.hardware.largest.cpus // max(processes // len(self.hardware.nodes), 1))

    def _generation(self, trainer: TrainerPlan | None, memory: dict[str, Memory]) -> GenerationPlan:
        config = self.config

        def transport(colocated: bool) -> Transport | None:
            if trainer is None:
                return None
            return (
                "disk"
                if config.weights.update_weight_transport == "disk"
                else "ipc"
                if colocated
                else "broadcast"
            )

        engines = [
            EnginePlan(f"engine-{i}", (), a, transport(False), False) for i, a in enumerate(self.external)
        ]
        for i, slots in enumerate(self.layout.engines):
            colocated = slots[0] in self.layout.trainer
            engines.append(EnginePlan(f"engine-{i}", slots, None, transport(colocated), colocated))
        per_engine = len(engines[0].slots) or 1
        if self.model.heads % per_engine or (
            self.model.kv_heads % per_engine and per_engine % self.model.kv_heads
        ):
            raise UsageError(f"--rollout-num-gpus-per-engine {per_engine} does not divide the model's heads")
        if config.debug.debug_single_gpu and self.device == "cuda" and per_engine > 1:
            raise UsageError("--debug-single-gpu needs --rollout-num-gpus-per-engine 1")

        offload = self.takes_turns and config.cluster.offload_rollout is not False
        ours: Flags = {"enable-memory-saver": ()} if offload else {}
        if trainer and not config.weights.check_weight_update_equal:
            ours["load-format"] = ("dummy",)  # the trainer sends the weights, so they are read from disk once
        if config.algorithm.use_rollout_routing_replay:
            if self.device == "cpu":
                raise UsageError("--use-rollout-routing-replay needs a GPU: SGLang records routes only there")
            ours["enable-return-routed-experts"] = ()
        if self.device == "cuda" and config.debug.debug_single_gpu:
            ours["mem-fraction-static"] = (f"{0.4 / max(len(self.layout.engines), 1):.2f}",)
        elif trainer and self.takes_turns:
            free = (self.hardware.largest.gpu_memory or 80 * GIB) - CUDA_CONTEXTS
            free -= 0 if trainer.offload else memory["trainer"].resident
            needed = (
                0 if offload else memory["trainer"].peak if trainer.offload else memory["trainer"].working
            )
            ours["mem-fraction-static"] = (f"{max(0.1, ENGINE_SHARE - needed / max(free, 1)):.2f}",)
        staleness = config.weights.max_weight_staleness
        return GenerationPlan(
            engines=tuple(engines),
            offload=offload,
            start_after_trainer=self.takes_turns or (self.device == "cuda" and config.debug.debug_single_gpu),
            staleness=int(self.asynchronous) if staleness is None else staleness,
            remote_teacher=config.algorithm.use_opd and not config.algorithm.opd_teacher_load,
            server_flags=server_flags(config.server_flags, self.device, self.context, ours),
            environment=server_environment(self.device, self._threads(per_engine * len(engines))),
        )

    def _learning_warnings(self) -> list[str]:
        algorithm, warnings = self.config.algorithm, []
        if self.changed & {"rollout_top_p", "rollout_top_k"}:
            warnings.append(
                "top-p or top-k is a mismatch: engines sample from a truncated distribution, while the "
                "trainer's log-probs, like theirs, are over the whole vocabulary"
            )
        baseline = algorithm.advantage_estimator not in ("ppo", "reinforce_plus_plus")
        own_rewards = self.changed & {
            "disable_rewards_normalization",
            "use_opd",
            "custom_reward_post_process_path",
            "loss_type",
        }
        if (
            self.config.batch.n_samples_per_prompt == 1
            and self.config.batch.num_rollout != 0
            and baseline
            and not own_rewards
        ):
            warnings.append("--n-samples-per-prompt is 1, so each advantage is 0 and nothing is learned")
        return warnings
