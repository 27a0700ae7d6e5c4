"""The same as `slimerl train-async`."""

import sys

from slimerl.cli import main

if __name__ == "__main__":
    sys.exit(main(["train-async", *sys.argv[1:]]))
