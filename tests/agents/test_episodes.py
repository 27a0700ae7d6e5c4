"""Agents in processes of their own: what they get, how they fail, and what is trained of them."""

import asyncio
import json
import os
import shlex
import sys

import psutil
import pytest

from slimerl.rollout.batch_builder import rewarded
from slimerl.types.credentials import masked_options
from slimerl.types.errors import SlimerlError, UsageError
from slimerl.types.sample import Status
from tests.agents import agents
from tests.agents.support import AGENTS, FLAGS, HELLO, trained
from tests.stack import in_a_loop, until

FUNCTION = f"--agent-function-path {AGENTS}.by_label"
COMMAND = "--agent-command " + shlex.quote(f"{sys.executable} -S {agents.__file__}")
FAILED = "rollout/episode/failed/"


@pytest.fixture
def rows(tmp_path):
    """The flags for one rollout over rows with this metadata."""

    def write(*each, prompt="Hello", size=None, samples=1):
        lines = [{"input": prompt, "label": i, "metadata": x} for i, x in enumerate(each)]
        (tmp_path / "rows.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
        sizes = f"--rollout-batch-size {size or len(each)} --n-samples-per-prompt {samples}"
        return f"{FLAGS} --prompt-data {tmp_path}/rows.jsonl {sizes}"

    return write


def alive(note):
    return list(filter(psutil.pid_exists, map(int, note.read_text().split())))


@pytest.mark.parametrize("agent", [FUNCTION, COMMAND], ids=["function", "command"])
@in_a_loop
async def test_failed_episodes_are_counted_by_cause_and_leave_nothing(stack, rows, tmp_path, agent, caplog):
    fates = ["raise", "exit", "kill", "hang", "rubbish", "nan", "keyless", "silent", "flood", "daemon", None]
    flags = rows(*({"fate": fate, "note": str(tmp_path / "note")} for fate in fates))
    async with stack(f"{flags} {agent} --episode-timeout 4") as run:
        rollout = await run.manager.sample(0)
        assert len((tmp_path / "note").read_text().split()) == 4
        assert alive(tmp_path / "note") == []
        kept, rewards, _ = rewarded(rollout.samples, run.inputs.config, run.inputs.hooks, 512)
    counts = {name.removeprefix(FAILED): n for name, n in rollout.metrics.items() if name.startswith(FAILED)}
    assert counts == {"crash": 3, "timeout": 1, "no_reward": 3, "no_call": 1}
    assert [(x.status, x.reward) for x in rollout.samples[:8]] == [
        (Status.FAILED, None)
    ] * 8  # not --rm-type's
    assert ([sample.label for sample in kept], rewards) == ([8, 9, 10], [0, 1, 0])
    assert "KeyError: '**********'" in rollout.samples[0].episode["output"]
    assert "ran past --episode-timeout 4. The end of its output:\nworking" in caplog.text
    assert "sk-" not in caplog.text + repr(rollout.samples)


@in_a_loop
async def test_too_many_failures_stop_the_run_with_the_commonest_cause(stack, rows):
    flags = rows(*[{}, {"fate": "rubbish"}, {"fate": "rubbish"}, {"fate": "raise"}] * 4, samples=4)
    async with stack(f"{flags} {FUNCTION}") as run:
        with pytest.raises(
            SlimerlError, match=r"(?s)48 of 64.*commonest cause is no_reward, with 32.*well done"
        ):
            await run.manager.sample(0)


@in_a_loop
async def test_an_agent_gets_its_row_as_written_and_only_its_own_key(stack, rows, monkeypatch):
    for name in ("SLIMERL_ENGINE_KEY", "ANTHROPIC_AUTH_TOKEN", "OPENAI_API_KEY"):
        monkeypatch.setenv(name, "secret")
    monkeypatch.setenv("NO_PROXY", "inside")
    flags = rows({"a": [1]}, prompt=HELLO)
    async with stack(f"{flags} --apply-chat-template --agent-function-path {AGENTS}.describing") as run:
        (sample,) = (await run.manager.sample(0)).samples
    task, variables = sample.reward["task"], sample.reward["variables"]
    assert (task["prompt"], task["label"], task["metadata"]) == (HELLO, 0, {"a": [1]})
    assert sample.reward["pid"] != os.getpid()
    assert variables["OPENAI_BASE_URL"] == task["base_url"] == variables["ANTHROPIC_BASE_URL"] + "/v1"
    assert variables["OPENAI_API_KEY"] == variables["ANTHROPIC_API_KEY"] == "KEY"
    assert (variables["OPENAI_AGENTS_DISABLE_TRACING"], variables["NO_PROXY"]) == ("1", "inside,127.0.0.1")
    assert "secret" not in variables.values()


@in_a_loop
async def test_an_episode_is_scored_once_and_each_piece_holds_its_reward(stack, rows, tmp_path):
    flags = rows({}, {"reward": 0.25}) + f" --eval-prompt-data held {tmp_path}/rows.jsonl"
    flags += f" --agent-function-path {AGENTS}.branching --custom-rm-path {AGENTS}.last_reply"
    async with stack(f"{flags} --rollout-max-response-len 10 --overlong-buffer-len 2", seen=[]) as run:
        samples = (await run.manager.sample(0)).samples
        assert trained(samples) == sorted(run.engine.sampled)
        assert [(x.rollout_id, x.reward) for x in samples] == [(0, 1), (0, 1), (1, 0.25), (1, 0.25)]
        assert run.inputs.args.seen == [samples[1].response]
        assert len(samples[1].response) == 3
        # Nine sampled tokens of ten, whatever a piece holds.
        assert rewarded(samples, run.inputs.config, run.inputs.hooks, 512)[1] == [0.5, 0.5, -0.25, -0.25]
        metrics = (await run.manager.generate(1)).metrics
        await run.manager.evaluate()
        (evaluation,) = run.records("metrics")
    assert (metrics["rollout/raw_reward"], metrics["rollout/response_len/mean"]) == (2.25 / 2, 9)
    assert (metrics["rollout/episode/calls"], metrics["rollout/episode/branches"]) == (3, 2)
    assert 0 < metrics["rollout/episode/reused_ratio"] < 1
    assert 0 < metrics["rollout/episode/environment_time"] < metrics["perf/rollout_time"]
    assert (evaluation["eval/held"], evaluation["eval/held/episode/calls"]) == (3.25 / 2, 3)


@in_a_loop
async def test_the_agents_of_an_aborted_group_are_ended_and_start_again(stack, rows, tmp_path):
    note = tmp_path / "note"
    note.touch()
    flags = rows({"fate": "hang", "note": str(note)}, {"fate": "wait", "note": str(note)}, size=1)
    async with stack(f"{flags} {FUNCTION} --over-sampling-batch-size 2") as run:
        for rollout_id in range(2):
            note.write_text("")
            rollout = await run.manager.sample(rollout_id)
            assert ([x.label for x in rollout.samples], rollout.metrics[f"{FAILED}crash"]) == ([1], 0)
            assert (len(note.read_text().split()) >= 2, alive(note)) == (True, [])
            ((waiting,), *_) = run.buffer
            assert (waiting.label, waiting.response_length, waiting.episode) == (0, 0, None)
            run.manager.pending.source.sample_offset = 1


@in_a_loop
async def test_no_more_agents_run_at_once_than_allowed(stack, rows):
    async with stack(f"{rows({}, {}, samples=3)} {FUNCTION} --max-concurrent-episodes 2") as run:
        run.engine.hold = lambda job: True
        rollout = asyncio.ensure_future(run.manager.sample(0))
        await until(lambda: len(run.engine.held) == 2)
        await asyncio.sleep(0.3)
        assert len(run.engine.generations) == 2
        run.engine.release()
        assert len((await rollout).samples) == 6


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (f"{FUNCTION} --partial-rollout", "an agent's state cannot be saved"),
        (f"{FUNCTION} {COMMAND}", "exclude each other"),
        (f"{FUNCTION} --custom-generate-function-path a.b", "the agent generates"),
        (f"{FUNCTION} --rm-type deepscaler --sglang-reasoning-parser qwen3", "looks for </think>"),
        (f"{FUNCTION} --agent-port 99999", "cannot listen at --agent-host"),
        (f"--agent-function-path {AGENTS}.nothing", "(?s)cannot be loaded.*no attribute 'nothing'"),
        (f"--agent-function-path {AGENTS}.two_arguments", r"must be callable as \(task\)"),
        ("--agent-command 'no-such-program --fast'", "there is no program no-such-program"),
        ("--agent-command 'echo ('", "is not a shell command"),
        ("--agent-command ' '", "--agent-command"),
    ],
)
@in_a_loop
async def test_what_cannot_run_is_refused_at_the_start(stack, flags, message):
    with pytest.raises(UsageError, match=message):
        async with stack(flags):
            pass


def test_a_secret_in_the_command_is_not_recorded():
    command = "SEARCH_API_KEY=abc python agent.py --token 'a b' --max-tokens 9"
    recorded = masked_options({"agent_command": command})["agent_command"]
    assert recorded == "SEARCH_API_KEY=********** python agent.py --token ********** --max-tokens 9"


@in_a_loop
async def test_with_deterministic_each_call_has_its_own_seed_in_every_run(stack, rows):
    flags = f"{rows({}, {}, samples=3)} {FUNCTION} --deterministic"
    seeds = []
    for more in ("", "--max-concurrent-episodes 1"):
        async with stack(f"{flags} {more}", info={"enable_deterministic_inference": True}) as run:
            await run.manager.sample(0)
            seeds.append({each["sampling_params"]["sampling_seed"] for each in run.engine.generations})
    assert seeds[0] == seeds[1] and len(seeds[0]) == 6
