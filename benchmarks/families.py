"""Measures the trainer's TFLOP/s for each family on one GPU: `python -m benchmarks.families [NAME...]`.

A model has random weights and its released layer sizes, but few layers and few experts. Its vocabulary is
cut as its layers are, so that the output layer keeps its share of the work, or further to save memory. Each
result is kept, and the table is made from all that are there.
"""

import argparse
import json
import math
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from benchmarks import training
from benchmarks.contenders import Slimerl, hide_transformer_engine
from benchmarks.workloads import RESULTS, GroupLengths, samples_of
from slimerl.config.architecture import Architecture
from slimerl.config.hub import read_architecture
from testkit import released
from testkit.own_process import in_own_process

FOLDER = RESULTS / "families"
# Its samples are longer than any family's window, and groups fill a micro-batch exactly.
GROUP = GroupLengths(prompt=1024, responses=[1536, 1536])
GROUP_TOKENS = GROUP.prompt + sum(GROUP.responses)
UPDATE_FLOPS = 500e12  # one to two seconds on Hopper
VOCAB_MULTIPLE = 128
MOST_EMBEDDINGS = 70e6  # parameters; with their optimizer's state, they take over 1 GiB


@dataclass(frozen=True, kw_only=True)
class Cut:
    """Says how a released model is made small.

    With 1/N of the experts and as many for each token, an expert gets the tokens that it gets at EP N.
    """

    layers: int
    micro_batch: int = 8192  # tokens
    fields: dict[str, Any] = field(default_factory=dict)  # of config.json, beside layers and vocabulary


CUTS = {
    "qwen3-1.7B": Cut(layers=6),
    "qwen3-8B": Cut(layers=2),
    "qwen3-30B-A3B": Cut(layers=4, fields={"num_experts": 16}),
    "qwen3-vl-2B": Cut(layers=6),
    "qwen3-vl-30B-A3B": Cut(layers=4, fields={"num_experts": 16}),
    "qwen3-next-80B-A3B": Cut(layers=4, fields={"num_experts": 16}),
    "minimax-m2": Cut(layers=1, fields={"num_local_experts": 32, "attn_type_list": [1]}),
    "phi-4": Cut(layers=1),
    "mimo-7B": Cut(layers=2),
    "gemma3-4B": Cut(layers=6, micro_batch=4096),
    "gemma4-31B": Cut(
        layers=2, micro_batch=4096, fields={"layer_types": ["sliding_attention", "full_attention"]}
    ),
    "gemma4-26B-A4B": Cut(layers=6, micro_batch=4096, fields={"num_experts": 8}),
    "nemotron-h-8B": Cut(layers=5, micro_batch=4096, fields={"hybrid_override_pattern": "M-M*-"}),
    "nemotron3-nano-30B-A3B": Cut(
        layers=7, fields={"hybrid_override_pattern": "MEMEM*E", "n_routed_experts": 8}
    ),
    "nemotron3-super-120B-A12B": Cut(
        layers=3, fields={"hybrid_override_pattern": "M*E", "n_routed_experts": 32}
    ),
}


def measure(name: str) -> training.Results:
    """Time one update of the model. The same batch runs once before, so that nothing is left to compile."""
    cut = CUTS[name]
    hide_transformer_engine()  # transformers, which writes the model, may import Megatron
    with tempfile.TemporaryDirectory() as folder:
        whole = read_architecture(released.config_only(Path(folder) / "whole", name))
        share = min(cut.layers / whole.layers, MOST_EMBEDDINGS / whole.embeddings)
        vocab = VOCAB_MULTIPLE * round(share * whole.vocab / VOCAB_MULTIPLE)
        with torch.device("cuda"):
            checkpoint = released.model(
                Path(folder) / "cut", name, num_hidden_layers=cut.layers, vocab_size=vocab, **cut.fields
            )
        torch.cuda.empty_cache()
        update = Slimerl(checkpoint, f"--max-tokens-per-gpu {cut.micro_batch}")
        model = update.setup.plan.model
        batch = samples_of([GROUP] * _groups(model, cut.micro_batch), vocab=vocab)
        update(batch)
        graphs_before = training.compiled_graphs()
        result = training.timed(update, batch)
    return result | {
        "compilations": training.compiled_graphs() - graphs_before,
        "card": torch.cuda.get_device_name(),
        "layers": [model.layers, whole.layers],
        "experts": [model.experts, whole.experts],
        "vocabulary": vocab,
        "share of the output layer": 1 - _group_flops(model, logits=False) / _group_flops(model),
    }


def _groups(model: Architecture, micro_batch: int) -> int:
    """Return the number of groups that make UPDATE_FLOPS, in whole micro-batches."""
    in_a_micro_batch = micro_batch // GROUP_TOKENS
    return in_a_micro_batch * math.ceil(UPDATE_FLOPS / (in_a_micro_batch * _group_flops(model)))


def _group_flops(model: Architecture, logits: bool = True) -> int:
    """Count the FLOPs of both passes over one group."""
    keys = [*range(1, GROUP.prompt + 1)]
    for length in GROUP.responses:
        keys += range(GROUP.prompt + 1, GROUP.prompt + length + 1)
    window = model.sliding_window or max(keys)
    return 3 * model.forward_flops(
        tokens=GROUP_TOKENS,
        attended=sum(keys),
        loss_tokens=sum(GROUP.responses) if logits else 0,
        past_window=sum(max(count - window, 0) for count in keys),
    )


def table() -> Iterator[str]:
    """Yield the lines of a Markdown table, without the models that have not run."""
    files = {name: FOLDER / f"{name}.json" for name in CUTS}
    results = {name: json.loads(path.read_text()) for name, path in files.items() if path.exists()}
    yield ", ".join(sorted({result["card"] for result in results.values()}))
    yield ""
    yield "| model | layers | experts | vocabulary | micro-batch | output layer | TFLOP/s |"
    yield "|---|---|---|---|---|---|---|"
    for name, result in results.items():
        rate = f"{result['tflop'] / result['trainer seconds']:.0f}"
        if result["compilations"]:
            rate += ", while compiling"
        cells = [
            name,
            "{} of {}".format(*result["layers"]),
            "{} of {}".format(*result["experts"]) if any(result["experts"]) else "",
            f"{result['vocabulary']:,}",
            f"{result['size']:,}",
            f"{result['share of the output layer']:.0%}",
            rate,
        ]
        yield f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", choices=[*CUTS], help="default: all")
    names = parser.parse_args().names or [*CUTS]
    FOLDER.mkdir(parents=True, exist_ok=True)
    for name in names:
        # A process can hold only one trainer.
        result = json.dumps(measure(name) if len(names) == 1 else in_own_process(measure, name))
        unfinished = FOLDER / f"{name}.part"  # another model's process may be reading the folder
        unfinished.write_text(result)
        unfinished.replace(FOLDER / f"{name}.json")
        print(name, result, flush=True)
    print(*table(), sep="\n")


if __name__ == "__main__":
    main()
