"""What the second release (commit 8e99158) saved, and the steps that it took afterwards.

`write()` wrote `fixtures/release_0_2/` on that commit, with torch 2.11. Those
files are never made again.
"""

import pickle
from itertools import chain, islice, repeat
from pathlib import Path

import torch
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.data import DistributedSampler, RandomSampler

import tritonops
from tests.compat.released_0_1 import ramp
from tritonops import Augment, Convert
from tritonops.data import (
    DeviceDataLoader,
    LabelSampler,
    ReplayBuffer,
    UniformSampler,
    WeightedSampler,
)
from tritonops.nn import DataSequence, InputTensor

FOLDER = Path(__file__).parent / "fixtures/release_0_2"
AUGMENT = Augment(crop=(3, 3), shift=1, flip=True, cutout=1, padding="reflect")
ROWS = 14


def make_loaders(seed=0):
    """One for each way to choose rows. All arithmetic is exact, so every backend has these bits."""
    labels = torch.arange(ROWS) % 3
    data = {"x": ramp(ROWS, 4, 4, 2).byte(), "y": labels}
    halved = Convert(mean=torch.tensor([1.0, 2.0]), std=2, layout="HWC", channel_dim=-1)
    options = {
        "in_order": {},
        "shuffled": {"shuffle": True, "drop_last": True},
        "subset": {"shuffle": True, "indices": [9, 3, 3, -1, 0, 5, 7, 8, 2, 1]},
        "second_rank": {"shuffle": True, "rank": 1, "world_size": 2},
        "sharded": {"shuffle": True, "rank": 1, "world_size": 2, "shard": True},
        "uniform": {"sampler": UniformSampler(11)},
        "weighted": {"sampler": WeightedSampler(range(ROWS), 10)},
        "by_label": {"sampler": LabelSampler(labels, 1)},
        "listed": {"sampler": [5, 4, 4, 0, 13, 2, 1, 8]},
        "distributed": {"sampler": DistributedSampler(range(ROWS), 2, 0)},
        "random": {"sampler": RandomSampler(range(ROWS), generator=torch.Generator())},
    }
    common = {"convert": {"x": halved}, "augment": {"x": AUGMENT}, "seed": seed}
    loaders = {name: DeviceDataLoader(data, 3, **common, **each) for name, each in options.items()}
    resize = Convert(size=(2, 2), layout="HWC"), Convert(torch.int32)
    loaders["resized"] = DeviceDataLoader((data["x"], labels), 3, True, convert=resize, seed=seed)
    for name in ("trained", "restored"):
        loaders[name] = DeviceDataLoader(labels.cumsum(0), 3, True, seed=seed)
    return loaders


def make_objects(seed=0):
    options = {"num_envs": 2, "n_step": 2, "gamma": 0.5, "seed": seed}
    images = {"convert": {"frames": Convert(scale=2)}, "augment": {"frames": AUGMENT}}
    return make_loaders(seed) | {
        "with_ids": DataSequence(1, 3, num_labels=3, seed=seed),
        "growing": DataSequence(2, 2, label_start=-1, seed=seed),
        "full": ReplayBuffer(10, **images, **options),
        "roomy": ReplayBuffer(400, share_next_obs=True, priority_alpha=1, **options),
        "stacked": ReplayBuffer(16, frame_stack={"frames": 2}, **images, **options),
    }


def make_stateless():
    letterbox = Convert(mean=torch.tensor([1.0, 2.0]), size=(2, 4), fit="letterbox")
    return {"augment": AUGMENT, "letterbox": letterbox, "input": InputTensor(3, letterbox)}


def step(objects, time):
    """One training step with the layers and the buffers."""
    x, y = ramp(4, 2) + time, (torch.arange(4) + time) % 3
    outs = [objects["with_ids"](x, y, y + time % 4), objects["growing"](x, y - 1)]
    film = ramp(1, 2, 3, 4, 4) + 16 * (3 * time + ramp(3, 1, 1, 1, 1))
    obs = {"frames": film[:, :, :2], "speed": film[:, :, 0, 0]}
    next_obs = {"frames": film[:, :, 1:], "speed": film[:, :, 1, 0]}
    moments = 3 * time + torch.arange(6).view(3, 2) // 2
    steps = obs, moments, moments + 1, next_obs, moments % 7 == 6, moments % 5 == 4
    for name in ("full", "roomy", "stacked"):
        buffer = objects[name]
        buffer.extend(*tree_map(lambda field: field[:2], steps))
        buffer.add(*tree_map(lambda field: field[2], steps))
        outs.append(buffer.sample_windows(2, 2, beta=1, across_episodes=True))
        outs.append(buffer.sample(3, beta=1))
        if name == "roomy":
            buffer.update_priorities(outs[-1].key, 2.0 ** (outs[-1].action % 3))
    return outs


def batches(loader, count):
    return list(islice(chain.from_iterable(repeat(loader)), count))


def advance(objects):
    """Leave each loader one batch into its second epoch, and the others some steps on."""
    for name in make_loaders():
        batches(objects[name], len(objects[name]) + 1)
    objects["trained"].sampler.set_epoch(3)
    batches(objects["trained"], 2)
    objects["restored"].load_state_dict(objects["trained"].state_dict())
    for time in range(4):
        step(objects, time)
    return objects


def go_on(objects):
    """Every tensor of the next steps, which cross the end of an epoch."""
    outs = {name: batches(objects[name], 6) for name in make_loaders()}
    outs["steps"] = [step(objects, time) for time in range(4, 6)]
    return {name: tree_leaves(each) for name, each in outs.items()}


def parts_of(loader):
    return {name: getattr(loader, name) for name in ("dataset", "sampler", "batch_sampler")}


def read_parts(parts):
    rows = [list(parts["sampler"]), *map(list, parts["batch_sampler"])]
    return tree_leaves(parts["dataset"][3]) + list(map(torch.tensor, rows))


def restored(name="states.pt"):
    objects = make_objects(seed=9)
    for key, state in torch.load(FOLDER / name).items():
        objects[key].load_state_dict(state)
    return objects


def loaded():
    objects = make_objects(seed=9)
    tritonops.load(FOLDER / "objects.safetensors", into=objects)
    return objects


class Program(torch.nn.Module):
    """Calls every operator that the first release lacked, and its new arguments."""

    def __init__(self):
        super().__init__()
        self.resize = Convert(scale=2, size=(2, 2))
        self.input = InputTensor(3, self.resize)

    def forward(self, x, index, cache, ring, stores, generator):
        ops, labels = torch.ops.tritonops, index % 2
        recipe = "@|" + repr(vars(AUGMENT))
        outs = [self.input([x[0], x[1:]]), tritonops.foreach_max_abs([x, x[0] * 2])]
        outs += tritonops.gather_rows([x], index, convert=[self.resize])
        outs += tritonops.mine_triplets(x[:, 0, 0], labels, mode="easy", ids=index)
        outs += ops._gather_span([x, labels], index, 1, 2)
        outs += ops._gather_images([x], index, 1, 3, [], generator[:2], recipe)
        rows, by_label = index.new_zeros(5), index.new_zeros(2, 2, 1)
        ops._draw_rows_(rows, None, index, 4, 7, 1, 2)
        ops._draw_by_label_(by_label, 2 * torch.arange(3), index, None, 7, 0, 0)
        outs += ops._data_sequence_with_ids_(
            *cache[:4], x, labels, cache[4], index, True, 0, 1, False
        )
        values = [field.expand(2, *field.shape) for field in (x, -x, index)]
        numbers = [field.expand(2, 4) for field in (index, index < 1, index < 0)]
        ops._replay_extend_(ring, stores, values, numbers, 0, 1, "")
        ops._replay_end_(ring[:-1], index > 2)
        drawn = ops._replay_draw_(ring[:-1], generator, 0, 3, 2, True, 0.5, None, 1.0, True)
        outs += ops._replay_read(stores, drawn[0], 0, 1, "", False, "")
        outs += ops._replay_read_images(stores, drawn[0], generator, 2, [], 0, 1, recipe, True, "")
        return rows, by_label, *outs, *drawn


def program_inputs():
    """Made on the release, whose layout of state they hold."""
    x, index = ramp(4, 2, 4, 4) % 7 - 3, torch.tensor([3, 0, 3, 2])
    layer = DataSequence(1, 3, num_labels=2, seed=1)
    layer(x + 1, index % 2, index + 1)
    buffer = ReplayBuffer(16, num_envs=4, seed=2)
    buffer.add(x + 2, index, index, x + 3, index < 0, index < 0)
    cache, state = list(layer.state_dict().values())[:5], buffer.state_dict(whole=True)
    ring = [*state["ring"].values(), state["state"].clone()]
    return x, index, cache, ring, state["stores"], state["state"]


def write():
    FOLDER.mkdir()
    objects = advance(make_objects())
    pickled = pickle.dumps(objects | make_stateless())
    (FOLDER / "objects.pickle").write_bytes(pickled)
    (FOLDER / "parts.pickle").write_bytes(pickle.dumps(parts_of(objects["weighted"])))
    states = {name: each.state_dict() for name, each in objects.items()}
    torch.save(states, FOLDER / "states.pt")
    whole = {"roomy": objects["roomy"].state_dict(whole=True)}
    torch.save(states | whole, FOLDER / "whole_states.pt")
    tritonops.save(objects, FOLDER / "objects.safetensors")
    program = torch.export.export(Program(), program_inputs())
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # it names folders of the machine that exports
    torch.export.save(program, FOLDER / "program.pt2")
    expected = {
        "after_pickle": go_on(pickle.loads(pickled)),
        "after_state": go_on(restored()),
        "parts": read_parts(pickle.loads((FOLDER / "parts.pickle").read_bytes())),
        "input": make_stateless()["input"](ramp(3, 2, 4, 4)),
        "inputs": program_inputs(),
        "outputs": Program()(*program_inputs()),
    }
    torch.save(expected, FOLDER / "expected.pt")


if __name__ == "__main__":
    write()
