"""Rewards for the tests. A sample's response says what they do."""

import asyncio
import os
import signal
import sys
import time
from pathlib import Path


def plain(args, sample):
    sample.metadata["pid"] = os.getpid()
    sample.metadata["heavy"] = "torch" in sys.modules or hasattr(sys.modules["__main__"], "__file__")
    print("noise" * 100)
    match sample.response:
        case "raise":
            raise KeyError("oops")
        case "exit":
            os._exit(3)
        case "stuck":
            Path(sample.label).write_text(str(os.getpid()))
            return 9**9**9**9
        case "alarm":
            signal.signal(signal.SIGALRM, signal.default_int_handler)
            signal.setitimer(signal.ITIMER_REAL, 0.01)
            try:
                time.sleep(30)
            except KeyboardInterrupt:
                return 0.5
    return args.rollout_seed


async def waiting(args, sample):
    await asyncio.sleep(sample.metadata.get("sleep", 0))
    if sample.response == "raise":
        raise TimeoutError("its own")
    return sample.label


def ranks(args, samples):
    rewards = [float(sample.index) for sample in samples]
    samples.reverse()
    for sample in samples:
        sample.metadata["seen"] = sample.index
    return rewards


async def too_few(args, samples):
    return [1.0]
