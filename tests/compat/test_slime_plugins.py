"""Plug-ins written against slime's names, run on scripted engines."""

import asyncio
import copy
import importlib
import json
import socket
import threading
from argparse import Namespace

import pytest

from slimerl import Sample
from slimerl.compat.plugins import load_hook as load_function
from slimerl.data.dumps import load_dump, save_dump
from slimerl.data.pending import PendingGroups
from slimerl.tracking.transcripts import transcribe
from slimerl.types.errors import SlimerlError, UsageError
from testkit.scripted_engine import ScriptedEngine, decode, log_prob
from testkit.stack import PLUGIN, in_a_loop, labels, row_of, says, until

NAMES = """
utils.types.Sample utils.http_utils.post utils.misc.load_function utils.misc.SingletonMeta
utils.processing_utils.load_tokenizer utils.async_utils.run rollout.sglang_rollout.GenerateState
rollout.sglang_rollout.generate rollout.sglang_rollout.generate_rollout rollout.sglang_rollout.generate_and_rm
rollout.base_types.RolloutFnTrainOutput rollout.base_types.RolloutFnEvalOutput rollout.rm_hub.async_rm
rollout.rm_hub.batched_async_rm rollout.rm_hub.math_utils rollout.rm_hub.math_dapo_utils
rollout.filter_hub.base_types.DynamicFilterOutput rollout.sft_rollout.generate_rollout
rollout.filter_hub.dynamic_sampling_filters.check_reward_nonzero_std
rollout.fully_async_rollout.generate_rollout_fully_async rollout.on_policy_distillation.reward_func
rollout.on_policy_distillation.post_process_rewards rollout.data_source.RolloutDataSourceWithBuffer
backends.megatron_utils.cp_utils.all_gather_with_cp backends.megatron_utils.cp_utils.slice_log_prob_with_cp
rollout.rm_hub.grade_answer_verl rollout.sglang_streaming_rollout.generate_streaming
"""
FILE = """
from slime.rollout.rm_hub.math_utils import grade_answer_verl
from slime.rollout.sglang_rollout import GenerateState
from slime.utils.http_utils import post
from slime.utils.types import Sample


async def generate(args, sample: Sample, sampling_params):
    state = GenerateState(args)
    if not sample.response_length:
        sample.tokens = state.tokenizer(sample.prompt)["input_ids"]
    sampling_params["max_new_tokens"] -= sample.response_length
    async with state.semaphore:
        output = await post(
            f"http://{args.sglang_router_ip}:{args.sglang_router_port}/generate",
            {"input_ids": sample.tokens, "sampling_params": sampling_params, "return_logprob": True},
        )
    new = [item[1] for item in output["meta_info"]["output_token_logprobs"]]
    sample.tokens += new
    sample.response += output["text"]
    sample.response_length += len(new)
    sample.metadata["saw_the_abort"] = state.aborted
    aborted = output["meta_info"]["finish_reason"]["type"] == "abort"
    sample.status = Sample.Status.ABORTED if aborted else Sample.Status.TRUNCATED
    return sample


def reward(args, sample):
    assert isinstance(sample, Sample)
    return float(grade_answer_verl(sample.response, sample.label))
"""
ROLLOUT = f"--rollout-function-path {PLUGIN}.rollout"


def slime(name):
    return load_function(f"slime.{name}")


@pytest.fixture
def plugin(tmp_path):
    (tmp_path / "theirs.py").write_text(FILE)
    return tmp_path / "theirs.py"


def test_every_name_resolves():
    assert all(map(slime, NAMES.split()))


def test_the_small_functions():
    values = [1.0, 2.0]
    assert slime("backends.megatron_utils.cp_utils.all_gather_with_cp")(values, 5, 2) is values
    assert slime("backends.megatron_utils.cp_utils.slice_log_prob_with_cp")(values, 5, 2) is values
    assert slime("rollout.rm_hub.math_utils.extract_answer")(r"\boxed{1} or \boxed{{2}}") == "{2}"
    score = slime("rollout.rm_hub.math_dapo_utils.compute_score")
    assert score("Answer: 7", "7") == {"score": 1, "acc": True, "pred": "7"}
    assert score("Answer: 7", "7", strict_box_verify=True)["score"] == -1

    class One(metaclass=slime("utils.misc.SingletonMeta")): ...

    assert One() is One()


@in_a_loop
async def test_a_generate_function_and_a_reward_in_a_worker_run_unchanged(stack, plugin):
    flags = f"--custom-generate-function-path {plugin}:generate --custom-rm-path {plugin}:reward"
    async with stack(f"{flags} --rollout-max-response-len 9 --n-samples-per-prompt 4", engines=2) as run:
        for engine in run.engines:
            engine.next_token = says(r"\boxed{1}")
        samples = (await run.manager.sample(0)).samples
    assert [sample.reward for sample in samples] == [0] * 4 + [1] * 4
    assert [len(set(map(row_of, engine.requests))) for engine in run.engines] == [1, 1]
    assert [len(engine.requests) - len(engine.generations) for engine in run.engines] == [1, 1]


@in_a_loop
async def test_the_hooks_of_slimes_test_of_several_pieces(stack, tmp_path, monkeypatch):
    hooks = "slime.rollout._fanout_test_helpers"
    monkeypatch.setenv("SLIME_FANOUT_TEST_COUNTER_FILE", str(tmp_path / "calls"))
    flags = f"--custom-generate-function-path {hooks}.compact_generate --rollout-max-response-len 3"
    async with stack(f"{flags} --rollout-batch-size 2 --n-samples-per-prompt 2") as run:
        samples = (await run.manager.sample(0)).samples
    assert [sample.rollout_id for sample in samples] == [0, 1, 1, 2, 2, 2, 3]
    assert sorted((tmp_path / "calls").read_text().split()) == ["0", "1", "2", "3"]
    for sample in samples:
        sample.reward = float(sample.index == 0)
    _, advantages = load_function(f"{hooks}.grpo_normalize_by_group_index")(run.inputs.args, samples)
    assert advantages == pytest.approx([2 / 3**0.5, -1 / 3**0.5, -1 / 3**0.5, 0, 0, 0, 0], abs=1e-5)


@in_a_loop
async def test_each_run_has_one_generate_state(stack):
    state = slime("rollout.sglang_rollout.GenerateState")
    for limit in (3, 4):
        async with stack(f"--rollout-max-response-len {limit}") as run:
            assert state(run.inputs.args) is state(run.inputs.args)
            assert state(run.inputs.args).sampling_params["max_new_tokens"] == limit


@in_a_loop
async def test_post_is_aborted_with_its_group(stack, plugin):
    async def reward(sample):
        await until(lambda: len(run.engine.held) == 2)
        return 1.0

    flags = f"--custom-generate-function-path {plugin}:generate --custom-rm-path {PLUGIN}.reward"
    async with stack(f"{flags} --over-sampling-batch-size 3 --partial-rollout", reward=reward) as run:
        run.engine.hold = lambda job: row_of(job.request) == 2 and len(job.tokens) == 5
        await run.manager.sample(0)
        assert [(s.response_length, s.metadata["saw_the_abort"]) for s in run.buffer[0]] == [(5, True)] * 2


@in_a_loop
async def test_a_rollout_function_may_wrap_the_built_in_one(stack, folder):
    def rollout(*arguments):
        output = slime("rollout.sglang_rollout.generate_rollout")(*arguments)
        output.metrics = (output.metrics or {}) | {"mine": 1}
        return output

    nonzero = "slime.rollout.filter_hub.dynamic_sampling_filters.check_reward_nonzero_std"
    flags = f"--dynamic-sampling-filter-path {nonzero} --eval-prompt-data few {folder}/prompts.jsonl@[:3]"
    async with stack(f"{ROLLOUT} {flags}", rollout=rollout) as run:
        made = await run.manager.sample(0)
        results, metrics = await run.manager.sample_evaluation(0)
        assert len(run.manager.pending.state(0)["pending"]) == 2
    assert [{sample.reward for sample in group} for group in made.groups] == [{0, 1}] * 2
    assert (made.metrics["mine"], metrics, labels(results["few"])) == (1, {"mine": 1}, [0, 1, 2])


@pytest.mark.parametrize("way", ["slime's loop", "its own loop", "its own thread"])
@in_a_loop
async def test_the_steps_work_on_any_loop_and_thread(stack, way):
    async def make(args, groups):
        sampling = {"max_new_tokens": 4}
        for first, second in groups:
            await slime("rollout.sglang_rollout.generate_and_rm")(args, first, sampling)
            url = f"http://{args.sglang_router_ip}:{args.sglang_router_port}/generate"
            reply = await slime("utils.http_utils.post")(url, {"text": "a", "sampling_params": sampling})
            assert len(reply["output_ids"]) == 4
            await slime("rollout.sglang_rollout.generate")(args, second, sampling)
            (second.reward,) = await slime("rollout.rm_hub.batched_async_rm")(args, [second])

    def rollout(args, rollout_id, source, evaluation):
        work = make(args, groups := source.get_samples(2))
        if way == "its own thread":
            (thread := threading.Thread(target=asyncio.run, args=[work], daemon=True)).start()
            thread.join(30)
        else:
            (asyncio.run if way == "its own loop" else slime("utils.async_utils.run"))(work)
        return slime("rollout.base_types.RolloutFnTrainOutput")(samples=groups)

    async with stack(ROLLOUT, rollout=rollout) as run:
        samples = (await run.manager.sample(0)).samples
    assert [(sample.response_length, sample.reward in (0, 1)) for sample in samples] == [(4, True)] * 4


@in_a_loop
async def test_a_reward_may_fall_back_on_a_built_in_one(stack):
    async def reward(sample):
        args = copy.copy(run.inputs.args)
        args.custom_rm_path, args.rm_type = None, "f1"
        return await slime("rollout.rm_hub.async_rm")(args, sample)

    async with stack(f"--custom-rm-path {PLUGIN}.reward --rollout-max-response-len 1", reward=reward) as run:
        run.engine.next_token = says("1")
        samples = (await run.manager.sample(0)).samples
    assert [sample.reward for sample in samples] == [0, 0, 1, 1]
    outside = Namespace(custom_rm_path=None, rm_type="f1")
    assert await asyncio.to_thread(asyncio.run, slime("rollout.rm_hub.async_rm")(outside, samples[2])) == 1


@in_a_loop
async def test_post_elsewhere_retries_only_what_may_pass(monkeypatch):
    post, server = slime("utils.http_utils.post"), await ScriptedEngine().start()
    monkeypatch.setattr(slime("utils.http_utils"), "PAUSE_SECONDS", 0)
    url, body = f"http://{server.address}/generate", {"input_ids": [9]}
    server.statuses = [503, 503]
    assert (await post(url, body))["output_ids"]
    server.statuses = [400]
    with pytest.raises(SlimerlError, match="answered 400"):
        await post(url, body)
    await server.stop()
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with pytest.raises(SlimerlError, match="cannot be reached"):
            await post(f"http://127.0.0.1:{closed.getsockname()[1]}/", body, max_retries=2)


@in_a_loop
async def test_a_subclass_of_the_data_source_is_saved_and_told(stack):
    calls = []

    class Source(slime("rollout.data_source.RolloutDataSourceWithBuffer")):
        def get_samples(self, num_samples):
            return super().get_samples(num_samples + 1)[1:]

        def save(self, rollout_id):
            super().save(rollout_id)
            calls.append(("save", rollout_id))

        def load(self, rollout_id=None):
            calls.append(("load", rollout_id, self.sample_offset))

    async with stack(f"--data-source-path {PLUGIN}.source", source=Source) as run:
        assert labels((await run.manager.sample(0)).groups) == [1, 2]
        run.manager.pending.settle(0)
        resumed = PendingGroups(run.inputs.new_source())
        resumed.restore(0, run.manager.pending.state(0))
    assert labels(resumed.draw(1, 1)) == [4]
    assert calls == [("save", 0), ("load", 0, 3)]


@in_a_loop
async def test_sft_trains_on_the_assistants_turns(stack, tmp_path):
    turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yo"}]
    (tmp_path / "chats.jsonl").write_text(json.dumps({"input": turns, "label": ""}))
    flags = f"{ROLLOUT} --prompt-data {tmp_path}/chats.jsonl"
    async with stack(flags, rollout=slime("rollout.sft_rollout.generate_rollout")) as run:
        sample = (await run.manager.sample(0)).samples[0]
    assert (decode(sample.tokens[-sample.response_length :]), sample.loss_mask) == ("Yo<eos>", [1, 1, 1])


@in_a_loop
async def test_distillation_through_the_reward(stack):
    async def reward(sample):
        teacher = Namespace(rm_url=f"http://{run.engine.address}/generate")
        return await slime("rollout.on_policy_distillation.reward_func")(teacher, sample)

    flags = f"--custom-rm-path {PLUGIN}.reward --custom-reward-post-process-path {PLUGIN}.keep"
    async with stack(flags, reward=reward) as run:
        samples = (await run.manager.sample(0)).samples
    process = slime("rollout.on_policy_distillation.post_process_rewards")
    assert process(run.inputs.args, samples) == ([0] * 4, [0] * 4)
    assert samples[0].teacher_log_probs == [log_prob(token) for token in samples[0].tokens[-8:]]


def test_the_functions_of_slimes_contract_tests():
    call = slime("rollout.base_types.call_rollout_fn")
    assert call(lambda n, evaluation: [n], 3, evaluation=False).samples == [3]
    assert call(lambda evaluation: {"set": {}}, evaluation=True).data == {"set": {}}
    buffer = [1, 2, 3]
    assert (slime("rollout.data_source.pop_first")(None, None, buffer, 2), buffer) == ([1, 2], [3])

    filters = slime("rollout.filter_hub.base_types")
    assert filters.call_dynamic_filter(None).keep and not filters.call_dynamic_filter(lambda: False).keep
    fallback = slime("rollout.filter_hub.dynamic_sampling_filters.check_reward_nonzero_std_with_fallback")
    verdict = filters.call_dynamic_filter(fallback, Namespace(reward_key=None), [Sample(reward=1.0)] * 2)
    assert (verdict.keep, verdict.reason, verdict.keep_when_insufficient) == (False, "zero_std_1.0", True)
    drops = filters.should_drop_dynamic_filter_output
    assert [drops(verdict, remaining_batch_size=n, target_data_size=4) for n in (4, 5)] == [False, True]


def test_icepop_gives_no_weight_to_a_token_out_of_bounds():
    import torch

    loss, masks, metrics = slime("backends.megatron_utils.loss.icepop_function")(
        args=Namespace(tis_clip_low=0.5, tis_clip=2.0),
        pg_loss=torch.ones(3),
        train_log_probs=[torch.tensor([0.25, 1.5, 4.0]).log()],
        rollout_log_probs=[torch.zeros(3)],
        loss_masks="as given",
        total_lengths=[5],
        response_lengths=[3],
    )
    assert (loss.tolist(), masks) == (pytest.approx([0, 1.5, 0]), "as given")
    assert metrics["tis_clipfrac"].tolist() == [1, 0, 1]


def test_what_has_no_stand_in_says_what_to_do():
    with pytest.raises(ImportError, match="--multimodal-keys"):
        slime("utils.processing_utils").encode_image_for_rollout_engine  # noqa: B018
    with pytest.raises(ImportError, match=r"slimerl\.Episode"):
        importlib.import_module("slime.agent.harness")


@in_a_loop
async def test_a_path_with_no_stand_in_is_refused_and_streaming_is_built_in(stack):
    with pytest.raises(UsageError, match="not among the stand-ins"):
        async with stack("--custom-generate-function-path slime.rollout.sleep_rollout.generate"):
            pass
    streaming = "--custom-generate-function-path slime.rollout.sglang_streaming_rollout.generate_streaming"
    async with stack(streaming) as run:
        assert [sample.response_length for sample in (await run.manager.sample(0)).samples] == [8] * 4


@in_a_loop
async def test_tau_benchs_rows_and_results(stack, tmp_path):
    def generate(args, sample, sampling):
        return Sample(prompt=sample.prompt, tokens=[9, 9], response_length=1, reward=1.0, status="truncated")

    (tmp_path / "tasks.jsonl").write_text('{"index": 0, "label": 0}\n{"index": [1], "label": 0}\n')
    rows = f"--prompt-data {tmp_path}/tasks.jsonl --input-key index"
    async with stack(f"{rows} --custom-generate-function-path {PLUGIN}.generate", generate=generate) as run:
        samples = (await run.manager.sample(0)).samples
    save_dump(f"{tmp_path}/0.pt", 0, samples)
    found = [(sample.prompt, sample.status) for sample in load_dump(tmp_path / "0.pt")]
    assert found == [(prompt, Sample.Status.TRUNCATED) for prompt in (0, 0, [1], [1])]
    assert transcribe(samples[:2], None, None, 100)["samples"][0]["status"] == "truncated"
    with pytest.raises(UsageError, match="must be a string or a list"):
        async with stack(rows):
            pass


@in_a_loop
async def test_args_are_filled_in_as_in_slime(stack):
    async with stack("--rollout-max-context-len 100 --reward-key acc") as run:
        args = run.inputs.args
    assert (args.eval_max_context_len, args.rollout_max_prompt_len, args.eval_reward_key) == (100, 99, "acc")


@in_a_loop
async def test_slimes_two_distillation_functions_mean_a_reward_of_0(stack, folder):
    teacher, module = await ScriptedEngine().start(), "slime.rollout.on_policy_distillation"
    flags = (
        f"--use-opd --rm-url http://{teacher.address}/generate --custom-rm-path {module}.reward_func "
        f"--custom-reward-post-process-path {module}.post_process_rewards --rm-type f1 "
        f"--rollout-max-response-len 1 --eval-prompt-data few {folder}/prompts.jsonl@[1:2]"
    )
    async with stack(flags) as run:
        run.engine.next_token = says("1")
        samples = (await run.manager.sample(0)).samples
        results, _ = await run.manager.sample_evaluation(0)
    await teacher.stop()
    assert [(sample.reward, len(sample.teacher_log_probs)) for sample in samples] == [(0, 1)] * 4
    assert results["few"][0][0].reward == 1
