"""Runs the PTX that Triton compiles for an H100 on the CPU, behind stand-ins for CUDA.

After `install()` the simulator is Triton's active driver, and tritonops' `triton` backend sends CPU
tensors to the compiled kernels. After `install(gpus=1)` torch has CUDA tensors, and they go there
as on a GPU. docs/testing.md says what that shows and what it cannot.

Nothing here imports torch before `install`, as the CUDA runtime must be loaded first.
"""

import os

from simulator import driver
from simulator.cuda import Gpus
from simulator.driver import Run, idle, recording, seed
from simulator.host import Host
from simulator.kernel import Counts

__all__ = ["Counts", "Run", "idle", "install", "recording", "seed", "wanted_gpus"]


def wanted_gpus() -> int:
    """The number in `SIMULATOR_GPUS`, through which child processes get as many as their parent."""
    return int(os.environ.get("SIMULATOR_GPUS") or 0)


def install(gpus: int = 0) -> None:
    """Stand in for this many GPUs, or with 0 run CPU tensors, for the rest of this process."""
    driver.install(Gpus(gpus) if gpus else Host())
