"""Requests on their way to an engine: retries, time-outs, deaths and weight updates."""

import asyncio
from array import array
from collections import Counter
from dataclasses import replace

import pytest

from slimerl.config.model_parts import Vision
from slimerl.engine import balancing, dispatcher
from slimerl.engine.resumption import ResumableRequest
from slimerl.engine.router import answer
from slimerl.engine.timeline import Timeline
from slimerl.launch.objects import NO_OBJECTS
from slimerl.system.concurrency import now
from slimerl.types.errors import EngineRefused, SlimerlError
from slimerl.types.generation import Completion, CompletionMasks, Finish, Request
from slimerl.update_weight.probes import take_probes
from slimerl_sglang.batch_format import ANNOUNCEMENT
from testkit.scripted_engine import EOS, decode, encode, log_prob
from testkit.stack import PLUGIN, in_a_loop, labels, row_of, says, until

QUICK = "--rollout-health-check-interval 0.02"
PROMPT = encode("Go:")
STOCK = {ANNOUNCEMENT: None}  # the /server_info of an engine that takes one request in each call
DP_4 = {"tp_size": 4, "dp_size": 4, "enable_dp_attention": True}


def ask(run, **sampling):
    """Ask as a plug-in does."""
    request = {"input_ids": PROMPT, "sampling_params": {"max_new_tokens": 8} | sampling}
    return asyncio.ensure_future(answer(run.dispatcher, request | {"return_logprob": True}))


async def across_an_update(run, after, **sampling):
    run.engine.hold = lambda job: len(job.tokens) == after and run.engine.version == "0"
    reply = ask(run, **sampling)
    await until(lambda: run.engine.held)
    await run.update_weights(1)
    return await reply


@in_a_loop
async def test_a_request_goes_on_after_an_update_and_asks_for_the_rest(stack):
    async with stack() as run:
        run.engine.next_token = says("abcdefghij")
        reply = await across_an_update(run, 5, min_new_tokens=7)
    meta, second = reply["meta_info"], run.engine.requests[1]
    assert second["input_ids"] == PROMPT + encode("abcde")
    assert second["sampling_params"] == {"max_new_tokens": 3, "min_new_tokens": 2, "n": 1}
    assert (reply["text"], reply["output_ids"]) == ("abcdefgh", encode("abcdefgh"))
    assert [entry[1] for entry in meta["output_token_logprobs"]] == reply["output_ids"]
    assert meta["token_versions"] == [0] * 5 + [1] * 3
    assert (meta["prompt_tokens"], meta["completion_tokens"]) == (3, 8)


@pytest.mark.parametrize("keep_stop", [False, True])
@pytest.mark.parametrize(
    ("script", "sampling", "length"),
    [
        (encode("abSTOPcdefgh"), {"stop": ["STOP"]}, 6),
        (encode("abcdefghij"), {"stop_token_ids": encode("d")}, 4),
        ([*encode("abc"), EOS, *encode("defghi")], {}, 4),
        ([*encode("abc"), EOS, *encode("defghi")], {"ignore_eos": True}, 8),
    ],
)
@in_a_loop
async def test_an_update_at_any_token_changes_no_reply(stack, script, sampling, length, keep_stop):
    async with stack() as run:
        run.engine.next_token, sampling = says(script), sampling | {"no_stop_trim": keep_stop}
        unbroken = await ask(run, **sampling)
        assert len(unbroken["output_ids"]) == length
        for after in range(1, length + 1):
            await run.update_weights(0)
            reply = await across_an_update(run, after, **sampling)
            meta = reply["meta_info"]
            assert (reply["text"], reply["output_ids"]) == (unbroken["text"], unbroken["output_ids"])
            assert meta["finish_reason"]["type"] == unbroken["meta_info"]["finish_reason"]["type"]
            assert meta["output_token_logprobs"] == unbroken["meta_info"]["output_token_logprobs"]
            assert meta["token_versions"] == [0] * after + [1] * (length - after)


@in_a_loop
async def test_a_request_whose_state_the_engine_forgets_starts_again(stack):
    async with stack() as run:
        reply = await across_an_update(run, 5, regex="[a-z]+")
    assert run.engine.requests[1]["input_ids"] == PROMPT
    assert reply["meta_info"]["token_versions"] == [1] * 8


@in_a_loop
async def test_a_plugins_own_fields_reach_the_engine_and_its_whole_reply_comes_back(stack):
    fields = {"top_logprobs_num": 2, "return_logprob": True, "return_routed_experts": True, "novel": [1]}
    body = {"input_ids": PROMPT, "sampling_params": {"max_new_tokens": 8}, "logprob_start_len": 0} | fields
    async with stack() as run:
        run.engine.more_meta = lambda job: {"novel": len(job.tokens), "output_top_logprobs": job.tokens}
        run.engine.hold = lambda job: len(job.tokens) == 5
        asking = asyncio.ensure_future(answer(run.dispatcher, body))
        await until(lambda: run.engine.held)
        await run.update_weights(1)
        reply = await asking
    first, second = run.engine.requests
    assert fields.items() <= first.items() and fields.items() <= second.items()
    assert (first["logprob_start_len"], second.get("logprob_start_len")) == (0, None)
    meta = reply["meta_info"]
    assert [entry[1] for entry in meta["input_token_logprobs"]] == PROMPT
    assert meta["output_top_logprobs"] == reply["output_ids"]
    assert meta["finish_reason"] == {"type": "length", "length": 3}
    assert (meta["novel"], meta["engine"], meta["weight_version"]) == (3, "engine-0", "1")


@pytest.mark.parametrize("by_plugin", [False, True])
@in_a_loop
async def test_tokens_for_each_pass_are_counted_over_all_parts_without_those_of_prefills(stack, by_plugin):
    async def generate(args, sample, sampling):
        reply = await answer(run.dispatcher, {"input_ids": PROMPT, "sampling_params": sampling})
        sample.tokens = list(PROMPT)
        sample.append_response_tokens(tokens=reply["output_ids"], meta_info=reply["meta_info"])
        return sample

    flags = f"--custom-generate-function-path {PLUGIN}.generate" if by_plugin else ""
    async with stack(flags, generate=generate) as run:
        assert "rollout/spec_accept_length" not in (await run.manager.generate(0)).metrics
        # A first part has a prefill and 4 tokens in 1 pass. A second has two prefills and 1 token in 1 pass.
        run.engine.more_meta = lambda job: {"spec_verify_ct": 1, "num_retractions": int(len(job.tokens) == 3)}
        run.engine.hold = lambda job: len(job.tokens) == 5
        rollout = asyncio.ensure_future(run.manager.generate(1))
        await until(lambda: len(run.engine.held) == 4)
        await run.update_weights(1)
        assert (await rollout).metrics["rollout/spec_accept_length"] == 2.5


class Bytes:
    def decode(self, tokens, **_):
        return bytes(tokens).decode(errors="replace")


def test_a_character_may_straddle_two_parts():
    resumable = ResumableRequest(Request(tokens=[1], sampling={}), Bytes(), frozenset())
    for token, finish in zip("é".encode(), (Finish.ABORT, Finish.STOP), strict=True):
        resumable.add(Completion(finish=finish, text="?", tokens=array("q", [token])), "", 0)
    assert resumable.result().text == "é"


def test_a_stop_across_two_parts_cuts_all_that_is_known_of_each_token():
    resumable = ResumableRequest(Request(tokens=[1], sampling={"stop": ["bc"]}), Bytes(), frozenset())
    for version, text in enumerate([b"ab", b"cd"]):
        part = Completion(
            finish=Finish.ABORT,
            tokens=array("q", list(text)),
            log_probs=array("d", [-1, -2]),
            sampling_masks=CompletionMasks(ids=[0, *text], sizes=[2, 1], log_probs=[-0.5, 0]),
        )
        resumable.add(part, "", version)
    joined = resumable.result()
    assert (joined.text, joined.finish, joined.stop) == ("a", Finish.STOP, "bc")
    assert (list(joined.log_probs), joined.token_versions) == ([-1, -2, -1], [0, 0, 1])
    assert joined.sampling_masks == CompletionMasks([0, *b"ab", 0, *b"c"], [2, 1, 2], [-0.5, 0, -0.5])


@in_a_loop
async def test_updates_under_a_whole_rollout_lose_no_token(stack):
    async with stack("--rollout-batch-size 3 --sglang-server-concurrency 4", engines=2) as run:
        for engine in run.engines:
            engine.next_token, engine.hold = says("abcdefgh"), lambda job: len(job.tokens) == 3
        rollout = asyncio.ensure_future(run.manager.sample(0))
        for version in (1, 2):
            await until(lambda: sum(len(engine.held) for engine in run.engines) == 6)
            await run.update_weights(version)
        samples = (await rollout).samples
    for sample in samples:
        assert (sample.response, sample.loss_mask) == ("abcdefgh", [1] * 8)
        assert sample.rollout_log_probs == [log_prob(token) for token in sample.tokens[-8:]]
        assert sample.token_versions == [0, 0, 0, 1, 1, 1, 2, 2]
        assert sample.weight_versions == ["0", "1", "2"]


@in_a_loop
async def test_a_request_that_waits_for_a_slot_is_not_sent_during_an_update(stack):
    async with stack("--sglang-server-concurrency 1") as run:
        run.engine.hold = lambda job: True
        replies = [ask(run), ask(run)]
        await until(lambda: run.engine.held)
        async with run.dispatcher.paused():
            await asyncio.sleep(0.05)
            assert (len(run.engine.requests), run.engine.running) == (1, {})
            run.engine.release()
        assert [len(reply["output_ids"]) for reply in await asyncio.gather(*replies)] == [8, 8]


@in_a_loop
async def test_a_400_is_not_retried_and_a_503_is(stack):
    async with stack() as run:
        run.engine.statuses = [400]
        with pytest.raises(EngineRefused, match="400"):
            await ask(run)
        assert len(run.engine.requests) == 1
        run.engine.statuses = [503, 500]
        assert len((await ask(run))["output_ids"]) == 8
        assert len(run.engine.requests) == 4


@in_a_loop
async def test_retries_have_a_deadline(stack, monkeypatch):
    monkeypatch.setattr(dispatcher, "RETRY_MARGIN", -119.9)  # twice the health timeout is 120 s
    async with stack() as run:
        run.engine.statuses = [503] * 1000
        with pytest.raises(SlimerlError, match=r"engine-0 keeps failing.*503"):
            await ask(run)
        assert len(run.engine.requests) < 10


@in_a_loop
async def test_a_request_that_times_out_is_aborted_on_the_engine(stack):
    async with stack("--sglang-router-request-timeout-secs 0.3") as run:
        run.engine.hold = lambda job: True
        with pytest.raises(SlimerlError, match="--sglang-router-request-timeout-secs"):
            await ask(run)
        await until(lambda: run.engine.aborted == 1 and not run.engine.running)


@in_a_loop
async def test_a_rollout_that_times_out_leaves_nothing_running(stack):
    async with stack("--rollout-timeout 0.3") as run:
        run.engine.hold = lambda job: True
        with pytest.raises(SlimerlError, match="rollout 0 did not finish within --rollout-timeout"):
            await run.manager.sample(0)
        await until(lambda: not run.engine.running)
        assert len(run.manager.pending.state(0)["pending"]) == 2


@pytest.mark.parametrize(("death", "info"), [("gone", {}), ("gone", STOCK), ("stuck", {})])
@in_a_loop
async def test_of_a_slow_engine_and_a_dead_one_only_the_dead_one_is_dropped(stack, death, info):
    async with stack(f"{QUICK} --rollout-health-check-timeout 1.5", engines=2, info=info) as run:
        slow, dead = run.engines
        slow.hold = dead.hold = lambda job: True
        rollout = asyncio.ensure_future(run.manager.sample(0))
        await until(lambda: len(slow.held) == len(dead.held) == 2)
        if death == "gone":
            await dead.stop()
        dead.silent = death == "stuck"
        await until(lambda: len(slow.held) == 4)
        slow.release()
        groups = (await rollout).groups
        assert labels(groups) == [0, 1]
        assert {sample.engine for group in groups for sample in group} == {"engine-0"}
        assert [fault.split()[0] for fault in run.faults] == ["engine-1"]


@in_a_loop
async def test_requests_wait_for_the_only_engine_but_not_for_ever(stack):
    async with stack(f"{QUICK} --engine-start-timeout 0.2") as run:
        await run.engine.stop()
        with pytest.raises(SlimerlError, match="no engine came back"):
            await ask(run)


@in_a_loop
async def test_tokens_of_an_engine_that_lost_its_weights_are_thrown_away(stack):
    async with stack(QUICK) as run:
        run.engine.version = "default"  # it restarted between two probes
        reply = await ask(run)
    assert reply["meta_info"]["weight_version"] == "0"
    assert len(run.engine.requests) == 2
    assert "weight version default" in run.faults[0]


@in_a_loop
async def test_proxy_variables_are_ignored(stack, monkeypatch):
    for name in ("http_proxy", "HTTP_PROXY", "all_proxy"):
        monkeypatch.setenv(name, "http://127.0.0.1:1")
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    async with stack() as run:
        assert len((await run.manager.sample(0)).samples) == 4


@pytest.mark.parametrize("info", [{}, STOCK])
@in_a_loop
async def test_a_group_stays_on_one_engine_and_its_prompt_is_prefilled_first(stack, info):
    async with stack("--rollout-batch-size 6 --n-samples-per-prompt 4", engines=2, info=info) as run:
        await run.manager.sample(0)
    assert [list(map(len, engine.batches)) for engine in run.engines] == [[] if info else [15]] * 2
    rows = [Counter(map(row_of, engine.requests)) for engine in run.engines]
    assert [list(each.values()) for each in rows] == [[5, 5, 5]] * 2
    for engine, seen in zip(run.engines, rows, strict=True):
        for row in seen:
            limits = [r["sampling_params"]["max_new_tokens"] for r in engine.requests if row_of(r) == row]
            assert limits == [0, 8, 8, 8, 8]


@in_a_loop
async def test_a_sample_is_scored_while_others_of_its_batch_run_and_each_has_its_own_seed(stack):
    scored = []

    async def reward(sample):
        scored.append(sample.index)
        return 1

    objects = replace(NO_OBJECTS, reward=reward)
    info = {"enable_deterministic_inference": True}
    async with stack("--n-samples-per-prompt 3 --rollout-seed 0", info=info, objects=objects) as run:
        run.engine.hold = lambda job: job.request["sampling_params"]["sampling_seed"] > 0
        rollout = asyncio.ensure_future(run.manager.sample(0))
        await until(lambda: len(scored) == 2 and len(run.engine.held) == 4)
        run.engine.release()
        await rollout
    (batch,) = run.engine.batches
    assert [each["sampling_params"].get("sampling_seed") for each in batch] == [None, 0, 1, 2] * 2
    assert [each.get("after") for each in batch[:4]] == [None, *[batch[0]["rid"]] * 3]


@pytest.mark.parametrize("info", [{}, STOCK])
@in_a_loop
async def test_a_failed_prefill_costs_only_the_cache_hit(stack, info):
    async with stack("--rollout-batch-size 1", info=info) as run:
        run.engine.statuses = [503]
        assert [sample.response_length for sample in (await run.manager.sample(0)).samples] == [8, 8]
        assert len(run.engine.requests) == 3


@in_a_loop
async def test_a_cancelled_request_leaves_the_others_of_its_batch_running(stack):
    async with stack() as run:
        run.engine.hold = lambda job: True
        cancelled, kept = ask(run), ask(run)
        await until(lambda: len(run.engine.held) == 2)
        cancelled.cancel()
        await until(lambda: run.engine.aborted == 1)
        run.engine.release()
        assert len((await kept)["output_ids"]) == 8
    assert list(map(len, run.engine.batches)) == [2]


@pytest.mark.parametrize("wrong", [[1, object()], [1, float("nan")], [2**70], "text"])
@in_a_loop
async def test_a_request_whose_tokens_are_no_ids_fails_alone(stack, wrong):
    async with stack() as run:
        requests = [Request(tokens=each, sampling={"max_new_tokens": 8}) for each in (PROMPT, wrong, PROMPT)]
        calls = map(run.dispatcher.complete, requests)
        first, refused, last = await asyncio.gather(*calls, return_exceptions=True)
    assert len(first.tokens) == len(last.tokens) == 8
    assert isinstance(refused, EngineRefused) and "must be token ids" in str(refused)


@pytest.mark.parametrize(
    ("short", "sampling", "moved"),
    [(20, {}, 2), (10, {}, 0), (20, {"max_new_tokens": 32}, 0), (20, {"repetition_penalty": 1.1}, 0)],
)
@in_a_loop
async def test_long_requests_move_to_an_idle_engine_and_lose_no_token(
    stack, monkeypatch, short, sampling, moved
):
    monkeypatch.setattr(balancing, "WORTH_MOVING", 16)
    async with stack(engines=2) as run, run.dispatcher.group(asyncio.Event(), 4, Timeline(now)) as group:
        busy, idle = run.engines
        busy.next_token = idle.next_token = says("abcdefghij" * 4)
        busy.hold = lambda job: len(job.tokens) == 25
        sampling = {"max_new_tokens": 40} | sampling
        request = {"input_ids": PROMPT, "sampling_params": sampling, "return_logprob": True}
        replies = asyncio.gather(*(answer(run.dispatcher, request, group) for _ in range(4)))
        await until(lambda: len(busy.held) == 4)
        idle.hold = lambda job: len(job.request["input_ids"]) > len(PROMPT)
        await ask(run, max_new_tokens=short)
        await run.dispatcher.close()
        await until(lambda: len(idle.held) == moved)
        assert len(busy.running) == 4 - moved
        assert [r["input_ids"] for r in idle.generations[1:]] == [
            PROMPT + encode("abcdefghij" * 3)[:25]
        ] * moved
        busy.release(), idle.release()
        for reply in await replies:
            assert reply["text"] == ("abcdefghij" * 4)[: sampling["max_new_tokens"]]
            assert [entry[1] for entry in reply["meta_info"]["output_token_logprobs"]] == reply["output_ids"]


def dp_ranks_by_row(requests):
    ranks = {}
    for request in requests:
        ranks.setdefault(row_of(request), set()).add(request["routed_dp_rank"])
    return ranks


@in_a_loop
async def test_a_group_keeps_one_dp_rank_for_its_prefill_and_across_an_update(stack):
    async with stack("--rollout-batch-size 8 --n-samples-per-prompt 4", engines=2, info=DP_4) as run:
        for engine in run.engines:
            engine.hold = lambda job, engine=engine: len(job.tokens) == 3 and engine.version == "0"
        rollout = asyncio.ensure_future(run.manager.sample(0))
        await until(lambda: sum(len(engine.held) for engine in run.engines) == 32)
        await run.update_weights(1)
        await rollout
    for engine in run.engines:
        assert len(engine.requests) == 4 * 2 * (1 + 4)  # a prefill and four samples, before and after
        assert sorted(map(sorted, dp_ranks_by_row(engine.requests).values())) == [[0], [1], [2], [3]]


@in_a_loop
async def test_later_turns_return_to_the_dp_rank_that_has_their_history(stack):
    async with stack(info=DP_4) as run, run.dispatcher.group(asyncio.Event(), 1, Timeline(now)) as first:
        await answer(run.dispatcher, {"input_ids": PROMPT}, first)
        async with run.dispatcher.group(asyncio.Event(), 1, Timeline(now)) as second:
            for group in (second, second, first, second):
                await answer(run.dispatcher, {"input_ids": PROMPT}, group)
    assert [request["routed_dp_rank"] for request in run.engine.requests] == [0, 1, 1, 0, 1]


@in_a_loop
async def test_a_dp_rank_gets_only_its_share_of_the_engines_requests(stack):
    flags = "--rollout-batch-size 1 --n-samples-per-prompt 4 --sglang-server-concurrency 8"
    async with stack(flags, info=DP_4) as run:
        most_at_once = []
        run.engine.tokens_per_second = 2000
        run.engine.hold = lambda job: most_at_once.append(len(run.engine.running))
        await run.manager.sample(0)
    assert max(most_at_once) == 2


@in_a_loop
async def test_long_requests_move_to_an_idle_dp_rank(stack, monkeypatch):
    monkeypatch.setattr(balancing, "WORTH_MOVING", 16)
    async with stack(info=DP_4) as run, run.dispatcher.group(asyncio.Event(), 4, Timeline(now)) as group:
        run.engine.hold = lambda job: len(job.tokens) == 25
        request = {"input_ids": PROMPT, "sampling_params": {"max_new_tokens": 40}}
        replies = asyncio.gather(*(answer(run.dispatcher, request, group) for _ in range(4)))
        await until(lambda: len(run.engine.held) == 4)
        await ask(run, max_new_tokens=20)
        await until(lambda: len(run.engine.requests) == 4 + 1 + 3)
        run.engine.release()
        await replies
    assert sorted(request["routed_dp_rank"] for request in run.engine.requests[5:]) == [1, 2, 3]


@in_a_loop
async def test_each_dp_rank_is_probed_and_other_engines_are_told_of_no_rank(stack):
    async with stack(info=DP_4 | {"tp_size": 16, "dp_size": 16}) as run:
        await take_probes(run.dispatcher, run.pool.engines[0])
    assert sorted(request["routed_dp_rank"] for request in run.engine.requests) == list(range(16))
    async with stack() as run:
        await ask(run)
    assert "routed_dp_rank" not in run.engine.requests[0]


@in_a_loop
async def test_a_slow_engine_gets_fewer_groups_and_no_more_requests_than_allowed(stack):
    async with stack("--rollout-batch-size 8 --sglang-server-concurrency 2", engines=2) as run:
        slow, quick = run.engines
        slow.hold = lambda job: True
        rollout = asyncio.ensure_future(run.manager.sample(0))
        await until(lambda: len(quick.generations) == 14)
        assert len(slow.generations) <= 2
        slow.release()
        assert labels((await rollout).groups) == list(range(8))


@in_a_loop
async def test_a_response_ends_where_the_context_does(stack):
    async with stack("--rollout-max-context-len 22") as run:
        for sample in (await run.manager.sample(0)).samples:
            assert (len(sample.tokens), sample.status.value) == (22, "truncated")
            assert sample.response == decode(sample.tokens[19:])


@in_a_loop
@pytest.mark.parametrize(("sampled", "length"), [("abcdefgh", 8), ("abc#efgh", 5)])
async def test_a_request_with_an_image_goes_on_unless_the_model_wrote_an_image_token(stack, sampled, length):
    def seeing(plan):
        vision = Vision(*encode("[#]%"), (1, 1, 1), parameters=0, blocks=0, width=0, units=0)
        return replace(plan, model=replace(plan.model, vision=vision))

    async with stack(edit_plan=seeing) as run:
        run.engine.next_token = says(sampled)
        run.engine.hold = lambda job: len(job.tokens) == 5 and run.engine.version == "0"
        image = {"png": "AA", "start": 1, "rows": 1, "columns": 1}
        request = Request(tokens=encode("[#]:"), images=[image], sampling={"max_new_tokens": 8})
        reply = asyncio.ensure_future(run.dispatcher.complete(request))
        await until(lambda: run.engine.held)
        await run.update_weights(1)
        assert (await reply).text == sampled[:length]
        assert {tuple(each["image_data"]) for each in run.engine.requests} == {("data:image/png;base64,AA",)}

        wider = image | {"columns": 2}
        request = Request(tokens=encode("[##]:"), images=[wider], sampling={"max_new_tokens": 1})
        with pytest.raises(EngineRefused, match="makes 4 tokens of a prompt with images, and we 5"):
            await run.dispatcher.complete(request)
