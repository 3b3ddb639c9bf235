"""`load(into=)` restores a whole run, or leaves it as it was."""

import copy

import pytest
import safetensors.torch
import torch
from torch import nn

import tritonops
from tests.support import DEVICE, R, assert_same
from tests.support.checkpoints import assert_equal, refused
from tritonops import load, save
from tritonops.data import DeviceDataLoader
from tritonops.nn import DataSequence


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.safetensors"


@pytest.fixture(autouse=True)
def fast_backend():
    """The interpreter is slow, and a file's host side launches nothing."""
    with tritonops.backend("auto" if DEVICE.type == "cuda" else "torch"):
        yield


def make_run(seed, width=3, batch_size=4, cache_size=4, kind=torch.optim.Adam):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(2, width), nn.BatchNorm1d(width)).to(DEVICE)
    optimizer = kind(model.parameters(), lr=0.1)
    return {
        "model": model,
        "optimizer": optimizer,
        "schedule": torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 4]),
        "loader": DeviceDataLoader((R(40, 2), R(40) % 3), batch_size, True, seed=seed),
        "sequence": DataSequence(1, cache_size, seed=seed),
        "more": [R(2) + seed, 0],
    }


def train(run, steps):
    for _, batch in zip(range(steps), run["loader"]):
        run["optimizer"].zero_grad()
        run["model"](run["sequence"](*batch).data.flatten(0, 1)).sin().sum().backward()
        run["optimizer"].step()
        run["schedule"].step()
        run["more"][1] += 1
    return run


def snapshot(run):
    return copy.deepcopy({k: v if k == "more" else v.state_dict() for k, v in run.items()})


def test_into_resumes_a_run(path):
    save(train(make_run(0), 3), path)
    run = make_run(1)
    assert load(path, into=run) is run
    assert_equal(snapshot(train(run, 3)), snapshot(train(make_run(0), 6)))


@pytest.mark.parametrize("steps", [0, 2])
@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"width": 5}, r"into\['(model'\].*size mismatch|optimizer'\].*exp_avg has shape)"),
        ({"kind": torch.optim.SGD}, r"into\['optimizer'\].*momentum"),
        ({"batch_size": 5}, r"into\['loader'\].*batch_size"),
        ({"cache_size": 5}, r"into\['sequence'\].*cache_size"),
    ],
)
@pytest.mark.parametrize("order", [list, reversed])
def test_into_rolls_back(options, cause, steps, order, path):
    save(train(make_run(0), 3), path)
    run, twin = (train(make_run(1, **options), steps) for _ in range(2))
    with refused(path, cause):
        load(path, into=dict(order(run.items())))
    assert_equal(snapshot(run), snapshot(twin))
    assert_equal(snapshot(train(run, 2)), snapshot(train(twin, 2)))


def test_into_checks_what_torch_does_not(path):
    save(train(make_run(0), 1)["optimizer"], path)
    run = make_run(1, width=5)
    before = snapshot(run)
    for name, cause in [("optimizer", r"exp_avg has shape \(3, 2\)"), ("schedule", "scheduler")]:
        with refused(path, cause):
            load(path, into=run[name])
    assert_equal(snapshot(run), before)


@pytest.mark.parametrize("name", ["AdamW", "Adafactor", "ASGD", "LBFGS", "NAdam", "RMSprop", "SGD"])
def test_into_accepts_torchs_optimizers(name, path):
    def make():
        model = nn.Sequential(nn.LayerNorm(2), nn.Linear(2, 3)).to(DEVICE)
        return model, getattr(torch.optim, name)(model.parameters(), lr=torch.tensor(0.1))

    def loss():
        (value := model(R(4, 2)).square().sum()).backward()
        return value.detach()

    model, optimizer = make()
    optimizer.step(loss)
    save(optimizer, path)
    assert_equal(load(path, into=make()[1]).state_dict(), optimizer.state_dict())


def test_the_rest_rolls_back_when_one_part_cannot(path):
    class Stubborn:
        def state_dict(self):
            return {}

        def load_state_dict(self, state):
            raise KeyError("never")

    save([R(2), nn.Linear(2, 3), {}], path)
    into = [-R(2), nn.LazyLinear(3), Stubborn()]
    with refused(path, r"into\[2\] does not match.*into\[2\] then refused"):
        load(path, into=into)
    assert_same(into[0], -R(2))
    assert into[1].has_uninitialized_params() and into[1](torch.ones(5)).shape == (3,)


def test_an_interrupt_rolls_back(path):
    model, x = nn.Linear(2, 2), R(2)
    save([-x, nn.Linear(2, 2)], path)
    before = copy.deepcopy(model.state_dict())

    def interrupt(*_):
        hook.remove()
        raise KeyboardInterrupt

    hook = model.register_load_state_dict_post_hook(interrupt)
    with pytest.raises(KeyboardInterrupt):
        load(path, into=[x, model])
    assert_equal([x, model.state_dict()], [R(2), before])


def test_into_tensors_and_lazy_layers(path):
    save(R(2, 3), path)
    base, parameter = torch.zeros(3, 4, device=DEVICE), nn.Parameter(-R(2, 3))
    load(path, into=base[:, ::2].t())
    assert load(path, into=parameter) is parameter
    assert_same([base[:, ::2].t(), parameter], [R(2, 3)] * 2)
    save(model := nn.Linear(2, 3), path)
    assert_same(load(path, into=nn.LazyLinear(3)).weight, model.weight)
    safetensors.torch.save_file(model.state_dict(), path)
    assert_same(load(path, into=nn.Linear(2, 3)).weight, model.weight)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: {"b": R(3)}, r"shape \(3,\); the file has .* \(2,\)"),
        (lambda: {"b": R(2).double()}, "float64"),
        (lambda: {"b": R(1).expand(2)}, "single memory location"),
        (lambda: {"b": [R(2)]}, "sequence of 1"),
        (lambda: {"b": nn.ReLU()}, "dict-like"),
        (lambda: {}, r"into lacks \['b'\]"),
        (lambda: {"b": R(2), "c": R(2)}, r"the file lacks \['c'\]"),
    ],
)
def test_into_that_does_not_match(make, cause, path):
    save({"a": -R(2), "n": 1, "b": R(2)}, path)
    into = {"a": R(2), "n": 0} | make()
    with refused(path, cause):
        load(path, into=into)
    assert_equal([into["a"], into["n"]], [R(2), 0])
    with refused(path, "into is a int", TypeError):
        load(path, into=3)


@pytest.mark.parametrize(
    "change", [lambda state: state.pop("weight"), lambda s: s.update(bias=s["bias"].half())]
)
def test_into_rolls_back_what_a_state_dict_hides(change, path):
    def hook(module, state, *_):
        change(state)

    model = nn.Linear(2, 2)
    before = copy.deepcopy(list(model.parameters()))
    model.register_state_dict_post_hook(hook)
    save([nn.Linear(2, 2), nn.Linear(3, 3)], path)
    with refused(path, "size mismatch"):
        load(path, into=[model, nn.Linear(2, 2)])
    assert_same(list(model.parameters()), before)


class OwnAdam(torch.optim.Adam):
    pass


def fused(weight, kind=torch.optim.Adam):
    parameter = nn.Parameter(weight)
    parameter.grad = weight.cos()
    return [parameter, kind([parameter], fused=True)]


@pytest.mark.parametrize(("shape", "kind"), [((), torch.optim.Adam), ((2,), OwnAdam)])
def test_a_fused_step_never_gets_too_little_state(shape, kind, path):
    _, optimizer = fused(R(*shape), kind)
    optimizer.step()
    save(optimizer, path)
    with refused(path, "exp_avg has shape"):
        load(path, into=fused(R(9), kind)[1])


def test_a_fused_step_gets_its_state_in_the_parameters_layout(path):
    run = fused(R(4, 3, 2, 2))
    run[1].step()
    save(run, path)
    resumed = load(path, into=fused(R(4, 3, 2, 2).to(memory_format=torch.channels_last)))
    for _, optimizer in (run, resumed):
        optimizer.step()
    torch.testing.assert_close(resumed[0], run[0])
