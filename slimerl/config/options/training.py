"""The options of the trainer: its model, layout, batches, optimizer, algorithm and checkpoints."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import model_validator

from slimerl.config.options.base import Count, Fraction, Options, PathText, Positive, PositiveFloat, Weight
from slimerl.config.options.readers import Reader

# How far the ratio may fall below 1 and rise above it. docs/algorithms.md has the sources.
PPO_CLIP = (0.2, 0.2)
OTHER_CLIPS = {"gspo": (3e-4, 4e-4), "cispo": (1.0, 4.0)}
DPPO_THRESHOLDS = {"tv": 0.15, "kl": 0.05}


class ModelOptions(Options):
    """Model"""

    hf_checkpoint: PathText
    """Hugging Face folder or hub name: the architecture, the tokenizer and the first weights."""
    ref_load: Annotated[PathText | None, Reader.TRAINER] = None
    """Reference weights, in Hugging Face or Megatron torch_dist format. A fresh run also starts from them."""
    ref_update_interval: Annotated[Positive | None, Reader.TRAINER] = None
    """Copy the policy into the reference after every this many rollouts."""
    train_vision_tower: Annotated[bool, Reader.TRAINER] = False
    """Train the image encoder too. It is frozen otherwise."""
    enable_mtp_training: Annotated[bool, Reader.TRAINER] = False
    """Also train the checkpoint's multi-token prediction layer, and send it to the engines that draft with
    it. The policy's update stays the same."""
    mtp_loss_scaling_factor: Annotated[PositiveFloat, Reader.TRAINER] = 0.2
    """Multiplies the multi-token prediction layer's cross-entropy."""
    transformer_impl: Annotated[Literal["local", "transformer_engine"], Reader.TRAINER] = "local"
    """Whose linear layers to use. transformer_engine needs slimerl[te] and a GPU."""
    attention_backend: Annotated[Literal["fused", "flex"] | None, Reader.TRAINER | Reader.GPU] = None
    """fused, the default, runs cuDNN attention on the micro-batches that suit it on Hopper, and flex
    attention on the rest."""
    fp8_format: Annotated[Literal["e4m3", "hybrid"] | None, Reader.TRAINER] = None
    """Run the layers' matrix products in FP8. hybrid keeps gradients in E5M2."""
    fp8_recipe: Annotated[Literal["tensorwise", "blockwise"], Reader.TRAINER] = "tensorwise"
    """Which values share an FP8 scale. blockwise needs --transformer-impl transformer_engine."""
    hidden_dropout: Annotated[Fraction, Reader.TRAINER] = 0.0
    """Dropout on the embeddings and residual branches. Turns prefix sharing off."""
    seed: Count = 1234
    """Seed of the trainer and the engines."""
    deterministic: bool = False
    """Make a run repeat bit for bit on the same machines, resumed or not. It costs speed."""


class LoraOptions(Options):
    """LoRA"""

    read_by: ClassVar[Reader] = Reader.TRAINER

    lora_rank: Positive | None = None
    """Freeze the model, and train adapters of this rank."""
    lora_alpha: PositiveFloat | None = None
    """An adapter is scaled by this over the rank. Default: the rank."""
    lora_target_modules: tuple[str, ...] = ()
    """Projections to adapt, such as q_proj v_proj. Default: all projections, but none of the MLPs' in a model
    with experts."""


class ParallelOptions(Options):
    """Parallel layout"""

    read_by: ClassVar[Reader] = Reader.TRAINER

    tensor_model_parallel_size: Positive = 1
    """Ranks that split each matrix (TP)."""
    sequence_parallel: bool = False
    """Split the tokens over the TP ranks between matrix products."""
    pipeline_model_parallel_size: Positive = 1
    """Pipeline stages (PP)."""
    decoder_first_pipeline_num_layers: Positive | None = None
    """Layers in the first stage. Default: it and the last stage take up what does not divide."""
    decoder_last_pipeline_num_layers: Positive | None = None
    """Layers in the last stage. Default: it and the first stage take up what does not divide."""
    context_parallel_size: Positive = 1
    """Ranks that split each micro-batch's tokens (CP)."""
    expert_model_parallel_size: Positive = 1
    """Ranks that split the experts (EP)."""
    expert_tensor_parallel_size: Positive = 1
    """Ranks that split each expert's matrices."""
    moe_token_dispatcher_type: Literal["flex", "alltoall"] | None = None
    """How tokens reach their experts' ranks. flex is DeepEP, the default where it is installed and suits the
    layout."""
    recompute_granularity: Literal["full", "selective"] | None = None
    """full recomputes whole layers in the backward pass. Attention scores are never stored in any case."""
    recompute_method: Literal["uniform", "block"] = "uniform"
    """uniform recomputes all layers, in chunks. block recomputes only the first layers of each stage."""
    recompute_num_layers: Positive = 1
    """Layers in a chunk (uniform), or layers recomputed in a stage (block)."""


class BatchOptions(Options):
    """Batches"""

    num_rollout: Count | None = None
    """Rollouts to train on. 0 only evaluates."""
    num_epoch: Positive | None = None
    """Run until every row of every set was drawn this often, if --num-rollout is not given."""
    rollout_batch_size: Positive | None = None
    """Prompts in a rollout. Required, except in a replay or an evaluation."""
    n_samples_per_prompt: Positive = 1
    """Samples in a group. An estimator that compares them, as grpo does, needs at least 2."""
    global_batch_size: Annotated[Positive | None, Reader.TRAINER] = None
    """Samples in an optimizer step. Default: the whole rollout."""
    num_steps_per_rollout: Annotated[Positive | None, Reader.TRAINER] = None
    """Optimizer steps in a rollout; another way to give --global-batch-size."""
    max_tokens_per_gpu: Annotated[Positive | None, Reader.TRAINER] = None
    """Unique tokens in a micro-batch, per CP rank. Default: by the memory estimate; 2048 on a CPU."""
    micro_batch_size: Annotated[Positive | None, Reader.TRAINER] = None
    """Also limit a micro-batch to this many samples."""
    use_dynamic_batch_size: Annotated[bool, Reader.TRAINER] = False
    """Fill micro-batches by tokens alone, even if --micro-batch-size is given."""
    disable_prefix_sharing: Annotated[bool, Reader.TRAINER] = False
    """Pack samples one after another, computing shared prefixes again."""
    keep_zero_advantage_samples: Annotated[bool, Reader.TRAINER] = False
    """Also run the samples that cannot add to the gradient."""
    disable_head_start: Annotated[bool, Reader.TRAINER] = False
    """train.py: train only once a rollout is whole, even if the trainer has GPUs of its own."""
    log_probs_chunk_size: Annotated[Positive, Reader.TRAINER] = 2048
    """Tokens whose logits exist at one time."""


class OptimizerOptions(Options):
    """Optimizer (AdamW)"""

    read_by: ClassVar[Reader] = Reader.TRAINER

    lr: Weight = 1e-6
    """Peak learning rate."""
    critic_lr: Weight | None = None
    """Peak learning rate of PPO's critic. Default: --lr."""
    min_lr: Weight = 0.0
    """Learning rate at the end of the decay."""
    lr_decay_style: Literal["constant", "linear", "cosine", "inverse-square-root", "WSD"] = "constant"
    """Shape of the decay. --min-lr or --lr-decay-iters without it means linear."""
    lr_decay_iters: Positive | None = None
    """Optimizer steps until --min-lr. Default: all steps of the run."""
    lr_warmup_iters: Count = 0
    """Optimizer steps of linear warm-up."""
    lr_warmup_fraction: Fraction | None = None
    """Warm-up as a share of --lr-decay-iters."""
    lr_warmup_init: Weight = 0.0
    """Learning rate of the first warm-up step."""
    lr_wsd_decay_iters: Positive | None = None
    """Steps in the last phase of the WSD schedule."""
    lr_wsd_decay_style: Literal["exponential", "linear", "cosine", "minus_sqrt"] = "exponential"
    """Shape of the last phase of the WSD schedule."""
    weight_decay: Weight = 0.01
    """Decoupled weight decay. Norms and biases are not decayed."""
    adam_beta1: Fraction = 0.9
    """Decay of the first moment."""
    adam_beta2: Fraction = 0.999
    """Decay of the second moment."""
    adam_eps: PositiveFloat = 1e-8
    """Added to the denominator."""
    clip_grad: Weight = 1.0
    """Largest gradient norm; 0 does not clip."""
    optimizer_cpu_offload: Annotated[bool, Reader.TRAINER | Reader.GPU] = False
    """Keep the fp32 weights and Adam's moments in host memory, and step there."""
    overlap_cpu_optimizer_d2h_h2d: Annotated[bool, Reader.TRAINER | Reader.GPU] = False
    """Overlap the optimizer step of --optimizer-cpu-offload with its copies to and from the GPU."""

    @model_validator(mode="before")
    @classmethod
    def _decay_if_asked(cls, values: dict[str, Any]) -> dict[str, Any]:
        """Choose a linear decay if --min-lr or --lr-decay-iters is given without --lr-decay-style."""
        if values.keys() & {"min_lr", "lr_decay_iters"}:
            return {"lr_decay_style": "linear"} | values
        return values

    @property
    def lr_is_constant(self) -> bool:
        return self.lr_decay_style == "constant" and not self.lr_warmup_fraction


class AlgorithmOptions(Options):
    """Algorithm"""

    read_by: ClassVar[Reader] = Reader.TRAINER

    advantage_estimator: str = "grpo"
    """grpo, rloo, reinforce_plus_plus, reinforce_plus_plus_baseline, ppo (which adds a critic), or your own
    as file.py:name. gspo and cispo are grpo with that --policy-loss."""
    policy_loss: str | None = None
    """ppo (the clipped loss, and the default), gspo, cispo, sapo, dppo, or your own as file.py:name."""
    loss_type: Literal["policy_loss", "sft_loss", "custom_loss"] = "policy_loss"
    """The objective."""
    disable_compute_advantages_and_returns: bool = False
    """Compute no advantages, for a custom loss. sft_loss implies it."""
    calculate_per_token_loss: bool = False
    """Average over all loss tokens of a step, not first within each sample."""
    loss_normalizer_length: Positive | None = None
    """Divide each sample's summed loss by this constant, not by its length (Dr. GRPO)."""
    disable_grpo_std_normalization: bool = False
    """Subtract the group's mean without dividing by its standard deviation (Dr. GRPO)."""
    disable_rewards_normalization: bool = False
    """Use rewards as they are, with no group baseline."""
    normalize_advantages: bool = False
    """Whiten advantages over the rollout's loss tokens. The REINFORCE++ estimators always do."""
    overlong_buffer_len: Positive | None = None
    """Penalise a response that comes within this many tokens of --rollout-max-response-len (DAPO)."""
    overlong_penalty: Weight = 1.0
    """The penalty of --overlong-buffer-len for a response that reaches --rollout-max-response-len."""
    eps_clip: Weight | None = None
    """The ratio's lower bound is 1 minus this. Default: 0.2; 0.0003 for gspo, and 1 for cispo."""
    eps_clip_high: Weight | None = None
    """The ratio's upper bound is 1 plus this. Default: a given --eps-clip, or else 0.2; 0.0004 for gspo,
    and 4 for cispo."""
    eps_clip_c: PositiveFloat | None = None
    """Dual clip: the largest ratio that counts under a negative advantage."""
    sapo_tau_pos: PositiveFloat = 1.0
    """sapo: how fast a token's gradient fades as its ratio leaves 1, under a positive advantage."""
    sapo_tau_neg: PositiveFloat = 1.05
    """sapo: as --sapo-tau-pos, but under a negative advantage."""
    dppo_divergence: Literal["tv", "kl"] = "tv"
    """dppo: how a token's change is measured, by total variation or by KL."""
    dppo_threshold: PositiveFloat | None = None
    """dppo: the divergence above which a token is masked. Default: 0.15 for tv, and 0.05 for kl."""
    kl_coef: Weight = 0.0
    """Weight of the KL to the reference in the reward."""
    use_kl_loss: bool = False
    """Add the KL to the reference to the loss."""
    kl_loss_coef: Weight = 0.0
    """Weight of the KL that --use-kl-loss adds."""
    kl_loss_type: Literal["k1", "k2", "k3", "low_var_kl"] | None = None
    """The KL estimator. Default: k2 in the loss, and k1 in the reward."""
    entropy_coef: float = 0.0
    """Weight of the entropy bonus."""
    gamma: Weight = 1.0
    """Discount of PPO and REINFORCE++."""
    lambd: Weight = 1.0
    """GAE's lambda."""
    value_clip: Weight = 0.2
    """How far a value may move from the one that the advantages used."""
    num_critic_only_steps: Count = 0
    """Rollouts at the start that train only the critic."""
    use_tis: bool | None = None
    """Weight each token by the trainer's probability over the engine's, truncated. Default: on for every
    sample that has the engine's log-probs. --use-tis refuses a sample without them, and --no-use-tis turns
    the weights off."""
    tis_clip: PositiveFloat = 2.0
    """Upper bound of the importance weight of --use-tis."""
    tis_clip_low: Weight = 0.0
    """Lower bound of the importance weight of --use-tis."""
    use_rollout_logprobs: bool = False
    """Take the engine's log-probs as the old policy."""
    use_routing_replay: bool = False
    """MoE: in later steps of a rollout, keep the experts that the old policy chose."""
    use_rollout_routing_replay: Annotated[bool, Reader.ANY_RUN] = False
    """MoE: keep the experts that the engine chose."""
    use_opd: Annotated[bool, Reader.ANY_RUN] = False
    """On-policy distillation: subtract the reverse KL to a teacher from each token's advantage."""
    opd_type: Annotated[Literal["sglang", "megatron"] | None, Reader.ANY_RUN] = None
    """Where the teacher runs: a server at --rm-url, or in the trainer. Default: by the flag that is given."""
    opd_teacher_load: PathText | None = None
    """The teacher's weights, for --opd-type megatron."""
    opd_kl_coef: Weight = 1.0
    """Weight of the KL to the teacher."""
    pure_distillation: Annotated[bool, Reader.ANY_RUN] = False
    """Give every training sample a reward of 0, so that only the teacher counts. Evaluations still score."""

    @property
    def kl_in_loss(self) -> float:
        """Return the weight of the KL in the loss, which is 0 if there is none."""
        return self.kl_loss_coef if self.use_kl_loss else 0.0

    @property
    def kl_estimator(self) -> str:
        """Return the KL estimator. The default's mean gradient equals the gradient of the true KL."""
        if self.kl_loss_type:
            return self.kl_loss_type
        return "k1" if self.kl_coef else "k2"

    @property
    def clip_range(self) -> tuple[float, float]:
        """Return how far the ratio may fall below 1, and how far it may rise above it."""
        low, high = OTHER_CLIPS.get(self.policy_loss or self.advantage_estimator, PPO_CLIP)
        if self.eps_clip is not None:
            low = self.eps_clip
            high = self.eps_clip
        if self.eps_clip_high is not None:
            high = self.eps_clip_high
        return low, high

    @property
    def dppo_limit(self) -> float:
        """Return the threshold of DPPO that applies."""
        return self.dppo_threshold or DPPO_THRESHOLDS[self.dppo_divergence]

    @property
    def applies_tis(self) -> bool:
        """Return whether the policy loss gets importance weights."""
        if self.use_rollout_logprobs:  # the ratio itself then corrects for the engine
            return False
        return self.loss_type == "policy_loss" and self.use_tis is not False

    @property
    def uses_advantages(self) -> bool:
        return self.loss_type != "sft_loss" and not self.disable_compute_advantages_and_returns


class CheckpointOptions(Options):
    """Checkpoints"""

    read_by: ClassVar[Reader] = Reader.TRAINER

    save: PathText | None = None
    """Folder for checkpoints that a run can resume from."""
    load: PathText | None = None
    """Folder to resume from. A Hugging Face or slime folder gives its weights only."""
    ckpt_step: Count | None = None
    """Resume from the checkpoint of this rollout in --load, and not from the latest."""
    finetune: bool = False
    """Take only the weights of --load, and start a fresh run from them."""
    no_load_optim: bool = False
    """Resume from --load, but start the optimizer's state afresh."""
    start_rollout_id: Count | None = None
    """Refuse to start unless the run's first rollout is this one. It is --load that decides which it is."""
    save_interval: Positive | None = None
    """Rollouts between saves and exports. Both also happen after the last rollout."""
    async_save: bool = False
    """Copy checkpoints and exports to host memory, and write them while training goes on."""
    keep_last_checkpoints: Positive | None = None
    """Delete older checkpoints once a new one is complete. Default: keep all."""
    save_retain_interval: Positive | None = None
    """Keep for good the checkpoint after every this many rollouts. Of the others, keep only the last, or
    --keep-last-checkpoints."""
    keep_best: str | None = None
    """An evaluation's metric, such as eval/NAME or eval/NAME/loss. The checkpoint with the best value is
    saved, never deleted, and exported to best/ in --save."""
    keep_best_mode: Literal["min", "max"] | None = None
    """Which end of --keep-best is best. Default: min for a loss, a length or failures, and otherwise max."""
    no_save_optim: bool = False
    """Leave the optimizer's state out, so that a resume starts it afresh."""
    save_hf: PathText | None = None
    """Folder for a Hugging Face export. May contain {rollout_id}."""

    @property
    def latest_kept(self) -> int | None:
        """How many of the latest checkpoints are kept, or None if all are."""
        if self.save_retain_interval:
            return self.keep_last_checkpoints or 1
        return self.keep_last_checkpoints

    @property
    def exports(self) -> bool:
        """Whether the run writes a model in Hugging Face format."""
        return bool(self.save_hf or self.keep_best)
