"""Runs an installed command as if the machine had one core: `python -m nnunet_ramp.demo.launcher COMMAND ...`.

On a CPU, nnU-Net starts a thread per core and has no option against it. On the demo's tiny scans, waking those threads
costs more than the work, and the more so the larger the machine.
"""

import multiprocessing
import sys
from importlib.metadata import entry_points

if __name__ == "__main__":
    multiprocessing.cpu_count = lambda: 1
    del sys.argv[0]
    entry_points(group="console_scripts")[sys.argv[0]].load()()
