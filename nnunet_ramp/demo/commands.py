"""The installed commands, run in the demo's own folder with its own nnU-Net variables."""

import os
import re
import shlex
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

from tqdm import tqdm

from nnunet_ramp.errors import RampError
from nnunet_ramp.storage.folders import ROOTS

_SETTINGS = {
    # The scans are so small that starting a worker or a thread, or compiling the network, takes longer than it saves.
    "nnUNet_def_n_proc": "1",
    "nnUNet_compile": "false",
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "PYTHONUNBUFFERED": "1",
}


class Commands:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._count = 0
        # The user's own settings might point at their datasets, or upload the run to their Weights & Biases account.
        kept = {name: value for name, value in os.environ.items() if not name.lower().startswith("nnunet_")}
        self.environment = kept | _SETTINGS | {name: str(folder / name) for name in ROOTS}
        for name in (*ROOTS, "logs"):
            (folder / name).mkdir()

    def run(self, *lines: str, **variables: str) -> None:
        """Run the command lines side by side, each with its output in a log. The first failure stops the others."""
        with ExitStack() as stack:
            running = [self._start(line, variables, stack) for line in lines]
            bars = [stack.enter_context(tqdm(bar_format="{elapsed} {desc}", leave=False, disable=None)) for _ in lines]
            while True:
                statuses = [process.poll() for process, _ in running]
                for line, status, (_, log), bar in zip(lines, statuses, running, bars, strict=True):
                    output = log.read_text(encoding="utf-8", errors="replace")
                    if status:
                        ending = "\n".join(output.splitlines()[-15:])
                        raise RampError(f"`{line}` failed with status {status}. {log} ends with:\n{ending}")
                    finished = len(re.findall("Epoch time", output))
                    bar.set_description_str(f"epochs done: {finished}" if finished else "")
                if None not in statuses:
                    return
                time.sleep(0.2)

    def _start(self, line: str, variables: dict[str, str], stack: ExitStack) -> tuple[subprocess.Popen[bytes], Path]:
        print(f"  $ {line}", flush=True)
        name, *arguments = shlex.split(line)
        self._count += 1
        log = self._folder / "logs" / f"{self._count:02d}_{name}.txt"
        with log.open("wb") as output:
            process = subprocess.Popen(
                [sys.executable, "-m", "nnunet_ramp.demo.launcher", name, *arguments],
                cwd=self._folder,
                env=self.environment | variables,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
            )
        stack.callback(process.wait)
        stack.callback(process.terminate)
        return process, log
