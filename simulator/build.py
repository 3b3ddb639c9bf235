"""Compiles the simulator's C and C++ into shared libraries, once for each machine."""

import ctypes
import hashlib
import subprocess
from functools import cache
from pathlib import Path

from filelock import FileLock

NATIVE = Path(__file__).with_name("native")
_BUILT = Path.home() / ".cache" / "tritonops-simulator"
# Integers wrap and floats are never fused, as PTX asks.
_FLAGS = ("-O2", "-shared", "-fPIC", "-fwrapv", "-fno-strict-aliasing", "-ffp-contract=off")


@cache
def _headers() -> list[str]:
    return [path.read_text() for path in sorted(NATIVE.glob("*.h"))]


def build(name: str, source: str, *flags: str, language: str = "c") -> str:
    """The path of the library `name`, compiled from `source`. Processes may ask side by side."""
    key = hashlib.sha256(repr((source, _headers(), _FLAGS, flags)).encode()).hexdigest()
    path = _BUILT / key[:24] / name
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_name("lock")):
        if not path.exists():
            draft = path.with_name("draft")
            compiler = "gcc" if language == "c" else "g++"
            command = [compiler, *_FLAGS, f"-I{NATIVE}", "-o", str(draft), "-x", language, "-"]
            subprocess.run([*command, *flags], input=source, text=True, check=True)
            draft.replace(path)
    return str(path)


def load(file: str, *flags: str, mode: int = ctypes.RTLD_LOCAL) -> ctypes.CDLL:
    """One of the C++ files in native/, compiled and loaded."""
    source = (NATIVE / file).read_text()
    return ctypes.CDLL(build("library.so", source, "-std=c++20", *flags, language="c++"), mode)


def torch_flags() -> list[str]:
    """For a file that uses torch's C++ interface."""
    import torch

    root = Path(torch.__file__).parent
    return [
        f"-DTORCH_{torch.version.git_version}",  # so that each torch gets a build of its own
        f"-D_GLIBCXX_USE_CXX11_ABI={torch.compiled_with_cxx11_abi():d}",
        f"-I{root / 'include'}",
        f"-L{root / 'lib'}",
        "-lc10",
    ]


def address_of(function: object) -> int:
    """The address of a C function or buffer."""
    return ctypes.cast(function, ctypes.c_void_p).value or 0  # type: ignore[arg-type]
