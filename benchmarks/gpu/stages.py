"""Run stages, each within a time limit of its own, and report each as it ends: as a line, and in a JSON file."""

import json
import textwrap
import threading
import time
from collections import Counter
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, is_dataclass, replace
from pathlib import Path
from typing import Any

from benchmarks.gpu.rig import Rig, SkippedError

Stage = Callable[[Rig], Any]


class Stages:
    def __init__(self, rig: Rig, file: Path, seconds: float, patience: float = 1.0) -> None:
        """No stage goes on past `seconds` from now. `patience` multiplies each stage's own limit."""
        self.verdicts = Counter[str]()
        self.results: dict[str, Any] = {}
        """Of the stages that passed."""
        self._rig, self._file, self._patience = rig, file, patience
        self._deadline = time.monotonic() + seconds
        self._report: dict[str, Any] = {"stages": []}
        self._lock = threading.Lock()

    def note(self, **facts: Any) -> None:
        self._report |= facts
        self._file.write_text(json.dumps(self._report, indent=1) + "\n")

    def run(self, name: str, stage: Stage, seconds: float, until: float = float("inf")) -> None:
        started, result, details = time.monotonic(), None, ""
        deadline = min(started + seconds * self._patience, until, self._deadline)
        try:
            if deadline <= started:
                raise TimeoutError
            self.results[name] = result = stage(replace(self._rig, deadline=deadline))
            verdict, remark = "pass", str(result)
        except SkippedError as reason:
            verdict, remark = "skip", str(reason)
        except Exception as error:
            verdict, (remark, _, details) = "FAIL", f"{type(error).__name__}: {error}".partition("\n")
            if time.monotonic() >= deadline:
                verdict, remark = "LATE", f"it did not end in the {max(0, deadline - started):.0f} s that it had"
        took, details = time.monotonic() - started, "\n".join(details.splitlines()[-25:])
        with self._lock:
            self.verdicts[verdict] += 1
            print(f"{verdict}  {name:<28}{took:4.0f}s  {remark[:500]}", flush=True)
            if details:
                print(textwrap.indent(details, " " * 6), flush=True)
            entry = {"name": name, "verdict": verdict.lower(), "seconds": round(took, 1), "remark": remark}
            entry |= {"details": details} if details else asdict(result) if is_dataclass(result) else {}
            self.note(stages=[*self._report["stages"], entry])

    def run_together(self, stages: Mapping[str, Stage], each: float, in_all: float, at_once: int) -> None:
        until = time.monotonic() + in_all * self._patience
        with ThreadPoolExecutor(at_once) as threads:
            list(threads.map(lambda name: self.run(name, stages[name], each, until), stages))
