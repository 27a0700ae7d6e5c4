"""Calls every SGLang route that slimerl uses, behind its EngineClient protocol. Imports nothing of SGLang."""

import base64
import pickle
from collections.abc import Sequence
from functools import cache
from http import HTTPStatus
from pathlib import Path
from typing import Any

import simdjson
from yarl import URL

from slimerl.system.concurrency import in_thread
from slimerl.types.delta import DELTA_FORMAT
from slimerl.types.engine import Json, MemoryTag, ParsedCalls, RankLoad
from slimerl.types.errors import EngineRaised, EngineRefused, log
from slimerl.types.generation import Completion, Request
from slimerl.types.trainer import TensorInfo
from slimerl_sglang import batch_format, update_format
from slimerl_sglang.batches import Batches
from slimerl_sglang.http_client import HttpClient, error_for_status
from slimerl_sglang.update_format import BUCKET_FORMAT, PIPE_FORMAT
from slimerl_sglang.wire import read_completion, read_loads, read_routes, request_body, take_experts

TESTED_VERSIONS = ("0.5.17", "1.0.1")
PARSER_NAMES = {"qwen25": "qwen", "glm45": "glm"}  # 0.5.17 knows both, and 1.0.1 only the second
PARSE_SECONDS = 60
TRY_SECONDS = 5  # for a call whose failure changes nothing


class SGLangClient(HttpClient):
    """Talks to one SGLang server. EngineClient says what each method does."""

    def __init__(self, address: str, key: str | None, control_seconds: float) -> None:
        url = URL(address if "://" in address else f"http://{address}")
        path = url.path.rstrip("/").removesuffix("/generate")  # --rm-url ends in the route
        super().__init__(url.with_path(path, keep_query=True), key, control_seconds)
        self.takes_whole_updates = False  # until the server says that it does
        self._adapter: str | None = None  # the name of the loaded adapter
        self._has_draft_model = False
        self._ranks = 1
        self._brackets_updates = True  # until the server turns out to lack the routes for that
        self._takes_batches = False  # until the server says that it does
        self._batches = Batches(lambda body: self._open("POST", batch_format.ROUTE, {}, data=body), self.url)
        self._parser = simdjson.Parser()

    def can_queue(self, request: Request) -> bool:
        # Only /generate checks the types of a plug-in's own fields, and moves images in shared memory.
        return (
            self._takes_batches and not (request.images or request.passthrough) and request.score_from is None
        )

    async def complete(
        self,
        request: Request,
        seconds: float | None = None,
        request_id: str | None = None,
        after: str | None = None,
    ) -> Completion:
        body = request_body(request)
        if request_id:
            body["rid"] = request_id
        if after:
            body[batch_format.AFTER] = after
        if self._adapter:  # a request that does not name it would run on the base model
            body["lora_path"] = self._adapter
        if request_id and seconds and self.can_queue(request):
            async with self._deadline("/generate", seconds):
                reply = await self._batches.submit(body)
            if reply.status != HTTPStatus.OK:
                raise error_for_status(f"{self.url}/generate", reply.status, reply.content)
            completion = read_completion(reply.content, request, self._parser)
            completion.routes = read_routes(reply.experts, request, completion)
            return completion
        completion = await self._generate(request, body, seconds)
        if request.images and completion.tokens and completion.prompt_tokens != len(request.tokens):
            raise EngineRefused(
                f"{self.url} makes {completion.prompt_tokens} tokens of a prompt with images, "
                f"and we {len(request.tokens)}"
            )
        return completion

    async def _generate(self, request: Request, body: Json, seconds: float | None) -> Completion:
        """Run a request by SGLang's own route."""

        async def read(content: bytes) -> Completion:
            if not request.with_routes:
                return read_completion(content, request, self._parser)
            content, experts = await in_thread(take_experts, content)
            completion = read_completion(content, request, self._parser)
            completion.routes = read_routes(experts, request, completion)
            return completion

        completion = await self.call("/generate", body, seconds, read)
        if not isinstance(completion, Completion):
            raise EngineRefused(f"{self.url}/generate did not answer in JSON: {completion!r:.200}")
        return completion

    async def split_reasoning(self, text: str, parser: str) -> tuple[str, str] | None:
        reply = await self._parse("/separate_reasoning", {"text": text, "reasoning_parser": parser})
        if reply is None:
            return None
        return reply["reasoning_text"] or "", reply["text"] or ""

    async def split_calls(self, text: str, tools: list[Json], parser: str) -> ParsedCalls | None:
        body = {"text": text, "tools": tools, "tool_call_parser": PARSER_NAMES.get(parser, parser)}
        reply = await self._parse("/parse_function_call", body)
        if reply is None:
            return None
        calls = [(call["name"], call["parameters"]) for call in reply["calls"]]
        return reply["normal_text"] or "", calls

    async def _parse(self, route: str, body: Json) -> Json | None:
        """Return None if the parser raises, as it does on some texts through no fault of the engine."""
        try:
            return await self.call(route, body, PARSE_SECONDS)
        except (EngineRaised, EngineRefused):
            return None

    async def abort(self, request_id: str | None) -> None:
        body = {"rid": request_id} if request_id else {"abort_all": True}
        await self.call("/abort_request", body, TRY_SECONDS)

    async def flush(self) -> None:
        await self.call("/flush_cache", {}, timeout=min(60, int(self._control_seconds)))

    async def check_health(self, busy: bool, seconds: float) -> None:
        # /server_info passes through the scheduler and is safe at any time. /health_generate covers the
        # detokenizer too, but generates if nothing else does, which an offloaded engine cannot.
        await self.call("/health_generate" if busy else "/server_info", seconds=seconds)

    async def server_info(self, seconds: float) -> Json:
        info = await self.call("/server_info", seconds=seconds)
        version = info.get("version")
        if version and version not in TESTED_VERSIONS:
            _warn_of_version(self.url, str(version))
        self._has_draft_model = info.get("speculative_algorithm") == "EAGLE"
        self._ranks = info.get("tp_size", 1)
        self._takes_batches = info.get(batch_format.ANNOUNCEMENT) == batch_format.ROUTE
        self.takes_whole_updates = bool(info.get(update_format.ANNOUNCEMENT))
        return info

    async def loads(self, seconds: float) -> list[RankLoad]:
        return read_loads(await self.call("/v1/loads", seconds=seconds, include="core"))

    async def model_info(self) -> Json:
        return await self.call("/model_info")

    async def release(self, tags: list[MemoryTag]) -> None:
        await self.flush()
        await self.call("/release_memory_occupation", {"tags": tags})

    async def resume(self, tags: list[MemoryTag]) -> None:
        await self.call("/resume_memory_occupation", {"tags": tags})

    async def join_group(
        self, name: str, address: str, port: int, *, first_rank: int, size: int, backend: str
    ) -> None:
        body = {
            "group_name": name,
            "master_address": address,
            "master_port": port,
            "rank_offset": first_rank,
            "world_size": size,
            "backend": backend,
        }
        await self.call("/init_weights_update_group", body)

    async def leave_group(self, name: str) -> None:
        await self.call("/destroy_weights_update_group", {"group_name": name}, TRY_SECONDS)

    async def begin_update(self) -> None:
        """Open an update, outside which SGLang 1.0.1 takes no bucket. SGLang 0.5.17 has no such route."""
        if not self._brackets_updates:
            return
        try:
            await self.call("/begin_weight_update", {})
        except EngineRefused as error:
            if error.status == HTTPStatus.NOT_FOUND:
                self._brackets_updates = False
            elif "already open" in str(error):  # by a trainer that died in its update
                await self.end_update()
                await self.call("/begin_weight_update", {})
            else:
                raise

    async def end_update(self) -> None:
        if self._brackets_updates:
            await self.call("/end_weight_update", {})

    async def update_from_handles(self, handles: Sequence[str | None]) -> None:
        await self.call("/update_weights_from_tensor", self._tensor_update(handles, BUCKET_FORMAT))

    async def update_from_pipes(self, pipes: Sequence[str | None]) -> None:
        encoded = [pipe and base64.b64encode(pipe.encode()).decode() for pipe in pipes]
        await self._call_without_deadline(
            "/update_weights_from_tensor", self._tensor_update(encoded, PIPE_FORMAT)
        )

    def _tensor_update(self, by_rank: Sequence[str | None], load_format: str) -> Json:
        body = {"serialized_named_tensors": by_rank, "load_format": load_format, "flush_cache": False}
        if self._has_draft_model:  # or the update would overwrite it
            body["disable_draft_model"] = True
        return body

    async def update_from_shared_group(self, name: str) -> None:
        body = {"group_name": name, "names": [], "shapes": [], "dtypes": [], "flush_cache": False}
        await self._call_without_deadline("/update_weights_from_distributed", body)

    async def update_from_group(self, name: str, tensors: list[TensorInfo]) -> None:
        names, shapes, dtypes = zip(*tensors, strict=True)
        body = {
            "group_name": name,
            "names": names,
            "shapes": shapes,
            "dtypes": dtypes,
            "load_format": BUCKET_FORMAT,
            "flush_cache": False,
        }
        await self.call("/update_weights_from_distributed", body)

    async def update_from_disk(self, folder: Path) -> None:
        body = {"model_path": str(folder), "load_format": "safetensors", "flush_cache": False}
        await self.call("/update_weights_from_disk", body)

    async def name_weights(self, name: str) -> None:
        await self._delta_step("seal", name=name)

    async def open_delta(self, base: str, checksums: list[int]) -> str | None:
        return await self._delta_step("open", base=base, checksums=checksums)

    async def read_delta(self, paths: list[Path]) -> None:
        await self._delta_step("read", paths=[str(path) for path in paths])

    async def close_delta(self, name: str) -> str | None:
        return await self._delta_step("close", name=name)

    async def _delta_step(self, step: str, **arguments: Any) -> str | None:
        """Call that method of each rank's DeltaReceiver, and return a rank's refusal if there is one."""
        message = base64.b64encode(pickle.dumps((step, arguments))).decode()
        body = self._tensor_update([message] * self._ranks, DELTA_FORMAT)
        reply = await self.call("/update_weights_from_tensor", body)
        return reply["message"].partition(" | ")[0] or None  # SGLang joins the answers of its DP ranks

    async def load_adapter(self, config: Json, handles: Sequence[str | None]) -> None:
        """Replace the loaded adapter. A name cannot be loaded twice, so two names take turns."""
        old_name = self._adapter
        name = "policy-b" if old_name == "policy-a" else "policy-a"
        body = {
            "lora_name": name,
            "config_dict": config,
            "serialized_named_tensors": handles,
            "load_format": BUCKET_FORMAT,
        }
        await self.call("/load_lora_adapter_from_tensors", body)
        self._adapter = name
        if old_name:
            await self.call("/unload_lora_adapter", {"lora_name": old_name})

    async def set_version(self, version: int) -> None:
        await self.call("/update_weight_version", {"new_version": str(version), "abort_all_requests": False})
        reported = (await self.model_info())["weight_version"]
        if reported != str(version):
            raise EngineRefused(f"it reports weight version {reported}, not {version}")

    async def check_weights(self, action: str) -> None:
        await self.call("/weights_checker", {"action": action})

    async def close(self) -> None:
        self._batches.close()
        await super().close()


@cache  # so that each engine is warned of only once
def _warn_of_version(url: str, version: str) -> None:
    log.warning(f"{url} runs SGLang {version}; slimerl is tested with {' and '.join(TESTED_VERSIONS)}")
