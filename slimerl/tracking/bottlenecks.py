"""Says which parts of a run take more time than they need, and which flag helps.

The thresholds are rules of thumb. Each finding quotes its figures, so that a reader can judge it.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from statistics import fmean

from slimerl.tracking.history import History
from slimerl.tracking.trends import Curves, Finding

STEP = "perf/step_time"
ROLLOUT = "perf/rollout_time"
WAIT = "perf/train_wait_time"
LEAST_STEPS = 3  # the first step compiles, and the last step saves
LEAST_SECONDS = 0.5  # a part that takes less of each step is never reported
OFTEN = 0.25  # the share of a rollout from which a limit is reported
ROOMY_CACHE = 0.7  # the usage below which an engine can take more requests


@dataclass(frozen=True)
class Bottleneck:
    share: float  # of the run's time that it accounts for
    finding: Finding


class Steps:
    """Gives the means of a run's steps, without its first."""

    def __init__(self, history: History) -> None:
        self.settings = history.settings
        self._curves = Curves(history)
        self._steps = list(history.metrics.get(STEP, {}))[1:]
        self.count = len(self._steps)

    def has(self, name: str) -> bool:
        return name in self._curves.metrics

    def values(self, name: str) -> list[float]:
        series = self._curves.metrics.get(name, {})
        values = [series[step] for step in self._steps if step in series]
        return [value for value in values if math.isfinite(value)]

    def mean(self, name: str) -> float:
        """Return the mean over the steps that have the metric, or 0."""
        return fmean(self.values(name) or [0])

    def seconds(self, *names: str) -> float:
        """Return what these phases take of a step, on average. Some occur only now and then."""
        return sum(sum(self.values(name)) for name in names) / self.count

    def share(self, *names: str) -> float:
        """Return these phases' share of the run's time, or 0 if they are too short to matter."""
        seconds = self.seconds(*names)
        return seconds / self.seconds(STEP) if seconds >= LEAST_SECONDS else 0.0

    @property
    def asynchronous(self) -> bool:
        return self.has(WAIT)

    @property
    def on_gpus(self) -> bool:
        return self.settings.get("device") == "cuda"

    @property
    def rollout_share(self) -> float:
        """Return the share of the run's time in which it waits for rollouts."""
        return self.share(WAIT if self.asynchronous else ROLLOUT)

    def share_of_part(self, part: str) -> float:
        """Return the share of the run's time that falls to one part of its rollouts."""
        seconds = self.seconds(f"perf/rollout_{part}_time")
        if seconds < LEAST_SECONDS:
            return 0.0
        return self.rollout_share * seconds / self.seconds(ROLLOUT)

    def words_for_part(self, part: str) -> str:
        seconds = self.seconds(f"perf/rollout_{part}_time")
        waiting = "the trainer waits for rollouts" if self.asynchronous else "rollouts take"
        return (
            f"{_seconds(seconds)} of a rollout's {_seconds(self.seconds(ROLLOUT))}, "
            f"and {waiting} {self.rollout_share:.0%} of the time"
        )

    def words_for(self, *names: str) -> str:
        return f"{self.share(*names):.0%} of the time, {_seconds(self.seconds(*names))} a step"


def bottlenecks(history: History) -> list[Finding] | None:
    """Return what slows the run down, the worst first. Returns None if the run is too short to judge."""
    steps = Steps(history)
    if steps.count + 1 < LEAST_STEPS:
        return None
    found = [bottleneck for rule in RULES for bottleneck in rule(steps)]
    worst_first = sorted(found, key=lambda bottleneck: bottleneck.share, reverse=True)
    return [bottleneck.finding for bottleneck in worst_first]


def _tail(steps: Steps) -> Iterator[Bottleneck]:
    share = steps.share_of_part("tail")
    if share < 0.25:
        return
    settings = steps.settings
    remedies = []
    if steps.asynchronous:
        remedies.append("raise --max-weight-staleness, so that later rollouts fill the engines")
    else:
        if _could_add_partial_rollout(steps):
            remedies.append("add --partial-rollout, which finishes the longest samples in a later rollout")
        remedies.append(f"overlap rollouts with --max-weight-staleness 2 in {_train_async(steps)}")
    if steps.on_gpus and settings.get("speculate") == "off":
        remedies.append("set --speculate auto")
    if steps.mean("rollout/truncated_ratio") > 0:
        remedies.append("lower --rollout-max-response-len")
    problem = f"The last few samples run on nearly idle engines for {steps.words_for_part('tail')}."
    yield Bottleneck(share, Finding(problem, _either(remedies)))


def _could_add_partial_rollout(steps: Steps) -> bool:
    """An agent cannot be paused, and a rollout function decides for itself when its rollout ends."""
    obstacles = ("partial_rollout", "deterministic", "rollout_function_path")
    has_agents = steps.has("rollout/episode/calls")
    return not has_agents and not any(steps.settings.get(name) for name in obstacles)


def _environment(steps: Steps) -> Iterator[Bottleneck]:
    share = steps.share_of_part("environment")
    if share < 0.3:
        return
    remedies = ["give the engines more to do meanwhile with a larger --rollout-batch-size"]
    if steps.mean("engine/limited_by/episodes") >= OFTEN:
        remedies = ["raise --max-concurrent-episodes, which keeps episodes waiting"]
    elif steps.mean("engine/limited_by/concurrency") >= OFTEN:
        remedies = ["raise --sglang-server-concurrency, which counts samples in their environment too"]
    if steps.mean("rollout/model_failures/timeout") > 0 and steps.has("rollout/episode/calls"):
        remedies.append("lower --episode-timeout")
    remedies.append(_overlap(steps))
    problem = f"The environment takes {steps.words_for_part('environment')}."
    yield Bottleneck(share, Finding(problem, _either(remedies)))


def _reward(steps: Steps) -> Iterator[Bottleneck]:
    share = steps.share_of_part("reward")
    if share < 0.15:
        return
    settings = steps.settings
    remedies = []
    if steps.mean("rollout/reward_timeouts") > 0:
        remedies.append("lower --reward-timeout, which some rewards reach")
    if settings.get("rm_type") == "judge":
        remedies.append("give the server at --judge-url more capacity")
    elif settings.get("rm_url"):
        remedies.append("give the server at --rm-url more capacity")
    else:
        remedies.append("raise --reward-workers if the reward computes and cores are free")
    remedies.append(_overlap(steps))
    problem = f"Rewards are waited for during {steps.words_for_part('reward')}."
    yield Bottleneck(share, Finding(problem, _either(remedies)))


def _driver(steps: Steps) -> Iterator[Bottleneck]:
    share = steps.share_of_part("other")
    # A rollout function's own waits count as "other" too, and cannot be told from the driver's work.
    if share < 0.25 or steps.settings.get("rollout_function_path"):
        return
    problem = f"The driver is busy with other work for {steps.words_for_part('other')}."
    advice = (
        "Look for an `async def` reward, environment or filter that blocks: make a reward a plain "
        "`def`, and move other slow code into asyncio.to_thread. "
        "Reading and encoding the prompts counts here too."
    )
    yield Bottleneck(share, Finding(problem, advice))


def _cache(steps: Steps) -> Iterator[Bottleneck]:
    held = steps.mean("engine/limited_by/cache")
    retractions = steps.mean("engine/retractions")
    often_retracts = retractions >= max(1, 0.1 * steps.mean("engine/running/max"))
    if steps.rollout_share < 0.25 or not (held >= OFTEN or often_retracts):
        return
    signs = []
    if held:
        signs.append(f"requests wait for room in it during {held:.0%} of a rollout")
    if retractions:
        signs.append(f"in each rollout, {retractions:.0f} requests are evicted and prefilled again")
    problem = f"The engines' cache is too small: {', and '.join(signs)}."
    yield Bottleneck(steps.rollout_share * max(held, OFTEN), Finding(problem, _larger_cache(steps)))


def _larger_cache(steps: Steps) -> str:
    settings = steps.settings
    if settings.get("rollout_external_engine_addrs"):
        return "Start the engines with a larger cache, or add more of them."
    if settings.get("sglang_max_total_tokens") or not steps.on_gpus:
        return "Raise --sglang-max-total-tokens."
    remedies = []
    if "fp8" not in settings.get("sglang_kv_cache_dtype", ""):
        remedies.append("double it with --sglang-kv-cache-dtype fp8_e4m3")
    if settings.get("colocate") and settings.get("offload_train") is False:
        remedies.append("make room with --offload-train")
    elif settings.get("sglang_mem_fraction_static"):
        remedies.append("raise --sglang-mem-fraction-static")
    remedies.append("keep fewer copies of the weights with a larger --rollout-num-gpus-per-engine")
    return _either(remedies)


def _limits(steps: Steps) -> Iterator[Bottleneck]:
    """Report a limit on requests, unless the cache could not hold more of them anyway."""
    usage = steps.mean("engine/cache_usage/max")
    if steps.rollout_share < 0.25 or usage > ROOMY_CACHE or steps.mean("engine/limited_by/cache") >= OFTEN:
        return
    flags = {
        "running_requests": "--sglang-max-running-requests",
        "concurrency": "--sglang-server-concurrency",
        "episodes": "--max-concurrent-episodes",
    }
    for limit, flag in flags.items():
        held = steps.mean(f"engine/limited_by/{limit}")
        if held >= OFTEN:
            problem = (
                f"Samples wait for {flag} during {held:.0%} of a rollout, "
                f"while the cache is at most {usage:.0%} full."
            )
            yield Bottleneck(steps.rollout_share * held, Finding(problem, f"Raise {flag}."))
            return  # the later limits are reached only because of this one


def _training(steps: Steps) -> Iterator[Bottleneck]:
    share = steps.share("perf/train_time")
    has_engines = steps.has("perf/rollout_generation_time")
    engines_keep_busy = steps.asynchronous and steps.share(ROLLOUT) > 0.6
    if share < 0.6 or not has_engines or engines_keep_busy:
        return
    settings = steps.settings
    remedies = []
    if settings.get("recompute_granularity") == "full":
        remedies.append("drop --recompute-granularity full if memory allows")
    if steps.on_gpus and not settings.get("fp8_format"):
        remedies.append("on Hopper or later, try --fp8-format e4m3")
    engines_have_own_gpus = not (settings.get("colocate") or settings.get("rollout_external_engine_addrs"))
    if steps.on_gpus and engines_have_own_gpus:
        remedies.append("move GPUs from --rollout-num-gpus to --actor-num-gpus-per-node")
    else:
        remedies.append("give the trainer more ranks with --actor-num-gpus-per-node")
    problem = f"Training takes {steps.words_for('perf/train_time')}."
    yield Bottleneck(share, Finding(problem, _either(remedies)))


def _weight_updates(steps: Steps) -> Iterator[Bottleneck]:
    names = ("perf/update_weights_time", "perf/probe_time")
    if steps.share(*names) < 0.15:
        return
    settings = steps.settings
    remedies = []
    if settings.get("update_weight_transport") == "disk":
        remedies.append("send them directly with --update-weight-transport nccl")
    else:
        remedies.append("send fewer buckets with a larger --update-weight-buffer-size")
    # Colocated engines take no deltas, and under LoRA most engines get only the adapter.
    deltas_would_help = not (settings.get("colocate") or settings.get("lora_rank"))
    if deltas_would_help and settings.get("update_weight_mode") != "delta":
        remedies.append("send only what changed with --update-weight-mode delta")
    remedies.append("update less often with a larger --rollout-batch-size")
    problem = f"Weight updates take {steps.words_for(*names)}."
    yield Bottleneck(steps.share(*names), Finding(problem, _either(remedies)))


def _offloading(steps: Steps) -> Iterator[Bottleneck]:
    names = ("perf/sleep_time", "perf/wake_up_time")
    if steps.share(*names) < 0.15:
        return
    remedies = []
    if steps.settings.get("offload_train"):
        remedies.append("keep the trainer on its GPUs with --no-offload-train if `slimerl plan` says it fits")
    remedies.append("take turns less often with a larger --rollout-batch-size")
    problem = f"Offloading and reloading take {steps.words_for(*names)}."
    yield Bottleneck(steps.share(*names), Finding(problem, _either(remedies)))


def _evaluation(steps: Steps) -> Iterator[Bottleneck]:
    share = steps.share("perf/eval_time")
    if share < 0.2:
        return
    remedies = ["raise --eval-interval"]
    if (steps.settings.get("n_samples_per_eval_prompt") or 1) > 1:
        remedies.append("lower --n-samples-per-eval-prompt")
    remedies.append("evaluate on fewer prompts")
    problem = f"Evaluations take {steps.words_for('perf/eval_time')}."
    yield Bottleneck(share, Finding(problem, _either(remedies)))


def _saving(steps: Steps) -> Iterator[Bottleneck]:
    name = "perf/save_model_time"
    if steps.share(name) < 0.1 or len(steps.values(name)) < 2:  # every run saves once, at its end
        return
    remedies = []
    if not steps.settings.get("async_save"):
        remedies.append("write in the background with --async-save")
    remedies.append("raise --save-interval")
    yield Bottleneck(steps.share(name), Finding(f"Saving takes {steps.words_for(name)}.", _either(remedies)))


def _overlap(steps: Steps) -> str:
    if steps.asynchronous:
        return "raise --max-weight-staleness, so that more rollouts overlap"
    return f"overlap it with training by {_train_async(steps)}"


def _train_async(steps: Steps) -> str:
    if steps.settings.get("colocate"):
        return "slimerl train-async without --colocate, if the engines can have devices of their own"
    return "slimerl train-async"


def _either(remedies: list[str]) -> str:
    first, *others = remedies
    return " ".join([f"{first[0].upper()}{first[1:]}.", *(f"Or {other}." for other in others)])


def _seconds(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds < 100 else f"{seconds:.0f} s"


RULES: tuple[Callable[[Steps], Iterator[Bottleneck]], ...] = (
    _tail,
    _environment,
    _reward,
    _driver,
    _cache,
    _limits,
    _training,
    _weight_updates,
    _offloading,
    _evaluation,
    _saving,
)
