"""Decode steps over random forests of prefixes, checked against plain attention on either device."""

import itertools
import random
import re
from pathlib import Path

import torch

SCRIPTS = Path(__file__).parents[2] / "scripts/models"


def head_shapes():
    """Query heads to a key-value head, and the widths of a key and a value, of each model at each TP size."""
    shapes = {(8, 512, 512)}  # of Gemma 4's full layers, which its scripts do not give
    for script in SCRIPTS.glob("*.sh"):
        sizes = {name: int(x) for name, x in re.findall(r"--([\w-]+) (\d+)\n", script.read_text())}
        heads, groups, width = sizes["num-attention-heads"], sizes["num-query-groups"], sizes["kv-channels"]
        for split in (size for size in (1, 2, 4, 8, 16) if heads % size == 0):
            if rank := sizes.get("kv-lora-rank"):
                shapes.add((heads // split, rank + sizes["qk-pos-emb-head-dim"], rank))
            elif groups % split == 0 or split % groups == 0:
                shapes.add((heads // max(groups, split), width, width))
    return sorted(shapes)


def forest(rng, requests, longest):
    """Each request's slots. It continues a part of an earlier one, which may be nothing or all of it."""
    fresh, made = itertools.count(1), []
    for _ in range(requests):
        earlier = rng.choice([[], *made])
        kept = rng.choice([len(earlier), rng.randint(0, len(earlier))])
        made.append(earlier[:kept] + list(itertools.islice(fresh, rng.choice([1, rng.randint(1, longest)]))))
    rng.shuffle(made)
    return made


def nested(*levels):
    """A level is a number of branches and their length."""
    fresh, made = itertools.count(1), [[]]
    for branches, length in levels:
        made = [path + list(itertools.islice(fresh, length)) for path in made for _ in range(branches)]
    return made


def tables(requests, device):
    indptr = torch.tensor([0, *itertools.accumulate(map(len, requests))], dtype=torch.int32)
    return indptr.to(device), torch.tensor(list(itertools.chain(*requests)), device=device)


def tensors(count, slots, shape, kv_heads, device):
    (per_kv, key_dim, value_dim), dtype = shape, torch.bfloat16 if device == "cuda" else torch.float32
    query = torch.randn(count, kv_heads * per_kv, key_dim, dtype=dtype, device=device)
    keys = torch.randn(slots, kv_heads, key_dim, dtype=dtype, device=device)
    values = keys[..., :value_dim] if key_dim > value_dim else torch.randn_like(keys)
    return query, keys, values, query.new_empty(*query.shape[:2], value_dim)


def error(requests, query, keys, values, output, sinks=None):
    """The largest, against each request on its own in fp32."""
    largest, per_kv = [], query.shape[1] // keys.shape[1]
    for q, slots, got in zip(query.float(), requests, output, strict=True):
        k, v = (x[slots].float().repeat_interleave(per_kv, 1) for x in (keys, values))
        scores = torch.einsum("hd,thd->ht", q, k) * q.shape[-1] ** -0.5
        scores = scores if sinks is None else torch.cat([scores, sinks[:, None]], 1)
        largest.append((torch.einsum("ht,thd->hd", scores.softmax(1)[:, : len(slots)], v) - got).abs().max())
    return float(torch.stack(largest).max())


def step(requests, shape, device, kv_heads=2, sinks=False):
    """Returns the error, and how many keys the step read for each key-value head."""
    from slimerl_sglang.decode.attention import attend, plan

    torch.manual_seed(0)
    query, keys, values, output = tensors(len(requests), max(map(max, requests)) + 1, shape, kv_heads, device)
    (indptr, slots), sinks = (
        tables(requests, device),
        3 * torch.randn(query.shape[1], device=device) if sinks else None,
    )
    pieces = plan(query, values, indptr, slots)
    attend(query, keys, values, output, slots, pieces, shape[1] ** -0.5, sinks)
    read = sum(int(table[: pieces.counts[kind], 3].sum()) for kind, table in enumerate(pieces.tables))
    return error(requests, query, keys, values, output, sinks), read


def draws(logits, temperature, count, device):
    from slimerl_sglang.decode.sampling import sample

    torch.manual_seed(0)
    temperatures = torch.full((count, 1), temperature, device=device)
    drawn = sample(logits.to(device).expand(count, -1), temperatures)
    return drawn.tokens.cpu(), drawn.log_probs.cpu()


def assert_drawn_from(logits, temperature, tokens, log_probs):
    expected = (logits / temperature).log_softmax(0)
    assert torch.allclose(log_probs, expected[tokens.long()], atol=1e-4)
    mean, counts = expected.exp() * len(tokens), tokens.bincount(minlength=len(logits))
    assert ((counts - mean).abs() <= 4.5 * mean.sqrt()).all()


def sparse_logits(vocab):
    """A few likely tokens in the first and the last chunks. All others are forbidden."""
    rng, logits = random.Random(0), torch.full((vocab,), -torch.inf)
    for token in (0, 1, 2047, 2048, vocab - 2, vocab - 1):
        logits[token] = 20 + rng.random()
    return logits
