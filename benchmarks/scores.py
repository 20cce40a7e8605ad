"""The scores of finished runs, one JSON object a line, so that a benchmark can be continued on another machine."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock

from benchmarks.runs import Run


@dataclass(frozen=True)
class Scores:
    path: Path
    split: str

    def of(self, run: Run) -> dict[str, Any] | None:
        lines = self.path.read_text().splitlines() if self.path.is_file() else []
        return next((row for row in map(json.loads, lines) if row["run"] == self._name(run)), None)

    def add(self, run: Run, result: dict[str, Any]) -> None:
        with FileLock(run.work / "scores.lock"), self.path.open("a") as file:
            print(json.dumps({"run": self._name(run), "method": run.method} | result), file=file)

    def _name(self, run: Run) -> str:
        return f"{run.name}/{self.split}"
