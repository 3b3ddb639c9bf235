"""A nest of values as named tensors and a JSON tree, and back.

A node is a JSON scalar, or an array that starts with its tag. Files of every earlier version must
go on loading, so a tag never changes its meaning, and a new tag needs a new format version.
"""

import copy
import json
import math
import re
import struct
from collections import Counter, OrderedDict
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tritonops._checkpoint.reader import MAX_RANK, StoredTensor, View, parse_json
from tritonops._checkpoint.views import shared_memory
from tritonops._core.checks import check_storage
from tritonops._core.dtypes import element
from tritonops._core.host import as_tensor
from tritonops._tensors.checks import memory_order

MAX_DEPTH = 100
MAX_VALUES = 2**22
AS_PAIRS = (torch.complex32, torch.complex128)  # safetensors lacks them, so they go as two reals
_LABEL_LENGTH = 256  # a key is repeated in the name of every tensor below it

_SEQUENCES: dict[str, Any] = {
    "size": torch.Size,
    "tuple": tuple,
    "list": list,
    "set": set,
    "frozenset": frozenset,
}
_BASES = ("tensor", "complex_tensor", "array", "complex_array")
_SCALARS = {np.dtype(code).name: np.dtype(code).newbyteorder("<") for code in "?bBhHqQlLiIefdFD"}
_DTYPES = {str(value): value for value in vars(torch).values() if isinstance(value, torch.dtype)}
_SURROGATE = re.compile("[\ud800-\udfff]")

Trail = tuple[str | int, ...]


def has_state(value: Any) -> bool:
    return not isinstance(value, type) and callable(getattr(value, "state_dict", None))


def label(key: Any, position: int) -> str | int:
    """How a key appears in tensor names and messages."""
    if isinstance(key, str):
        return key[:_LABEL_LENGTH]
    return key if isinstance(key, int) and abs(key) < 2**64 else f"<key {position}>"


def spell(root: str, trail: Trail) -> str:
    return root + "".join(f"[{step!r}]" for step in trail)


def encode(obj: Any) -> tuple[dict[str, Tensor], str, int]:
    """The tensors of `obj` by name, not yet copied, the JSON of the rest, and their version."""
    encoder = _Encoder()
    tree = encoder.node(obj, ())
    version = 2 if encoder.store_views_once() else 1
    return encoder.tensors, json.dumps(tree, ensure_ascii=False, separators=(",", ":")), version


class _Encoder:
    def __init__(self) -> None:
        self.tensors: dict[str, Tensor] = {}
        self._values = 0
        # By name, the nodes that may become views. A tensor never loads as a view of an array.
        self._tensor_nodes: dict[str, list[Any]] = {}
        self._array_nodes: dict[str, list[Any]] = {}

    def node(self, value: Any, trail: Trail, is_key: bool = False) -> Any:
        if len(trail) > MAX_DEPTH:
            raise ValueError(
                f"{spell('obj', trail[:4])}... contains itself or is nested more than "
                f"{MAX_DEPTH} deep"
            )
        if isinstance(value, np.generic) and value.dtype.name in _SCALARS:
            name = value.dtype.name
            return ["numpy", name, np.array(value, _SCALARS[name]).tobytes().hex()]
        if value is None or isinstance(value, bool):
            return value
        if isinstance(value, str):  # JSON would join two surrogates into one character
            plain = not _SURROGATE.search(value)
            return value if plain else ["str", value.encode("utf-8", "surrogatepass").hex()]
        if isinstance(value, int):
            return value if abs(value) < 2**53 else ["int", hex(value)]
        if isinstance(value, float):
            return value if math.isfinite(value) else ["float", struct.pack(">d", value).hex()]
        if isinstance(value, complex):
            return ["complex", struct.pack(">dd", value.real, value.imag).hex()]
        if isinstance(value, bytes):
            return ["bytes", self._store(np.frombuffer(value, np.uint8), trail)]
        if isinstance(value, (torch.dtype, torch.device)):
            return [type(value).__name__, str(value)]
        if is_key and (has_state(value) or not isinstance(value, (tuple, frozenset))):
            raise TypeError(
                f"{spell('obj', trail)} has a {type(value).__name__} as its key; "
                "use a plain value or a tuple of them"
            )
        if isinstance(value, Tensor):
            return self._tensor(value, trail)
        if isinstance(value, np.ndarray) and not np.ma.isMaskedArray(value):
            name = self._store(value, trail)
            tag = "complex_array" if self.tensors[name].dtype in AS_PAIRS else "array"
            return self._array_nodes.setdefault(name, [tag, name])
        if has_state(value) and not has_state(value := value.state_dict()):
            return self.node(value, trail)
        if isinstance(value, Mapping):
            return self._mapping(value, trail)
        for tag, kind in _SEQUENCES.items():
            if isinstance(value, kind):
                self._count(len(value))
                is_key |= isinstance(value, (set, frozenset))
                return [tag, *(self.node(x, (*trail, i), is_key) for i, x in enumerate(value))]
        if isinstance(value, torch.Generator):
            raise TypeError(f"{spell('obj', trail)} is a Generator; give its get_state()")
        raise TypeError(
            f"{spell('obj', trail)} is a {type(value).__name__}; give tensors, arrays, numbers, "
            "strings, bytes, None, objects with state_dict(), or dicts, lists and tuples of them"
        )

    def store_views_once(self) -> bool:
        """Store the memory under overlapping views in their place. False if there are none."""
        found = False
        for nodes in (self._tensor_nodes, self._array_nodes):
            for memory, names in shared_memory({name: self.tensors[name] for name in nodes}):
                views, found = {name: self.tensors.pop(name) for name in names}, True
                dense = (x for x in names if views[x].is_contiguous())
                if whole := next((x for x in dense if views[x].nbytes == memory.nbytes), None):
                    base = self._add(whole, views[whole])
                else:
                    base = self._add(f"{names[0]}#memory", memory)
                for name, view in views.items():
                    offset = (view.data_ptr() - memory.data_ptr()) // memory.itemsize
                    node = nodes[name]
                    node[:] = "view", [node[0], base], offset, view.shape, view.stride()
        return found

    def _count(self, values: int) -> None:
        self._values += values
        if self._values > MAX_VALUES:
            raise ValueError(f"obj holds more than {MAX_VALUES:,} values; put long lists in arrays")

    def _mapping(self, value: Mapping[Any, Any], trail: Trail) -> list[Any]:
        self._count(len(value))
        node: list[Any] = ["counter" if isinstance(value, Counter) else "dict"]
        metadata = getattr(value, "_metadata", None) if isinstance(value, OrderedDict) else None
        if isinstance(value, OrderedDict):  # a module keeps its layers' versions in `_metadata`
            node = ["ordered_dict", self.node(metadata, (*trail, "_metadata"))]
        for position, (key, item) in enumerate(value.items()):
            below = (*trail, label(key, position))
            node += self.node(key, below, is_key=True), self.node(item, below)
            if metadata is not None and isinstance(item, Tensor) and memory_order(item) is not None:
                del self._tensor_nodes[node[-1][1]]  # other programs look for each tied weight
        return node

    def _tensor(self, tensor: Tensor, trail: Trail) -> list[Any]:
        where = spell("obj", trail)
        if tensor.layout != torch.strided or tensor.is_nested:
            raise TypeError(f"{where} is a sparse or nested tensor; make it dense first")
        if tensor.is_meta or torch.nn.parameter.is_lazy(tensor):
            raise ValueError(f"{where} is a meta or uninitialised tensor, so it has no values")
        if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
            raise TypeError(f"{where} is a {type(tensor).__name__}; give a plain tensor")
        check_storage(where, tensor)
        node: list[Any] = ["tensor", self._store(tensor, trail)]
        if tensor.dtype in AS_PAIRS:
            node[0] = "complex_tensor"
        # Fused optimizers need their state laid out as its parameter is.
        if not tensor.is_contiguous() and (order := memory_order(tensor)):
            node.append(order)
        return self._tensor_nodes.setdefault(node[1], node)

    def _store(self, value: Any, trail: Trail) -> str:
        where = spell("obj", trail)
        tensor = as_tensor(value, where)
        element(tensor.dtype, f"the dtype of {where}")
        if tensor.dim() > MAX_RANK:
            raise ValueError(f"{where} has {tensor.dim()} dims; at most {MAX_RANK} fit")
        name = ".".join(map(str, trail)) if trail else "tensor"
        return self._add(name.encode("utf-8", "backslashreplace").decode(), tensor)

    def _add(self, name: str, tensor: Tensor) -> str:
        while name in self.tensors or name == "__metadata__":
            name += f"#{len(self.tensors)}"
        self.tensors[name] = tensor.detach()
        return name


def decode(tensors: dict[str, StoredTensor], text: str) -> Any:
    """The nest that `encode` took apart, with its tensors not yet read. Each is used just once."""
    unused: dict[Any, Any] = dict(tensors)
    try:
        value = _decode(parse_json(text.encode(), MAX_DEPTH + 2), unused)  # a leaf adds two levels
    except RecursionError:
        raise ValueError(f"its contents are nested more than {MAX_DEPTH} deep") from None
    except (ValueError, TypeError, KeyError, OverflowError, struct.error) as error:
        raise ValueError(f"its description of the contents is damaged ({error!r:.200})") from error
    if left_over := [name for name in tensors if name in unused]:
        raise ValueError(f"its description of the contents lacks {left_over[0]!r:.200}")
    return value


def read_all(
    nest: Any, device: torch.device, ready: dict[StoredTensor, Tensor] | None = None
) -> Any:
    """A decoded nest with its tensors read onto `device`, except for those that are `ready`.

    The memory under views is added to `ready`, so that they share it.
    """
    ready = {} if ready is None else ready
    if isinstance(nest, StoredTensor):
        if nest in ready or not nest.view:
            return ready[nest] if nest in ready else nest.read(device)
        base, offset, strides = nest.view
        if base not in ready:
            ready[base] = base.read(device)
        return ready[base].as_strided(nest.shape, strides, offset).detach()
    if type(nest) in (list, tuple):
        return type(nest)([read_all(item, device, ready) for item in nest])
    if not isinstance(nest, dict):
        return nest
    result = copy.copy(nest)
    for key, item in nest.items():
        result[key] = read_all(item, device, ready)
    if metadata := getattr(nest, "_metadata", None):
        vars(result)["_metadata"] = read_all(metadata, device, ready)
    return result


def _view(base: Any, offset: int, shape: list[int], strides: list[int]) -> Any:
    numbers = [offset, *shape, *strides]
    if not all(type(n) is int and 0 <= n < 2**63 for n in numbers) or len(shape) > MAX_RANK:
        raise ValueError("a view has an impossible shape")
    last = offset + sum((n - 1) * step for n, step in zip(shape, strides, strict=True))
    if 0 in shape or last >= math.prod(base.shape):
        raise ValueError("a view lies outside its base")
    if isinstance(base, StoredTensor):
        return replace(base, shape=tuple(shape), view=View(base, offset, tuple(strides)))
    steps = [step * base.itemsize for step in strides]
    return np.ndarray(shape, base.dtype, base, offset * base.itemsize, steps)


def _decode(node: Any, tensors: dict[Any, Any]) -> Any:
    """Takes what it uses from `tensors`, and leaves each base of views there, under its node."""

    def each(nodes: list[Any]) -> list[Any]:
        return [_decode(item, tensors) for item in nodes]

    def pairs(nodes: list[Any]) -> dict[Any, Any]:
        return dict(zip(each(nodes[::2]), each(nodes[1::2]), strict=True))

    if not isinstance(node, (list, dict)):
        return node
    match node:
        case [str(tag), *items] if tag in _SEQUENCES:
            return _SEQUENCES[tag](each(items))
        case ["dict", *items]:
            return pairs(items)
        case ["counter", *items]:
            return Counter(pairs(items))
        case ["ordered_dict", metadata, *items]:
            ordered = OrderedDict(pairs(items))
            if metadata is not None:
                vars(ordered)["_metadata"] = _decode(metadata, tensors)
            return ordered
        case ["tensor" | "complex_tensor" as tag, name, *order] if len(order) < 2:
            tensor = tensors.pop(name)
            if tag == "complex_tensor":
                tensor = tensor.as_complex()
            if order and sorted(order[0]) != list(range(len(tensor.shape))):
                raise ValueError(f"{name} has no such order of dims")
            return replace(tensor, order=tuple(order[0])) if order else tensor
        case ["view", [str(tag), str(name)], offset, list(shape), list(strides)] if tag in _BASES:
            if (tag, name) not in tensors:
                tensors[tag, name] = _decode([tag, name], tensors)
            return _view(tensors[tag, name], offset, shape, strides)
        case ["array", name]:
            return tensors.pop(name).read_array()
        case ["complex_array", name]:
            return tensors.pop(name).as_complex().read_array()
        case ["bytes", name]:
            return tensors.pop(name).read_array().tobytes()
        case ["numpy", name, digits]:
            (scalar,) = np.frombuffer(bytes.fromhex(digits), _SCALARS[name])
            return scalar
        case ["str", digits]:
            return bytes.fromhex(digits).decode("utf-8", "surrogatepass")
        case ["int", digits]:
            return int(digits, 16)
        case ["float", digits]:
            return struct.unpack(">d", bytes.fromhex(digits))[0]
        case ["complex", digits]:
            return complex(*struct.unpack(">dd", bytes.fromhex(digits)))
        case ["dtype", name]:
            return _DTYPES[name]
        case ["device", str(name)]:
            return torch.device(name)
    raise ValueError(f"unknown node {node!r:.80}")
