"""Makes engines with random weights write recorded text, so that drafts are accepted as in a real run.

The table, the choice of drafts and every kernel work as usual. Only the logit of each recorded token is
raised, by a plug-in of SGLang's. So a figure that is measured in this way is a simulation.
"""

import os
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from benchmarks.workloads import ROOT, GroupLengths

SCRIPT_VARIABLE = "SLIMERL_BENCHMARK_SCRIPT"
FORWARD = "sglang.srt.managers.tp_worker.TpModelWorker.forward_batch_generation"
SAMPLE = "sglang.srt.model_executor.model_runner.ModelRunner.sample"
CERTAIN = 1e4  # a logit that is always drawn
FLAGS = "--max-logprob-gap 100"  # the engine then reports a log-prob of 0 for each token

type RecordedGroup = list[list[int]]  # the tokens of each response


def variables_for(groups: list[GroupLengths], recorded: list[RecordedGroup], folder: Path) -> dict[str, str]:
    """Write the groups' text and the plug-in into `folder`. Return the variables for a job to load both."""
    torch.save(_script(groups, recorded), folder / "script.pt")
    distribution = folder / "replayed_text-0.dist-info"
    distribution.mkdir()
    (distribution / "METADATA").write_text("Metadata-Version: 2.1\nName: replayed-text\nVersion: 0\n")
    (distribution / "entry_points.txt").write_text(f"[sglang.srt.plugins]\nreplayed = {__name__}:register\n")
    paths = [str(folder), str(ROOT), os.environ.get("PYTHONPATH", "")]
    return {SCRIPT_VARIABLE: str(folder / "script.pt"), "PYTHONPATH": os.pathsep.join(filter(None, paths))}


def _script(groups: list[GroupLengths], recorded: list[RecordedGroup]) -> dict[str, Any]:
    """Join recorded groups until each group's responses are long enough. No text is used twice."""
    unused = iter(recorded)
    lengths = []
    texts = []
    for group in groups:
        responses: RecordedGroup = [[] for _ in group.responses]
        while any(len(text) < length for text, length in zip(responses, group.responses, strict=True)):
            further = next(unused, None)
            if further is None:
                raise ValueError("too little text was recorded for these groups")
            responses = [text + more for text, more in zip(responses, further, strict=True)]
        for text, length in zip(responses, group.responses, strict=True):
            lengths.append((group.prompt, length))
            texts.append(torch.tensor([0] * group.prompt + text[:length]))
    return {"lengths": lengths, "texts": torch.nn.utils.rnn.pad_sequence(texts, batch_first=True)}


def register() -> None:
    """Add the hooks. SGLang calls this in each of an engine's processes."""
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    replay = Replay(torch.load(os.environ[SCRIPT_VARIABLE]))
    HookRegistry.register(FORWARD, replay.assign_texts, HookType.AROUND)
    HookRegistry.register(SAMPLE, replay.raise_logits, HookType.BEFORE)


class Replay:
    """Knows a request by the lengths of its prompt and its response. Any other request is left alone."""

    def __init__(self, script: dict[str, Any]) -> None:
        self._texts = script["texts"]
        self._free_texts: dict[tuple[int, int], list[int]] = defaultdict(list)
        for index, lengths in enumerate(script["lengths"]):
            self._free_texts[lengths].append(index)
        self._text_of_request: dict[str, int] = {}
        self._text_of_slot = torch.empty(0)

    def assign_texts(self, forward: Callable[..., Any], worker: Any, batch: Any, **options: Any) -> Any:
        if not len(self._text_of_slot):
            slots = len(batch.req_to_token_pool.req_to_token)
            self._text_of_slot = torch.full((slots,), -1, device=batch.device)
            self._texts = self._texts.to(batch.device)
        if batch.forward_mode.is_extend():
            texts = torch.tensor([self._text_of(request) for request in batch.reqs])
            self._text_of_slot[batch.req_pool_indices] = texts.to(batch.device, non_blocking=True)
        return forward(worker, batch, **options)

    def raise_logits(self, runner: Any, output: Any, batch: Any) -> None:
        texts = self._text_of_slot[batch.req_pool_indices]
        tokens = self._texts[texts, batch.seq_lens.clamp(max=self._texts.shape[1] - 1)]
        logits = output.next_token_logits
        raised_by = torch.where(texts < 0, 0.0, CERTAIN).to(logits.dtype)
        logits.scatter_add_(1, tokens[:, None], raised_by[:, None])

    def _text_of(self, request: Any) -> int:
        if request.rid not in self._text_of_request:  # a retracted request is prefilled again
            free = self._free_texts[len(request.origin_input_ids), request.sampling_params.max_new_tokens]
            self._text_of_request[request.rid] = free.pop() if free else -1
        return self._text_of_request[request.rid]
