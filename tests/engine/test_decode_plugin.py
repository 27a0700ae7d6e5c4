"""Our decode kernels inside a real engine on a CPU, in Triton's interpreter."""

import random
import statistics
import sys

import pytest
import requests
import torch
from transformers import DynamicCache

from slimerl.config.hub import read_architecture
from slimerl.plan.process_settings import server_settings
from slimerl.plan.server_flags import as_argv, decode_flags, server_flags
from slimerl.system.network import LOOPBACK, interface_variables
from slimerl.types.engine import SERVER
from testkit import oracle, tiny
from tests.e2e.harness import Command, free_port, request
from tests.engine import truncated
from tests.engine.checkpoints import with_values_times
from tests.engine.truncated import Row

pytestmark = [pytest.mark.e2e, pytest.mark.slow]

SIZES = {"head_dim": 64, "num_key_value_heads": 1, "max_position_embeddings": 1024}


def interpreted_engine(checkpoint, port, folder, user=None):
    """With the flags that turn the kernels on for a GPU."""
    user = user or {}
    model, environment = read_architecture(checkpoint), server_settings("cpu", 1)
    ours = {"model-path": (str(checkpoint),), "port": (str(port),), "max-total-tokens": ("305",)}
    ours |= {"schedule-conservativeness": ("0.01",)} | decode_flags(user, "cuda", model) | user
    argv = as_argv(server_flags({}, "cpu", model.longest_context, model, ours))
    variables = environment.defaults | environment.variables | interface_variables(LOOPBACK)
    variables["TRITON_INTERPRET"] = "1"
    return Command([sys.executable, "-m", SERVER, *argv], folder, variables)


def generate(port, prompts, sampling, **fields):
    body = {"input_ids": prompts, "sampling_params": sampling, "return_logprob": True} | fields
    with requests.Session() as session:
        session.trust_env = False  # no proxy
        # Triton's interpreter takes over a minute for the last request on a busy machine.
        return session.post(f"http://127.0.0.1:{port}/generate", json=body, timeout=600).json()


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5", "gpt_oss"])
@torch.no_grad()
def test_log_probs_equal_transformers_while_requests_join_leave_and_are_retracted(tmp_path, family):
    checkpoint, port, rng = tiny.model(tmp_path / "model", family, **SIZES), free_port(), random.Random(0)
    system = rng.choices(range(100), k=130)
    prompts = [system + rng.choices(range(100), k=length) for length in (130, 9)]

    with interpreted_engine(checkpoint, port, tmp_path / "engine") as engine:
        engine.wait_until(lambda: request(f"127.0.0.1:{port}", "/server_info")[0] == 200)
        for prefixes in ([system], [prompt[:-1] for prompt in prompts]):  # a delta net shares only at these
            generate(port, prefixes, {"max_new_tokens": 0})
        prompts *= 3
        sampling = {"temperature": 0.7, "ignore_eos": True}
        replies = generate(port, prompts, [sampling | {"max_new_tokens": n} for n in (3, 20, 18, 7, 20, 16)])
    assert "decode attention is in use" in engine.output and "sampler is in use" in engine.output
    assert ("layers are in use" in engine.output) == (family == "qwen3")
    assert any(reply["meta_info"]["num_retractions"] for reply in replies)
    network = oracle.load(checkpoint)
    for prompt, reply in zip(prompts, replies, strict=True):
        tokens = torch.tensor(prompt + reply["output_ids"])
        exact = (network(tokens[None]).logits[0, :-1] / 0.7).log_softmax(-1).gather(1, tokens[1:, None])
        sampled = [entry[0] for entry in reply["meta_info"]["output_token_logprobs"]]
        assert sampled == pytest.approx(exact[len(prompt) - 1 :, 0].tolist(), abs=1e-4)


class RoundingCache(DynamicCache):
    """Rounds to E4M3's three bits of mantissa, with no limit to the range."""

    def update(self, keys, values, *args, **kwargs):
        rounded = []
        for x in (keys, values):
            mantissa, exponent = torch.frexp(x)
            rounded.append(torch.ldexp((mantissa * 16).round() / 16, exponent))
        return super().update(*rounded, *args, **kwargs)


def logits_behind(reply, prompt, network, cache):
    tokens = torch.tensor([prompt + reply["output_ids"]])
    return network(tokens, past_key_values=cache).logits[0, len(prompt) - 1 : -1]


def mean_gap(prompts, replies, network, make_cache):
    gaps = []
    for prompt, reply in zip(prompts, replies, strict=True):
        log_probs = logits_behind(reply, prompt, network, make_cache()).log_softmax(-1)
        for step, (sampled, token, _) in enumerate(reply["meta_info"]["output_token_logprobs"]):
            gaps.append(abs(sampled - float(log_probs[step, token])))
    return statistics.mean(gaps)


def assert_masks_follow(rows, replies):
    """By the engine's own log-probs of the whole vocabulary."""
    for row, reply in zip(rows, replies, strict=True):
        meta = reply["meta_info"]
        for step, top in enumerate(meta["output_top_logprobs"]):
            log_probs = torch.tensor([log_prob for log_prob, _, _ in sorted(top, key=lambda each: each[1])])
            mask = meta["output_token_sampling_mask"][step]
            assert mask == truncated.kept_by(log_probs, row).tolist()
            among_kept = log_probs[reply["output_ids"][step]] - log_probs[mask].logsumexp(0)
            assert meta["output_token_sampling_logprobs"][step] == pytest.approx(float(among_kept), abs=1e-4)


@torch.no_grad()
def test_an_fp8_cache_follows_the_weights_and_masks_reach_the_reply(tmp_path):
    checkpoint = tiny.model(tmp_path / "model", "gpt_oss", **SIZES)  # with sinks, and windows
    network = oracle.load(checkpoint)
    large = with_values_times(2**14, checkpoint, tmp_path / "large")
    larger = with_values_times(2**24, checkpoint, tmp_path / "larger")
    port = free_port()
    address = f"127.0.0.1:{port}"
    rng = random.Random(0)
    system = rng.choices(range(100), k=40)
    prompts = [system + rng.choices(range(100), k=length) for length in (9, 2, 1)]
    sampling = {"max_new_tokens": 4, "ignore_eos": True}
    rows = [Row(top_k=1), Row(top_k=5), Row(top_k=50, top_p=0.3)]

    with interpreted_engine(large, port, tmp_path / "engine", {"kv-cache-dtype": ("fp8_e4m3",)}) as engine:
        engine.wait_until(lambda: request(address, "/server_info")[0] == 200)
        generate(port, [system], {"max_new_tokens": 0})
        before = generate(port, prompts, sampling)
        update = {"model_path": str(larger), "flush_cache": False}
        assert request(address, "/update_weights_from_disk", update)[0] == 200
        assert request(address, "/flush_cache", {})[0] == 200
        limited = [sampling | {"top_k": row.top_k, "top_p": row.top_p} for row in rows]
        vocab = network.config.vocab_size
        after = generate(port, prompts, limited, return_sampling_mask=True, top_logprobs_num=vocab)
    assert "FP8 cache is in use" in engine.output
    assert all(reply["meta_info"]["cached_tokens"] >= len(system) for reply in before)
    for replies in (before, after):
        rounding = mean_gap(prompts, replies, network, DynamicCache)
        unexplained = mean_gap(prompts, replies, network, RoundingCache)
        print(f"gap {rounding:.5f}, of which E4M3 does not explain {unexplained:.5f}")
        assert unexplained < rounding / 3
    assert_masks_follow(rows, after)
