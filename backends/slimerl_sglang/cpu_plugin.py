"""SGLang's platform entry point. It activates every installed plug-in, so ours answers only when asked."""

import os


def activate() -> str | None:
    return "slimerl_sglang.cpu_platform.TorchCpuPlatform" if os.environ.get("SLIMERL_CPU_ENGINE") else None
