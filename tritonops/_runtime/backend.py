"""The choice between the Triton kernels and their torch references."""

import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, partial
from typing import Any

import torch
from torch.utils.module_tracker import ModuleTracker

from tritonops._runtime import accelerator, inlining, launch
from tritonops._runtime.internals.autograd import tell_backward_threads, told_to_backward_thread
from tritonops._runtime.kernels import HAS_TRITON, INTERPRETING, triton


def _checked(name: str, source: str) -> str:
    if name not in ("auto", "triton", "torch", "reference"):
        raise ValueError(f"{source} is {name!r}; choose 'auto', 'triton', 'torch' or 'reference'")
    return name


_DEFAULT = _checked(os.environ.get("TRITONOPS_BACKEND") or "auto", "TRITONOPS_BACKEND")
_chosen = ContextVar("tritonops_backend", default=_DEFAULT)
chosen_backend = _chosen.get
_open_blocks: list[str] = []  # of all threads


@contextmanager
def backend(name: str) -> Iterator[None]:
    """Choose what runs this thread's operators inside a `with` block.

    The environment variable `TRITONOPS_BACKEND` sets the default. Put the block around a compiled
    function, not inside it. An eager backward pass uses the backend of its forward pass, and a
    compiled one uses that of the code that calls `backward()`.

    | name | GPU tensors | CPU and other tensors |
    |---|---|---|
    | `"auto"` (default) | the kernels; torch if they cannot be built | torch |
    | `"triton"` | the kernels, or an error | an error |
    | `"torch"` | torch | torch, with NumPy fast paths on the CPU |
    | `"reference"` | torch | the same torch code as on a GPU |

    With `TRITON_INTERPRET=1` set before Python starts, `"auto"` and `"triton"` run the kernels on
    CPU tensors in Triton's interpreter, which takes no GPU tensors. `"triton"` also runs the
    compiled kernels on CPU tensors if Triton's active driver names the CPU as its device.

    Args:
        name: One of the names above.

    Returns:
        A context manager.

    Examples:
        >>> with tritonops.backend("torch"):
        ...     tritonops.argmax(torch.tensor([1, 5, 2]))
        tensor(1)
    """
    before, token = _chosen.get(None), _chosen.set(_checked(name, "backend"))
    _open_blocks.append(name)
    try:
        inlining.choice.backend = name
        tell_backward_threads(_chosen.name, name)
        yield
    finally:
        _chosen.reset(token)
        _open_blocks.remove(name)
        inlining.choice.backend = _chosen.get()
        tell_backward_threads(_chosen.name, before)


def keeps_kernels() -> bool:
    """Whether a function that is being compiled must keep our operators as they are.

    A thread that never chose, as a GPU's backward thread, may be working for any open block.
    """
    if name := getattr(inlining.choice, "backend", None):
        return name == "triton"
    return _DEFAULT == "triton" or "triton" in _open_blocks


def run_on(name: str, function: Callable[..., Any], *args: Any) -> Any:
    """`function(*args)` under this backend: a cheaper `with backend(name)` for our own calls."""
    token = _chosen.set(name)
    try:
        return function(*args)
    finally:
        _chosen.reset(token)


# Its `is_bw` is true in a backward pass, and while checkpointing runs a forward pass again.
passes = ModuleTracker()
in_backward_pass = partial(getattr, passes, "is_bw")


def inherited_backend() -> str | None:
    """In a backward pass on a GPU's own thread, the backend that the pass's caller had chosen."""
    return None if _chosen.get(None) else told_to_backward_thread(_chosen.name)


def uses_kernels(device: torch.device) -> bool:
    """Whether the current backend gives tensors on this device to the kernels."""
    name = _chosen.get()
    if name in ("torch", "reference"):
        return False
    if INTERPRETING and device.type in ("cpu", "cuda"):
        if device.type == "cuda":
            raise RuntimeError(f"TRITON_INTERPRET=1 runs CPU tensors only, not those on {device}")
        return True
    if name == "auto":
        return HAS_TRITON and device.type == "cuda" and _can_build_or_warn(device)
    if not HAS_TRITON:
        raise RuntimeError("the 'triton' backend needs the triton package, which is not installed")
    if device.type != "cuda" and not (device.type == "cpu" and _driver_runs_cpu_tensors()):
        raise RuntimeError(
            f"the 'triton' backend cannot run {device.type} tensors: move them to a GPU, or set "
            "TRITON_INTERPRET=1 before Python starts to run CPU tensors in Triton's interpreter"
        )
    if problem := _build_problem(device):
        raise RuntimeError(f"the 'triton' backend cannot be used: {problem}")
    return True


@cache
def _build_problem(device: torch.device) -> str | None:
    """Why no kernel can be built for `device`, found by building one that does nothing."""
    try:
        (accelerator.part("driver") or launch).launcher(launch.PROBE, device)
    except Exception as error:
        return (
            f"Triton cannot build kernels for {device} ({type(error).__name__}: {error}). It needs "
            "a C compiler, Python's headers and a GPU that it supports"
        )
    return None


_warned: set[str] = set()


def _can_build_or_warn(device: torch.device) -> bool:
    problem = _build_problem(device)
    if problem and not _warned:
        _warned.add(problem)
        warnings.warn(f"tritonops is using plain torch: {problem}", RuntimeWarning, stacklevel=2)
    return problem is None


def _driver_runs_cpu_tensors() -> bool:
    """Whether Triton's active driver names the CPU as its device, as a simulator does."""
    if not HAS_TRITON or INTERPRETING:
        return False
    try:
        return triton.runtime.driver.active.get_active_torch_device().type == "cpu"
    except RuntimeError:  # Triton found no driver at all
        return False


def on_host(device: torch.device) -> bool:
    """Whether operators may read values on `device`, or must treat it as they treat a GPU."""
    name = _chosen.get()
    as_a_gpu = name == "reference" or (name == "triton" and _driver_runs_cpu_tensors())
    return device.type == "cpu" and not as_a_gpu


def describe_backend(device: torch.device | str) -> str:
    """Describe what would run an operator now.

    Args:
        device: The device of the operator's tensors.

    Returns:
        A short phrase, for logs.

    Examples:
        >>> with tritonops.backend("torch"):
        ...     tritonops.describe_backend("cpu")
        'plain torch on cpu'
    """
    device = torch.device(device)
    place = str(device)
    if device.type == "cuda" and torch.cuda.is_available():
        place += f" ({torch.cuda.get_device_name(device)})"
        if device.index is None:
            device = torch.device("cuda", torch.cuda.current_device())
    if not uses_kernels(device):
        return f"plain torch on {place}"
    return f"Triton kernels{' in the interpreter' * INTERPRETING} on {place}"
