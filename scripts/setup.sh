#!/usr/bin/env bash
# Builds .venv with the pinned versions. Does nothing, and needs no network, once it is up to date.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

command -v bwrap >/dev/null ||
  echo "note: training on code needs bubblewrap; install it with: sudo apt-get install bubblewrap" >&2

wanted=$({ pwd -P; cat requirements.lock pyproject.toml setup.py; } | sha256sum)
[ "$(cat .venv/installed 2>/dev/null)" = "$wanted" ] && exit 0

is_312() { "$1" -c 'import sys; sys.exit(sys.version_info[:2] != (3, 12))' 2>/dev/null; }

uv=$(command -v uv || echo .python/uv/bin/uv)
if [ ! -x "$uv" ]; then
  echo "Getting uv"
  python3 -m venv .python/uv
  .python/uv/bin/python -m pip install --quiet uv
fi

find_python() {
  local candidate
  for candidate in python3.12 python3 "${PYENV_ROOT:-$HOME/.pyenv}"/versions/3.12*/bin/python \
    .python/cpython-3.12*/bin/python .python/conda/bin/python; do
    if is_312 "$candidate"; then
      "$candidate" -c 'import sys; print(sys.executable)'
      return
    fi
  done
  return 1
}

if ! is_312 .venv/bin/python; then
  if ! find_python >/dev/null; then
    echo "Getting Python 3.12"
    conda=$(command -v micromamba mamba conda | head -n 1 || true)
    "$uv" python install 3.12 --install-dir .python --no-bin ||
      { [ -n "$conda" ] && "$conda" create --yes --quiet --prefix "$PWD/.python/conda" -c conda-forge python=3.12; } ||
      true
  fi
  python=$(find_python) || { echo "error: cannot find or get Python 3.12; install it and run this again" >&2; exit 1; }
  # --seed adds pip. Without it, `pip install` in the activated .venv would install into another Python.
  "$uv" venv --quiet --clear --seed --python "$python" .venv
fi

echo "Installing the pinned packages into .venv (9 GB, a few minutes)"
# Without bytecode, every process of a job takes about twice as long to start.
"$uv" pip install --quiet --python .venv/bin/python --compile-bytecode --requirement requirements.lock
"$uv" pip install --quiet --python .venv/bin/python --no-deps --no-build-isolation --editable .
echo "$wanted" >.venv/installed
