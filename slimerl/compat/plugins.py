"""Loads the user's functions by name, and checks them before anything starts."""

import importlib.util
import inspect
import os
import pkgutil
import sys
import zlib
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

from slimerl.compat.modules import provide_slime
from slimerl.config.options import Config, flag
from slimerl.system.concurrency import exits_as_errors
from slimerl.types.errors import UsageError

# The arguments that each hook is called with. A trailing "=" marks a keyword.
# Only a hook marked "async" may be an `async def`. Any other would return a coroutine, and never run.
CALLS = {
    "rollout_function_path": "async args rollout_id data_source evaluation=",
    "eval_function_path": "async args rollout_id data_source evaluation=",
    "custom_generate_function_path": "async args sample sampling_params",
    "custom_rm_path": "async args sample",
    "dynamic_sampling_filter_path": "async args samples",
    "buffer_filter_path": "args rollout_id buffer num_samples",
    "data_source_path": "args",
    "rollout_sample_filter_path": "async args groups",
    "rollout_all_samples_process_path": "async args groups get_samples",
    "custom_reward_post_process_path": "args samples",
    "custom_convert_samples_to_train_data_path": "args samples",
    "rollout_data_postprocess_path": "args rollout_id rollout_data",
    "custom_rollout_log_function_path": "rollout_id args samples metrics seconds",
    "custom_eval_rollout_log_function_path": "rollout_id args data metrics",
    "custom_loss_function_path": "args batch logits sum_of_sample_mean",
    "custom_tis_function_path": "args= pg_loss= train_log_probs= rollout_log_probs= loss_masks= "
    "total_lengths= response_lengths=",
    "custom_pg_loss_reducer_function_path": "total_lengths response_lengths loss_masks per_token",
    "custom_megatron_init_path": "args",
    "custom_megatron_before_log_prob_hook_path": "args model store_prefix",
    "custom_megatron_before_train_step_hook_path": "args rollout_id step_id model optimizer scheduler",
    "custom_update_weight_post_write_path": "args version_dir engines",
}

plugin_files: set[str] = set()  # of those loaded so far


@cache
def load_function(path: str) -> Any:
    """`package.module.name` or `file.py:name`. The working folder is importable."""
    provide_slime()
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    file, _, name = path.rpartition(":")
    if file.endswith(".py"):
        function = getattr(_load_file(Path(file).expanduser().resolve()), name)
    else:
        function = pkgutil.resolve_name(path)
    module = inspect.getmodule(function)
    if module and module.__name__.partition(".")[0] not in ("slimerl", "slime"):
        plugin_files.add(str(getattr(module, "__file__", "")))
    return function


def hook(path: str | None) -> Callable[..., Any] | None:
    return load_function(path) if path else None


async def settle(result: Any) -> Any:
    """The result of a hook that may or may not be a coroutine function."""
    with exits_as_errors():
        return await result if inspect.isawaitable(result) else result


def check_plugins(config: Config) -> None:
    options = config.flat()
    for option in CALLS:
        if options[option]:
            check_plugin(option, options[option])


def check_plugin(option: str, path: str) -> None:
    named = f"{flag(option)} {path}"
    try:
        function = load_function(path)
    except (Exception, SystemExit) as error:
        if path.startswith("slime.") and isinstance(error, ModuleNotFoundError | AttributeError):
            raise UsageError(
                f"{named} cannot be loaded: it is not among the stand-ins for slime that "
                "docs/plugins.md lists; copy it into a file of your own"
            ) from error
        raise UsageError(f"{named} cannot be loaded: {type(error).__name__}: {error}") from error
    if inspect.iscoroutinefunction(function) and not CALLS[option].startswith("async"):
        raise UsageError(f"{named} is never awaited, so it must be a plain `def`")
    names = CALLS[option].removeprefix("async").split()
    keywords = {name[:-1]: None for name in names if name.endswith("=")}
    try:
        inspect.signature(function).bind(*names[: len(names) - len(keywords)], **keywords)
    except TypeError as error:
        expected = ", ".join(name.rstrip("=") for name in names)
        raise UsageError(f"{named} must be callable as ({expected}): {error}") from error


@cache
def _load_file(file: Path) -> Any:
    # The checksum keeps files of one name apart, and away from installed modules.
    spec = importlib.util.spec_from_file_location(f"{file.stem}_{zlib.crc32(bytes(file)):08x}", file)
    assert spec and spec.loader
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    sys.path.append(str(file.parent))
    spec.loader.exec_module(module)
    return module
