#!/usr/bin/env bash
# Builds an environment with SGLang 1.0.1, and runs the tests of an external engine against it on a CPU.
# The jobs themselves stay in .venv. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
scripts/setup.sh

engine=$PWD/.python/sglang-1.0.1 lock=tests/engine/sglang-1.0.1.lock
if ! cmp --silent $lock "$engine/installed"; then
  uv=$(command -v uv || echo .python/uv/bin/uv)
  "$uv" venv --quiet --clear --python .venv/bin/python "$engine"
  "$uv" pip install --quiet --python "$engine/bin/python" --no-deps --compile-bytecode --requirement $lock
  "$uv" pip install --quiet --python "$engine/bin/python" --no-deps --no-build-isolation --editable .
  cp $lock "$engine/installed"
fi
SLIMERL_TEST_ENGINE_PYTHON=$engine/bin/python exec .venv/bin/python -m pytest -m external_engine "$@"
