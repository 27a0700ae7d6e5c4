"""What slimerl knows of its inference backend, which it loads by name."""

import pkgutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, Protocol

from slimerl.types.trainer import TensorInfo

SERVER = "slimerl_sglang.server"  # a module to run, with SGLang's flags
CLIENT = "slimerl_sglang.client:SGLangClient"
KEY_VARIABLE = "SLIMERL_ENGINE_KEY"  # if set, the server refuses every call that lacks this key
HOLD_VARIABLE = "SLIMERL_ENGINE_HOLD"  # while the file that it names exists, the server takes no device
# Flags of the server that SGLang never sees.
DECODE_KERNELS, ONE_ADAPTER = "slimerl-decode-kernels", "slimerl-one-adapter"

type Json = dict[str, Any]
type ParsedCalls = tuple[str, list[tuple[str, str]]]  # the text beside them; each one's name and arguments
type MemoryTag = Literal["weights", "kv_cache", "cuda_graph"]


class EngineClient(Protocol):
    """One life of one engine. A call raises EngineUnavailable or EngineRefused if it fails."""

    url: str  # without credentials
    control_calls: int  # open calls with no `seconds` of their own, behind which the engine may be silent

    async def generate(self, request: Json, seconds: float | None = None) -> Json: ...
    async def sample(self, request: Json, seconds: float | None = None) -> Json: ...  # with bare log_probs
    # These two give None if the parser fails on the text.
    async def split_reasoning(self, text: str, parser: str) -> tuple[str, str] | None: ...
    async def split_calls(self, text: str, tools: list[Json], parser: str) -> ParsedCalls | None: ...
    async def abort(self, rid: str | None) -> None: ...  # None aborts all
    async def flush(self) -> None: ...  # waits until the engine is idle, and empties its prefix cache
    async def check_health(self, busy: bool, seconds: float) -> None: ...
    async def server_info(self, seconds: float) -> Json: ...
    async def model_info(self) -> Json: ...
    async def release(self, tags: list[MemoryTag]) -> None: ...
    async def resume(self, tags: list[MemoryTag]) -> None: ...
    async def join_group(self, name: str, address: str, port: int, ranks: int, backend: str) -> None: ...
    async def leave_group(self, name: str) -> None: ...
    async def begin_update(self) -> None: ...  # before the first bucket, by handles or from a group
    async def end_update(self) -> None: ...  # after the last
    async def update_from_handles(self, handles: Sequence[str | None]) -> None: ...
    async def update_from_group(self, name: str, tensors: list[TensorInfo]) -> None: ...
    async def update_from_disk(self, folder: Path) -> None: ...
    async def load_adapter(self, config: Json, handles: Sequence[str | None]) -> None: ...  # for all requests
    async def set_version(self, version: int) -> None: ...  # and checks that the engine reports it
    async def check_weights(self, action: Literal["snapshot", "reset_tensors", "compare"]) -> None: ...
    async def close(self) -> None: ...  # calls in flight fail at once


def connect(address: str, key: str | None, control_seconds: float) -> EngineClient:
    return pkgutil.resolve_name(CLIENT)(address, key, control_seconds)


def sampling_params(options: Any) -> dict[str, Any]:
    """SGLang's, from the sampling options or from a plug-in's `args`."""
    return {
        "temperature": options.rollout_temperature,
        "top_p": options.rollout_top_p,
        "top_k": options.rollout_top_k,
        "max_new_tokens": options.rollout_max_response_len,
        "stop": list(options.rollout_stop or ()) or None,
        "stop_token_ids": list(options.rollout_stop_token_ids or ()) or None,
        "skip_special_tokens": options.rollout_skip_special_tokens,
        "no_stop_trim": True,  # the text should show the tokens that are trained
        "spaces_between_special_tokens": False,
    }
