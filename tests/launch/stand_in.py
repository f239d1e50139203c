"""Stands in for gcloud, and for pip, uv and jaxformer on a worker, by the name it is called by.

A slice is a folder with a home for each of two workers, and ssh really runs the script there.
The file `plan.json` lists what happens at each `create`, and to each command that is started.
"""

import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

CLOUD = Path(os.environ["STAND_IN_CLOUD"])
NODE = CLOUD / "node"
name, words = Path(sys.argv[0]).name, sys.argv[1:]


def note(log, value):
    with open(CLOUD / log, "a") as file:
        file.write(json.dumps(value) + "\n")


def count(log):
    return len((CLOUD / log).read_text().splitlines()) if (CLOUD / log).exists() else 0


def planned(kind, index, default):
    events = json.loads((CLOUD / "plan.json").read_text()).get(kind, [])
    return events[index] if index < len(events) else default


def gcloud(verb, *rest):
    note("calls", [verb, *rest])
    homes = [NODE / "0"] if "--worker=0" in rest else [NODE / "0", NODE / "1"]
    if verb == "list":
        nodes = [{"name": "projects/p/nodes/other-lab", "state": "PREEMPTED"}]
        if NODE.exists():
            nodes.append({"name": "projects/p/nodes/lab", "state": (NODE / "state").read_text()})
        print(json.dumps(nodes))
    elif verb == "create":
        note("created", 1)
        if planned("create", count("created") - 1, "ok") != "ok":
            sys.exit("There is no more capacity in the zone.")
        for home in homes:
            home.mkdir(parents=True)
        (NODE / "state").write_text("READY")
    elif verb == "delete":
        NODE.rename(CLOUD / f"deleted-{count('calls')}")
    elif (NODE / "state").read_text() != "READY":
        sys.exit("The slice is not reachable.")
    elif verb == "scp":
        *sources, target = [word for word in rest if not word.startswith("--")]
        for home in homes:
            subprocess.run(["cp", "-r", *sources, home / target.partition(":")[2]], check=True)
    else:
        script = rest[2].removeprefix("--command=")
        statuses = [subprocess.run(["sh", "-c", script], cwd=home).returncode for home in homes]
        sys.exit(max(statuses))


def python3():
    if "compile" in words:  # Each time, the index has a newer release.
        note("resolved", Path(words[-1]).read_text())
        print(f"libtpu==0.0.{count('resolved')}")
    elif "sync" in words:
        code = Path(".source/jaxformer/errors.py").read_text()
        note("installed", [Path(words[-1]).read_text(), code, sorted(os.listdir())])
    elif "./.source" in words:
        os.makedirs(".venv/bin", exist_ok=True)
        shutil.copy(sys.argv[0], ".venv/bin/jaxformer")


def jaxformer():
    worker = Path.cwd().parent.name
    note(f"started-{worker}", words)
    event = planned(f"worker-{worker}", count(f"started-{worker}") - 1, 0)
    if event == "preempt":
        (NODE / "next").write_text("PREEMPTED")
        (NODE / "next").replace(NODE / "state")
    elif event == "hang":
        time.sleep(60)
    elif words[0] == "evaluate" and worker == "0":
        print('{"valid": 1}')
    sys.exit(event if isinstance(event, int) else 1)


if name == "gcloud" and words[0] == "storage":
    note("stored", [words[-1], Path(words[-2]).read_text() if words[-1] != "." else words[-2]])
elif name == "gcloud":
    gcloud(*words[3:])
else:
    {"python3": python3, "jaxformer": jaxformer}[name]()
