#!/usr/bin/env bash
# Sets up .venv if need be, and runs the tests. Arguments go to pytest:
# -m "not e2e" runs the quick ones, and -m slow the sweeps that are otherwise left out.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
scripts/setup.sh
exec .venv/bin/python -m pytest -m "not slow" "$@"
