"""The SGLang flags that we set, and those that a user may not."""

from slimerl.config.memory import CPU_CACHE_TOKENS
from slimerl.config.plan import ON_A_CPU, Device, Environment, dtype_on
from slimerl.errors import UsageError

type Flags = dict[str, tuple[str, ...]]

RESERVED = {
    "model-path model config": "use --hf-checkpoint",
    "tp-size tensor-parallel-size tp pp-size pipeline-parallel-size": "use --rollout-num-gpus-per-engine",
    "host port nnodes node-rank dist-init-addr nccl-init-addr nccl-port base-gpu-id gpu-id-step": (
        "placement sets it"
    ),
    "api-key admin-api-key": "a key on a command line leaks; set SLIMERL_ENGINE_KEY",
    "tokenizer-worker-num": "further workers would not check the key",
    "device": "use --device",
    "random-seed": "use --seed",
    "enable-memory-saver": "use --offload-rollout",
    "enable-return-routed-experts": "use --use-rollout-routing-replay",
}


def server_flags(user: Flags, device: Device, context: int, ours: Flags) -> Flags:
    for names, instead in RESERVED.items():
        for name in user.keys() & names.split():
            raise UsageError(f"--sglang-{name} cannot be set: {instead}")
    flags: Flags = {
        "device": (device,),
        "dtype": (dtype_on(device),),
        "skip-server-warmup": (),  # SGLang's own would lack the key; the rollout manager runs a wider one
        "log-level-http": ("warning",),
    }
    if device == "cpu":
        flags |= {
            "sampling-backend": ("pytorch",),
            "grammar-backend": ("none",),
            "disable-overlap-schedule": (),
            "sleep-on-idle": (),  # an idle scheduler would spin on a core that the trainer needs
            "max-total-tokens": (str(max(context + 64, CPU_CACHE_TOKENS)),),
            "max-running-requests": ("256",),
        }
    return flags | ours | user


def server_environment(device: Device, threads: int) -> Environment:
    if device == "cuda":
        return Environment({})
    return Environment(ON_A_CPU | {"SLIMERL_CPU_ENGINE": "1", "OMP_NUM_THREADS": str(threads)})


def as_argv(flags: Flags) -> list[str]:
    return [word for name, values in flags.items() for word in (f"--{name}", *values)]
