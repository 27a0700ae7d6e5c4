"""Defines what slimerl needs of its inference backend, which it loads by name."""

import pkgutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Protocol

from slimerl.types.generation import Completion, Request
from slimerl.types.trainer import TensorInfo

SERVER = "slimerl_sglang.server"  # a module to run, with SGLang's flags
CLIENT = "slimerl_sglang.client:SGLangClient"
KEY_VARIABLE = "SLIMERL_ENGINE_KEY"  # if set, the server refuses every call that lacks this key
HOLD_VARIABLE = "SLIMERL_ENGINE_HOLD"  # while the file that it names exists, the server takes no device
# These are flags of the server that SGLang never sees.
DECODE_KERNELS = "slimerl-decode-kernels"
ONE_ADAPTER = "slimerl-one-adapter"
ONE_GPU = "slimerl-one-gpu"  # all of the engine's ranks run on the first GPU
SPECULATE = "slimerl-speculate"
SPECULATE_ALWAYS = "slimerl-speculate-always"
UPDATE_DRAFT = "slimerl-update-draft"  # updates bring the weights of SGLang's EAGLE draft too
OUR_SPECULATION = "SLIMERL"  # the name of its algorithm that an engine then reports
SHARED_GROUP = "slimerl-shared-"  # starts the name of each broadcast group that has several engines

type Json = dict[str, Any]
type ParsedCalls = tuple[str, list[tuple[str, str]]]  # the other text; each call's name and arguments
type MemoryTag = Literal["weights", "kv_cache", "cuda_graph"]
type WeightCheck = Literal["snapshot", "reset_tensors", "compare"]


@dataclass(frozen=True, kw_only=True)
class RankLoad:
    """Holds what one of an engine's schedulers last reported of its work."""

    time: float  # of the report, on the engine's clock
    running: int  # requests
    waiting: int
    most_running: int
    cache_usage: float  # the share that running requests hold
    decoded_tokens: float  # these two count from the engine's start
    prefill_seconds: float


class EngineClient(Protocol):
    """Talks to one engine until it dies. A call that fails raises EngineUnavailable or EngineRefused."""

    url: str  # without credentials
    control_calls: int  # open calls with no `seconds` of their own, behind which the engine may be silent
    takes_whole_updates: bool  # it can update from pipes and from a shared group; stock engines cannot

    def can_queue(self, request: Request) -> bool:
        """Tell whether the engine can keep this request waiting for another. Stock engines cannot."""

    async def complete(
        self,
        request: Request,
        seconds: float | None = None,
        request_id: str | None = None,
        after: str | None = None,
    ) -> Completion:
        """Return what the engine samples until the request finishes or is aborted.

        It starts once the request with the id `after` has ended. `can_queue` must hold for both of them.
        """

    async def abort(self, request_id: str | None) -> None:
        """Abort that request, or all of them if the id is None."""

    async def split_reasoning(self, text: str, parser: str) -> tuple[str, str] | None:
        """Return the reasoning and the rest of the text, or None if the parser fails on it."""

    async def split_calls(self, text: str, tools: list[Json], parser: str) -> ParsedCalls | None:
        """Return the tool calls and the text beside them, or None if the parser fails on it."""

    async def flush(self) -> None:
        """Wait until the engine is idle, and empty its prefix cache."""

    async def check_health(self, busy: bool, seconds: float) -> None:
        """Raise unless the engine answers in time. It is `busy` if it has requests."""

    async def server_info(self, seconds: float) -> Json:
        """Return the engine's own account of its settings."""

    async def loads(self, seconds: float) -> list[RankLoad]:
        """Return the load of each data-parallel rank. Asking does not disturb the engine's scheduler."""

    async def model_info(self) -> Json:
        """Return the engine's own account of its model."""

    async def release(self, tags: list[MemoryTag]) -> None:
        """Free these kinds of device memory."""

    async def resume(self, tags: list[MemoryTag]) -> None:
        """Take back the memory that `release` freed."""

    async def join_group(
        self, name: str, address: str, port: int, *, first_rank: int, size: int, backend: str
    ) -> None:
        """Make the engine's ranks join a process group in which a trainer rank broadcasts weights."""

    async def leave_group(self, name: str) -> None:
        """Destroy that process group."""

    async def begin_update(self) -> None:
        """Prepare for the first bucket of an update, whether by handles or from a group."""

    async def end_update(self) -> None:
        """Finish an update after its last bucket."""

    async def update_from_handles(self, handles: Sequence[str | None]) -> None:
        """Load a bucket from shared memory, with one handle for each of the engine's ranks."""

    async def update_from_group(self, name: str, tensors: list[TensorInfo]) -> None:
        """Load a bucket that is broadcast in that process group."""

    async def update_from_pipes(self, pipes: Sequence[str | None]) -> None:
        """Load all buckets of an update, from one pipe for each rank. The caller sets the deadline."""

    async def update_from_shared_group(self, name: str) -> None:
        """Load all buckets of an update that is broadcast in that group. The caller sets the deadline."""

    async def update_from_disk(self, folder: Path) -> None:
        """Load all weights from a Hugging Face checkpoint."""

    async def name_weights(self, name: str) -> None:
        """Name the weights after an update with all of them, so that a delta can be based on them."""

    async def open_delta(self, base: str, checksums: list[int]) -> str | None:
        """Prepare for a delta's parts. Return why it cannot, unless it still holds the weights `base`."""

    async def read_delta(self, paths: list[Path]) -> None:
        """Take the open delta's parts from files. Otherwise they come as buckets."""

    async def close_delta(self, name: str) -> str | None:
        """Name the new weights, or return why not all of the delta was applied."""

    async def load_adapter(self, config: Json, handles: Sequence[str | None]) -> None:
        """Load a LoRA adapter, and use it for all later requests."""

    async def set_version(self, version: int) -> None:
        """Label the engine's weights, and check that it then reports that version."""

    async def check_weights(self, action: WeightCheck) -> None:
        """Copy the weights aside, scramble them, or compare them with the copy."""

    async def close(self) -> None:
        """Close the connections, so that open calls fail at once."""


def connect(address: str, key: str | None, control_seconds: float) -> EngineClient:
    """Return a client for the engine at this address. A control call may take `control_seconds`."""
    return pkgutil.resolve_name(CLIENT)(address, key, control_seconds)


def sampling_params(options: Any) -> dict[str, Any]:
    """Return the run's sampling parameters, from the sampling options or from a plug-in's `args`."""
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
