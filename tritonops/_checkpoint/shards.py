"""The index of a checkpoint that is split over several safetensors files."""

import re
from codecs import BOM_UTF8
from collections.abc import Callable
from pathlib import Path, PureWindowsPath
from typing import Any

from tritonops._checkpoint.reader import MAX_HEADER_BYTES, MAX_HEADER_DEPTH, OpenFile, parse_json

_INDEX_NAME = re.compile(r"\.safetensors\.index(\.\w+)?\.json$")  # the middle part is as in .fp16


def is_index(file: OpenFile) -> bool:
    """A safetensors file may have any name, but unlike JSON it has zeros in its first 8 bytes."""
    return bool(_INDEX_NAME.search(file.path.name)) and 0 not in file.read(0, min(file.size, 8))


def read_shards(index: OpenFile, contents_of: Callable[[Path], Any]) -> dict[str, Any]:
    """The entries of all shards. Of a key that several hold, the index says which counts."""
    homes = _weight_map(index)
    paths = {name: _shard_path(index.path, name) for name in dict.fromkeys(homes.values())}
    shards = {}
    for name, path in paths.items():
        try:
            shards[name] = contents_of(path)
        except OSError as error:
            raise OSError(error.errno, f"its shard {name}: {error.strerror}") from error
        except ValueError as error:
            raise ValueError(f"its shard {name}: {error}") from error
        if not isinstance(shards[name], dict):
            raise ValueError(f"its shard {name} holds no dict of tensors")
    state = {}
    for key, name in homes.items():
        if key not in shards[name]:
            raise ValueError(f"its shard {name} lacks {key!r:.200}, which the index puts there")
        state[key] = shards[name][key]
    for shard in shards.values():
        for key in (key for key in shard if key not in homes):
            if key in state:
                raise ValueError(f"two shards hold {key!r:.200}, and the index names neither")
            state[key] = shard[key]
    return state


def _weight_map(index: OpenFile) -> dict[str, str]:
    if index.size > MAX_HEADER_BYTES:
        raise ValueError(f"it has {index.size:,} bytes; an index may have {MAX_HEADER_BYTES:,}")
    try:
        contents = parse_json(index.read(0, index.size).removeprefix(BOM_UTF8), MAX_HEADER_DEPTH)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"it is truncated, damaged or not JSON ({error})") from error
    match contents:
        case {"weight_map": dict(homes)} if all(isinstance(name, str) for name in homes.values()):
            return homes
    raise ValueError('it has no "weight_map" from names of tensors to names of files')


def _shard_path(index: Path, name: str) -> Path:
    name = re.sub(r"^(\.[/\\])+", "", name)
    path = index.parent / name
    if name not in ("", "..") and PureWindowsPath(name).name == name:  # no / or \ or drive
        if not path.is_symlink() or path.resolve().parent == index.parent.resolve():
            return path
        # In the Hugging Face cache, the index and its shards are all links into one other folder.
        if index.is_symlink() and _linked_folder(path) == _linked_folder(index):
            return path
    raise ValueError(f"its shard {name!r:.200} lies outside the folder of the index; copy it there")


def _linked_folder(link: Path) -> Path:
    return (link.parent / link.readlink()).parent.resolve()
