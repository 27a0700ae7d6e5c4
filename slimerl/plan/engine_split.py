"""Works out how SGLang splits a model over an engine's ranks, and refuses sizes that do not divide it."""

from dataclasses import dataclass

from slimerl.config.architecture import Architecture
from slimerl.config.flags import Flags
from slimerl.plan.plan import FP8_BLOCK
from slimerl.plan.server_flags import whole_number
from slimerl.types.errors import UsageError

DP_SIZE = ("dp-size", "data-parallel-size")
EP_SIZE = ("ep-size", "expert-parallel-size", "ep")
VOCAB_PADDING = 64  # SGLang pads the output layer's rows to a multiple of this
DEEPEP = "--sglang-moe-a2a-backend deepep"


@dataclass(frozen=True, kw_only=True)
class EngineSplit:
    """The parallel sizes of one engine."""

    ranks: int
    data: int = 1  # the DP ranks of attention, each with its own requests and its own cache
    expert: int = 1  # the EP size
    all_to_all: str | None = None  # the back end that carries tokens to their experts, such as deepep
    whole_dense_mlps: bool = False  # each rank holds all of each MLP that has no experts
    dp_output_layer: bool = False  # each DP rank holds all of the output layer

    @property
    def attention_tensor(self) -> int:
        """The ranks that share attention's heads."""
        return max(self.ranks // self.data, 1)

    @property
    def expert_tensor(self) -> int:
        """The ranks that share one expert."""
        return max(self.ranks // self.expert, 1)

    @property
    def dense_tensor(self) -> int:
        """The ranks that share an MLP that has no experts."""
        return 1 if self.whole_dense_mlps else self.ranks

    @property
    def shared_expert_tensor(self) -> int:
        """The ranks that share the expert that every token passes."""
        return 1 if self.all_to_all else self.ranks

    @property
    def step_multiple(self) -> int:
        """The number to a multiple of which SGLang pads a step's requests, so that it can scatter them."""
        scatters = self.data > 1 or self.all_to_all or self.whole_dense_mlps
        return self.attention_tensor if scatters else 1


def engine_split(flags: Flags, ranks: int) -> EngineSplit:
    """Return the split of an engine that has these --sglang-* flags and this many ranks."""
    data = replicas(flags) if "enable-dp-attention" in flags else 1
    backend = " ".join(flags.get("moe-a2a-backend", ["none"]))
    all_to_all = None if backend == "none" else backend
    return EngineSplit(
        ranks=ranks,
        data=data,
        expert=ranks if all_to_all else _size(flags, EP_SIZE),  # SGLang then ignores the flag
        all_to_all=all_to_all,
        whole_dense_mlps=whole_number(flags, "moe-dense-tp-size") == 1,
        dp_output_layer=data > 1 and "enable-dp-lm-head" in flags,
    )


def replicas(flags: Flags) -> int:
    """Return SGLang's data-parallel size."""
    return _size(flags, DP_SIZE)


def _size(flags: Flags, spellings: tuple[str, ...]) -> int:
    for name in spellings:
        size = whole_number(flags, name)
        if size == 0:
            raise UsageError(f"--sglang-{name} must be at least 1")
        if size:
            return size
    return 1


def check_engine_split(split: EngineSplit, model: Architecture, as_stored: bool = False) -> None:
    """Check that the sizes divide both the engine's ranks and the model.

    With `as_stored`, the engine keeps the checkpoint's own weights, which may be quantised.
    """
    size = f"--rollout-num-gpus-per-engine {split.ranks}"
    if split.ranks % split.data:
        raise UsageError(f"--sglang-dp-size {split.data} does not divide {size}")
    if split.ranks % split.expert:
        raise UsageError(f"--sglang-ep-size {split.expert} does not divide {size}")
    if split.data > 1 and not model.quirks.engine_has_dp_attention:
        raise UsageError(
            f"--sglang-enable-dp-attention cannot work for {model.family}, whose layers in SGLang would mix "
            "the requests of different ranks; use more engines of fewer GPUs"
        )
    is_quantised = as_stored and model.quantised
    if split.expert > 1 and not is_quantised and not model.quirks.engine_splits_plain_experts:
        raise UsageError(
            f"SGLang cannot load unquantised experts of {model.family} under expert parallelism; "
            "leave out --sglang-ep-size and --sglang-moe-a2a-backend"
        )

    tensor = split.attention_tensor
    linear_heads = model.recurrent.key_heads if model.recurrent else 0
    kv_heads_fit = model.kv_heads % tensor == 0 or tensor % model.kv_heads == 0  # they are split or copied
    if model.heads % tensor or linear_heads % tensor or not kv_heads_fit:
        raise UsageError(f"{size} does not divide the model's heads")
    if split.dp_output_layer and tensor > 1 and model.vocab % VOCAB_PADDING:
        raise UsageError(
            f"--sglang-enable-dp-lm-head cannot gather a vocabulary of {model.vocab}, which is no multiple "
            f"of {VOCAB_PADDING}, from a DP rank's {tensor} GPUs"
        )
    if model.experts % split.expert:
        cause = f"--sglang-ep-size {split.expert}"
        if split.all_to_all:
            cause = f"{size}, which is the EP size under {split.all_to_all},"
        raise UsageError(f"{cause} does not divide the model's {model.experts} experts")
    if model.expert_ffn % split.expert_tensor:
        raise UsageError(
            f"{size} does not divide the {model.expert_ffn} units of an expert; raise --sglang-ep-size"
        )


def fp8_obstacle(split: EngineSplit, model: Architecture) -> str | None:
    """Describe an MLP whose part on one rank is no whole number of FP8 blocks, and say what would help."""

    def cuts_a_block(units: int, ranks: int) -> bool:
        return units % (ranks * FP8_BLOCK) != 0

    def describe(what: str, units: int, ranks: int) -> str:
        return f"a rank would hold {units / ranks:g} units of {what}, which is no multiple of {FP8_BLOCK}"

    fewer_gpus = "lower --rollout-num-gpus-per-engine"
    if cuts_a_block(model.expert_ffn, split.expert_tensor):
        sizes = [
            size
            for size in range(1, split.ranks + 1)
            if split.ranks % size == 0 and model.experts % size == 0
            if not cuts_a_block(model.expert_ffn, split.ranks // size)
        ]
        problem = describe("each expert", model.expert_ffn, split.expert_tensor)
        if not sizes:
            return f"{problem}, and no --sglang-ep-size makes it one"
        remedy = f"add --sglang-ep-size {sizes[0]}"
        if cuts_a_block(model.shared_ffn, split.ranks):
            remedy = f"--sglang-ep-size would not mend the shared expert, so add {DEEPEP} or {fewer_gpus}"
        return f"{problem}; {remedy}"
    if cuts_a_block(model.shared_ffn, split.shared_expert_tensor):
        problem = describe("the shared expert", model.shared_ffn, split.shared_expert_tensor)
        return f"{problem}; add {DEEPEP} or {fewer_gpus}"
    if model.dense_layers and cuts_a_block(model.ffn, split.dense_tensor):
        remedy = "add --sglang-moe-dense-tp-size 1" if model.experts else fewer_gpus
        return f"{describe('each dense MLP', model.ffn, split.dense_tensor)}; {remedy}"
    return None
