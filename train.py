"""The same as `slimerl train`."""

import sys

from slimerl.cli import run

if __name__ == "__main__":
    run(["train", *sys.argv[1:]])
