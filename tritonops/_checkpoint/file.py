"""`save` and `load`: checkpoints as safetensors files."""

import errno
import os
import re
import shutil
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, TensorSpec, serialize_file
from torch import Tensor

from tritonops._checkpoint.borrowing import borrowing
from tritonops._checkpoint.reader import OpenFile, check_regular, read_header
from tritonops._checkpoint.restore import restore
from tritonops._checkpoint.shards import is_index, read_shards
from tritonops._checkpoint.tree import AS_PAIRS, decode, encode, read_all
from tritonops._core.memory import allocating, is_out_of_memory
from tritonops._ops.copy.strided import strided_copy

FORMAT_VERSION = 2
_VERSION_KEY = "tritonops.version"
_TREE_KEY = "tritonops.tree"
_UNSUPPORTED = (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS, errno.EPERM, errno.EACCES)


def save(obj: Any, path: str | os.PathLike[str]) -> None:
    """Write `obj` to one safetensors file, atomically. Synchronises with the GPU.

    These values can be saved, nested in any way:

    | value | loads as |
    |---|---|
    | a tensor or view | the same bits and dense layout, without `grad` or `requires_grad` |
    | a NumPy array or scalar of numbers | the same, in native byte order |
    | `None`, `bool`, `int`, `float`, `complex`, `str`, `bytes` | the same |
    | `torch.Size`, `torch.dtype`, `torch.device` | the same |
    | `dict`, `OrderedDict`, `Counter`, `list`, `tuple`, `set`, `frozenset` | the same |
    | a subclass of one of those, such as a named tuple | its base class |
    | anything with `state_dict()` | that state, with a module's `_metadata` |

    A key is any plain value, or a tuple of them. Sparse, nested, quantised, meta and distributed
    tensors are refused, as are freed or shrunk storages. Overlapping views, such as sliding
    windows, are stored once and load as views. A module's tied weights are each stored whole, and
    without `into` they load as separate tensors.

    Args:
        obj: The value to save.
        path: The file. Whatever goes wrong, it holds either the previous contents or the new ones.

    Returns:
        None.

    Examples:
        >>> tritonops.save({"model": torch.nn.Linear(2, 1), "step": 7}, "run.safetensors")
        >>> tritonops.load("run.safetensors")["step"]
        7
    """
    with _blaming("save", path), borrowing():
        target = Path(os.path.realpath(path))
        check_regular(target)
        tensors, tree, version = encode(obj)
        packed = {name: _packed(tensor) for name, tensor in tensors.items()}
        # Addresses, because the library's torch front end refuses tensors that share memory.
        specs = {
            name: TensorSpec(
                dtype=str(tensor.dtype).removeprefix("torch."),
                shape=tensor.shape,
                data_ptr=tensor.data_ptr() or 1,  # Rust allows no null pointer, even to no bytes
                data_len=tensor.nbytes,
            )
            for name, tensor in packed.items()
        }
        metadata = {"format": "pt", _VERSION_KEY: str(version), _TREE_KEY: tree}
        with _replacing(target) as draft:
            serialize_file(specs, draft, metadata)


def load(
    path: str | os.PathLike[str],
    *,
    device: torch.device | str | int | None = None,
    into: Any = None,
    strict: bool = True,
    mmap: bool = False,
) -> Any:
    """Read a file from `save`, or any other safetensors file. Synchronises with the GPU.

    Nothing in the file is run or imported.

    Args:
        path: The file, or a `*.safetensors.index.json` that names shards in its own folder. A shard
            may be a link out of that folder only if the index links to the same other folder, as in
            the Hugging Face cache.
        device: Where new tensors go. By default the CPU.
        into: Live objects to restore in place, in the structure that was saved: tensors, arrays,
            objects with `load_state_dict()`, and containers of them. Tensors keep their addresses.
            If any part fails, all are rolled back.
        strict: Whether to refuse a file that fits `into` only in part. With False these load, with
            a warning: missing or extra keys (shapes must still match); values that a module's or
            optimizer's dtype cannot hold (torch casts them); renamed parameters (matched by
            position); the options of another kind of optimizer or scheduler; and values for objects
            that `save` refuses, such as a `deque` (which are replaced).
        mmap: Map the file for new CPU tensors, which are then read as they are used. The file must
            stay unchanged, and writes to the tensors do not reach it. Otherwise the result does not
            depend on the file.

    Returns:
        `into` if it was given, and otherwise the saved value. Another program's file gives a dict
        of tensors.

    Examples:
        >>> trained, fresh = torch.nn.Linear(2, 1), torch.nn.Linear(2, 1)
        >>> tritonops.save(trained, "model.safetensors")
        >>> tritonops.load("model.safetensors", into=fresh).weight.equal(trained.weight)
        True
    """
    where = torch.device("cpu" if device is None else device)
    files: list[OpenFile] = []
    if mmap and (into is not None or where.type != "cpu"):
        raise ValueError("mmap gives new tensors on the CPU; leave out into and device")

    def confirm(messages: list[str]) -> None:
        for file in files:
            file.check_unchanged()
        for message in messages:
            warnings.warn(f"loading {os.fspath(path)}: {message}", stacklevel=4)

    with _blaming("load", path):
        try:
            files.append(first := OpenFile(Path(path)))
            if is_index(first):
                state = read_shards(first, partial(_shard_contents, files))
            else:
                state = _contents(first)
            if into is not None:
                restore(into, state, where, strict, confirm)
                return into
            for file in files if mmap else ():
                file.map()
            size = sum(file.size for file in files)
            with allocating("its tensors", size, where, "load them on another device"):
                state = read_all(state, where)
            confirm([])
            return state
        finally:
            for file in files:
                file.close()


@contextmanager
def _blaming(action: str, path: str | os.PathLike[str]) -> Iterator[None]:
    """Make every refusal name the user's file."""
    name = os.fspath(path)
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, f"cannot {action}: {error.strerror or error}", name) from error
    except (SafetensorError, TypeError, ValueError, RuntimeError, MemoryError, EOFError) as error:
        if is_out_of_memory(error):  # no ValueError, which would say that the file is bad
            raise torch.OutOfMemoryError(
                f"cannot {action} {name}: out of memory ({error})"
            ) from error
        if isinstance(error, SafetensorError) and (io := re.search(r"os error (\d+)", str(error))):
            code = int(io[1])
            raise OSError(code, f"cannot {action}: {os.strerror(code)}", name) from error
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"cannot {action} {name}: {error}") from error


def _packed(tensor: Tensor) -> Tensor:
    """The values in host memory, in row-major order and in a dtype that safetensors has."""
    only_zeros = tensor.is_cpu and not tensor.data_ptr()  # autograd has zeros with no memory
    if not tensor.is_contiguous() or tensor.is_conj() or tensor.is_neg() or only_zeros:
        if tensor.is_cpu:  # the backend may be one that refuses host tensors
            tensor = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor)
        else:
            tensor = strided_copy(tensor)
    tensor = tensor.cpu()
    return torch.view_as_real(tensor) if tensor.dtype in AS_PAIRS else tensor


@contextmanager
def _replacing(target: Path) -> Iterator[Path]:
    """A path to write, whose file takes the place of `target` once it is on disk."""
    with tempfile.TemporaryDirectory(".partial", ".tritonops-", target.parent) as folder:
        draft, ordinary = Path(folder, "draft"), Path(folder, "ordinary")
        ordinary.touch()  # shows what the umask allows; the library's files are always private
        yield draft
        with draft.open("r+b") as file:
            with _where_supported():
                shutil.copymode(target if target.exists() else ordinary, draft)
            os.fsync(file.fileno())
        draft.replace(target)
    if os.name == "posix":  # the rename is durable only once its folder is
        with _where_supported():
            descriptor = os.open(target.parent, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)


@contextmanager
def _where_supported() -> Iterator[None]:
    """Some file systems, such as network shares, have no permissions or cannot flush a folder."""
    try:
        yield
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise


def _contents(file: OpenFile) -> Any:
    """What the file holds, with its tensors not yet read."""
    tensors, metadata = read_header(file)
    tree = _tree(metadata)
    return tensors if tree is None else decode(tensors, tree)


def _shard_contents(files: list[OpenFile], path: Path) -> Any:
    files.append(OpenFile(path))
    return _contents(files[-1])


def _tree(metadata: dict[str, str]) -> str | None:
    version, tree = metadata.get(_VERSION_KEY), metadata.get(_TREE_KEY)
    if version is None and tree is None:
        return None
    if version is None or not re.fullmatch("[1-9][0-9]{0,8}", version):
        raise ValueError(f"its format version is damaged: {version!r:.40}")
    if int(version) > FORMAT_VERSION:
        raise ValueError(
            f"it has format version {version}, and this release reads up to {FORMAT_VERSION}; "
            "install a newer tritonops"
        )
    if tree is None:
        raise ValueError("its description of the contents is missing")
    return tree
