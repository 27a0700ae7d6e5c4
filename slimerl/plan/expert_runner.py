"""Chooses the kernels that run an engine's experts, and refuses an all-to-all back end that cannot work."""

from slimerl.config.architecture import Architecture
from slimerl.config.flags import Flags
from slimerl.plan.engine_split import EngineSplit
from slimerl.plan.hardware import Node
from slimerl.plan.plan import Device
from slimerl.types.errors import UsageError

RUNNER = "moe-runner-backend"


def runner_flags(split: EngineSplit, model: Architecture, updated: bool) -> Flags:
    """Return the flag that chooses the experts' kernels on a GPU. An `updated` engine gets new weights."""
    if not model.experts:
        return {}
    if split.all_to_all == "deepep":  # Triton's kernels cannot read the tokens as DeepEP lays them out
        return {RUNNER: ("deep_gemm",)}
    if updated:  # on a B200, SGLang would pick a runner that repacks the experts
        return {RUNNER: ("triton",)}
    return {}


def check_all_to_all(
    split: EngineSplit, user: Flags, model: Architecture, *, device: Device, node: Node, fp8: bool
) -> None:
    """Refuse an all-to-all back end that would stop the engine. With `fp8`, its updates come in FP8."""
    if not split.all_to_all:
        return
    if obstacle := _obstacle(split, user, model, device=device, node=node, fp8=fp8):
        raise UsageError(
            f"--sglang-moe-a2a-backend {split.all_to_all} cannot work {obstacle}; "
            "--sglang-ep-size spreads the experts without it"
        )


def _obstacle(
    split: EngineSplit, user: Flags, model: Architecture, *, device: Device, node: Node, fp8: bool
) -> str | None:
    """Return what stands in the back end's way, in words that follow "cannot work"."""
    runner = " ".join(user.get(RUNNER, ()))
    if device == "cpu":
        return "on a CPU"
    if not model.experts:
        return "for a model with no experts"
    if not model.quirks.engine_has_all_to_all:
        return f"with SGLang's layers for {model.family}"
    if split.ranks == 1:
        return "in an engine of one GPU"
    if runner in ("triton", "triton_kernel"):
        return f"with --sglang-{RUNNER} {runner}, which cannot read the tokens as they arrive"
    if split.all_to_all != "deepep":
        return None if runner else f"unless --sglang-{RUNNER} names kernels for it, as is done for deepep"
    if model.linear_bias:
        return f"for {model.family}, whose experts have biases"
    if model.ungated_mlps:
        return f"for {model.family}, whose experts have no gate"
    if not (node.may_be_hopper or node.is_b200):
        return f"on {node.gpu_name}, since its kernels need a Hopper or a B200"
    if fp8 and node.is_b200:
        return f"in FP8 on {node.gpu_name}, where DeepGEMM repacks the scales and no update fits them"
    return None
