"""Shows a rollout dump in the terminal."""

import numbers
from collections import defaultdict
from pathlib import Path
from statistics import fmean, mean
from typing import Any

from rich.console import Console
from rich.padding import Padding
from rich.text import Text

from slimerl.data.dumps import load_dump
from slimerl.data.tokenizer import load_tokenizer
from slimerl.tracking.console import printable
from slimerl.tracking.trajectories import trajectory_rewards
from slimerl.tracking.transcripts import Span, transcribe
from slimerl.types.errors import UsageError
from slimerl.types.sample import Group, Sample, Status

STYLES = {"prompt": "dim", "trained": "green", "masked": "yellow underline", "omitted": "dim italic"}
CHARACTERS = 4000


def show_dump(path: Path, tokenizer_path: str | None = None, groups: int = 4) -> None:
    """Print the first groups of a dump. With a tokenizer, the masked tokens are marked."""
    if groups < 0:
        raise UsageError(f"cannot show {groups} groups")
    samples = load_dump(path)
    if not samples:
        raise UsageError(f"{path} holds no samples")
    tokenizer = load_tokenizer(tokenizer_path) if tokenizer_path else None
    all_groups = _grouped(samples)
    key = _reward_key(samples)

    console = Console()
    console.print(_plain(f"{path}: {_overview(all_groups, key)}", "bold"))
    has_masked_tokens = any(sample.effective_response_length < sample.response_length for sample in samples)
    if tokenizer is None and has_masked_tokens:
        console.print(_plain("Give --hf-checkpoint to see which tokens are masked.", "dim"))
    for position, group in enumerate(all_groups[:groups]):
        _print_group(console, position, transcribe(group, tokenizer, key, CHARACTERS))
    if len(all_groups) > groups:
        console.print(_plain(f"\n{len(all_groups) - groups} more not shown", "dim"))


def _grouped(samples: list[Sample]) -> list[Group]:
    """Return the samples by group. A sample with no group_index is a group by itself."""
    groups: dict[object, Group] = defaultdict(list)
    for position, sample in enumerate(samples):
        key = ("alone", position) if sample.group_index is None else sample.group_index
        groups[key].append(sample)
    return list(groups.values())


def _print_group(console: Console, position: int, transcript: Any) -> None:
    label = "" if transcript["label"] is None else f", label {transcript['label']}"
    index = position if transcript["index"] is None else transcript["index"]
    console.print(_plain(f"\ngroup {index}{label}", "bold cyan"))
    if transcript["prompt"]:
        console.print(_spans(transcript["prompt"]))
    for sample in transcript["samples"]:
        reward = "no reward" if sample["reward"] is None else f"reward {sample['reward']:.4g}"
        tokens = f"{sample['trained_tokens']} of {sample['response_tokens']} tokens trained"
        console.print(_plain(f"  {reward}, {sample['status']}, {tokens}", "bold"))
        console.print(_spans(sample["spans"]))


def _reward_key(samples: list[Sample]) -> str | None:
    """Return the key of a dict reward to show, or None for the default, "score".

    A dump does not say which key was trained on. Without a "score", the first number is shown.
    """
    rewards = [sample.reward for sample in samples if isinstance(sample.reward, dict)]
    if not rewards or "score" in rewards[0]:
        return None
    return next((name for name, value in rewards[0].items() if isinstance(value, numbers.Real)), None)


def _overview(groups: list[Group], key: str | None) -> str:
    samples = [sample for group in groups for sample in group]
    rewards = [reward for group in groups for reward in trajectory_rewards(group, key)]
    parts = [
        f"{len(samples)} samples in {len(groups)} groups",
        f"mean {key or 'reward'} {mean(rewards):.4g}" if rewards else "no rewards",
        f"mean length {fmean(sample.response_length for sample in samples):.0f}",
        f"{sum(sample.status is Status.TRUNCATED for sample in samples)} truncated",
    ]
    return ", ".join(parts)


def _plain(text: str, style: str) -> Text:
    return Text(printable(text), style)  # rich would read markup in a str


def _spans(spans: list[Span]) -> Padding:
    # Brackets tell masked tokens apart where there is no colour, as in a pipe.
    parts = [_plain(f"⟦{text}⟧" if kind == "masked" else text, STYLES[kind]) for kind, text in spans]
    return Padding(Text.assemble(*parts), (0, 0, 0, 4), expand=False)
