#!/usr/bin/env bash
# The core tests on the oldest and newest Python, and at the lowest versions that pyproject.toml allows.
# Needs micromamba, for the interpreters. Usage: scripts/matrix.sh [3.10] [3.14] [lowest]
set -euo pipefail
cd "$(dirname "$0")/.."
[ $# -gt 0 ] || set -- 3.10 3.14 lowest

for name in "$@"; do
  prefix=$PWD/.venv-matrix/$name
  [ -x "$prefix/bin/python" ] || micromamba create -q -y -p "$prefix" -c conda-forge "python=${name/lowest/3.10}" pip
  pins=$prefix/pins.txt
  if [ "$name" = lowest ]; then
    sed -n '/^dependencies = \[/,/^\]/s/^ *"\([a-z-]*\)>=\([0-9.]*\).*/\1==\2/p' pyproject.toml >"$pins"
  else
    grep '^torch==' constraints.txt >"$pins"
  fi
  "$prefix/bin/python" -m pip install --quiet -c "$pins" . pytest hypothesis psutil
  echo "== $name"
  "$prefix/bin/python" -m pytest -q @tests/core.txt
done
