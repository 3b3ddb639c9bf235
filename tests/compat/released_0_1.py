"""What release 0.1.0 (commit 4605029) saved, and the steps that it took afterwards.

`write()` wrote `fixtures/release_0_1/` on that commit, with torch 2.11. Those
files are never made again: a later release gets a folder of its own.
"""

import pickle
from pathlib import Path

import torch
from torch.utils._pytree import tree_leaves

import tritonops
from tritonops import Convert
from tritonops.data import DeviceDataLoader, ReplayBuffer
from tritonops.nn import DataSequence, InputTensor

FOLDER = Path(__file__).parent / "fixtures/release_0_1"
STATEFUL = ("loader", "pairs", "triplets", "plain", "shared", "stacked")


def ramp(*shape):
    return torch.arange(float(torch.Size(shape).numel())).view(shape)


def make_objects(seed=0):
    convert = Convert(scale=0.5, mean=(1, 2), std=(2, 4), flip_rows=True)
    data = {"x": ramp(14, 2, 2, 3), "y": torch.arange(14) % 3}
    options = {"num_envs": 2, "n_step": 2, "gamma": 0.5, "seed": seed}
    return {
        "convert": convert,
        "input": InputTensor(3, convert),
        "loader": DeviceDataLoader(data, 4, True, convert={"x": convert}, seed=seed),
        "pairs": DataSequence(0, 3, num_labels=3, seed=seed),
        "triplets": DataSequence(2, 2, label_start=-1, seed=seed),
        "plain": ReplayBuffer(10, convert={"frames": convert}, **options),
        "shared": ReplayBuffer(12, share_next_obs=True, **options),
        "stacked": ReplayBuffer(12, frame_stack=2, priority_alpha=1, **options),
    }


def step(objects, time, batch):
    """One training step with every object. Observations slide by a frame, as in a real episode."""
    x, y = batch["x"], batch["y"]
    outs = [batch, objects["input"]([x[0], x[1:]]), objects["pairs"](x, y)]
    outs.append(objects["triplets"](x, y - 1))
    frames = ramp(2, 3, 2, 3) + 6 * time
    obs, next_obs = {"frames": frames[:, :2]}, {"frames": frames[:, 1:]}
    ends = torch.tensor([time % 4 == 3, False]), torch.tensor([False, time % 5 == 1])
    for name in ("plain", "shared", "stacked"):
        objects[name].add(obs, y[:2], y[:2] + 1, next_obs, *ends, extras={"y": y[:2]})
        outs += objects[name].sample_windows(3, 2, beta=1), objects[name].sample(4, beta=1)
    objects["stacked"].update_priorities(outs[-1].key, 2.0 ** outs[-1].extras["y"])
    return outs


def take_steps(objects, times):
    outs, times = [], list(times)
    while times:
        for batch in objects["loader"]:
            outs.append(step(objects, times.pop(0), batch))
            if not times:
                break
    return outs


def go_on(objects):
    """Every tensor of the next steps, which cross the end of an epoch."""
    return tree_leaves(take_steps(objects, range(9, 15)))


def restored():
    objects, states = make_objects(seed=9), torch.load(FOLDER / "states.pt")
    for name in STATEFUL:
        objects[name].load_state_dict(states[name])
    return objects


class Program(torch.nn.Module):
    """Calls every operator that an exported forward pass can hold."""

    def __init__(self):
        super().__init__()
        self.convert = Convert(scale=2, mean=(1, 2, 3))
        self.input = InputTensor(3, self.convert)

    def forward(self, x, index, cache, buffer, stores, generator):
        ops = torch.ops.tritonops
        joined = tritonops.concat([x, tritonops.strided_copy(x.mT).mT], 1)
        left, right = tritonops.split(joined, pieces=2, dim=1)
        (rows,) = tritonops.gather_rows([left], index, convert=[self.convert])
        scratch, both = tritonops.strided_copy(x), tritonops.concat([x, x])
        tritonops.strided_copy_(scratch[1:], x[0])
        tritonops.scatter_rows_([scratch], index, [rows])
        tritonops.concat([scratch, x], out=both)
        peaks = tritonops.max_abs(tritonops.stack([right, self.input([x[0], x[1:]])], 1), (1, 2))
        entries = tritonops.cache_insert_(*cache, x, index % 2)
        sequences = tritonops.sample_sequences_(*cache, x, index % 2, entries, k=1)
        ops._replay_add_(buffer, stores, [x, -x, index], [index, index < 1, index < 0], 0, 1)
        drawn = ops._replay_draw_(buffer, generator, 0, 5, 1, False, 0.5, None, 1.0)
        ops._replay_update_(buffer, generator, drawn[1], drawn[2] + 1, 1.0)
        steps = ops._replay_read(stores, drawn[0], 0, 1, "")
        places = tritonops.batch_argmax(x), tritonops.argmin(x, 0)
        return rows, peaks, both, *places, *sequences, *drawn, *steps


def program_inputs():
    """Made on the release, whose layout of state they hold."""
    x, index = ramp(4, 3, 2, 2) % 7 - 3, torch.tensor([3, 0, 3, 2])
    layer = DataSequence(1, 3, num_labels=2, seed=1)
    layer(x + 1, index % 2)
    buffer = ReplayBuffer(12, num_envs=4, priority_alpha=1, seed=2)
    buffer.add(x + 2, index, index, x + 3, index < 0, index < 0)
    cache, state = list(layer.state_dict().values())[:4], buffer.state_dict()
    return x, index, cache, list(state["ring"].values()), state["stores"], state["state"]


def write():
    FOLDER.mkdir()
    objects = make_objects()
    last = take_steps(objects, range(9))[-1]
    tuples = {"Sequences": last[2], "Windows": last[-2], "Transitions": last[-1]}
    (FOLDER / "objects.pickle").write_bytes(pickle.dumps(objects | tuples))
    torch.save({name: objects[name].state_dict() for name in STATEFUL}, FOLDER / "states.pt")
    program = torch.export.export(Program(), program_inputs())
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # it names folders of the machine that exports
    torch.export.save(program, FOLDER / "program.pt2")
    expected = {
        "tuples": tree_leaves(tuples),
        "after_pickle": go_on(objects),
        "after_state": go_on(restored()),  # a loaded loader finishes the epoch that it was in
        "inputs": program_inputs(),
        "outputs": Program()(*program_inputs()),
    }
    torch.save(expected, FOLDER / "expected.pt")


if __name__ == "__main__":
    write()
