"""Answers the calls of one episode, and turns its branches into samples."""

import asyncio
import contextlib
import json
import re
import secrets
from array import array
from collections.abc import Awaitable, Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

from slimerl.agents.calls import Answer, ApiError, Call, ContextOverflow
from slimerl.agents.history import Branch, History, Prompt, Reply
from slimerl.system.concurrency import in_thread, now, together
from slimerl.types.chat import ChatFormat, Message, ReplyParser, ToolCall
from slimerl.types.engine import Json
from slimerl.types.sample import Sample, Status

# A thread has a heap of its own. In the one that requests fragment, a tokenizer is three times slower.
ENCODER = ThreadPoolExecutor(1, "encoder")
LONG_TEXT = 1 << 16  # characters whose encoding would hold up the other episodes
OPEN_THOUGHT = re.compile(r"(<[\w:]*think\w*>|\[THINK\])\s*$")
TOOL_ERROR = re.compile(r"\s*(error\b|an error occurred|traceback \(most recent)", re.IGNORECASE)


@dataclass(frozen=True)
class Policy:
    """The model, as one episode may use it."""

    chat: ChatFormat
    parser: ReplyParser
    generate: Callable[[Sequence[int], Json], Awaitable[Json]]  # from ids and sampling parameters
    sampling: Json  # its max_new_tokens is for all calls together
    max_context: int
    max_calls: int


class Session:
    def __init__(self, policy: Policy) -> None:
        self._policy, self._chat, self._history = policy, policy.chat, History(policy.chat)
        self._calls = self._sampled = self._prompted = self._reused = self._unparsed = 0
        self._tool_errors: set[int] = set()
        self._truncated = False
        self._open, self._idle_since, self._idle = 0, now(), 0.0

    @property
    def answered(self) -> bool:
        return bool(self._history.turns)

    def start_clock(self) -> None:
        """The agent has its process."""
        self._idle_since = now()

    async def tokenize(self, call: Call) -> tuple[Prompt, "array[int]"]:
        try:
            prompt = self._history.match(call)
        except ValueError as error:
            raise ApiError(str(error), "messages") from None
        arguments = prompt.new_text, bool(prompt.known)
        if len(prompt.new_text) > LONG_TEXT:
            new = await in_thread(self._chat.encode, *arguments)
        else:
            new = await asyncio.wrap_future(ENCODER.submit(self._chat.encode, *arguments))
        return prompt, prompt.known + array("i", new)

    async def admit(self, call: Call) -> tuple[Prompt, "array[int]"]:
        """Checks all that can refuse a call, so that a stream need not begin before that."""
        policy = self._policy
        if self._calls + call.choices > policy.max_calls:
            raise ApiError(f"this episode has used up --max-episode-calls {policy.max_calls}")
        self._calls += call.choices  # refused ones too, or an agent could loop on them
        if call.tools and call.may_call and not policy.parser.reads_calls:
            raise ApiError("tools need the run to name a parser with --sglang-tool-call-parser", "tools")
        prompt, tokens = await self.tokenize(call)
        if len(tokens) >= policy.max_context:
            raise ContextOverflow(len(tokens), policy.max_context)
        for key, message in zip(prompt.keys, call.messages, strict=True):
            if message.role == "tool" and (message.is_error or TOOL_ERROR.match(message.content)):
                self._tool_errors.add(key)
        return prompt, tokens

    async def answer(
        self,
        call: Call,
        prompt: Prompt,
        tokens: "array[int]",
        deliver: Callable[[list[Answer]], Awaitable[None]],
    ) -> None:
        """The replies are trained only if `deliver` returns."""
        with self._waiting():
            work = [self._sample(call, prompt, tokens) for _ in range(call.choices)]
            results = await together(work) if call.choices > 1 else [await work[0]]
        # Before they are sent, since the agent's next call may come at once.
        turns = [self._history.add(prompt, tokens, x, call.prefill) for x, _ in results if x.tokens]
        try:
            await deliver([answer for _, answer in results])
        except BaseException:
            for turn in turns:
                self._history.withdraw(turn)
            raise
        self._sampled += sum(answer.tokens for _, answer in results)
        self._truncated |= any(answer.cut for _, answer in results)
        self._prompted, self._reused = self._prompted + len(tokens), self._reused + len(prompt.known)

    def pieces(self, drawn: Sample) -> list[Sample]:
        """One for each branch. The one that holds the last reply comes last."""
        order = {turn: place for place, turn in enumerate(self._history.turns)}
        branches = [branch for branch in self._history.branches if branch.turns]
        status = Status.TRUNCATED if self._truncated else Status.COMPLETED
        branches.sort(key=lambda branch: order[branch.turns[-1]])
        return [replace(_piece(drawn, branch), status=status) for branch in branches]

    def statistics(self) -> Json:
        return {
            "calls": len(self._history.turns),
            "branches": sum(bool(branch.turns) for branch in self._history.branches),
            "sampled_tokens": self._sampled,
            "prompt_tokens": self._prompted,
            "reused_tokens": self._reused,
            "tool_errors": len(self._tool_errors),
            "unparsed_calls": self._unparsed,
            "environment_time": self._idle + (0 if self._open else now() - self._idle_since),
        }

    @contextlib.contextmanager
    def _waiting(self) -> Iterator[None]:
        """While no call is open, the time is the environment's."""
        self._idle += 0 if self._open else now() - self._idle_since
        self._open += 1
        try:
            yield
        finally:
            self._open, self._idle_since = self._open - 1, now()

    async def _sample(self, call: Call, prompt: Prompt, tokens: "array[int]") -> tuple[Reply, Answer]:
        policy, sampling = self._policy, self._policy.sampling
        room = policy.max_context - len(tokens)
        budget = room if sampling["max_new_tokens"] is None else sampling["max_new_tokens"] - self._sampled
        sampled: Sequence[int] = ()
        meta: Json = {"finish_reason": {"type": "length"}}
        if (limit := min(room, budget, call.max_tokens or room)) > 0:
            stop = [*(sampling["stop"] or ()), *call.stop] or None
            # Not as a list, which every garbage collection would walk while the request waits.
            result = await policy.generate(tokens, sampling | {"max_new_tokens": limit, "stop": stop})
            sampled, meta = result["output_ids"], result["meta_info"]
            if meta["finish_reason"]["type"] == "abort":  # the group is not needed, so the episode is ending
                await asyncio.Future()

        matched = meta["finish_reason"].get("matched")
        ended = bool(sampled) and (sampled[-1] in self._chat.end_tokens or isinstance(matched, int))
        shown = len(sampled) - ended
        said = text = self._chat.decode(sampled[:shown])
        if stopped := (matched if isinstance(matched, str) and matched in text else None):
            said = text.partition(stopped)[0]
            while not said.startswith(text):
                text = self._chat.decode(sampled[: (shown := shown - 1)])
        rest = said[len(text) :]
        if sampling["skip_special_tokens"]:
            said = self._chat.decode(sampled[:shown], skip_special_tokens=True) + rest
        message = await self._parse(said, prompt.text[-32:], call)
        cut = meta["finish_reason"]["type"] == "length" and not ended
        answer = Answer(message, cut, stopped, len(tokens), meta.get("cached_tokens", 0), len(sampled))
        return Reply(sampled, meta, message, shown, text, rest), answer

    async def _parse(self, text: str, prompt_end: str, call: Call) -> Message:
        parser, opened = self._policy.parser, OPEN_THOUGHT.search(prompt_end)
        whole = opened[0] + text if opened else text  # a parser finds no reasoning without its opening tag
        reasoning, content = await parser.split_reasoning(whole) if text else ("", whole)
        if content == whole:
            content = whole = text
        written = whole[: whole.rfind(content)] if content in whole else ""
        made: tuple[ToolCall, ...] = ()
        if call.tools and call.may_call and content.strip():
            beside, found = await parser.split_calls(content, call.tools)
            if found and all(_is_object(arguments) for _, arguments in found):
                # Nine letters and digits, which Mistral's templates insist on.
                made = tuple(ToolCall(secrets.token_hex(5)[1:], *each) for each in found)
                content = beside
            elif found or beside.strip() != content.strip():  # the agent gets what the parser dropped
                self._unparsed += 1
        return Message("assistant", content, reasoning, made, written_reasoning=written)


def _is_object(arguments: str) -> bool:
    try:
        return isinstance(json.loads(arguments), dict)
    except (ValueError, RecursionError):
        return False


def _piece(drawn: Sample, branch: Branch) -> Sample:
    """Replies that are trained in another branch are a part of its prompt, or are masked."""
    piece, end = drawn.copy(), branch.turns[0].start
    piece.tokens = branch.tokens[:end].tolist()
    for turn in branch.turns:
        piece.append_response_tokens(tokens=branch.tokens[end : turn.start].tolist(), trainable=False)
        meta, end = turn.reply.meta, turn.end
        piece.append_response_tokens(
            tokens=list(turn.reply.tokens), log_probs=meta["log_probs"], meta_info=meta
        )
    piece.response = branch.turns[-1].reply.message.content
    return piece
