"""Registers our speculation as one of SGLang's algorithms, and lifts SGLang's limits on speculation."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.managers.overlap_utils import FutureMap
from sglang.srt.plugins.hook_registry import HookType
from sglang.srt.speculative.spec_info import SpeculativeAlgorithm
from sglang.srt.speculative.spec_registry import CustomSpecAlgo

from slimerl.types.engine import OUR_SPECULATION
from slimerl_sglang.hooks import add_hook
from slimerl_sglang.speculation.rounds import QUOTA
from slimerl_sglang.speculation.side_outputs import add_masks
from slimerl_sglang.speculation.states import may_stop_unseen
from slimerl_sglang.speculation.worker import SpeculatingWorker

REPORTER = "managers.scheduler_components.metrics_reporter.SchedulerMetricsReporter"
RESULT_PROCESSOR = "managers.scheduler_components.batch_result_processor.SchedulerBatchResultProcessor"
RESERVED_SLOTS = 2 * QUOTA.value  # SGLang allocates this many cache slots beyond each running request


class Algorithm(CustomSpecAlgo):
    """Describes our speculation to the scheduler."""

    def is_ngram(self) -> bool:
        return True  # as for NGRAM, drafts have no cache, and only lengths pass from one step to the next

    def has_draft_kv(self) -> bool:
        return False

    def carries_draft_hidden_states(self) -> bool:
        return False

    def create_future_map(self, device: torch.device, pool: Any, **unused: Any) -> FutureMap:
        return FutureMap(device, self, pool, needs_cpu_seq_lens=False)  # or the host would wait for each pass

    def handle_server_args(self, settings: Any) -> None:
        settings.speculative_num_draft_tokens = QUOTA.value
        settings.speculative_num_steps = QUOTA.value - 1
        settings.speculative_eagle_topk = 1
        settings.speculative_attention_mode = "decode"


@functools.cache
def register(always: bool) -> None:
    """Register the algorithm and the hooks. The server and each scheduler call it before they use a flag."""
    worker = functools.partial(SpeculatingWorker, always)
    SpeculativeAlgorithm.register(OUR_SPECULATION, supports_overlap=True, spec_class=Algorithm)(
        lambda _: worker
    )
    hooks: list[tuple[str, Callable[..., Any], HookType]] = [
        ("server_args.ServerArgs.check_lora_server_args", _allow_adapters, HookType.AROUND),
        ("server_args.ServerArgs._generate_decode_cuda_graph_batch_sizes", _graph_sizes, HookType.REPLACE),
        ("managers.scheduler.Scheduler.handle_generate_request", _allow_masks, HookType.AROUND),
        ("managers.scheduler.Scheduler.init_req_max_new_tokens", _fit_the_cache, HookType.AFTER),
        (f"{RESULT_PROCESSOR}.add_sampling_mask_return_values", add_masks, HookType.AROUND),
        ("managers.schedule_batch.Req.update_finish_state", _stop_at_the_first, HookType.AROUND),
        (f"{REPORTER}.update_spec_metrics", _count_passes, HookType.AFTER),
        ("mem_cache.allocation_sizing.get_req_to_token_extra_context_len", _spare_places, HookType.REPLACE),
        ("layers.attention.verify_mask.maybe_create_verify_mask", _no_tree_mask, HookType.REPLACE),
    ]
    for target, hook, kind in hooks:
        add_hook(f"sglang.srt.{target}", hook, kind)


def _allow_adapters(check: Callable[[Any], None], settings: Any) -> None:
    """Check the flags of LoRA as if nothing speculated. SGLang allows it with NGRAM alone."""
    settings.override("slimerl", speculative_algorithm=None)
    check(settings)
    settings.override("slimerl", speculative_algorithm=OUR_SPECULATION)


def _graph_sizes(settings: Any, largest: int) -> list[int]:
    """Return fewer sizes of graph than SGLang would capture. Drafts fill the rows that would be padding."""
    sizes = [1, 2, 4, 8, *range(16, 256, 16), *range(256, 512, 32), *range(512, largest, 64)]
    return [size for size in sizes if size < largest] + [largest]


def _allow_masks(handle: Callable[[Any, Any], None], scheduler: Any, request: Any) -> None:
    """Take a request as if nothing speculated. SGLang would refuse one that asks for sampling masks."""
    ours = scheduler.spec_algorithm
    scheduler.spec_algorithm = SpeculativeAlgorithm.NONE
    try:
        handle(scheduler, request)
    finally:
        scheduler.spec_algorithm = ours


def _fit_the_cache(result: None, scheduler: Any, request: Any) -> None:
    """Lower a request's cap until its reserved slots fit in the cache too, or SGLang would abort it."""
    sampling = request.sampling_params
    room = scheduler.max_total_num_tokens - RESERVED_SLOTS - len(request.origin_input_ids)
    sampling.max_new_tokens = min(sampling.max_new_tokens, max(room, 1))  # the prefill gives one token
    sampling.min_new_tokens = min(sampling.min_new_tokens, sampling.max_new_tokens)


def _stop_at_the_first(update: Callable[[Any, int], None], request: Any, count: int = 1) -> None:
    """Show SGLang a request's new tokens one by one, if one before the last may end it.

    Given several tokens at once, SGLang would prefer the length cap to an earlier stop. It would also take
    the first stop string in its list, and not the earliest in the text.
    """
    if count == 1 or not may_stop_unseen(request):
        update(request, count)
        return
    tokens = request.output_ids[-count:]
    del request.output_ids[-count:]
    for kept, token in enumerate(tokens, start=1):
        request.output_ids.append(token)
        update(request, 1)
        if request.finished():
            request.kv_committed_len -= count - kept
            return


def _count_passes(result: None, reporter: Any, *args: Any, **kwargs: Any) -> None:
    """Make the engine's log give the tokens per pass, and not per round."""
    passes = reporter.spec_num_forward_ct + reporter.scheduler.draft_worker.further_passes
    # The log divides by this count. It can be 0, if a round starts before the host sees all requests end.
    reporter.spec_num_forward_ct = max(passes, 1)


def _spare_places(settings: Any) -> int:
    """Return a row's places for cache slots beyond the context. SGLang reserves more than it has room for."""
    return 4 + RESERVED_SLOTS


def _no_tree_mask(**unused: Any) -> None:
    """Skip the mask of SGLang's own way to verify drafts, which takes up to a GiB."""
