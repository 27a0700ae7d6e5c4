"""Gives editors and type checkers the options of `slimerl.train`.

scripts/generate_docs.py writes this file from slimerl/config/options/. Do not edit it.
"""

# fmt: off

from collections.abc import Sequence
from os import PathLike
from typing import Any, Literal, TypedDict


class TrainOptions(TypedDict, total=False):
    """The options that `slimerl.train` takes as keywords, besides those that may be Python objects."""

    config: str | PathLike[str] | None
    """YAML file of options, as in rollout_batch_size: 32. Keywords and flags win over it."""
    hf_checkpoint: str | PathLike[str]
    """Hugging Face folder or hub name: the architecture, the tokenizer and the first weights. Required."""
    ref_load: str | PathLike[str] | None
    """Reference weights, in Hugging Face or Megatron torch_dist format. A fresh run also starts from them."""
    ref_update_interval: int | None
    """Copy the policy into the reference after every this many rollouts."""
    train_vision_tower: bool
    """Train the image encoder too. It is frozen otherwise."""
    enable_mtp_training: bool
    """Also train the checkpoint's multi-token prediction layer, and send it to the engines that draft with
    it. The policy's update stays the same."""
    mtp_loss_scaling_factor: float
    """Multiplies the multi-token prediction layer's cross-entropy. Default: 0.2."""
    transformer_impl: Literal["local", "transformer_engine"]
    """Whose linear layers to use. transformer_engine needs slimerl[te] and a GPU. Default: local."""
    attention_backend: Literal["fused", "flex"] | None
    """fused, the default, runs cuDNN attention on the micro-batches that suit it on Hopper, and flex
    attention on the rest."""
    fp8_format: Literal["e4m3", "hybrid"] | None
    """Run the layers' matrix products in FP8. hybrid keeps gradients in E5M2."""
    fp8_recipe: Literal["tensorwise", "blockwise"]
    """Which values share an FP8 scale. blockwise needs --transformer-impl transformer_engine. Default:
    tensorwise."""
    hidden_dropout: float
    """Dropout on the embeddings and residual branches. Turns prefix sharing off. Default: 0.0."""
    seed: int
    """Seed of the trainer and the engines. Default: 1234."""
    deterministic: bool
    """Make a run repeat bit for bit on the same machines, resumed or not. It costs speed."""
    lora_rank: int | None
    """Freeze the model, and train adapters of this rank."""
    lora_alpha: float | None
    """An adapter is scaled by this over the rank. Default: the rank."""
    lora_target_modules: str | Sequence[str]
    """Projections to adapt, such as q_proj v_proj. Default: all projections, but none of the MLPs' in a model
    with experts."""
    data_config: str | PathLike[str] | None
    """YAML file of prompt sets that are mixed by weight, each with its own reward and sampling."""
    task_set: str | None
    """verifiers:ID or harbor:FOLDER, whose tasks are the prompts and bring their reward. @[a:b] slices."""
    task_set_python: str | PathLike[str] | None
    """The Python, or the virtual environment, in which verifiers or Harbor is installed. Default:
    .venv-verifiers or .venv-harbor."""
    task_set_options: dict[str, Any]
    """Options for verifiers or Harbor, as JSON: the harness or agent, the runtime, and which tasks to
    take."""
    input_key: str
    """Column of the prompt: a string or a list of messages. Dots reach into nested columns. Default:
    input."""
    label_key: str | None
    """Column of the label. Several columns joined by commas, as in test,entry_point, give an object."""
    metadata_key: str
    """Column of the metadata, if there is one. Default: metadata."""
    tool_key: str
    """Column of the tool schemas, if there is one. Default: tools."""
    multimodal_keys: dict[str, Any]
    """{"image": "COLUMN"}: the column of a row's images, one for each <image>. {} uses the text alone."""
    apply_chat_template: bool
    """Render a string prompt as a user turn. Lists of messages are always rendered."""
    apply_chat_template_kwargs: dict[str, Any]
    """More arguments for the chat template, as JSON."""
    chat_template: str | PathLike[str] | None
    """Jinja file that replaces the tokenizer's chat template, in exports too."""
    rollout_shuffle: bool
    """Shuffle the prompts anew in each epoch."""
    rollout_seed: int
    """Seed of --rollout-shuffle. Default: 42."""
    rollout_max_prompt_len: int | None
    """Most tokens in a prompt. Longer prompts are dropped and counted. Default: the length that leaves room
    for one response token."""
    on_changed_prompts: Literal["refuse", "restart", "continue"]
    """What a resume does if the prompts or their order have changed. restart begins at the first prompt, and
    continue begins at the saved position. Default: refuse."""
    disable_rollout_global_dataset: bool
    """Read no prompt file: a plug-in owns the data."""
    num_rollout: int | None
    """Rollouts to train on. 0 only evaluates."""
    num_epoch: int | None
    """Run until every row of every set was drawn this often, if --num-rollout is not given."""
    rollout_batch_size: int | None
    """Prompts in a rollout. Required, except in a replay or an evaluation."""
    n_samples_per_prompt: int
    """Samples in a group. An estimator that compares them, as grpo does, needs at least 2. Default: 1."""
    global_batch_size: int | None
    """Samples in an optimizer step. Default: the whole rollout."""
    num_steps_per_rollout: int | None
    """Optimizer steps in a rollout; another way to give --global-batch-size."""
    max_tokens_per_gpu: int | None
    """Unique tokens in a micro-batch, per CP rank. Default: by the memory estimate; 2048 on a CPU."""
    micro_batch_size: int | None
    """Also limit a micro-batch to this many samples."""
    use_dynamic_batch_size: bool
    """Fill micro-batches by tokens alone, even if --micro-batch-size is given."""
    disable_prefix_sharing: bool
    """Pack samples one after another, computing shared prefixes again."""
    keep_zero_advantage_samples: bool
    """Also run the samples that cannot add to the gradient."""
    disable_head_start: bool
    """train.py: train only once a rollout is whole, even if the trainer has GPUs of its own."""
    log_probs_chunk_size: int
    """Tokens whose logits exist at one time. Default: 2048."""
    rollout_temperature: float
    """Temperature. The trainer divides its logits by it too. Default: 1.0."""
    rollout_top_p: float
    """Nucleus sampling. Default: 1.0."""
    rollout_top_k: int
    """Sample among this many tokens; -1 is all. Default: -1."""
    rollout_top_p_max_tokens: int
    """The top-k that applies when only top-p is set. SGLang reports the tokens that it kept only under a
    top-k. Default: 1024."""
    disable_sampling_replay: bool
    """Train on log-probs over the whole vocabulary, even if top-p or top-k narrowed the sampling."""
    rollout_max_response_len: int | None
    """Most tokens in a response. Default: what the context has room for."""
    rollout_max_context_len: int | None
    """Most tokens in a prompt and its response. Default: the model's limit."""
    rollout_stop: str | Sequence[str]
    """Strings that end a response."""
    rollout_stop_token_ids: int | Sequence[int]
    """Tokens that end a response, besides the model's own."""
    rollout_skip_special_tokens: bool
    """Leave special tokens out of the response's text."""
    over_sampling_batch_size: int | None
    """Groups started at a time. Groups still running when the batch is full are aborted and return to the
    buffer."""
    partial_rollout: bool
    """Keep the engines full until a batch has finished, and continue the unfinished groups later."""
    mask_offpolicy_in_partial_rollout: bool
    """Put no loss on the tokens of earlier rollouts."""
    max_filtered_groups: int | None
    """Stop when the dynamic filter rejects this many groups in one rollout. Default: 50 batches."""
    rm_type: str | None
    """math, deepscaler, dapo, last_number, f1, gpqa, code, random, remote_rm, judge; boxed_X scores a box."""
    custom_rm_path: str | None
    """A reward with slime's signature: (args, sample) -> number or dict."""
    group_rm: bool
    """Give --reward or --custom-rm-path a whole group, and take a list back."""
    rm_url: str | None
    """Address of the reward server, or of a distillation teacher's /generate."""
    judge_url: str | None
    """OpenAI-compatible address for --rm-type judge, ending in /v1. Its key is SLIMERL_JUDGE_KEY."""
    judge_model: str | None
    """The model to ask for at --judge-url."""
    judge_template: str | PathLike[str] | None
    """Jinja file of the judge's prompt. Default: one that asks whether the response is right."""
    reward_key: str | None
    """Which value of a dict reward to train on."""
    reward_timeout: float
    """Seconds for one reward. If a plain `def` or a maths reward times out, that counts as the model's
    failure. If any other reward times out, its sample is left out. Default: 60.0."""
    failure_reward: float | None
    """Reward of a sample whose failure the model caused, or drop. Default: the lower of 0 and the lowest
    reward in the sample's group."""
    max_failed_share: float
    """Stop if a reward, an environment or an agent fails on more than this share of samples. A limit that the
    model runs into is not counted. Default: 0.5."""
    reward_workers: int | None
    """Processes for CPU-bound rewards on each node. Default: half the node's cores, and at most 16 on the
    driver's node."""
    code_test_timeout: float
    """Seconds for each test of --rm-type code. Waits for a free core do not count. Default: 6.0."""
    code_memory_mib: int
    """Memory for a program under --rm-type code. Default: 1024."""
    sandbox: Literal["bubblewrap", "none"]
    """What confines the programs that the model writes. With none, they can reach all that the job can.
    Default: bubblewrap."""
    agent_function_path: str | None
    """Runs one episode, in a process of its own: async (task) -> reward."""
    agent_command: str | None
    """Shell command for one episode. It reads the task from stdin, and prints the reward last."""
    episode_timeout: float
    """Seconds after which an agent is killed, with all that it started. Waits for a reply do not count.
    Default: 3600.0."""
    max_episode_calls: int
    """Most calls to the model in one episode. Further calls are refused. Default: 256."""
    max_concurrent_episodes: int
    """Agents that run at once. Default: 1024."""
    agent_model_names: str | Sequence[str]
    """More names that mean the policy, besides `task.model` and the model of an episode's first call."""
    agent_host: str | None
    """Where agents reach the model. Default: loopback, and for other nodes the driver's Ray address."""
    agent_port: int
    """Port at --agent-host. Default: a free one. Default: 0."""
    loss_type: Literal["policy_loss", "sft_loss", "custom_loss"]
    """The objective. Default: policy_loss."""
    disable_compute_advantages_and_returns: bool
    """Compute no advantages, for a custom loss. sft_loss implies it."""
    calculate_per_token_loss: bool
    """Average over all loss tokens of a step, not first within each sample."""
    loss_normalizer_length: int | None
    """Divide each sample's summed loss by this constant, not by its length (Dr. GRPO)."""
    disable_grpo_std_normalization: bool
    """Subtract the group's mean without dividing by its standard deviation (Dr. GRPO)."""
    disable_rewards_normalization: bool
    """Use rewards as they are, with no group baseline."""
    normalize_advantages: bool
    """Whiten advantages over the rollout's loss tokens. The REINFORCE++ estimators always do."""
    overlong_buffer_len: int | None
    """Penalise a response that comes within this many tokens of --rollout-max-response-len (DAPO)."""
    overlong_penalty: float
    """The penalty of --overlong-buffer-len for a response that reaches --rollout-max-response-len. Default:
    1.0."""
    eps_clip: float | None
    """The ratio's lower bound is 1 minus this. Default: 0.2; 0.0003 for gspo, and 1 for cispo."""
    eps_clip_high: float | None
    """The ratio's upper bound is 1 plus this. Default: a given --eps-clip, or else 0.2; 0.0004 for gspo, and
    4 for cispo."""
    eps_clip_c: float | None
    """Dual clip: the largest ratio that counts under a negative advantage."""
    sapo_tau_pos: float
    """sapo: how fast a token's gradient fades as its ratio leaves 1, under a positive advantage. Default:
    1.0."""
    sapo_tau_neg: float
    """sapo: as --sapo-tau-pos, but under a negative advantage. Default: 1.05."""
    dppo_divergence: Literal["tv", "kl"]
    """dppo: how a token's change is measured, by total variation or by KL. Default: tv."""
    dppo_threshold: float | None
    """dppo: the divergence above which a token is masked. Default: 0.15 for tv, and 0.05 for kl."""
    kl_coef: float
    """Weight of the KL to the reference in the reward. Default: 0.0."""
    use_kl_loss: bool
    """Add the KL to the reference to the loss."""
    kl_loss_coef: float
    """Weight of the KL that --use-kl-loss adds. Default: 0.0."""
    kl_loss_type: Literal["k1", "k2", "k3", "low_var_kl"] | None
    """The KL estimator. Default: k2 in the loss, and k1 in the reward."""
    entropy_coef: float
    """Weight of the entropy bonus. Default: 0.0."""
    gamma: float
    """Discount of PPO and REINFORCE++. Default: 1.0."""
    lambd: float
    """GAE's lambda. Default: 1.0."""
    value_clip: float
    """How far a value may move from the one that the advantages used. Default: 0.2."""
    num_critic_only_steps: int
    """Rollouts at the start that train only the critic. Default: 0."""
    use_tis: bool | None
    """Weight each token by the trainer's probability over the engine's, truncated. Default: on for every
    sample that has the engine's log-probs. --use-tis refuses a sample without them, and --no-use-tis turns
    the weights off."""
    tis_clip: float
    """Upper bound of the importance weight of --use-tis. Default: 2.0."""
    tis_clip_low: float
    """Lower bound of the importance weight of --use-tis. Default: 0.0."""
    use_rollout_logprobs: bool
    """Take the engine's log-probs as the old policy."""
    use_routing_replay: bool
    """MoE: in later steps of a rollout, keep the experts that the old policy chose."""
    use_rollout_routing_replay: bool
    """MoE: keep the experts that the engine chose."""
    use_opd: bool
    """On-policy distillation: subtract the reverse KL to a teacher from each token's advantage."""
    opd_type: Literal["sglang", "megatron"] | None
    """Where the teacher runs: a server at --rm-url, or in the trainer. Default: by the flag that is given."""
    opd_teacher_load: str | PathLike[str] | None
    """The teacher's weights, for --opd-type megatron."""
    opd_kl_coef: float
    """Weight of the KL to the teacher. Default: 1.0."""
    pure_distillation: bool
    """Give every training sample a reward of 0, so that only the teacher counts. Evaluations still score."""
    lr: float
    """Peak learning rate. Default: 1e-06."""
    critic_lr: float | None
    """Peak learning rate of PPO's critic. Default: --lr."""
    min_lr: float
    """Learning rate at the end of the decay. Default: 0.0."""
    lr_decay_style: Literal["constant", "linear", "cosine", "inverse-square-root", "WSD"]
    """Shape of the decay. --min-lr or --lr-decay-iters without it means linear. Default: constant."""
    lr_decay_iters: int | None
    """Optimizer steps until --min-lr. Default: all steps of the run."""
    lr_warmup_iters: int
    """Optimizer steps of linear warm-up. Default: 0."""
    lr_warmup_fraction: float | None
    """Warm-up as a share of --lr-decay-iters."""
    lr_warmup_init: float
    """Learning rate of the first warm-up step. Default: 0.0."""
    lr_wsd_decay_iters: int | None
    """Steps in the last phase of the WSD schedule."""
    lr_wsd_decay_style: Literal["exponential", "linear", "cosine", "minus_sqrt"]
    """Shape of the last phase of the WSD schedule. Default: exponential."""
    weight_decay: float
    """Decoupled weight decay. Norms and biases are not decayed. Default: 0.01."""
    adam_beta1: float
    """Decay of the first moment. Default: 0.9."""
    adam_beta2: float
    """Decay of the second moment. Default: 0.999."""
    adam_eps: float
    """Added to the denominator. Default: 1e-08."""
    clip_grad: float
    """Largest gradient norm; 0 does not clip. Default: 1.0."""
    optimizer_cpu_offload: bool
    """Keep the fp32 weights and Adam's moments in host memory, and step there."""
    overlap_cpu_optimizer_d2h_h2d: bool
    """Overlap the optimizer step of --optimizer-cpu-offload with its copies to and from the GPU."""
    eval_task_set: str | None
    """A task set to evaluate on, written as for --task-set."""
    eval_config: str | PathLike[str] | None
    """YAML file of evaluation sets, each with its own options."""
    eval_interval: int | None
    """Rollouts between evaluations. There is also one before the first rollout and after the last."""
    skip_eval_before_train: bool
    """Skip the evaluation before the first rollout."""
    n_samples_per_eval_prompt: int
    """Samples of each prompt. Above 1, pass@k is logged. Default: 1."""
    eval_temperature: float | None
    """0 is greedy. Default: as in training."""
    eval_top_p: float | None
    """Default: as in training."""
    eval_top_k: int | None
    """Default: as in training."""
    eval_max_response_len: int | None
    """Default: as in training."""
    eval_max_context_len: int | None
    """Default: as in training."""
    eval_max_prompt_len: int | None
    """Most tokens in an evaluation prompt. Longer prompts are dropped and counted."""
    eval_input_key: str | None
    """Default: as in training."""
    eval_label_key: str | None
    """Default: as in training."""
    eval_tool_key: str | None
    """Default: as in training."""
    eval_reward_key: str | None
    """Default: as in training."""
    save: str | PathLike[str] | None
    """Folder for checkpoints that a run can resume from."""
    load: str | PathLike[str] | None
    """Folder to resume from. A Hugging Face or slime folder gives its weights only."""
    ckpt_step: int | None
    """Resume from the checkpoint of this rollout in --load, and not from the latest."""
    finetune: bool
    """Take only the weights of --load, and start a fresh run from them."""
    no_load_optim: bool
    """Resume from --load, but start the optimizer's state afresh."""
    start_rollout_id: int | None
    """Refuse to start unless the run's first rollout is this one. It is --load that decides which it is."""
    save_interval: int | None
    """Rollouts between saves and exports. Both also happen after the last rollout."""
    async_save: bool
    """Copy checkpoints and exports to host memory, and write them while training goes on."""
    keep_last_checkpoints: int | None
    """Delete older checkpoints once a new one is complete. Default: keep all."""
    save_retain_interval: int | None
    """Keep for good the checkpoint after every this many rollouts. Of the others, keep only the last, or
    --keep-last-checkpoints."""
    keep_best: str | None
    """An evaluation's metric, such as eval/NAME or eval/NAME/loss. The checkpoint with the best value is
    saved, never deleted, and exported to best/ in --save."""
    keep_best_mode: Literal["min", "max"] | None
    """Which end of --keep-best is best. Default: min for a loss, a length or failures, and otherwise max."""
    no_save_optim: bool
    """Leave the optimizer's state out, so that a resume starts it afresh."""
    save_hf: str | PathLike[str] | None
    """Folder for a Hugging Face export. May contain {rollout_id}."""
    device: Literal["cpu", "cuda"] | None
    """cpu trains in fp32 and cuda in bf16. Default: cuda if there is a GPU."""
    ray_address: str | None
    """Ray cluster to join. Default: RAY_ADDRESS, or else a private cluster."""
    worker_nodes: Literal["all", "cpu", "driver"]
    """The nodes that run episodes and CPU-bound rewards: all, those without a GPU, or only the driver's.
    Default: all."""
    actor_num_nodes: int
    """Nodes of the trainer. Default: 1."""
    actor_num_gpus_per_node: int | None
    """Trainer GPUs on each node. Default: the GPUs that the engines leave free."""
    rollout_num_gpus: int | None
    """GPUs of all engines. Default: the trainer's GPUs if colocated, or else the GPUs that it leaves free."""
    rollout_num_gpus_per_engine: int
    """An engine's TP size. Default: 1."""
    num_gpus_per_node: int | None
    """GPUs in a node; a larger engine spans nodes. Default: what the cluster has."""
    auto_layout: bool
    """Take the first layout that `slimerl plan` lists for these GPUs. Flags that are given stay."""
    colocate: bool
    """Trainer and engines take turns on the same GPUs."""
    offload_train: bool | None
    """Move the trainer to host memory during generation. Default: if colocated and too large to stay."""
    offload_rollout: bool | None
    """Free the engines' GPU memory during training. Default: if colocated; LoRA's frozen weights may stay."""
    offload: bool
    """Turn on both --offload-train and --offload-rollout."""
    disable_weights_backuper: bool
    """Keep no host copy of what is on the GPU. Saves host memory, but each offload allocates anew."""
    kernel_cache_dir: str | PathLike[str] | None
    """Folder that keeps compiled GPU kernels between runs. Default: each compiler's own, in ~ or /tmp."""
    train_env_vars: dict[str, str]
    """More environment variables for the trainer ranks, as JSON."""
    gpu: str | None
    """The card to plan for, such as h100 or 4090. Default: this machine's."""
    gpu_memory: float | None
    """GiB of one GPU to plan for. Default: what the card has."""
    host_memory: float | None
    """GiB of host memory in a node of those cards. Default: no limit."""
    network_gbps: float | None
    """Gbit/s between a node and the others, over all of its network cards. Default: what such nodes have."""
    mean_prompt_len: int | None
    """A prompt's mean tokens. Default: half of --rollout-max-prompt-len, or 512."""
    mean_response_len: int | None
    """A response's mean tokens, over all turns of an episode. Default: half of the longest response."""
    tensor_model_parallel_size: int
    """Ranks that split each matrix (TP). Default: 1."""
    sequence_parallel: bool
    """Split the tokens over the TP ranks between matrix products."""
    pipeline_model_parallel_size: int
    """Pipeline stages (PP). Default: 1."""
    decoder_first_pipeline_num_layers: int | None
    """Layers in the first stage. Default: it and the last stage take up what does not divide."""
    decoder_last_pipeline_num_layers: int | None
    """Layers in the last stage. Default: it and the first stage take up what does not divide."""
    context_parallel_size: int
    """Ranks that split each micro-batch's tokens (CP). Default: 1."""
    expert_model_parallel_size: int
    """Ranks that split the experts (EP). Default: 1."""
    expert_tensor_parallel_size: int
    """Ranks that split each expert's matrices. Default: 1."""
    moe_token_dispatcher_type: Literal["flex", "alltoall"] | None
    """How tokens reach their experts' ranks. flex is DeepEP, the default where it is installed and suits the
    layout."""
    recompute_granularity: Literal["full", "selective"] | None
    """full recomputes whole layers in the backward pass. Attention scores are never stored in any case."""
    recompute_method: Literal["uniform", "block"]
    """uniform recomputes all layers, in chunks. block recomputes only the first layers of each stage.
    Default: uniform."""
    recompute_num_layers: int
    """Layers in a chunk (uniform), or layers recomputed in a stage (block). Default: 1."""
    rollout_external_engine_addrs: str | Sequence[str]
    """host:port of running engines, used in place of our own. Their key is read from SLIMERL_ENGINE_KEY."""
    disable_decode_kernels: bool
    """Use SGLang's own kernels, which read a shared prefix for each request and are slower with LoRA."""
    speculate: Literal["auto", "always", "off"]
    """Exact speculative decoding, with drafts taken from text that the engine has already written. auto
    speculates on a GPU, with as many drafts as save time. Default: auto."""
    sglang_server_concurrency: int
    """Requests in flight on one engine. Default: 512."""
    sglang_config: str | PathLike[str] | None
    """YAML file of groups of engines, each with its own size and server options, or a frozen model."""
    sglang_router_ip: str
    """Where plug-ins reach /generate. Default: 127.0.0.1."""
    sglang_router_port: int
    """Port at --sglang-router-ip. Default: a free one. Default: 0."""
    sglang_router_request_timeout_secs: float
    """Seconds for one generation request, with its retries. Default: 14400.0."""
    update_weight_mode: Literal["full", "delta"]
    """delta sends only the weights that changed, to engines that are not colocated. Default: full."""
    update_weight_transport: Literal["nccl", "disk"]
    """nccl sends directly: by IPC to a colocated engine, else by broadcast (gloo on a CPU). Default: nccl."""
    update_weight_buffer_size: int
    """Bytes in a bucket. A larger tensor gets a bucket of its own, as does a larger unit such as a layer's q,
    k and v. Default: 536870912."""
    update_weight_disk_dir: str | PathLike[str] | None
    """Folder that the trainer and all engines see, for the disk transport. Default: in --run-dir."""
    update_weight_disk_keep_files: bool
    """Keep old versions of the weights in --update-weight-disk-dir."""
    check_weight_update_equal: bool
    """At the start, scramble the engines' weights and check that an update restores every one. The first
    delta is compared with a whole update too."""
    max_weight_staleness: int | None
    """train_async.py: most updates between sampling a token and training on it. Default: 1."""
    max_logprob_gap: float | None
    """Stop if an engine's mean log-prob gap is larger. Default: fp32 0.005, bf16 0.2, FP8 0.4."""
    max_restarts: int | None
    """Restarts from the last checkpoint after a trainer rank dies. Default: 2 with --save, else 0."""
    max_engine_restarts: int
    """Restarts of one engine within 100 weight updates. Default: 5."""
    placement_timeout: float
    """Seconds to wait for a shared cluster's resources. Default: 300.0."""
    engine_start_timeout: float
    """Seconds for an engine to start, or for any engine to come back. Default: 900.0."""
    rollout_health_check_interval: float
    """Seconds between probes of an engine. Default: 2.0."""
    rollout_health_check_timeout: float
    """Seconds without an answer after which an engine counts as stuck. Default: 60.0."""
    rollout_health_check_first_wait: float
    """Seconds after an engine's start in which silence is forgiven. Default: 0.0."""
    distributed_timeout_minutes: float
    """Deadline of one collective, and of one control call to an engine. Default: 10.0."""
    trainer_timeout: float
    """Seconds for one trainer operation, such as a step or a save. Default: 7200.0."""
    rollout_timeout: float
    """Seconds for one rollout or evaluation, plug-ins included. Default: 43200.0."""
    rollout_function_path: str | None
    """Makes a whole rollout: (args, rollout_id, data_source, evaluation)."""
    eval_function_path: str | None
    """Runs an evaluation, with the signature of --rollout-function-path. Default: --rollout-function-path."""
    custom_generate_function_path: str | None
    """Generates one trajectory: async (args, sample, sampling_params)."""
    dynamic_sampling_filter_path: str | None
    """Keeps or drops a scored group: (args, samples)."""
    buffer_filter_path: str | None
    """Picks groups from the buffer: (args, rollout_id, buffer, num_samples)."""
    data_source_path: str | None
    """Class that hands out groups of prompts."""
    rollout_sample_filter_path: str | None
    """Sets remove_sample in the final batch: (args, groups)."""
    rollout_all_samples_process_path: str | None
    """Sees every scored group, dropped ones too: (args, groups, get_samples)."""
    custom_reward_post_process_path: str | None
    """Replaces the group baseline: (args, samples) -> (raw_rewards, rewards)."""
    custom_convert_samples_to_train_data_path: str | None
    """Makes the train dict: (args, samples)."""
    custom_advantage_function_path: str | None
    """Writes each token's advantages and returns, in place of the estimator: (args, rollout_data)."""
    rollout_data_postprocess_path: str | None
    """Edits the train dict once it has advantages: (args, rollout_id, rollout_data)."""
    custom_rollout_log_function_path: str | None
    """Logs a rollout: (rollout_id, args, samples, metrics, seconds). True skips our metrics."""
    custom_eval_rollout_log_function_path: str | None
    """Logs an evaluation: (rollout_id, args, data, metrics). True skips our metrics."""
    custom_loss_function_path: str | None
    """For --loss-type custom_loss: (args, batch, logits, sum_of_sample_mean). Costs full logits."""
    custom_tis_function_path: str | None
    """Replaces truncated importance sampling."""
    custom_pg_loss_reducer_function_path: str | None
    """Returns the function that reduces the policy loss of a micro-batch."""
    custom_megatron_init_path: str | None
    """Runs in each rank once Megatron is set up: (args)."""
    custom_megatron_before_log_prob_hook_path: str | None
    """Runs in each rank before a log-prob pass: (args, model, store_prefix)."""
    custom_megatron_before_train_step_hook_path: str | None
    """Runs in each rank before a step: (args, rollout_id, step_id, model, optimizer, scheduler)."""
    custom_update_weight_post_write_path: str | None
    """Runs once the disk transport has written a version: (args, version_dir, engines)."""
    custom_config_path: str | PathLike[str] | None
    """YAML file whose keys are set on the plug-ins' args. A key that names an option sets it, over flags."""
    run_dir: str | PathLike[str] | None
    """Folder for metrics, options and logs. Another run's files there move to earlier/N. Default:
    runs/DATE-TIME."""
    log_passrate: bool
    """Log pass@k of the training groups."""
    pass_key: str | None
    """The part of a dict reward that decides a pass. Setting it turns pass@k on. Default: the reward
    itself."""
    pass_threshold: float | None
    """The lowest value that passes. Setting it turns pass@k on. Default: 1 passes, and 0 and -1 miss."""
    log_multi_turn: bool
    """Log rounds, and lengths with and without tool output."""
    save_sft_data: str | PathLike[str] | None
    """Folder for each rollout's good trajectories, as rows that SFT reads. Truncated and failed ones are left
    out."""
    sft_data_min_reward: float | None
    """The lowest reward that --save-sft-data writes. Default: any reward above 0."""
    use_tensorboard: bool
    """Write TensorBoard events into the run's folder."""
    use_wandb: bool
    """Log to Weights & Biases."""
    wandb_project: str | None
    """The W&B project."""
    wandb_group: str | None
    """The W&B group, which also names the run."""
    wandb_team: str | None
    """The W&B entity."""
    wandb_host: str | None
    """The W&B server."""
    wandb_key: str | None
    """The W&B API key. Setting WANDB_API_KEY instead keeps it off the command line."""
    wandb_mode: Literal["online", "offline", "disabled"] | None
    """The W&B mode."""
    wandb_dir: str | PathLike[str] | None
    """W&B's local folder. Default: --run-dir."""
    wandb_run_id: str | None
    """The id of the W&B run. Default: one id that is kept across resumes."""
    disable_wandb_random_suffix: bool
    """Name the run exactly as its group."""
    dry_run: bool
    """Print the Plan, check the files and plug-ins, and exit."""
    debug_rollout_only: bool
    """Generate and score, with no trainer."""
    debug_train_only: bool
    """Train with no engine, on SFT data or on what --rollout-function-path returns."""
    debug_single_gpu: bool
    """Run every process of a layout on the first GPU. Proves a layout, not its speed."""
    save_debug_rollout_data: str | PathLike[str] | None
    """File for each rollout's samples. Contains {rollout_id}."""
    load_debug_rollout_data: str | PathLike[str] | None
    """Train on the files of --save-debug-rollout-data, with no engine and no prompts."""
    ci_save_grad_norm: str | PathLike[str] | None
    """File for the policy's gradient norm. It may contain {rollout_id} and {step_id}."""
    ci_load_grad_norm: str | PathLike[str] | None
    """Stop unless the gradient norm is within 0.01, absolute or relative, of the norm in a file from
    --ci-save-grad-norm."""
    profile: bool
    """Write a torch trace of each rank's second optimizer step into the run's folder."""
