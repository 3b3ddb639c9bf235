"""Ctrl-C at a chosen line of the package."""

import itertools
import linecache
import re
import signal
import sys
from typing import NamedTuple

import torch

import tritonops
from tests.support import ROOT

PACKAGE = (str(ROOT / "tritonops"), "<tritonops")  # its files, and the code that it generates


class Traced(NamedTuple):
    lines: list  # the files and numbers of those that ran
    results: list  # what the call returned, or nothing if it was interrupted


def _only_returns(frame):
    """Python looks for a signal at calls and in loops, so none can stop `return name`."""
    return re.fullmatch(
        r"\s*return \w+\n", linecache.getline(frame.f_code.co_filename, frame.f_lineno)
    )


def traced(call, stop=None, within=PACKAGE, by_signal=False):
    """Runs `call`, and interrupts it before the `stop`th of its lines that are `within`.

    A signal can be held back, as a real Ctrl-C can. Without one the line itself raises.
    """
    lines, count = [], itertools.count()

    def trace(frame, event, _):
        if not frame.f_code.co_filename.startswith(within):
            return None
        if event == "line" and not _only_returns(frame):
            if next(count) == stop:
                if not by_signal:
                    raise KeyboardInterrupt
                signal.raise_signal(signal.SIGINT)
            lines.append((frame.f_code.co_filename, frame.f_lineno))
        return trace

    before = sys.gettrace()
    # An interrupt on the last line of a `with` skips its exit, so these put torch's modes back.
    with torch.inference_mode(False), torch.enable_grad():
        sys.settrace(trace)
        try:
            return Traced(lines, [call()])
        except KeyboardInterrupt:
            return Traced(lines, [])
        finally:
            sys.settrace(before)


def interrupted(*args, **options):
    """Whether the call of `traced` ran far enough to be interrupted."""
    return not traced(*args, **options).results


def interrupt_each(get_loader, step, taken, expected):
    """Interrupts a loader's batch after `taken` others at each `step`th line, and goes on."""

    def rows(batches):
        return [batch.tolist() for batch in batches]

    for line in itertools.count(0, step):
        loader = get_loader()
        loader.set_epoch(0)
        iterator = iter(loader)
        seen, state = rows(itertools.islice(iterator, taken)), loader.state_dict()
        result = traced(iterator.__next__, line).results
        assert result or loader.state_dict() == state
        with tritonops.backend("torch"):
            assert (seen + rows(result) + rows(iterator), rows(loader)) == expected
        if result:
            return line
