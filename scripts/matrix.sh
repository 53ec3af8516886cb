#!/usr/bin/env bash
# Canter in clean environments. Usage: scripts/matrix.sh [3.10] [3.14] [lowest] [extras] [lowest-extras]
#   3.10, 3.14     the core tests on that Python
#   lowest         the core tests on Python 3.10, at the lowest versions that pyproject.toml allows
#   extras         each extra alone, at its newest versions, put to work by tests/extras.py
#   lowest-extras  the same at the lowest versions
# Interpreters come from micromamba, unless PYTHON names one for all. EXTRAS lists some of the extras, and TESTS replaces
# the core tests. Each torch is a large download, so all but the lowest runs take the one in constraints.txt.
set -euo pipefail
cd "$(dirname "$0")/.."
[ $# -gt 0 ] || set -- 3.10 3.14 lowest extras lowest-extras
root=$PWD/.venv-matrix
uv=$root/uv/bin/uv
failed=()
[ -x "$uv" ] || { python3 -m venv "$root/uv" && "$root/uv/bin/pip" install --quiet uv; }
grep '^torch==' constraints.txt >"$root/torch.txt"
rm -rf "$root/wheel" && "$uv" build --quiet --wheel --out-dir "$root/wheel"

# Sets `venv` to the environment for versions $1, highest or lowest-direct, on Python $2.
choose() {
  local python=${PYTHON:-$root/python-$2/bin/python}
  venv=$root/$1-$2 versions=(--resolution "$1")
  [ "$1" = lowest-direct ] || versions+=(--constraint "$root/torch.txt")
  command -v "$python" >/dev/null || micromamba create -q -y -p "$root/python-$2" -c conda-forge "python=$2"
  [ -d "$venv" ] || "$uv" venv --quiet --python "$python" "$venv"
}

# Leaves nothing in the environment but Canter, what it requires with any `--extra NAME`, and what those require.
install() {
  "$uv" pip compile --quiet --python "$venv" "${versions[@]}" --no-header --no-annotate pyproject.toml "$@" >"$venv.txt" &&
    "$uv" pip sync --quiet --python "$venv" "$venv.txt" &&
    "$uv" pip install --quiet --python "$venv" --no-deps "$root"/wheel/*.whl &&
    grep -iE "^($(grep -oE '"[a-z0-9_-]+>=' pyproject.toml | tr -d '">=' | tr _ - | paste -sd '|'))==" "$venv.txt" | xargs
}

for name in "$@"; do
  case $name in
    lowest) choose lowest-direct 3.10 ;;
    lowest-extras) choose lowest-direct 3.11 ;; # EnvPool starts there, and dm_control stops at 3.12.
    extras) choose highest 3.11 ;;
    *) choose highest "$name" ;;
  esac
  if [[ $name == *extras ]]; then
    for extra in ${EXTRAS:-$(sed -n 's/^all = \["canter\[\(.*\)\]"\]/\1/p' pyproject.toml | tr , ' ')}; do
      echo "== $name: $extra"
      within=(env)
      # Ray probes outside addresses as it starts, so it gets no network but loopback.
      [ "$extra" != ray ] || within=(unshare --map-root-user --net sh -c 'ip link set lo up && exec "$@"' sh)
      install --extra "$extra" && "${within[@]}" "$venv/bin/python" -m tests.extras "$extra" || failed+=("$name:$extra")
    done
  else
    echo "== $name"
    # shellcheck disable=SC2086
    install && "$uv" pip install --quiet --python "$venv" --constraint "$venv.txt" pytest hypothesis psutil &&
      "$venv/bin/python" -m pytest -q ${TESTS:-@tests/core.txt} || failed+=("$name")
  fi
done
[ ${#failed[@]} -eq 0 ] || { echo "Failed: ${failed[*]}"; exit 1; }
