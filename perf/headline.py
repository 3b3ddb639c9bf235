"""One workload for each row of the README's table, against eager and compiled torch."""

import argparse
import re
from functools import partial
from pathlib import Path
from typing import Any

from perf import bench, report
from perf.case import Workload, markdown
from perf.workloads import WORKLOADS

# The work in words, its workload and its size.
HEADLINES = [
    ("the triplet demo's step; torch's is fed by its DataLoader", "triplet-step", "small"),
    ("a batch of 256 images: crop, flip, cutout and normalising", "stream-cifar", "small"),
    ("a batch of 256 rows and their labels", "loader-mnist", "small"),
    ("replay sample(256) of a million steps", "replay-cartpole", "large"),
    ("distances and mining for 96 rows", "mine-batch", "small"),
    ("concat of 24 maps, 3 MB", "concat-densenet", "small"),
]
RIVALS = ("tritonops", "torch", "torch.compile")


def headlines(setting: bench.Setting) -> list[tuple[str, Workload, str]]:
    named = {workload.name: workload for workload in WORKLOADS}
    return [(work, named[name], setting.size(size)) for work, name, size in HEADLINES]


def table(results: dict[str, Any]) -> str:
    rows = [
        {"work": work}
        | {
            f"{rival}, {mode}": f"{row[mode][rival] * 1e6:,.1f}"
            for mode in ("eager", "graph")
            for rival in RIVALS
            if rival in row.get(mode, ())
        }
        for work, row in results["rows"].items()
    ]
    return f"{report.title_of(results)}\n\nMicroseconds for a call:\n\n{markdown(rows)}\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    bench.add_setting_arguments(parser)
    parser.add_argument("--out", type=Path, default=Path("out"))
    args = parser.parse_args()
    setting = bench.setting_of(args)
    results = bench.no_results(setting)
    args.out.mkdir(parents=True, exist_ok=True)
    # All rows come first without torch.compile, which may be slow or fail.
    for compiled in (False, True):
        for work, workload, size in headlines(setting):
            if re.search(args.filter, workload.name):
                measured = partial(bench.measure, workload, size, setting, compiled, peers=False)
                bench.add_row(results, work, measured)
                report.replace_text(args.out / "headline.md", table(results))
    if results["failures"]:
        raise SystemExit(f"These failed: {'; '.join(results['failures'])}")


if __name__ == "__main__":
    main()
