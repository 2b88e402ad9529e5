"""A stand-in for the server of Torque or OpenPBS, with a queue: qsub, qstat and qdel, and tasks that it starts.

This file is also the three commands. Their replies follow the manuals of Torque 6.1 and OpenPBS 23.
"""

import fcntl
import json
import os
import re
import sys
from contextlib import contextmanager


@contextmanager
def state_in(path):
    with open(path, "r+") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield (state := json.load(file))
        file.seek(0)
        file.truncate()
        json.dump(state, file)


def unfinished(state):
    return [number for number, job in state["jobs"].items() if set(job["tasks"].values()) != {"C"}]


def qsub(state, words):
    if words == ["--version"]:
        return print("Version: 6.1.3" if state["kind"] == "torque" else "pbs_version = 23.06.06")
    if "ON_A_NODE" in os.environ and not state["nodes_may"]:
        return "qsub: submit error (Bad UID for job execution MSG=ruserok failed validating ada/ada from node1)"
    if len(unfinished(state)) >= state["quota"]:
        return "qsub: would exceed complex's per-user limit"
    script = os.fsdecode(sys.stdin.buffer.read())
    after = re.findall(r"depend=afterany\w*:(\d+)", " ".join(words)) or re.findall(r"depend=afterany\w*:(\d+)", script)
    last = re.search(r"(?m)^#PBS -[tJ] 0-(\d+)", script)[1]
    number = str(21 + len(state["jobs"]))
    queued = {"script": script, "environment": dict(os.environ), "folder": os.getcwd()}
    state["jobs"][number] = {"after": after, "tasks": dict.fromkeys(range(int(last) + 1), "Q"), **queued}
    state["most_queued"] = max(state["most_queued"], len(unfinished(state)))
    return print(f"{number}[].head.example")


def qstat(state, words):
    if "-B" in words:
        setting = "allow_node_submit" if state["kind"] == "torque" else "flatuid"
        return print(f"Server: head.example\n    server_state = Active\n    {setting} = {state['nodes_may']}")
    state["asked"] += 1
    print("Job ID            Name       User  Time Use S Queue\n----------------- ---------- ----- -------- - -----")
    gone = []
    for word in words[1:]:
        if (number := word.partition("[")[0]) not in unfinished(state):
            gone.append(f"qstat: Unknown Job Id {word}")
            continue
        if state["kind"] == "pbs":
            print(f"{number}[].head         shardrun   ada          0 B batch")
        for index, letter in state["jobs"][number]["tasks"].items():
            letter = "X" if (letter, state["kind"]) == ("C", "pbs") else letter
            print(f"{number}[{index}].head.examp shardrun-{index} ada   00:00:01 {letter} batch")
    return "\n".join(gone) or None


def qdel(state, words):
    if "ON_A_NODE" in os.environ and not state["nodes_may"]:
        return f"qdel: Unauthorized Request {words[0]}"
    for number, index in (re.match(r"(\d+)\[(\d*)\]", word).groups() for word in words):
        tasks = state["jobs"][number]["tasks"]
        for each in [index] if index else tasks:
            tasks[each] = "E" if tasks[each] == "R" else "C"
    return None


class BatchServer:
    """It schedules only while a test calls `step`."""

    def __init__(self, site, kind, nodes_may=False, quota=99):
        self.site, self.exit_codes, self.running = site, [], {}
        self._path = site.lab.path / "server"
        first = {"kind": kind, "nodes_may": nodes_may, "quota": quota, "jobs": {}, "most_queued": 0, "asked": 0}
        self._path.write_text(json.dumps(first))
        site.scheduler = kind
        for name in ("qsub", "qstat", "qdel"):
            site.program(name, f'#!/bin/sh\nexec "{sys.executable}" -IS "{__file__}" "{self._path}" {name} "$@"\n')

    def __getitem__(self, name):
        with state_in(self._path) as state:
            return unfinished(state) if name == "queue" else state[name]

    def step(self, slots=99):
        """End the tasks that were deleted, and start those that can be. Return whether the queue is empty."""
        from tests.cluster.standin import variables  # the commands run without site-packages

        with state_in(self._path) as state:
            for (number, index), task in list(self.running.items()):
                if state["jobs"][number]["tasks"][index] == "E":
                    self.site.qdel(task)
                if not task.is_running:
                    state["jobs"][number]["tasks"][index] = "C"
                    self.exit_codes.append(self.running.pop((number, index)).process.returncode)
            for number, job in state["jobs"].items():
                for index, letter in job["tasks"].items():
                    if letter == "Q" and len(self.running) < slots and not set(job["after"]) & set(unfinished(state)):
                        job["tasks"][index] = "R"
                        self.site.job = job
                        own = variables(state["kind"], index, job=number)
                        self.running[number, index] = self.site.start_task(given=own, env={"ON_A_NODE": "1"})
            return not unfinished(state)


if __name__ == "__main__":
    with state_in(sys.argv[1]) as server:
        complaint = globals()[sys.argv[2]](server, sys.argv[3:])
    sys.exit(complaint)
