"""Our layers for decode steps of few rows: their kernels, and real engines that run them under graphs."""

import json
import random

import pytest
import torch

from testkit import oracle, tiny
from tests.e2e.harness import Server
from tests.engine import few_rows
from tests.gpu.jobs import ENGINE, MARKS, SHAPE

pytestmark = MARKS

BF16_ERROR = 0.006  # relative, after up to three roundings
BF16_SLACK = 1.1  # the engine's prefill is SGLang's, and rounds in other places than transformers


@pytest.mark.parametrize(("hidden", "width"), [(2048, 6144), (960, 2560)])
def test_norms_and_products_in_a_graph(hidden, width):
    for rows in (1, 19, 64, 112):
        assert max(few_rows.mlp(rows, hidden, width, "cuda")) < BF16_ERROR


@pytest.mark.parametrize(("per_kv", "size", "normed"), [(2, 128, True), (7, 128, False), (1, 64, False)])
def test_heads_are_finished_and_only_their_slots_are_written(per_kv, size, normed):
    assert max(few_rows.heads(per_kv, size, normed, "cuda")) < BF16_ERROR


def gaps(server, checkpoint, device="cuda", most_tokens=300):
    """Return how far the engine is from transformers in fp32, and how far transformers in bf16 is."""
    rng = random.Random(0)
    prompts = [rng.choices(range(128), k=rng.randint(5, 150)) for _ in range(3)] * 8
    sampling = [{"max_new_tokens": rng.randint(2, most_tokens), "ignore_eos": True} for _ in prompts]
    body = {"input_ids": prompts, "sampling_params": sampling, "return_logprob": True}
    replies = json.loads(server.request("/generate", body)[1])

    def scored(dtype):
        network = oracle.load(checkpoint).to(device)
        for parameter in network.parameters():  # RoPE's frequencies stay in fp32
            parameter.data = parameter.data.to(dtype)
        log_probs = []
        for prompt, reply in zip(prompts, replies, strict=True):
            tokens = torch.tensor(prompt + reply["output_ids"], device=device)
            logits = network(tokens[None]).logits[0, len(prompt) - 1 : -1].float()
            log_probs.append(logits.log_softmax(-1).gather(1, tokens[len(prompt) :, None])[:, 0])
        return torch.cat(log_probs).cpu()

    exact = scored(torch.float32)
    sampled = [entry[0] for reply in replies for entry in reply["meta_info"]["output_token_logprobs"]]
    return [float((each - exact).abs().mean()) for each in (torch.tensor(sampled), scored(torch.bfloat16))]


@pytest.mark.parametrize("family", ["qwen3", "qwen2", "llama"])
@torch.no_grad()
def test_an_engine_is_as_exact_as_bf16_before_and_after_an_update(tmp_path, family):
    first = tiny.model(tmp_path / "first", family, **SHAPE)
    second = tiny.model(tmp_path / "second", family, seed=1, **SHAPE)
    flags = ENGINE.replace("bs-decode 64", "bs-decode 2 16 32")
    with Server(first, tmp_path / "engine", flags=flags) as server:
        before = gaps(server.ready(), first)
        assert server.request("/update_weights_from_disk", {"model_path": str(second)})[0] == 200
        after = gaps(server, second)
    print(f"{family}: the engine's gap and that of transformers in bf16 are {before}, and then {after}")
    assert "layers are in use" in server.output
    for ours, theirs in (before, after):
        assert ours <= theirs * BF16_SLACK
