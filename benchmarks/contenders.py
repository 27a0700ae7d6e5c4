"""Holds one policy update, ours and its peer's. Each must be made in a process of its own."""

import math
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from slimerl import Sample
from slimerl.plan.hardware import GIB
from slimerl.plan.memory import trainer_memory
from testkit import ranks

ONE_GPU = "--device cuda --actor-num-gpus-per-node 1"


def hide_transformer_engine() -> None:
    """Make this process like a default install. Call it before anything imports Megatron."""
    sys.modules["transformer_engine"] = None  # type: ignore[assignment]


class Slimerl:
    """Runs the product's own trainer and rank, without Ray between them."""

    def __init__(self, model: Path, flags: str = "") -> None:
        hide_transformer_engine()
        from slimerl_megatron.trainer import MegatronTrainer

        _form_group_of_one()
        self.setup: ranks.Setup = ranks.set_up(model, f"{ONE_GPU} --lr 1e-6 {flags}", rollouts=99)
        self.rank = MegatronTrainer(self.setup)

    def __call__(
        self, samples: list[Sample], tokens: int | None = None, share: bool = True
    ) -> dict[str, float]:
        """Take one step, in micro-batches of `tokens`. Without that, they are as the Plan sizes them."""
        plan = self.setup.plan
        assert plan.trainer
        tokens = tokens or plan.trainer.packing.max_tokens
        packing = replace(plan.trainer.packing, max_tokens=tokens, share_prefixes=share)
        trainer_plan = replace(plan.trainer, packing=packing)
        self.rank.plan = trainer_plan
        setup = replace(self.setup, plan=replace(plan, trainer=trainer_plan))
        (metrics,) = ranks.train_on(self.rank, setup, [samples])

        chunk = setup.config.batch.log_probs_chunk_size
        estimate = trainer_memory(plan.model, trainer_plan, device="cuda", chunk=chunk, longest=0)
        return {
            "size": tokens,
            "tflop": metrics["perf/actor_train_tflops"] * metrics["perf/actor_train_time"],
            "trainer seconds": metrics["perf/actor_train_time"],
            "peak": metrics["memory/gpu_peak_gib"],
            "estimate": estimate.peak / GIB,
        }


class MegatronWithTransformerEngine:
    """Runs Megatron as slime does.

    That means flat packing, full fp32 logits, no pass for the old policy, and entropy for the log.
    """

    def __init__(self, model: Path) -> None:
        from megatron.core import parallel_state, tensor_parallel
        from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
        from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer

        _form_group_of_one()
        parallel_state.initialize_model_parallel()
        tensor_parallel.model_parallel_cuda_manual_seed(0)
        network = _transformer_engine_network(model)
        parallel = DistributedDataParallelConfig(grad_reduce_in_fp32=True, use_distributed_optimizer=True)
        self.model = DistributedDataParallel(network.config, parallel, network)
        adam = OptimizerConfig(
            lr=1e-6, bf16=True, params_dtype=torch.bfloat16, use_distributed_optimizer=True
        )
        self.optimizer = get_megatron_optimizer(adam, [self.model])
        self.group = parallel_state.get_tensor_model_parallel_group()

    def __call__(self, samples: list[Sample], tokens: int) -> dict[str, float]:
        """Take one step, in micro-batches of `tokens`."""
        # cuDNN builds a plan for each new value, which is not what we want to time.
        longest = _round_up(max(len(sample.tokens) for sample in samples), 256)
        self.model.zero_grad_buffer()
        for batch in _first_fit(samples, tokens):
            self._accumulate(batch, longest=longest, samples_in_step=len(samples))
        self.model.finish_grad_sync()
        self.optimizer.step()
        return {}

    def _accumulate(self, batch: list[Sample], *, longest: int, samples_in_step: int) -> None:
        """Add the gradient of one micro-batch."""
        from megatron.core.ops.loss.fused_cross_entropy import fused_vocab_parallel_cross_entropy
        from megatron.core.packed_seq_params import PackedSeqParams

        lengths = [len(sample.tokens) for sample in batch]
        padding = _round_up(sum(lengths), 128) - sum(lengths)
        if padding:
            lengths.append(padding)
        ids = torch.tensor([token for sample in batch for token in sample.tokens] + [0] * padding).cuda()
        bounds = torch.tensor([0, *lengths]).cumsum(0).int().cuda()
        packed = PackedSeqParams(
            qkv_format="thd",
            cu_seqlens_q=bounds,
            cu_seqlens_kv=bounds,
            max_seqlen_q=longest,
            max_seqlen_kv=longest,
        )
        logits = self.model(ids[None], None, None, packed_seq_params=packed).squeeze(0).float()

        # One gather takes all responses. Slicing sample by sample would be slower.
        rows: list[int] = []
        weights: list[float] = []
        end = 0
        for sample in batch:
            end += len(sample.tokens)
            rows += range(end - sample.response_length - 1, end - 1)
            weights += [_token_weight(sample) / samples_in_step] * sample.response_length
        index = torch.tensor(rows).cuda()
        logits = logits.index_select(0, index)
        _entropy(logits.detach())
        targets = ids[index + 1]
        log_probs = -fused_vocab_parallel_cross_entropy(logits[:, None], targets[:, None], self.group)
        del logits
        _loss(log_probs[:, 0], torch.tensor(weights).cuda()).backward()


def _transformer_engine_network(model: Path) -> Any:
    """Build Megatron's GPT model in the shape of Qwen3 or its MoE, with random weights and its fusions."""
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_with_transformer_engine_spec

    from slimerl_megatron.model import transformer_config

    setup: ranks.Setup = ranks.set_up(model, f"{ONE_GPU} --transformer-impl transformer_engine", rollouts=1)
    assert setup.plan.trainer
    shape = setup.plan.model
    settings = transformer_config(shape, setup.config, setup.plan.trainer, torch.bfloat16)
    settings.perform_initialization = True
    settings.apply_rope_fusion = True
    settings.bias_dropout_fusion = True
    if shape.experts:  # as in slime's scripts for such models
        settings.moe_grouped_gemm = True
        settings.moe_permute_fusion = True
    layer = get_gpt_layer_with_transformer_engine_spec(
        num_experts=settings.num_moe_experts, moe_grouped_gemm=settings.moe_grouped_gemm, qk_layernorm=True
    )
    network = GPTModel(
        config=settings,
        transformer_layer_spec=layer,
        vocab_size=shape.vocab,
        max_sequence_length=shape.max_positions,
        share_embeddings_and_output_weights=shape.tied,
        position_embedding_type="rope",
        rotary_base=int(shape.rope_theta),
    )
    network.cuda().bfloat16()
    for module in network.modules():  # the config's switch would also ask for Apex
        if hasattr(module, "fuse_wgrad_accumulation"):
            module.fuse_wgrad_accumulation = True
    return network


def _form_group_of_one() -> None:
    torch.distributed.init_process_group("nccl", store=torch.distributed.HashStore(), rank=0, world_size=1)


def _round_up(number: int, multiple: int) -> int:
    return math.ceil(number / multiple) * multiple


def _first_fit(samples: list[Sample], tokens: int) -> Iterator[list[Sample]]:
    """Fill micro-batches of at most `tokens`, with the longest samples first."""
    waiting = sorted(samples, key=lambda sample: -len(sample.tokens))
    while waiting:
        batch = []
        left_over = []
        room = tokens
        for sample in waiting:
            if len(sample.tokens) <= room:
                batch.append(sample)
                room -= len(sample.tokens)
            else:
                left_over.append(sample)
        yield batch
        waiting = left_over


def _token_weight(sample: Sample) -> float:
    """Spread an advantage of 1 or -1 over the response. A workload's rewards are 1 or 0."""
    advantage = 1 if sample.reward else -1
    return advantage / sample.response_length


def _loss(log_probs: Tensor, weights: Tensor) -> Tensor:
    ratio = (log_probs - log_probs.detach()).exp()
    return -(ratio * weights).sum()


@torch.compile(dynamic=True)
def _entropy(logits: Tensor) -> Tensor:
    return logits.logsumexp(-1) - (logits.softmax(-1) * logits).sum(-1)
