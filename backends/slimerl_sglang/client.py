"""Every SGLang route that slimerl uses, behind its EngineClient protocol. Imports nothing of SGLang."""

import asyncio
import json
import re
from array import array
from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

import aiohttp
import numpy as np
import orjson
import simdjson
from pydantic_core import to_json
from yarl import URL

from slimerl.types.engine import Json, MemoryTag, ParsedCalls
from slimerl.types.errors import EngineGone, EngineRaised, EngineRefused, EngineUnavailable, log
from slimerl.types.images import span
from slimerl.types.trainer import TensorInfo

TESTED_VERSIONS = ("0.5.17", "1.0.1")
PARSER_NAMES = {"qwen25": "qwen", "glm45": "glm"}  # 0.5.17 knows both, and 1.0.1 only the second
BUCKET: Json = {"load_format": "flattened_bucket", "flush_cache": False}
SAMPLED_META = ("finish_reason", "weight_version", "prompt_tokens", "cached_tokens", "routed_experts")
LOG_PROBS = re.compile(rb'"output_token_logprobs":\s*\[')
# Their entries are [log-prob, id, null], with null for NaN too. This leaves one row of numbers, null as 1e99.
FLAT = bytes.maketrans(b"[]nul", b"  1e9")
PARSE_SECONDS = 60
TRY_SECONDS = 5  # for a call whose failure changes nothing


class SGLangClient:
    def __init__(self, address: str, key: str | None, control_seconds: float) -> None:
        url = URL(address if "://" in address else f"http://{address}")
        url = url.with_path(url.path.rstrip("/").removesuffix("/generate"), keep_query=True)  # as in --rm-url
        self._base, self._query = url.with_query(None), url.query
        self.url = str(self._base.with_user(None)).rstrip("/")  # fit to be shown
        self.control_calls = 0  # that are open
        self._adapter: Json = {}  # a request that does not name it would run on the base model
        self._spare_draft: Json = {}  # or an update would overwrite the draft model
        self._brackets_updates = True  # until it turns out to lack the routes
        self._control_seconds, self._parser = control_seconds, simdjson.Parser()
        self._session = aiohttp.ClientSession(
            # The server drops idle connections after 5 s; reusing one at that moment would fail.
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=2),
            headers={"Authorization": f"Bearer {key}"} if key and not url.user else None,
            timeout=aiohttp.ClientTimeout(total=None),
            json_serialize=_as_json,
        )

    async def call(
        self,
        route: str,
        body: Any = None,
        seconds: float | None = None,
        read: Callable[[bytes], Any] = json.loads,
        **query: Any,
    ) -> Any:
        """A POST if there is a body, else a GET. Proxy variables are ignored.

        A call with no `seconds` of its own is a control call, behind which the engine's scheduler may wait.
        """
        if self._session.closed:
            raise EngineUnavailable(f"{self.url} was given up")
        control, seconds, where = seconds is None, seconds or self._control_seconds, self.url + route
        url = (self._base / route.removeprefix("/")).with_query({**self._query, **query})
        self.control_calls += control
        try:
            async with (
                asyncio.timeout(seconds),
                self._session.request("GET" if body is None else "POST", url, json=body) as reply,
            ):
                if reply.status == 200:
                    content = await reply.read()
                    is_json = reply.content_type == "application/json"
                    return read(content) if is_json else content
                problem = f"{where} answered {reply.status}: {(await reply.text())[:500]}"
        except TimeoutError:
            raise EngineUnavailable(f"{where} did not answer within {round(seconds, 1):g} s") from None
        except (aiohttp.ClientError, ValueError) as error:
            gone = isinstance(getattr(error, "os_error", None), ConnectionRefusedError)
            kind = EngineGone if gone else EngineUnavailable
            raise kind(f"{where}: {error or type(error).__name__}") from None
        finally:
            self.control_calls -= control
        if reply.status >= 500 or reply.status in (408, 429):
            raise (EngineRaised if reply.status == 500 else EngineUnavailable)(problem)
        raise EngineRefused(problem, reply.status)

    async def generate(self, request: Json, seconds: float | None = None) -> Json:
        return await self._generate(request, seconds, json.loads)

    async def sample(self, request: Json, seconds: float | None = None) -> Json:
        return await self._generate(request, seconds, partial(_read_sampled, self._parser))

    async def _generate(self, request: Json, seconds: float | None, read: Callable[[bytes], Json]) -> Json:
        if not request.get("images"):
            return await self.call("/generate", request | self._adapter, seconds, read)
        reply = await self.call("/generate", _with_image_data(request) | self._adapter, seconds, read)
        counted, ours = reply["meta_info"].get("prompt_tokens"), len(request["input_ids"])
        if reply.get("output_ids") and counted != ours:
            raise EngineRefused(f"{self.url} makes {counted} tokens of a prompt with images, and we {ours}")
        return reply

    async def split_reasoning(self, text: str, parser: str) -> tuple[str, str] | None:
        reply = await self._parse("/separate_reasoning", {"text": text, "reasoning_parser": parser})
        return None if reply is None else (reply["reasoning_text"] or "", reply["text"] or "")

    async def split_calls(self, text: str, tools: list[Json], parser: str) -> ParsedCalls | None:
        body = {"text": text, "tools": tools, "tool_call_parser": PARSER_NAMES.get(parser, parser)}
        if (reply := await self._parse("/parse_function_call", body)) is None:
            return None
        return reply["normal_text"] or "", [(call["name"], call["parameters"]) for call in reply["calls"]]

    async def _parse(self, route: str, body: Json) -> Json | None:
        """A parser raises on some texts, which is no fault of the engine."""
        try:
            return await self.call(route, body, PARSE_SECONDS)
        except (EngineRaised, EngineRefused):
            return None

    async def abort(self, rid: str | None) -> None:
        await self.call("/abort_request", {"rid": rid} if rid else {"abort_all": True}, TRY_SECONDS)

    async def flush(self) -> None:
        await self.call("/flush_cache", {}, timeout=min(60, int(self._control_seconds)))

    async def check_health(self, busy: bool, seconds: float) -> None:
        # /server_info passes through the scheduler and is safe at any time. /health_generate covers the
        # detokenizer too, but generates if nothing else does, which an offloaded engine cannot.
        await self.call("/health_generate" if busy else "/server_info", seconds=seconds)

    async def server_info(self, seconds: float) -> Json:
        info = await self.call("/server_info", seconds=seconds)
        if (version := info.get("version")) and version not in TESTED_VERSIONS:
            _warn_of_version(self.url, str(version))
        if info.get("speculative_algorithm") == "EAGLE":
            self._spare_draft = {"disable_draft_model": True}
        return info

    async def model_info(self) -> Json:
        return await self.call("/model_info")

    async def release(self, tags: list[MemoryTag]) -> None:
        await self.flush()
        await self.call("/release_memory_occupation", {"tags": tags})

    async def resume(self, tags: list[MemoryTag]) -> None:
        await self.call("/resume_memory_occupation", {"tags": tags})

    async def join_group(self, name: str, address: str, port: int, ranks: int, backend: str) -> None:
        group = {"group_name": name, "rank_offset": 1, "world_size": ranks + 1, "backend": backend}
        group |= {"master_address": address, "master_port": port}
        await self.call("/init_weights_update_group", group)

    async def leave_group(self, name: str) -> None:
        await self.call("/destroy_weights_update_group", {"group_name": name}, TRY_SECONDS)

    async def begin_update(self) -> None:
        """1.0.1 takes buckets only between a begin and an end. 0.5.17 has neither route."""
        if not self._brackets_updates:
            return
        try:
            await self.call("/begin_weight_update", {})
        except EngineRefused as error:
            if error.status == 404:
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
        body = BUCKET | self._spare_draft | {"serialized_named_tensors": handles}
        await self.call("/update_weights_from_tensor", body)

    async def update_from_group(self, name: str, tensors: list[TensorInfo]) -> None:
        names, shapes, dtypes = zip(*tensors, strict=True)
        body = {"names": names, "shapes": shapes, "dtypes": dtypes, "group_name": name}
        await self.call("/update_weights_from_distributed", BUCKET | body)

    async def update_from_disk(self, folder: Path) -> None:
        body = {"model_path": str(folder), "load_format": "safetensors", "flush_cache": False}
        await self.call("/update_weights_from_disk", body)

    async def load_adapter(self, config: Json, handles: Sequence[str | None]) -> None:
        """A name cannot be loaded twice, so two take turns."""
        old = self._adapter.get("lora_path")
        name = "policy-b" if old == "policy-a" else "policy-a"
        body = {"lora_name": name, "config_dict": config, "serialized_named_tensors": handles}
        await self.call("/load_lora_adapter_from_tensors", body | {"load_format": BUCKET["load_format"]})
        self._adapter = {"lora_path": name}
        if old:
            await self.call("/unload_lora_adapter", {"lora_name": old})

    async def set_version(self, version: int) -> None:
        await self.call("/update_weight_version", {"new_version": str(version), "abort_all_requests": False})
        if (reported := (await self.model_info())["weight_version"]) != str(version):
            raise EngineRefused(f"it reports weight version {reported}, not {version}")

    async def check_weights(self, action: str) -> None:
        await self.call("/weights_checker", {"action": action})

    async def close(self) -> None:
        await self._session.close()


@cache  # so once for each engine
def _warn_of_version(url: str, version: str) -> None:
    log.warning(f"{url} runs SGLang {version}; slimerl is tested with {' and '.join(TESTED_VERSIONS)}")


def _with_image_data(request: Json) -> Json:
    """SGLang keeps our ids only if it gets one token for each image, which it then repeats itself."""
    body, ids = dict(request), list(request["input_ids"])
    for image in reversed(images := body.pop("images")):
        del ids[image["start"] + 1 : span(image).stop]
    return body | {
        "input_ids": ids,
        "image_data": [f"data:image/png;base64,{each['png']}" for each in images],
    }


def _as_json(body: Json) -> str:
    """orjson writes an agent's array of ids directly, but would turn a plug-in's infinite bias into null."""
    if isinstance(body.get("input_ids"), array):
        return orjson.dumps(body, np.asarray, orjson.OPT_SERIALIZE_NUMPY).decode()
    return to_json(body).decode()


def _read_sampled(parser: simdjson.Parser, content: bytes) -> Json:
    """Ids and log-probs go straight into arrays: an object for each would be most of the driver's work."""
    if found := LOG_PROBS.search(content):
        end = content.find(b'"', start := found.end())  # of the next key
        end = content.rfind(b"]", start, end if end > 0 else None)
        content = b"".join([content[:start], content[start:end].translate(FLAT), content[end:]])
    reply: Any = parser.parse(content)
    meta = {name: reply["meta_info"][name] for name in SAMPLED_META if name in reply["meta_info"]}
    meta["finish_reason"] = meta["finish_reason"].as_dict()
    if masks := reply["meta_info"].get("output_token_sampling_mask"):
        log_probs = reply["meta_info"]["output_token_sampling_logprobs"]
        meta["sampling_masks"] = list(zip(masks.as_list(), log_probs.as_list(), strict=True))
    entries = reply["meta_info"].get("output_token_logprobs")
    log_probs = np.frombuffer(entries.as_buffer(of_type="d") if entries else b"")[::3]
    ids = array("q", bytes(ids.as_buffer(of_type="i")) if (ids := reply.get("output_ids")) else b"")
    meta["log_probs"] = array("d", np.where(log_probs > 1e98, np.nan, log_probs).tobytes())
    return {"text": reply.get("text", ""), "output_ids": ids, "meta_info": meta}
