"""The evaluation sets of a run, each with its options resolved: its own, the file's defaults, then flags."""

from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError

from slimerl.config.flags import read_yaml
from slimerl.config.options import Config, DataOptions
from slimerl.config.options.base import (
    Count,
    JsonObject,
    Options,
    Positive,
    PositiveFloat,
    TopK,
    TopP,
    Weight,
)
from slimerl.types.errors import UsageError, suggestion

# slime accepts these, but only for plug-ins or for models that are not supported here.
UNSUPPORTED = (
    "multimodal_keys app_service message_processor reward_model remote_environment min_eval_samples "
    "eval_task_timeout eval_early_stop_remaining eval_early_stop_idle_timeout"
)


@dataclass(frozen=True)
class EvalSet:
    name: str
    data: DataOptions
    n_samples: int
    sampling: dict[str, Any]  # SGLang's sampling_params, only those that replace the training ones
    max_context_len: int | None
    max_prompt_len: int | None
    rm_type: str | None  # None, here and below, means as in training
    custom_rm_path: str | None
    custom_generate_function_path: str | None
    metadata_overrides: dict[str, Any]
    reward_key: str | None


class _Sampling(Options):
    temperature: Weight | None = None
    top_p: TopP | None = None
    top_k: TopK | None = None
    max_response_len: Positive | None = None
    min_new_tokens: Count | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[Count] | None = None
    repetition_penalty: PositiveFloat | None = None
    skip_special_tokens: bool | None = None
    no_stop_trim: bool | None = None


class _Entry(_Sampling):
    """A set as it is written. An --eval-X flag is the fallback of the key X."""

    name: str
    path: str | list[str]
    n_samples_per_eval_prompt: Positive
    rm_type: str | None = None
    custom_rm_path: str | None = None
    custom_generate_function_path: str | None = None
    reward_key: str | None = None
    metadata_overrides: JsonObject | None = None
    max_context_len: Positive | None = None
    max_prompt_len: Positive | None = None
    input_key: str | None = None
    label_key: str | None = None
    tool_key: str | None = None
    metadata_key: str | None = None
    apply_chat_template: bool | None = None
    apply_chat_template_kwargs: JsonObject | None = None


def eval_sets(config: Config) -> list[EvalSet]:
    options = config.evaluation
    path, pairs = options.eval_config, options.eval_prompt_data
    if path and pairs:
        raise UsageError("--eval-config replaces --eval-prompt-data: give only one of them")
    origin = f"--eval-config {path}" if path else "--eval-prompt-data"
    written = _from_file(origin, path) if path else _from_pairs(pairs)
    flags = {name.removeprefix("eval_"): value for name, value in options if value is not None}
    fallbacks = {name: value for name, value in flags.items() if name in _Entry.model_fields}
    sets = [_resolve(config, _validate(origin, fallbacks | values)) for values in written]
    names = [each.name for each in sets]
    if twice := [name for name in names if names.count(name) > 1]:
        raise UsageError(f"{origin} names two sets {twice[0]!r}")
    return sets


def _from_pairs(words: tuple[str, ...]) -> list[dict[str, Any]]:
    words = ("aime", *words) if len(words) == 1 else words
    if len(words) % 2:
        raise UsageError(f"--eval-prompt-data takes pairs of a name and a path, but got {len(words)} words")
    return [{"name": name, "path": path} for name, path in zip(words[::2], words[1::2], strict=True)]


def _from_file(origin: str, path: str) -> list[dict[str, Any]]:
    root = read_yaml("--eval-config", path)
    root |= _given(origin, "eval", root.pop("eval", None))
    if unknown := [key for key in root if key not in ("defaults", "datasets")]:
        raise UsageError(f"{origin}: unknown key {unknown[0]!r}; the file holds defaults and datasets")
    defaults, datasets = _given(origin, "defaults", root.get("defaults")), root.get("datasets")
    if not datasets or not isinstance(datasets, list | dict):
        raise UsageError(f"{origin} needs datasets: a list of sets, or a map of them by name")
    if isinstance(datasets, dict):
        datasets = [{"name": name} | _given(origin, name, values) for name, values in datasets.items()]
    return [defaults | _given(origin, "each of datasets", values) for values in datasets]


def _given(origin: str, what: str, values: Any) -> dict[str, Any]:
    if not isinstance(values, dict | None):
        raise UsageError(f"{origin}: {what} must hold keys and their values, but is {values!r:.60}")
    return {str(key).replace("-", "_"): value for key, value in (values or {}).items() if value is not None}


def _validate(origin: str, values: dict[str, Any]) -> _Entry:
    where = f"{origin}, set {values['name']}" if "name" in values else origin
    for key in values:
        if key in UNSUPPORTED.split():
            raise UsageError(f"{where}: {key} is not supported; metadata_overrides passes values to plug-ins")
        if key not in _Entry.model_fields:
            raise UsageError(f"{where}: unknown key {key!r}{suggestion(key, _Entry.model_fields)}")
    try:
        return _Entry.model_validate(values)
    except ValidationError as error:
        first = error.errors()[0]
        problem = "is required" if first["type"] == "missing" else f"{first['input']!r}: {first['msg']}"
        raise UsageError(f"{where}: {first['loc'][0]} {problem}") from None


def _resolve(config: Config, entry: _Entry) -> EvalSet:
    own = entry.model_dump(include=set(DataOptions.model_fields), exclude_none=True) | {
        "prompt_data": (entry.path,) if isinstance(entry.path, str) else tuple(entry.path),
        "rollout_shuffle": False,
        "rollout_max_prompt_len": entry.max_prompt_len,
        "disable_rollout_global_dataset": False,
    }
    sampling = entry.model_dump(include=set(_Sampling.model_fields), exclude_none=True)
    if "max_response_len" in sampling:
        sampling["max_new_tokens"] = sampling.pop("max_response_len")
    if isinstance(entry.stop, str):
        sampling["stop"] = [entry.stop]
    return EvalSet(
        name=entry.name,
        # Only its own keys count as given, so a set may lack the training file's optional columns.
        data=DataOptions.model_construct(set(own), **config.data.model_dump() | own),
        n_samples=entry.n_samples_per_eval_prompt,
        sampling=sampling,
        max_context_len=entry.max_context_len or config.sampling.rollout_max_context_len,
        max_prompt_len=entry.max_prompt_len,
        rm_type=entry.rm_type,
        custom_rm_path=entry.custom_rm_path,
        custom_generate_function_path=entry.custom_generate_function_path,
        metadata_overrides=entry.metadata_overrides or {},
        reward_key=entry.reward_key or config.reward.reward_key,
    )
