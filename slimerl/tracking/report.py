"""Writes one HTML page about a run, with no script and nothing to fetch."""

import itertools
import json
import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2

from slimerl.tracking import charts
from slimerl.tracking.console import printable
from slimerl.tracking.history import History, Series, read_history
from slimerl.types.credentials import masked_options
from slimerl.types.errors import UsageError

CURVES = {
    "rollout/response_len/mean": "Response length",
    "train/entropy_loss": "Entropy",
    "train/train_rollout_logprob_abs_diff": "Log-prob gap",
    "train/grad_norm": "Gradient norm",
    "perf/step_time": "Seconds a step",
}
EVALUATION = re.compile(r"eval/(?!.*-(truncated_ratio|pass@\d+)$)[^/]+")  # a set's mean reward
PHASES = {  # disjoint parts of perf/step_time, after the generation
    "perf/train_time": "Training",
    "perf/update_weights_time": "Weight updates",
    "perf/sleep_time": "Offloading",
    "perf/wake_up_time": "Reloading",
    "perf/save_model_time": "Saving",
    "perf/eval_time": "Evaluating",
}
EVENTS = {"engine_restart": "Engine restart", "trainer_restart": "Trainer restart", "resume": "Resume"}


@dataclass(frozen=True)
class Chart:
    title: str
    metric: str
    first: float
    last: float
    legend: list[tuple[str, str]]  # a name and its colour
    svg: str


@dataclass(frozen=True)
class Phase:
    title: str
    seconds: float
    color: str


def write_report(run_dir: Path, output: Path | None = None) -> Path:
    """Returns the page's path, by default report.html in the run's folder."""
    history = read_history(run_dir)
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("slimerl.tracking", "."),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"number": _number, "duration": _duration}
    page = environment.get_template("report.html.jinja").render(
        name=run_dir.resolve().name,
        history=history,
        rollouts=len(
            set().union(*(history.metrics.get(x, {}) for x in ("rollout/raw_reward", "perf/step_time")))
        ),
        charts=_charts(history),
        phases=_phases(history.metrics),
        event_titles=EVENTS,
        settings={name: _setting(value) for name, value in masked_options(history.settings).items()},
    )
    output = output or run_dir / "report.html"
    try:
        output.write_text(printable(page), encoding="utf-8")
    except OSError as error:
        raise UsageError(f"cannot write {output}: {error.strerror}") from None
    return output


def _charts(history: History) -> list[Chart]:
    metrics = history.metrics
    evaluations = {
        name: "Evaluation: " + name.removeprefix("eval/")
        for name in metrics
        if f"{name}-truncated_ratio" in metrics or EVALUATION.fullmatch(name)
    }
    restarts = sorted({event["rollout_id"] for event in history.events if "rollout_id" in event})
    drawn: list[Chart] = []
    for name, title in ({"rollout/raw_reward": "Reward"} | evaluations | CURVES).items():
        if name not in metrics:
            continue
        curves = {"mean": metrics[name]}
        curves |= {x.removeprefix(f"{name}-"): metrics[x] for x in metrics if x.startswith(f"{name}-pass@")}
        if curves.get("pass@1") == curves["mean"]:  # as with rewards of 0 or 1: one would hide the other
            del curves["pass@1"]
        if name.startswith("train/"):
            svg = charts.draw(list(curves.values()), "optimizer step", [], name=str(len(drawn)))
        else:
            svg = charts.draw(list(curves.values()), "rollout", restarts, name=str(len(drawn)))
        values = list(metrics[name].values())
        legend = list(zip(curves, itertools.cycle(charts.COLORS))) if len(curves) > 1 else []
        drawn.append(Chart(title, name, values[0], values[-1], legend, svg))
    return drawn


def _phases(metrics: dict[str, Series]) -> list[Phase]:
    def total(name: str) -> float:
        return sum(filter(math.isfinite, metrics.get(name, {}).values()))

    # The asynchronous loop generates while it trains, so only its wait takes up a step's time.
    if "perf/train_wait_time" in metrics:
        seconds = {"Waiting for rollouts": total("perf/train_wait_time")}
    else:
        seconds = {"Generating and scoring": total("perf/rollout_time")}
    seconds |= {title: total(name) for name, title in PHASES.items()}
    seconds["Other"] = total("perf/step_time") - sum(seconds.values())
    phases = [Phase(*each, color) for each, color in zip(seconds.items(), charts.COLORS, strict=True)]
    return [phase for phase in phases if phase.seconds > 1e-6]


def _number(value: float | None) -> str:
    if value is None or not math.isfinite(value):
        return "none"
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.3g}"


def _duration(seconds: float) -> str:
    if seconds >= 7200:
        return f"{seconds / 3600:.1f} h"
    return f"{seconds / 60:.1f} min" if seconds >= 120 else f"{seconds:.1f} s"


def _setting(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
