#!/usr/bin/env bash
# Canter in clean environments. Usage: scripts/matrix.sh [3.10] [3.14] [lowest] [extras] [lowest-extras]
#   3.10, 3.14     the core tests on that Python
#   lowest         the core tests at the lowest versions that pyproject.toml allows
#   extras         each extra alone, at its newest versions, put to work by tests/extras.py
#   lowest-extras  the same at the lowest versions
# Interpreters come from micromamba, unless PYTHON names one for all. EXTRAS lists some of the extras, TESTS replaces
# the core tests, and TORCH is a version to use throughout, since each is a large download.
set -euo pipefail
cd "$(dirname "$0")/.."
[ $# -gt 0 ] || set -- 3.10 3.14 lowest extras lowest-extras
root=$PWD/.venv-matrix
failed=()
mkdir -p "$root"

# Constraints: every lower bound as an exact version, or else only development's torch.
pins() {
  [ -z "${TORCH:-}" ] || echo "torch==$TORCH"
  if [ "$1" = lowest ]; then
    sed -n '/^dependencies = \[/,/^all = /p' pyproject.toml | grep -oE '"[a-z0-9_-]+>=[0-9.]+' | sed 's/"//; s/>=/==/'
  else
    grep '^torch==' constraints.txt
  fi | { [ -z "${TORCH:-}" ] && cat || grep -v '^torch==' || true; }
}

# An environment named $1 with Python $2, Canter without extras, and what the tests need.
core() {
  local prefix=$root/$1
  if [ ! -x "$prefix/bin/python" ]; then
    if [ -n "${PYTHON:-}" ]; then
      "$PYTHON" -m venv "$prefix"
    else
      micromamba create -q -y -p "$prefix" -c conda-forge "python=$2" pip
    fi
  fi
  pins "$1" >"$prefix/pins.txt"
  "$prefix/bin/python" -m pip install --quiet --no-compile -c "$prefix/pins.txt" . pytest hypothesis psutil
}

# The extra $2, in an environment of its own that sees the core one, $1. They then share one torch.
extra() {
  local base=$root/$1 own=$root/$1-$2 site='import sysconfig; print(sysconfig.get_path("purelib"))'
  "$base/bin/python" -m venv --clear --without-pip "$own" &&
    "$base/bin/python" -c "$site" >"$("$own/bin/python" -c "$site")/core.pth" &&
    "$own/bin/python" -m pip install --quiet --no-compile -c "$base/pins.txt" ".[$2]" &&
    "$own/bin/python" -m tests.extras "$2" &&
    rm -r "$own"
}

for name in "$@"; do
  case $name in
    extras | lowest-extras)
      [ "$name" = extras ] && base=(3.12 3.12) || base=(lowest 3.10) # dm_control stops at Python 3.12.
      core "${base[@]}"
      for each in ${EXTRAS:-$(sed -n 's/^all = \["canter\[\(.*\)\]"\]/\1/p' pyproject.toml | tr , ' ')}; do
        echo "== $name: $each"
        extra "${base[0]}" "$each" || failed+=("$name:$each")
      done
      ;;
    *)
      core "$name" "${name/lowest/3.10}"
      echo "== $name"
      # shellcheck disable=SC2086
      "$root/$name/bin/python" -m pytest -q ${TESTS:-@tests/core.txt} || failed+=("$name")
      ;;
  esac
done
[ ${#failed[@]} -eq 0 ] || { echo "Failed: ${failed[*]}"; exit 1; }
