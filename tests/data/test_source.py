import io
import random

import numpy as np
import pytest
import torch

from slimerl.config.options import DataOptions
from slimerl.data.source import PromptSource
from slimerl.types.errors import SlimerlError, UsageError
from slimerl.types.sample import Status


@pytest.fixture
def make(write, load):
    def source(texts="abcde", limit=9, pick=None, **options):
        path = write([{"input": text, "metadata": {"seen": []}} for text in texts])
        return PromptSource(load(path, limit=limit), DataOptions(**options), 2, pick)

    return source


def texts(groups):
    return "".join(group[0].prompt for group in groups)


def test_fewer_prompts_than_a_batch(make):
    source = make("ab")
    groups = source.get_samples(5) + source.get_samples(1)
    assert texts(groups) == "ababab"
    assert [(s.group_index, s.index) for group in groups for s in group] == [(i // 2, i) for i in range(12)]
    assert (source.epoch_id, source.sample_offset, len(source)) == (2, 2, 2)


def test_epoch_order(make):
    expected = ""
    for epoch in range(3):
        order = list("abcde")
        random.Random(7 + epoch).shuffle(order)
        expected += "".join(order)
    assert texts(make(rollout_shuffle=True, rollout_seed=7).get_samples(15)) == expected


def test_samples_share_nothing(make):
    first, *others = (sample for group in make("a").get_samples(2) for sample in group)
    first.tokens.append(9)
    first.metadata["seen"].append(1)
    assert [(len(sample.tokens), sample.metadata) for sample in others] == [(2, {"seen": []})] * 3


def test_long_prompts_are_passed_over(make):
    assert texts(make(["a", "long", "b"], limit=2).get_samples(4)) == "abab"
    with pytest.raises(UsageError, match="all 5 prompts are longer than 1 tokens"):
        make(limit=1).get_samples(1)


def test_the_buffer_comes_first(make):
    for pick, expected in [(None, "abcd"), (lambda buffer, n: [buffer.pop()], "cbde")]:
        source = make(pick=pick)
        source.add_samples(source.get_samples(3))
        assert source.get_buffer_length() == 3
        assert texts(source.get_samples(1) + source.get_samples(3)) == expected


def test_misuse_of_the_buffer(make):
    source = make(pick=lambda buffer, n: buffer[:n])
    with pytest.raises(SlimerlError, match="list of groups"):
        source.add_samples(source.get_samples(1)[0])
    source.add_samples(source.get_samples(1))
    with pytest.raises(SlimerlError, match="must remove"):
        source.get_samples(1)


def test_a_resume_skips_and_repeats_nothing(make):
    source = make(rollout_shuffle=True)
    pending = source.get_samples(7)[-2:]
    sample = pending[0][0]
    sample.append_response_tokens(tokens=[9], log_probs=[-0.5])
    sample.status, sample.rollout_routed_experts = Status.ABORTED, np.arange(4, dtype=np.int32)
    source.add_samples(pending)
    source.update_metadata({"level": np.int64(3)})
    state = source.state_dict()
    expected = [[s.copy() for s in group] for group in source.get_samples(9)]
    sample.tokens.append(10)  # too late for the snapshot

    torch.save(state, file := io.BytesIO())
    resumed = make(rollout_shuffle=True)
    resumed.get_samples(1)
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    groups = resumed.get_samples(9)
    routes = groups[0][0].rollout_routed_experts
    assert (routes.dtype, routes.tolist()) == (np.int32, [0, 1, 2, 3])
    groups[0][0].rollout_routed_experts = expected[0][0].rollout_routed_experts = None
    assert (groups, resumed.get_metadata()) == (expected, {"level": 3})


def test_no_prompt_file():
    source = PromptSource(None, DataOptions(), 2)
    assert [(s.prompt, s.index) for s in source.get_samples(2)[1]] == [("", 2), ("", 3)]
    assert len(source) == 0
