"""The shell scripts that run on a worker."""

import hashlib
import shlex

from jaxformer.launch.snapshot import ARCHIVE, PINS

FOLDER = "jaxformer-work"  # In the home folder of each worker.
STATE = "jaxformer-state:"
_UV = "python3 -m uv"
# The images' own Python is older than jaxformer needs.
_PYTHON = "3.12"
_PREPARE = (
    f"cd {FOLDER} && rm -rf .source && mkdir .source && tar -xzf {ARCHIVE} -C .source"
    " && python3 -m pip install --quiet --user uv"
)

MAKE_FOLDER = f"mkdir -p {FOLDER}"
LOGS = f"tail -n 30 {FOLDER}/train.log"
RESOLVE = (
    f"{_PREPARE} >&2 && {_UV} pip compile --quiet --no-header --no-annotate"
    f" --python-version {_PYTHON} .source/pyproject.toml"
)
# While the lock is held, `pid` is that of our own command and of no later process.
STOP = (
    f"cd {FOLDER} && flock -n train.lock true"
    " || { kill $(cat pid); flock -w 120 train.lock true || kill -9 $(cat pid); };"
    " flock -w 60 train.lock true"
)


def install(bucket_paths: list[str]) -> str:
    """Installs the snapshot with exactly the pinned versions, and fetches `bucket_paths`."""
    fetch = [["gcloud", "storage", "cp", "--recursive", path, "."] for path in bucket_paths]
    steps = [
        f"rm -f {FOLDER}/.venv/bin/jaxformer",
        _PREPARE,
        *map(shlex.join, fetch),
        f"{_UV} venv --allow-existing --python {_PYTHON} .venv",
        f"{_UV} pip sync --python .venv {PINS}",
        # Last, so that the command exists only on a worker that has everything.
        f"{_UV} pip install --python .venv --no-deps --reinstall ./.source",
    ]
    return " && ".join(steps)


def start(arguments: list[str], out: str) -> str:
    """Starts `jaxformer ARGUMENTS` in the background. Its exit status goes to the file `status`."""
    command, then = [".venv/bin/jaxformer", *arguments], ""
    if arguments[0] == "evaluate":  # It has no folder, and only one worker prints the scores.
        work = f"{shlex.join([*command, '--json', '--distributed'])} > scores.json"
        upload = shlex.join(["gcloud", "storage", "cp", "scores.json", out])
        then = f" && if test -s scores.json; then cat scores.json && {upload}; fi"
    else:
        work = shlex.join([*command, "--out", out, "--distributed"])
    job = f"{work} & echo $! > pid; wait $!{then}; echo $? > status"
    return (
        f"cd {FOLDER} && test -x .venv/bin/jaxformer"
        " || { echo 'jaxformer is not installed here. Use the install action.' >&2; exit 1; }; "
        "exec 9> train.lock; flock -n 9"
        " || { echo 'Training is already running here.' >&2; exit 1; }; "
        f"rm -f status; echo {_job_id(arguments, out)} > job; "
        f"nohup sh -c {shlex.quote(job)} >> train.log 2>&1 < /dev/null &"
    )


def state(arguments: list[str], out: str) -> str:
    """Prints `bare`, `running`, `busy` with another command, `idle`, or the exit status."""
    ours = f'test "$(cat job 2> /dev/null)" = {_job_id(arguments, out)}'
    return (
        f"if ! cd {FOLDER} 2> /dev/null || ! test -x .venv/bin/jaxformer; then state=bare; "
        f"elif ! flock -n train.lock true; then {ours} && state=running || state=busy; "
        f"elif {ours} && test -s status; then state=$(cat status); "
        f"else state=idle; fi; echo {STATE}$state"
    )


def _job_id(arguments: list[str], out: str) -> str:
    return hashlib.sha256(shlex.join([*arguments, out]).encode()).hexdigest()[:16]
