"""Public classes pickle under their public names, and show users only their own members."""

import collections
import inspect
import io
import pickle
import pydoc
import re

import numpy as np
import pytest
import torch

import tritonops
from tests.compat import released_0_2, released_0_3
from tests.support import DEVICE, assert_same
from tritonops import Convert, data, nn

pytestmark = pytest.mark.skipif(DEVICE.type != "cpu", reason="the examples hold CPU tensors")

CLASSES = {
    f"{module.__name__}.{name}": value
    for module in (tritonops, nn, data)
    for name in module.__all__
    if inspect.isclass(value := getattr(module, name))
}
Pair = collections.namedtuple("Pair", "x y")


@pytest.fixture(scope="module")
def examples():
    """Objects that have been used, with all the options that releases stored, and their parts."""
    with tritonops.backend("torch"):
        made = [released_0_3.advance(x) for x in released_0_3.make_objects().values()]
        made += released_0_2.advance(released_0_2.make_objects()).values()
        made += [*released_0_2.make_stateless().values(), *released_0_3.make_stateless().values()]
        rows = data.Ragged.from_rows([[1, 2], [3]])
        nest = {"pair": Pair(np.arange(2), [torch.ones(2, 3)]), "rows": (rows,)}
        loader = data.DeviceDataLoader(nest, 2, True, ragged=data.Pad(length=2))
        buffer, obs = data.ReplayBuffer(8), {"pair": (torch.ones(1, 2), {"speed": torch.ones(1)})}
        for _ in range(3):
            buffer.add(obs, [0], 1.0, obs, False, False, extras={"cost": [2.0]})
        made += [rows, data.Concat([rows, rows]), loader, loader.stream(), buffer]
        made += [next(iter(loader)), buffer.sample(2), buffer.sample_windows(2, 2)]
        made += [data.UniformSampler(4), data.WeightedSampler([1, 2]), data.LengthSampler([1, 2])]
        made += [
            data.LabelSampler(["a", "b"], 1),
            tritonops.pack_rows(torch.ones(1), [0, 1], [0], 1),
        ]
        made += [nn.DataSequence()(torch.ones(2), [0, 1]), tritonops.Planes(torch.ones(1), None)]
        made += [data.Images(torch.ones(6, 3), [(2, 3)]), nn.Mix(3, mixup=1)]
        made += [data.Boxes([[[0, 0, 1, 1]]]), data.Points([[[0, 1]]])]
        packs, sampler = data.Concat([rows, rows]).packed(4), data.MixtureSampler([1, 2])
        made += [packed := data.DeviceDataLoader(packs, sampler=sampler), next(iter(packed))]
    return made


def named_in(pickled):
    found = {}

    class Recorder(pickle.Unpickler):
        def find_class(self, module, name):
            found[f"{module}.{name}"] = value = super().find_class(module, name)
            return value

    Recorder(io.BytesIO(pickled)).load()
    return found


def saved(value):
    torch.save(value, file := io.BytesIO())
    return file.getvalue()


def test_pickles_name_only_public_classes(examples):
    seen = set()
    for example in examples:
        for name, value in named_in(pickle.dumps(example)).items():
            if inspect.isclass(value) and name.startswith("tritonops."):
                assert CLASSES.get(name) is value
            elif inspect.isclass(value):
                assert "._" not in name or getattr(torch, value.__name__, None) is value
            seen.add(name)
    # A stream is pickled as a call of its loader's method.
    assert seen >= {name for name, cls in CLASSES.items() if cls is not data.Stream}


@pytest.mark.parametrize("name", CLASSES)
def test_a_class_has_its_public_name_and_readable_help(name):
    cls = CLASSES[name]
    assert named_in(pickle.dumps(cls)) == {name: cls}
    assert inspect.getdoc(cls).splitlines()[0] in pydoc.render_doc(cls)
    for method in filter(inspect.isfunction, vars(cls).values()):
        assert method.__name__[0] in "_<" or f"def {method.__name__}(" in inspect.getsource(method)


@pytest.mark.parametrize("name", CLASSES)
def test_a_class_shows_only_members_that_are_documented(name, examples):
    cls = CLASSES[name]
    foreign = [base for base in cls.__mro__ if not base.__module__.startswith("tritonops")]
    inherited = {*dir(torch.nn.Module())} if issubclass(cls, torch.nn.Module) else set()
    inherited.update(*map(dir, foreign))
    shown = {x for each in (cls, *(x for x in examples if type(x) is cls)) for x in dir(each)}
    for member in (x for x in shown - inherited if not x.startswith("_")):
        value = inspect.getattr_static(cls, member, None)
        if callable(value) or isinstance(value, (classmethod, staticmethod)):
            assert re.search(r"Args:|Returns:|Examples:", inspect.getdoc(getattr(cls, member))), (
                member
            )
        elif isinstance(value, property):
            assert value.__doc__, member


def test_weights_only_takes_what_the_user_allows_under_either_name(monkeypatch):
    values = [Convert(scale=2), tritonops.Augment(flip=True), data.Pad(-1), data.Pack()]
    files = [saved(values)]
    with monkeypatch.context() as patch:  # as up to release 0.3
        for cls in map(type, values):
            home = cls.__post_init__ if cls is not data.Pack else data.Pad.__post_init__
            patch.setattr(cls, "__module__", home.__module__)
        files.append(saved(values))
    assert b"tritonops._core" in files[1] and b"tritonops._core" not in files[0]
    for file in files:
        with pytest.raises(pickle.UnpicklingError, match="add_safe_globals"):
            torch.load(io.BytesIO(file))
        with torch.serialization.safe_globals(list(CLASSES.values())):
            assert torch.load(io.BytesIO(file)) == values


def test_a_ragged_loads_as_one():
    rows = data.Ragged.from_rows([[1, 2], [3]])
    with torch.serialization.safe_globals([data.Ragged]):
        loaded = torch.load(io.BytesIO(saved(rows)))
    as_released = pickle.loads(pickle.dumps(rows._field()))  # release 0.3 pickled the field
    for each in (loaded, as_released):
        assert type(each) is data.Ragged
        assert_same(each.lengths, rows.lengths)
