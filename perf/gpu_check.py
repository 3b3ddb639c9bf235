"""All that needs a GPU, in under 9 minutes, with this Python and no network: `make gpu-check`.

Each stage is a process of its own with its own share of the time, so that neither a failure nor a
broken CUDA context stops the rest. Logs and figures go to the output folder.
"""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path

import torch

SECONDS = 525
KERNEL_TESTS = ("copy", "concat", "reductions", "rows", "convert", "data_sequence", "replay")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rehearse", action="store_true", help="tiny, in the interpreter")
    parser.add_argument("--out", type=Path, default=Path("out/gpu-check"))
    args = parser.parse_args()
    if not (args.rehearse or torch.cuda.is_available()):
        parser.error("there is no GPU; --rehearse runs the same steps in the interpreter")
    args.out.mkdir(parents=True, exist_ok=True)
    environment = os.environ | {"TRITON_INTERPRET": str(int(args.rehearse))}
    flags = ["--rehearse"] * args.rehearse
    pytest = ["pytest", "-q", "--tb=short", "--no-offline-compile"]
    tests = [f"tests/test_{name}.py" for name in (*KERNEL_TESTS, "gradients")]
    # Each stage: its commands, which run side by side, and when it must end.
    stages = {
        "tests": (
            [["tritonops"], [*pytest, "tests/test_gpu.py"]]
            + [[*pytest, path, *["--collect-only"] * args.rehearse] for path in tests],
            170,
        ),
        "bench": ([["perf.bench", *flags, "--out", str(args.out), "--minutes"]], 420),
        "sweep": ([["perf.sweep", *flags, "--minutes"]], SECONDS),
    }

    start, failed = time.monotonic(), []
    for stage, (commands, end) in stages.items():
        deadline = start + end * (10 if args.rehearse else 1)
        running = []
        for i, command in enumerate(commands):
            if command[-1] == "--minutes":  # with time to finish what it has begun
                command = [*command, str((deadline - time.monotonic() - 25) / 60)]
            log = args.out / f"{stage}-{i}.log"
            with log.open("w") as file:
                options = {"env": environment, "stdout": file, "stderr": subprocess.STDOUT}
                running.append(
                    (command, log, subprocess.Popen([sys.executable, "-m", *command], **options))
                )
        for command, log, process in running:
            try:
                outcome = (
                    "failed" if process.wait(max(deadline - time.monotonic(), 0)) else "passed"
                )
            except subprocess.TimeoutExpired:
                process.kill()
                outcome = "ran out of time"
            print(
                f"{' '.join(command)}: {outcome} by {time.monotonic() - start:.0f} s; see {log}",
                flush=True,
            )
            failed += [log.name] * (outcome != "passed")
    if failed:
        raise SystemExit(f"Not everything passed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
