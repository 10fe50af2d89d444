# Sourced by the other scripts: `use_environment FOLDER EXTRAS` makes a virtual environment with
# specserve and those extras at pinned versions, if it is not up to date, and puts it first on PATH.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

suitable() {
  "$1" - >/dev/null 2>&1 <<'PYTHON'
import ensurepip, glob, sys, sysconfig
assert sys.version_info[:2] in ((3, 11), (3, 12))
name = "libpython3.%d.so.1.0" % sys.version_info[1]
folder = sysconfig.get_config_var("LIBDIR")
assert any(glob.glob(f"{place}/{name}") for place in (folder, f"{folder}/*", f"{sys.base_prefix}/lib"))
PYTHON
}

# Prints the first suitable Python, of one version if that is given.
find_python() {
  local version candidates=()
  for version in ${1:-3.11 3.12}; do
    candidates+=("python$version" "${PYENV_ROOT:-$HOME/.pyenv}/versions/$version".*/bin/python3)
  done
  if [ -n "${PYTHON:-}" ] && [ -z "${1:-}" ]; then candidates=("$PYTHON"); fi
  for candidate in "${candidates[@]}"; do
    if suitable "$candidate"; then echo "$candidate" && return; fi
  done
  cat >&2 <<'TEXT'
The embedded Triton server needs Python 3.11 or 3.12, with venv and a shared libpython.
On Debian or Ubuntu: apt-get install python3.12-venv libpython3.12 (or the same with 3.11).
Set PYTHON=/path/to/python to use one that is not on PATH.
TEXT
  return 1
}

use_environment() {
  local folder="$root/$1" extras=$2 stamp python
  if [ "$(uname -s)" != Linux ]; then
    echo "Triton runs only on Linux. Run this in a Linux container or virtual machine." >&2
    return 1
  fi
  stamp=$({ echo "$root $extras"; cat "$root/pyproject.toml" "$root/scripts/constraints.txt"; } | sha256sum)
  if [ "$(cat "$folder/stamp" 2>/dev/null)" != "$stamp" ]; then
    echo "Installing specserve[$extras] into $1" >&2
    if ! suitable "$folder/bin/python" || [ ! -x "$folder/bin/pip" ]; then
      python=$(find_python)
      "$python" -m venv --clear "$folder"
    fi
    local install=("$folder/bin/python" -m pip install --quiet --quiet --no-compile -c "$root/scripts/constraints.txt")
    "${install[@]}" pip  # The one that comes with Python 3.11 takes twice as long to resolve the rest.
    "${install[@]}" -e "${root}[$extras]"
    echo "$stamp" >"$folder/stamp"
  fi
  export PATH="$folder/bin:$PATH"
  unset PYTHONDONTWRITEBYTECODE  # only the modules in use get compiled, and each once
}
