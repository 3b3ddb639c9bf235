"""Fills Triton's and Inductor's caches for a part of the benchmarks, and times nothing.

A process compiles one kernel at a time, so the GPU check runs many of these side by side.
"""

import argparse
import traceback
from collections.abc import Callable, Iterator
from functools import partial

import torch

from perf import bench, headline, sweep
from perf.case import Workload
from perf.workloads import WORKLOADS

Job = Callable[[], object]


def _ours(workload: Workload, size: str, setting: bench.Setting) -> None:
    workload.build(getattr(workload.sizes, setting.size(size)), setting.device).ours()


def _with_rivals(workload: Workload, size: str, setting: bench.Setting) -> None:
    bench.rivals_of([workload.build(getattr(workload.sizes, size), setting.device)], compiled=True)


def _tried(constant: sweep.Constant, value: object, job: Job) -> None:
    with sweep.trying(constant, value):
        job()


def _headline(setting: bench.Setting) -> Iterator[Job]:
    for _, workload, size in headline.headlines(setting):
        yield partial(_with_rivals, workload, size, setting)


def _rest(setting: bench.Setting) -> Iterator[Job]:
    """In the order of need. A rehearsal does a few, and leaves the others to the benchmark."""
    workloads = bench.available(WORKLOADS, setting)[:: 16 if setting.rehearsal else 1]
    for size in ("large", "small"):
        yield from (partial(_ours, workload, size, setting) for workload in workloads)
    for constant in sweep.CONSTANTS:
        values, workloads = sweep.trials(constant, setting)
        for value in values[1:]:
            for workload in workloads:
                yield partial(_tried, constant, value, partial(_ours, workload, "large", setting))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("what", choices=["headline", "rest"])
    parser.add_argument("parts", type=int, help="how many processes share the work")
    parser.add_argument("part", type=int, help="which of them this is, from 0")
    bench.add_setting_arguments(parser)
    args = parser.parse_args()
    setting, failed = bench.setting_of(args), False
    jobs = list((_headline if args.what == "headline" else _rest)(setting))
    for job in jobs[args.part :: args.parts]:
        try:
            job()
        except Exception:
            failed = True
            traceback.print_exc()
        torch.cuda.empty_cache()  # the processes share the device's memory
    raise SystemExit(failed)


if __name__ == "__main__":
    main()
