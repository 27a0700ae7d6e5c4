"""Gives a model Megatron's DDP wrapper, distributed optimizer and learning-rate schedule."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.optimizer.optimizer import MTP_GRAD_NORM_GROUP
from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler
from torch import Tensor

from slimerl.config.options.training import OptimizerOptions
from slimerl.types.errors import SlimerlError


class OwnedRange(NamedTuple):
    """The flat range of a parameter that this rank optimises."""

    parameter: Tensor
    start: int
    state: dict[str, Tensor]  # the range's fp32 weights and Adam's moments, by Megatron's names


def distribute(network: Any) -> DistributedDataParallel:
    """Move the trained parameters into one buffer, as zeros, and make a buffer for their gradients."""
    trained = [parameter for parameter in network.parameters() if parameter.requires_grad]
    for parameter in trained:  # emptied first, or the weights would exist twice
        strides = [0] * parameter.ndim
        parameter.data = parameter.data.new_empty_strided(parameter.shape, strides).zero_()
    torch.cuda.empty_cache()
    settings = DistributedDataParallelConfig(grad_reduce_in_fp32=True, use_distributed_optimizer=True)
    return DistributedDataParallel(network.config, settings, network)


def _build_optimizer(ddp: Any, options: OptimizerOptions, lr: float, on_host: bool) -> Any:
    settings = OptimizerConfig(
        lr=lr,
        min_lr=options.min_lr,
        weight_decay=options.weight_decay,
        adam_beta1=options.adam_beta1,
        adam_beta2=options.adam_beta2,
        adam_eps=options.adam_eps,
        clip_grad=options.clip_grad,
        bf16=ddp.config.bf16,
        params_dtype=ddp.config.params_dtype,
        use_distributed_optimizer=True,
        optimizer_cpu_offload=on_host,
        use_precision_aware_optimizer=on_host,  # Megatron's switch for fp32 weights on the host
        optimizer_offload_fraction=1.0 if on_host else 0.0,
        overlap_cpu_optimizer_d2h_h2d=on_host and options.overlap_cpu_optimizer_d2h_h2d,
    )
    return get_megatron_optimizer(settings, [ddp])


def _build_scheduler(optimizer: Any, options: OptimizerOptions, lr: float, steps: int) -> Any:
    decay_steps = options.lr_decay_iters or max(steps, 1)
    warmup_steps = options.lr_warmup_iters or (options.lr_warmup_fraction or 0) * decay_steps
    return OptimizerParamScheduler(
        optimizer,
        init_lr=options.lr_warmup_init,
        max_lr=lr,
        min_lr=options.min_lr,
        lr_warmup_steps=warmup_steps,
        lr_decay_steps=max(decay_steps, warmup_steps + 1),
        lr_decay_style=options.lr_decay_style,
        start_wd=options.weight_decay,
        end_wd=options.weight_decay,
        wd_incr_steps=decay_steps,
        wd_incr_style="constant",
        wsd_decay_steps=options.lr_wsd_decay_iters,
        lr_wsd_decay_style=options.lr_wsd_decay_style,
    )


def _finite(norm: Any, name: str) -> float:
    value = float(norm)
    if not math.isfinite(value):
        raise SlimerlError(f"{name} is {value}; these weights are neither saved nor sent")
    return value


class Learner:
    """A model that is trained, with its optimizer and its learning-rate schedule."""

    def __init__(
        self, ddp: Any, options: OptimizerOptions, lr: float, steps: int, on_host: bool, mtp: bool
    ) -> None:
        """`mtp` says that the model has a multi-token prediction layer, on whichever stage."""
        self.ddp = ddp
        self.mtp_steps_taken = 0 if mtp else None  # that layer may begin to train later than the rest
        self.optimizer = _build_optimizer(ddp, options, lr, on_host)
        self._parts = [part for part in self.optimizer.chained_optimizers if not part.is_stub_optimizer]
        self._create_state()
        self.set_steps_taken(0)
        self.scheduler = _build_scheduler(self.optimizer, options, lr, steps)

    def begin(self, number: int) -> None:
        """Clear the gradients, and set the rate from the step's number, so the schedule has no state."""
        self.scheduler.num_steps = number
        self.scheduler.step(0)
        self.ddp.zero_grad_buffer()
        self.optimizer.zero_grad()

    def step(self) -> dict[str, float]:
        """Sum the gradients over the ranks and update the weights. Return the step's metrics."""
        finalize_model_grads([self.ddp])  # once for all passes of the step
        _, norm, _ = self.optimizer.step()
        metrics = {"grad_norm": _finite(norm, "the gradient's norm"), "lr-pg_0": self.scheduler.get_lr({})}
        self.steps_taken += 1
        if self.mtp_steps_taken is not None:
            # Megatron finds this norm only if it clips.
            norms = self.optimizer.grad_norms_by_group or self.optimizer._compute_grad_norms_by_group()
            metrics["mtp_grad_norm"] = _finite(norms[MTP_GRAD_NORM_GROUP], "the MTP layer's gradient norm")
            self.mtp_steps_taken += 1
        return metrics

    def owned(self) -> Iterator[OwnedRange]:
        """Yield the range of each parameter that this rank optimises."""
        for part in self._parts:
            for parameter in part.model_param_gbuf_map:
                state = part._get_main_param_and_optimizer_states(parameter)
                state.pop("step", None)
                start = part._get_model_param_range_map(parameter)["param"].start
                yield OwnedRange(parameter, start, state)

    def set_steps_taken(self, steps: int, mtp_steps: int = 0) -> None:
        """Set Adam's step count, on which its bias correction depends."""
        self.steps_taken = steps
        if self.mtp_steps_taken is not None:
            self.mtp_steps_taken = mtp_steps
        for part in self._parts:
            for parameter, state in part.optimizer.state.items():  # torch counts by parameter
                if "step" in state:
                    of_mtp_layer = getattr(parameter, "grad_norm_group", None) == MTP_GRAD_NORM_GROUP
                    state["step"].fill_(mtp_steps if of_mtp_layer else steps)
            for optimizer in (part.optimizer, *getattr(part.optimizer, "sub_optimizers", ())):
                for group in optimizer.param_groups:  # Transformer Engine counts by group
                    if "step" in group:
                        group["step"] = steps

    def gradients(self) -> list[Tensor]:
        return [buffer.grad_data for buffer in self.ddp.buffers + self.ddp.expert_parallel_buffers]

    def _create_state(self) -> None:
        """Take a step that changes nothing, so that the state exists before it is loaded or offloaded."""
        for part in self._parts:
            adam = part.optimizer
            for group in adam.param_groups:
                group["lr"] = 0.0
                if isinstance(adam, torch.optim.AdamW):
                    group["fused"] = True
            part._copy_model_grads_to_main_grads()
            adam.step()
