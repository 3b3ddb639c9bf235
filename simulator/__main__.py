"""Runs a Python program on the simulator.

usage: python -m simulator [--cuda] (-m module | -c code | script) [argument ...]

With --cuda, or with a number of GPUs in SIMULATOR_GPUS, torch has CUDA tensors and tritonops treats
them as on a GPU. Otherwise tritonops is on its `triton` backend, and runs CPU tensors.
"""

import os
import runpy
import sys

import simulator


def main() -> None:
    if sys.argv[1:2] == ["--cuda"]:
        del sys.argv[1]
        os.environ["SIMULATOR_GPUS"] = str(simulator.wanted_gpus() or 1)
    option = sys.argv.pop(1) if sys.argv[1:2] in (["-m"], ["-c"]) else None
    if len(sys.argv) < 2 or sys.argv[1].startswith("-"):
        raise SystemExit(__doc__)
    del sys.argv[0]
    if not simulator.wanted_gpus():
        os.environ["TRITONOPS_BACKEND"] = "triton"
    simulator.install(simulator.wanted_gpus())
    if option == "-m":
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    elif option == "-c":
        exec(sys.argv[0], {"__name__": "__main__"})
    else:
        sys.path.insert(0, os.path.dirname(os.path.abspath(sys.argv[0])))
        runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    main()
