"""Gives a model Megatron's DDP wrapper, distributed optimizer and learning-rate schedule."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler
from torch import Tensor

from slimerl.config.options.training import OptimizerOptions
from slimerl.types.errors import SlimerlError


def distribute(network: Any) -> DistributedDataParallel:
    """Moves the trained parameters into one buffer, as zeros, beside one for their gradients."""
    trained = [each for each in network.parameters() if each.requires_grad]
    for parameter in trained:  # emptied first, or the weights would exist twice
        strides = [0] * parameter.ndim
        parameter.data = parameter.data.new_empty_strided(parameter.shape, strides).zero_()
    torch.cuda.empty_cache()
    settings = DistributedDataParallelConfig(grad_reduce_in_fp32=True, use_distributed_optimizer=True)
    return DistributedDataParallel(network.config, settings, network)


class Learner:
    def __init__(self, ddp: Any, options: OptimizerOptions, lr: float, steps: int, on_host: bool) -> None:
        self.ddp, settings = ddp, ddp.config
        self.optimizer = get_megatron_optimizer(
            OptimizerConfig(
                lr=lr,
                bf16=settings.bf16,
                params_dtype=settings.params_dtype,
                use_distributed_optimizer=True,
                optimizer_cpu_offload=on_host,
                use_precision_aware_optimizer=on_host,  # Megatron's switch for fp32 weights on the host
                optimizer_offload_fraction=float(on_host),
                overlap_cpu_optimizer_d2h_h2d=on_host and options.overlap_cpu_optimizer_d2h_h2d,
                **options.model_dump(
                    include={"min_lr", "weight_decay", "adam_beta1", "adam_beta2", "adam_eps", "clip_grad"}
                ),
            ),
            [self.ddp],
        )
        self._parts = [part for part in self.optimizer.chained_optimizers if not part.is_stub_optimizer]
        self._create_state()
        self.set_steps_taken(0)
        decay = options.lr_decay_iters or max(steps, 1)
        warmup = options.lr_warmup_iters or (options.lr_warmup_fraction or 0) * decay
        self.scheduler = OptimizerParamScheduler(
            self.optimizer,
            init_lr=options.lr_warmup_init,
            max_lr=lr,
            min_lr=options.min_lr,
            lr_warmup_steps=warmup,
            lr_decay_steps=max(decay, warmup + 1),
            lr_decay_style=options.lr_decay_style,
            start_wd=options.weight_decay,
            end_wd=options.weight_decay,
            wd_incr_steps=decay,
            wd_incr_style="constant",
            wsd_decay_steps=options.lr_wsd_decay_iters,
            lr_wsd_decay_style=options.lr_wsd_decay_style,
        )

    def begin(self, number: int) -> None:
        """The schedule is a function of the step's number, so it has no state to save."""
        self.scheduler.num_steps = number
        self.scheduler.step(0)
        self.ddp.zero_grad_buffer()
        self.optimizer.zero_grad()

    def step(self) -> dict[str, float]:
        finalize_model_grads([self.ddp])  # once for all passes of the step
        _, norm, _ = self.optimizer.step()
        if not math.isfinite(norm := float(norm)):
            raise SlimerlError(f"the gradient's norm is {norm}; these weights are neither saved nor sent")
        self.steps_taken += 1
        return {"grad_norm": norm, "lr-pg_0": self.scheduler.get_lr({})}

    def owned(self) -> Iterator[tuple[Tensor, int, dict[str, Tensor]]]:
        """Each parameter of which this rank optimises a flat range, the range's start, and its state."""
        for part in self._parts:
            for parameter in part.model_param_gbuf_map:
                state = part._get_main_param_and_optimizer_states(parameter)
                state.pop("step", None)
                yield parameter, part._get_model_param_range_map(parameter)["param"].start, state

    def set_steps_taken(self, steps: int) -> None:
        self.steps_taken = steps
        for part in self._parts:
            for state in part.optimizer.state.values():  # torch counts by parameter
                if "step" in state:
                    state["step"].fill_(steps)
            for optimizer in (part.optimizer, *getattr(part.optimizer, "sub_optimizers", ())):
                for group in optimizer.param_groups:  # Transformer Engine counts by group
                    if "step" in group:
                        group["step"] = steps

    def gradients(self) -> list[Tensor]:
        return [buffer.grad_data for buffer in self.ddp.buffers + self.ddp.expert_parallel_buffers]

    def _create_state(self) -> None:
        """A step that changes nothing, so that the state exists before it is loaded or offloaded."""
        for part in self._parts:
            adam = part.optimizer
            for group in adam.param_groups:
                group["lr"] = 0.0
                if isinstance(adam, torch.optim.AdamW):
                    group["fused"] = True
            part._copy_model_grads_to_main_grads()
            adam.step()
