"""All that needs a GPU, in under 10 minutes, with this Python and no network: `make gpu-check`.

The most valuable results come first. Each check is a process of its own, in a stage with its own
share of the time, so that neither a failure nor a broken CUDA context stops the rest. Timings run
alone, after other processes have compiled their kernels side by side. Every line goes to the
console and to check.log as it comes. The folder also gets summary.txt and the benchmarks' files.
However the stages end, the losses are printed, and after them whatever failed.
"""

import argparse
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from threading import Event, Lock, Thread
from typing import NamedTuple

from perf import forecast, losses, stopwatch

ROOT = Path(__file__).parents[1]
CORES = len(os.sched_getaffinity(0))
# A rehearsal hides these, as a machine with a GPU may have none of them.
OPTIONAL = """accelerate ale_py av cpprb cupy cv2 datasets expecttest flag_gems gymnasium
    huggingface_hub lightning matplotlib mlxtend onnxscript pandas PIL polars pyarrow
    pytorch_metric_learning skimage stable_baselines3 tensordict timm torchao torchrl
    torchvision transformers"""
GRACE_SECONDS = 5  # for a check that is interrupted to print what it has
RESTART = 75  # the exit status of a check whose CUDA context is broken
MOST_RUNS = 4  # of a check that resumes
MOST_LOSSES = 40  # that are printed; bench.md has all
TAIL = 12  # lines of a failed check that are printed again
SAMPLED = 4  # a cold rehearsal runs one in so many of the processes of tests
EVERY_KERNEL = "from tests.support.calls import *; use_every_kernel(); torch.cuda.synchronize()"


class Check(NamedTuple):
    name: str
    command: Sequence[str]
    needed: bool = True  # or it does what it can, and may run out of time
    resumes: bool = False  # after a crash, a new process goes on with the next piece of work
    stands_for: float = 1  # processes of a real run


class Stage(NamedTuple):
    name: str
    checks: Sequence[Check]  # these run side by side
    end: float  # seconds from the start of the first stage, so time left over is passed on
    spare: Sequence[Check] = ()  # these get the cores that are left, until the checks have ended


class Report:
    """The clock, and the console, log and summary, which are written a line at a time."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._log, self._summary = folder / "check.log", folder / "summary.txt"
        for path in (self._log, self._summary):
            path.write_text("")
        self._lock, self._start = Lock(), time.monotonic()
        self.cancelled, self.stage_ended = Event(), Event()
        self.failed: list[str] = []
        self.spent: dict[str, stopwatch.Spent] = {}  # by the checks of a cold rehearsal

    def seconds_until(self, end: float) -> float:
        over = self.cancelled.is_set() or self.stage_ended.is_set()
        return 0 if over else self._start + end - time.monotonic()

    def write(self, name: str, text: str, *, in_summary: bool = False) -> None:
        line = f"{time.monotonic() - self._start:4.0f} s [{name}] {text.rstrip()}"
        if text.startswith(stopwatch.MARK):
            self.spent[name] = stopwatch.Spent(**json.loads(text.removeprefix(stopwatch.MARK)))
        with self._lock:
            for path in (self._log, self._summary)[: 1 + in_summary]:
                with path.open("a") as file:
                    print(line, file=file)
            print(line, flush=True)

    def summary(self) -> str:
        return self._summary.read_text()

    def failures(self) -> str:
        """The last lines of each check that did not pass, for a reader who sees only the end."""
        lines = self._log.read_text().splitlines()
        tails = ([x for x in lines if f" s [{name}] " in x][-TAIL:] for name in self.failed)
        return "\n".join(line for tail in tails for line in tail)


def _watch(process: subprocess.Popen[str], end: float, report: Report, timed_out: Event) -> None:
    """Interrupt the process when its time is up, and leave none of its children running."""
    while process.poll() is None and report.seconds_until(end) > 0:
        time.sleep(0.1)
    if process.poll() is None:
        timed_out.set()
        process.send_signal(signal.SIGINT)
        with suppress(subprocess.TimeoutExpired):
            process.wait(GRACE_SECONDS)
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)


def _outcome(check: Check, end: float, report: Report, runs: int = MOST_RUNS) -> str:
    if report.seconds_until(end) <= 0:
        return "not reached in time"
    process = subprocess.Popen(
        check.command,
        cwd=ROOT,
        env=os.environ | {"PYTHONUNBUFFERED": "1", "TQDM_DISABLE": "1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        process_group=0,
    )
    timed_out = Event()
    Thread(target=_watch, args=(process, end, report, timed_out)).start()
    with process:
        for line in process.stdout or ():
            report.write(check.name, line, in_summary=line.startswith(("FAILED", "SKIPPED")))
    if timed_out.is_set():
        report.spent.pop(check.name, None)  # a part of its time would forecast too little
        return "ran out of time"
    if check.resumes and runs > 1 and (process.returncode < 0 or process.returncode == RESTART):
        again = _outcome(check, end, report, runs - 1)
        report.write(check.name, f"crashed; the next process {again}", in_summary=True)
    return f"failed with status {process.returncode}" if process.returncode else "passed"


def run(stages: Sequence[Stage], report: Report) -> bool:
    """Run every check, whatever became of the earlier ones, and say whether all passed."""

    def passes(check: Check, end: float) -> bool:
        outcome = _outcome(check, end, report)
        report.write(check.name, outcome, in_summary=True)
        if outcome == "passed" or not (check.needed or outcome.startswith("failed")):
            return True
        report.failed.append(check.name)
        return False

    passed: list[bool] = []
    for _, checks, end, spare in stages:
        with ThreadPoolExecutor(CORES) as pool:
            outcomes = [pool.submit(passes, check, end) for check in (*checks, *spare)]
            wait(outcomes[: len(checks)])
            report.stage_ended.set()
        report.stage_ended.clear()
        passed += [outcome.result() for outcome in outcomes]
    return all(passed)


def _tests(python: Sequence[str], name: str, markers: str, cores: int) -> list[Check]:
    """Whole files, in enough processes to keep every core busy. Those for a GPU come first."""
    files = sorted(
        ROOT.glob("tests/*/test_*.py"), key=lambda path: (path.parent.name != "gpu", path)
    )
    shown = ["env", "-u", "TQDM_DISABLE"]  # some tests look for progress bars
    command = [*shown, *python, "-m", "pytest", "-q", "-rsfE", "--tb=short", "--print-failures"]
    # The last marker is for tests on the CPU.
    command += ["-m", f"{markers} and not integration and not simulator"]
    count = min(2 * cores, len(files))
    return [Check(f"{name} {i + 1}", [*command, *map(str, files[i::count])]) for i in range(count)]


def _sanitizers(report: Report) -> list[Check]:
    program = shutil.which("compute-sanitizer") or shutil.which(
        "/usr/local/cuda/bin/compute-sanitizer"
    )
    if not program:
        report.write("compute-sanitizer", "skipped: it is not installed", in_summary=True)
        return []
    # With torch's caching allocator, an overrun would stay inside one large allocation.
    start = ["env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1", program, "--error-exitcode=1"]
    return [
        Check(tool, [*start, f"--tool={tool}", sys.executable, "-c", EVERY_KERNEL])
        for tool in ("memcheck", "racecheck")
    ]


def stages(rehearse: bool, cold: bool, out: Path, scratch: str, report: Report) -> list[Stage]:
    """The real run's stages, or with `rehearse` the same on the simulator."""
    timed = [sys.executable, *["-m", "perf.stopwatch"] * cold]
    python = [*timed, *["-m", "simulator"] * rehearse]

    def compiling(what: str, count: int) -> list[Check]:
        command = [*python, "-m", "perf.precompile", what, scratch]
        return [
            Check(f"compiling {what} {i + 1}", command, needed=False, resumes=True)
            for i in range(CORES if cold else max(count, 1))
        ]

    def timing(name: str, end: float, *arguments: str, **options: bool) -> Stage:
        return Stage(name, [Check(name, [*python, "-m", *arguments], **options)], end)

    bench = ["perf.bench", "--resume", "--compiled", scratch, "--out", str(out)]
    launch = Check("launch", [*python, "-m", "tritonops"])
    tests, wide = _tests(timed, "tests", "not wide", forecast.CORES if cold else CORES), []
    if cold:
        sample = tests[::SAMPLED]
        tests = [check._replace(stands_for=len(tests) / len(sample)) for check in sample]
    every_kernel = Check("every kernel", [*python, "-c", EVERY_KERNEL], stands_for=2)
    if rehearse:  # the simulator checks bounds itself, and CI runs the wide sweeps elsewhere
        sanitizers, early = [every_kernel], []
    else:  # a sanitizer's one process would spend most of its stage on compiling
        sanitizers, early = _sanitizers(report), [every_kernel._replace(needed=False)]
        wide = [
            check._replace(needed=False) for check in _tests(timed, "wide", "wide", CORES // 4 + 1)
        ]
    rest = compiling("all", 2 * CORES // 3)
    return [
        Stage("compiling the first round", [launch, *compiling("first", CORES - 2)], 110, early),
        timing("first round", 200, *bench, "--first", "^(?!files)", resumes=True),
        Stage("tests and compiling", [*sanitizers, *tests, *rest], 360, spare=wide),
        timing("on host", 400, "perf.on_host", "--out", str(out)),
        timing("files", 430, *bench, "^files$"),
        timing("sweep", 480, "perf.sweep", needed=rehearse),
        timing("later rounds", 580, *bench, "^(?!files)", needed=rehearse, resumes=True),
    ]


def _environment(rehearse: bool, cold: bool, scratch: Path) -> dict[str, str]:
    # Inductor would move Triton's cache, which all processes must share, and start a pool in each.
    cache = os.environ.get("TRITON_CACHE_DIR") or os.path.expanduser("~/.triton/cache")
    variables = {
        "TRITON_CACHE_DIR": cache,
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
        "HF_HUB_OFFLINE": "1",
    }
    if cold:
        variables["TRITON_CACHE_DIR"] = str(scratch / "triton")
        variables["TORCHINDUCTOR_CACHE_DIR"] = str(scratch / "inductor")
    elif rehearse:
        hiding = f"import sys\nsys.modules.update(dict.fromkeys({OPTIONAL.split()}))\n"
        (scratch / "sitecustomize.py").write_text(hiding)
        variables["PYTHONPATH"] = str(scratch)
    return variables | ({"SIMULATOR_GPUS": "1"} if rehearse else {})


def results(out: Path) -> str:
    """The headline and the losses of the rows that the benchmarks got to."""
    headline, saved = out / "headline.md", out / "bench.json"
    if not saved.exists():
        return "No benchmark ran, so there are no losses to list."
    figures = json.loads(saved.read_text())
    reached = f"Timed {len(figures['rows'])} of {len(figures['wanted'])} rows. Results: {out}"
    parts = [headline.read_text()] if headline.exists() else []
    return "\n".join([*parts, reached, losses.text(figures, MOST_LOSSES)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rehearse", action="store_true", help="tiny, on the simulator")
    parser.add_argument("--cold", action="store_true", help="a rehearsal that forecasts the times")
    parser.add_argument("--only", default="", help="a pattern for the names of stages")
    parser.add_argument("--out", type=Path, default=Path("out/gpu-check"))
    args = parser.parse_args()
    report, rehearse = Report(args.out), args.rehearse or args.cold
    if not (rehearse or import_module("torch").cuda.is_available()):
        parser.error("there is no GPU; --rehearse runs the same steps on the simulator")
    for name in ("bench.json", "bench.md", "headline.md", "on_host.md"):  # of an earlier run
        (args.out / name).unlink(missing_ok=True)
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: report.cancelled.set())
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.update(_environment(rehearse, args.cold, Path(scratch)))
        plan = stages(rehearse, args.cold, args.out.resolve(), scratch, report)
        plan = [stage for stage in plan if re.search(args.only, stage.name)]
        slower = 10 if rehearse else 1
        passed = run([stage._replace(end=slower * stage.end) for stage in plan], report)
    if args.cold:
        for line in forecast.lines(plan, report.spent):
            report.write("forecast", line, in_summary=True)
    print(f"\n{report.summary()}\n{results(args.out)}\n{report.failures()}")
    sys.exit(not passed)


if __name__ == "__main__":
    main()
