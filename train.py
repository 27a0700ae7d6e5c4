"""The same as `slimerl train`."""

import sys

from slimerl.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
