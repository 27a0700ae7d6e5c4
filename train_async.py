"""The same as `slimerl train-async`."""

import sys

from slimerl.cli import run

if __name__ == "__main__":
    run(["train-async", *sys.argv[1:]])
