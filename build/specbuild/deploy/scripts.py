"""The shell scripts of the pods. Names and paths reach them as arguments, and never as part of their text."""

# $0 is the repository, at the top of the shared volume.
_IF_WRITABLE = """\
test -w "${0%/*}" && exec "$@"
echo "Error: User $(id -u) cannot write to the shared volume at ${0%/*}," \\
  "which has $(stat -c 'owner %u, group %g and mode %a' "${0%/*}")." \\
  "Its storage ignores the pod's fsGroup, as NFS and many other ReadWriteMany volumes do, or is read-only." \\
  "Run 'chown $(id -u):$(id -g)' on the volume's top folder, choose a --storage-class that sets the owner," \\
  "or push the repository and deploy its URL, which needs no shared volume." >&2
exit 1
"""
_BUILD_ONCE = 'test -f "$0/manifest.json" || exec specserve build /recipe/recipe.yaml --out "$0"'
_WAIT = """\
test -f "$0/manifest.json" || echo "Waiting for the build Job, which needs $1 free GPUs on one node." >&2
until test -f "$0/manifest.json"; do sleep 2; done
"""
# $0 holds the parts NAME.000, NAME.001 and so on, and $1 gets each NAME.
_JOIN = """\
for first in "$0"/*.000; do
  name=${first##*/}
  cat "${first%.000}".[0-9][0-9][0-9] > "$1/${name%.000}" || exit
done
shift
exec "$@"
"""


def build_once(repository: str) -> list[str]:
    return _if_writable(repository, ["flock", f"{repository}.lock", "sh", "-c", _BUILD_ONCE, repository])


def wait_for_build(repository: str, gpus: int) -> list[str]:
    return _if_writable(repository, ["sh", "-c", _WAIT, repository, str(gpus)])


def after_joining(parts: str, folder: str, command: list[str]) -> list[str]:
    return ["sh", "-c", _JOIN, parts, folder, *command]


def _if_writable(repository: str, command: list[str]) -> list[str]:
    return ["sh", "-c", _IF_WRITABLE, repository, *command]


def through_entrypoint(entrypoint: str) -> list[str]:
    """A pod's command replaces the image's entrypoint, so this runs it, with its banner sent to stderr.

    It does what scripts/with-cuda does, but is spelled out because the image may not have that script.
    """
    script = f"""\
test -x {entrypoint} || exec "$@"
unset AIP_MODE
exec {entrypoint} sh -c 'exec "$@" >&9 9>&-' sh "$@" 9>&1 >&2
"""
    return ["sh", "-c", script, "with-cuda"]
