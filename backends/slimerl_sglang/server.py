"""Starts an SGLang server: `python -m slimerl_sglang.server FLAGS`, or only checks its flags.

`--check NAMES FLAGS` checks the flags, and also that each flag in NAMES exists.

SGLang would log its key and return it from /server_info. So only its middleware is given the key.
"""

import argparse
import functools
import gc
import json
import os
import pkgutil
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NoReturn

from slimerl.config.spelling import suggestion
from slimerl.system.network import stop_name_lookups
from slimerl.types.engine import (
    DECODE_KERNELS,
    HOLD_VARIABLE,
    KEY_VARIABLE,
    ONE_ADAPTER,
    ONE_GPU,
    OUR_SPECULATION,
    SPECULATE,
    SPECULATE_ALWAYS,
    UPDATE_DRAFT,
)
from slimerl_sglang.cpu_plugin import activate
from slimerl_sglang.imports import hide_unused_packages, import_sglang
from slimerl_sglang.release import PINNED

# SGLang's file for each family whose name is not that of its file.
MODEL_FILES = {
    "qwen3_5_moe": "qwen3_5",
    "deepseek_v3": "deepseek_v2",
    "kimi_k2": "deepseek_v2",
    "phi3": "llama",
    "gemma3_text": "gemma3_causal",
    "gemma3": "gemma3_mm",
    "gemma4": "gemma4_mm",
}
# SGLang never sees these.
OUR_FLAGS = [
    f"--{name}" for name in (DECODE_KERNELS, ONE_ADAPTER, ONE_GPU, SPECULATE, SPECULATE_ALWAYS, UPDATE_DRAFT)
]
OBJECTS_PER_COLLECTION = 100_000  # at Python's 700, admitting a rollout sets off dozens of collections


def serve(argv: list[str]) -> None:
    key = os.environ.pop(KEY_VARIABLE, None)
    # SGLang's compilers look for tools, such as ninja, that live beside the interpreter.
    os.environ["PATH"] += f"{os.pathsep}{Path(sys.executable).parent}"
    if "--nnodes" not in argv:
        _meet_in_a_file()
    # By default the scheduler reports on each request every 50 tokens, and holds up the GPU to do so.
    os.environ.setdefault("SGLANG_FORCE_STREAM_INTERVAL", "512")
    gc.disable()  # imports make millions of objects that never die
    import_sglang()
    model_file = _model_file(Path(argv[argv.index("--model-path") + 1]))
    _register_config(model_file)
    if "--speculative-algorithm" not in argv:  # a draft model has a file of its own
        _skip_other_models(model_file)
    if activate():
        from slimerl_sglang.cpu_adapter import replace_kernels

        replace_kernels(model_file)
    from sglang.srt.entrypoints.http_server import app, launch_server
    from sglang.srt.server_args import prepare_server_args
    from sglang.srt.utils import kill_process_tree

    if PINNED:
        from slimerl_sglang import batch_route, dtype_hooks, gemma_hooks, prefill_graphs

        batch_route.register(app)
        dtype_hooks.register()
        prefill_graphs.register()
        gemma_hooks.register_in_launcher(model_file)
    gc.freeze()
    gc.set_threshold(OBJECTS_PER_COLLECTION)
    gc.enable()
    if key:
        _require_key(app, key)
    features = {word.removeprefix("--") for word in argv if word in OUR_FLAGS}
    sglang_argv = [word for word in argv if word not in OUR_FLAGS]
    if _register_speculation(features):
        sglang_argv += ["--speculative-algorithm", OUR_SPECULATION]
    settings = prepare_server_args(sglang_argv)
    if PINNED and settings.device == "cuda":
        from slimerl_sglang import compile_ahead

        compile_ahead.start(settings)
    if PINNED and settings.enable_lora:
        from slimerl_sglang import adapter_hooks

        adapter_hooks.register()
    if ONE_GPU in features:
        from slimerl_sglang import one_gpu

        one_gpu.prepare_launcher()
    scheduler = functools.partial(_run_scheduler, model_file, features)
    try:
        launch_server(settings, run_scheduler_process_func=scheduler)
    finally:  # if a DP rank fails to start, Python would wait at its exit for the other processes
        kill_process_tree(os.getpid(), include_parent=False)


def _model_file(checkpoint: Path) -> str:
    """Return the name of SGLang's file for this checkpoint's model."""
    family = json.loads((checkpoint / "config.json").read_bytes())["model_type"]
    return MODEL_FILES.get(family, family)


def _register_config(model_file: str) -> None:
    """Give transformers a class for the model's config.json, if neither it nor SGLang has one."""
    if model_file == "mimo":
        from slimerl_sglang import mimo_config

        mimo_config.register()


def _skip_other_models(wanted: str) -> None:
    """Keep SGLang from importing all its other model files, which takes seconds."""
    import sglang

    names = [module.name for module in pkgutil.iter_modules([f"{sglang.__path__[0]}/srt/models"])]
    if wanted in names:
        others = ",".join(name for name in names if name != wanted)
        os.environ.setdefault("SGLANG_DISABLED_MODEL_ARCHS", others)


def _require_key(app: Any, key: str) -> None:
    """Make the server refuse every request that lacks this key."""
    from sglang.srt.utils.auth import add_api_key_middleware

    if PINNED:
        return add_api_key_middleware(app, api_key=key, admin_api_key=key)
    # The middleware that came with the import knows no key, and so would refuse every update.
    app.user_middleware = [entry for entry in app.user_middleware if "ApiKey" not in entry.cls.__name__]
    return add_api_key_middleware(app, get_keys=lambda: (key, key))


def _run_scheduler(model_file: str, features: set[str], settings: Any, *args: Any, **kwargs: Any) -> None:
    """Register our hooks in a scheduler's process, wait until the devices are free, and run it."""
    from sglang.srt.managers.scheduler import run_scheduler_process

    _register_config(model_file)
    if PINNED:
        from slimerl_sglang import (
            cache_hooks,
            delta_hooks,
            disk_hooks,
            dtype_hooks,
            gemma_hooks,
            route_hooks,
            tokenizer_hooks,
            whole_updates,
        )
        from slimerl_sglang.weight_hooks import follow_updates

        cache_hooks.register()
        tokenizer_hooks.register()
        whole_updates.register()
        delta_hooks.register()
        disk_hooks.register()
        dtype_hooks.register()
        if model_file == "qwen3_vl_moe":
            from slimerl_sglang import stacked_experts

            stacked_experts.register()
        if model_file == "nemotron_h":
            from slimerl_sglang import nemotron_hooks

            nemotron_hooks.register()
        route_hooks.register(model_file)
        gemma_hooks.register(model_file, decode_kernels=DECODE_KERNELS in features)
        follow_updates(model_file)
    if UPDATE_DRAFT in features:
        from slimerl_sglang import draft_updates

        draft_updates.register()
    if PINNED and settings.dp_size > 1:
        from slimerl_sglang import dp_hooks

        dp_hooks.register()
    if ONE_GPU in features:
        from slimerl_sglang import one_gpu

        ports, _gpu, rank, *others = args
        args = (ports, 0, rank, *others)
        one_gpu.prepare_rank(rank)
    if PINNED and DECODE_KERNELS in features:
        from slimerl_sglang.decode.plugin import register

        register()
    if PINNED and ONE_ADAPTER in features:
        from slimerl_sglang import one_adapter

        one_adapter.register(settings.lora_backend)
    _register_speculation(features)
    while os.path.exists(os.environ.get(HOLD_VARIABLE, "")):
        time.sleep(0.05)
    stop_name_lookups()  # it will join the trainer's store for a broadcast
    run_scheduler_process(settings, *args, **kwargs)


def _register_speculation(features: set[str]) -> bool:
    """Register our speculation if it is asked for, and tell whether it is."""
    always = SPECULATE_ALWAYS in features
    if always and not PINNED:
        sys.exit("--speculate always needs the release of SGLang that slimerl pins")
    if not PINNED or not (always or SPECULATE in features):
        return False
    from slimerl_sglang.speculation.plugin import register

    register(always)
    return True


def _meet_in_a_file() -> None:
    """Make the engine's ranks meet in a file, since their TCP store would listen on every interface."""
    descriptor, path = tempfile.mkstemp()
    os.unlink(path)  # so that no way of dying leaves it behind
    meeting = f"file:///proc/{os.getpid()}/fd/{descriptor}"
    os.environ.setdefault("SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE", meeting)


def check(names: list[str], argv: list[str]) -> None:
    """Check flags with SGLang's own parser. On an error, exit with its message as the last line of output."""
    from sglang.srt.server_args import ServerArgs

    class Parser(argparse.ArgumentParser):
        def error(self, message: str) -> NoReturn:
            sys.exit(message.replace("argument --", "--sglang-"))

    parser = Parser(allow_abbrev=False)
    ServerArgs.add_cli_args(parser)
    _, unknown = parser.parse_known_args(["--model-path", "unused", *argv])
    unknown += [f"--{name}" for name in names if f"--{name}" not in parser._option_string_actions]
    if unknown and not unknown[0].startswith("--"):
        sys.exit(f"an --sglang-* flag has one value too many: {unknown[0]}")
    if unknown:
        name = unknown[0].removeprefix("--")
        known = [flag.removeprefix("--") for flag in parser._option_string_actions]
        sys.exit(f"unknown flag --sglang-{name}{suggestion(name, known, '--sglang-')}")


if __name__ == "__mp_main__":  # a spawned worker, which is about to import everything again
    gc.set_threshold(OBJECTS_PER_COLLECTION)
    hide_unused_packages()
elif __name__ == "__main__":
    if sys.argv[1:2] == ["--check"]:
        check(names=sys.argv[2].split(), argv=sys.argv[3:])
    else:
        serve(sys.argv[1:])
