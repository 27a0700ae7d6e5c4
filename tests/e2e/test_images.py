"""A tiny model learns, on the real stack, to name what only the image shows."""

import json
import random
import shlex

import pytest
import torch
from PIL import Image

from tests import images, oracle
from tests.e2e.harness import GAP, trained

pytestmark = [pytest.mark.e2e, pytest.mark.slow]

KEYS = shlex.quote('{"image": "images"}')
COLOURS = {"r": (200, 30, 30), "b": (30, 30, 200)}


def reward(args, sample):
    return float(sample.response[:1] == sample.label)


def guessing_model(folder):
    """It answers with either letter, and has never seen an image."""
    network, encode = oracle.load(images.model(folder)), images.tokenizer().encode
    optimizer, rng = torch.optim.Adam(network.parameters(), 1e-2), random.Random(0)
    for _ in range(30):
        texts = [f"<user>{rng.randrange(10**7, 10**8)}?<eos><assistant>{x}<eos>" for x in COLOURS]
        batch = torch.tensor(list(map(encode, texts)))
        logits = network(batch).logits[:, -3:-1]
        torch.nn.functional.cross_entropy(logits.mT, batch[:, -2:]).backward()
        optimizer.step()
        optimizer.zero_grad()
    network.save_pretrained(folder / "taught")
    (folder / "taught/model.safetensors").replace(folder / "model.safetensors")
    return folder


def write_rows(path, count, seed):
    rng, rows = random.Random(seed), []
    for i in range(count):
        letter, size = "rb"[i % 2], (rng.randrange(14, 34), rng.randrange(14, 34))
        noisy = Image.blend(Image.new("RGB", size, COLOURS[letter]), images.picture(rng.random(), size), 0.3)
        noisy.save(file := path.with_name(f"{path.stem}-{i}.jpg"))
        rows.append({"input": "<image>?", "images": [str(file)], "label": letter})
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def test_it_learns_the_colour(tmp_path):
    flags = f"""
    --hf-checkpoint {guessing_model(tmp_path / "model")} --multimodal-keys {KEYS}
    --prompt-data {write_rows(tmp_path / "train.jsonl", 80, 0)} --label-key label --apply-chat-template
    --eval-prompt-data heldout {write_rows(tmp_path / "test.jsonl", 32, 1)} --eval-interval 100
    --eval-temperature 0 --custom-rm-path {__file__}:reward --train-vision-tower --check-weight-update-equal
    --num-rollout 20 --rollout-batch-size 4 --n-samples-per-prompt 8 --rollout-max-response-len 2 --lr 2e-3
    """
    run = trained(tmp_path / "run", flags)
    before, after = run.series("eval/heldout")
    assert before < 0.7 and after > 0.95, run.output
    assert max(run.series(GAP)) < 1e-3
