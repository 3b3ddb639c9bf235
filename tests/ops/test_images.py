"""`Augment`, and the options of `Convert` that need the image kernel."""

import pickle
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import tritonops
from perf.seams import planning_for
from tests.support import (
    BACKENDS,
    DEVICE,
    R,
    assert_same,
    far_rows,
    noise,
    tensor,
)
from tests.support.augmenting import draws_of, outcomes
from tritonops import Augment, Convert, gather_rows
from tritonops._ops.images.recipe import encode_recipes
from tritonops._runtime.launch import H100
from tritonops.data import DeviceDataLoader
from tritonops.nn import InputTensor

U8 = torch.uint8
MEAN, STD = (0.4, 0.5, 0.6), (0.2, 0.25, 0.5)


def per_plane(values):
    return tensor(values).view(-1, 1, 1)


def resized(image, size, inner=None):
    """Scaled to `inner`, and then padded or cut evenly to `size`."""
    image = F.interpolate(image[None].float(), inner or size, mode="bilinear", antialias=False)[0]
    spare = [a - b for a, b in zip(size, image.shape[1:])]
    rows, columns = (n // 2 if n > 0 else round(n / 2) for n in spare)
    rest = size[0] - image.shape[1] - rows, size[1] - image.shape[2] - columns
    return F.pad(image, (columns, rest[1], rows, rest[0]))


def normalise(x):
    return (x / 255 - per_plane(MEAN)) / per_plane(STD)


NORMAL = {"scale": 1 / 255, "mean": MEAN, "std": STD}
# The shape and dtype of a sample, its Convert and Augment, and the steps before and after a window.
CASES = {
    "bytes kept": ((2, 3, 6, 8), U8, None, Augment(shift=2, flip=True, cutout=3)),
    "reflected": ((1, 5, 7), torch.int16, None, Augment(shift=4, flip=True, padding="reflect")),
    "replicated": ((5, 6, 8), U8, None, Augment(crop=(5, 4), shift=1, padding="replicate")),
    "bottom-up BGRA": (
        (6, 9, 4),
        U8,
        Convert(
            layout="HWC",
            channels=(2, 1, 0),
            flip_rows=True,
            memory_format=torch.channels_last,
            **NORMAL,
        ),
        Augment(crop=(5, 8), shift=1, flip=True, cutout=2),
        lambda x: x.permute(2, 0, 1)[[2, 1, 0]].flip(1),
        normalise,
    ),
    "resized first": (
        (9, 20, 3),
        U8,
        Convert(layout="HWC", size=(6, 7), fit="letterbox", **NORMAL),
        Augment(crop=(5, 6), flip=True),
        lambda x: resized(x.permute(2, 0, 1), (6, 7), (3, 7)),
        normalise,
    ),
    "whole pixels stored": (
        (6, 8, 3),
        U8,
        Convert(U8, layout="HWC", memory_format=torch.channels_last),
        Augment(shift=2, flip=True, cutout=3),
        lambda x: x.permute(2, 0, 1),
    ),
    "interleaved": (
        (5, 8, 3),
        U8,
        Convert(U8, layout="HWC"),
        Augment(crop=(4, 8), flip=True),
        lambda x: x.permute(2, 0, 1),
    ),
}


@pytest.mark.wide
@pytest.mark.parametrize("name", CASES)
def test_windows_are_those_of_padding_slicing_and_flipping(name, launches):
    """And all backends draw alike, in one launch that also carries the labels."""
    shape, dtype, convert, augment, before, after = (*CASES[name], torch.clone, torch.clone)[:6]
    images, batches = torch.randint(1, 256, (3, *shape)).to(DEVICE, dtype), []
    options = {"convert": [convert], "augment": [augment], "indices": [2, 0, 1] * 9, "seed": 1}
    for backend in BACKENDS:
        with tritonops.backend(backend):
            batches += DeviceDataLoader([images, R(3, dtype=torch.int64)], 27, **options)
    assert len(launches) == 1 and len({batch.stride() for batch, _ in batches}) == 1
    for batch in batches[1:]:
        assert_close(batch, batches[0], rtol=0, atol=1e-4)
    batch, labels = batches[0]
    assert labels.tolist() == options["indices"] and batch.dtype == (convert or images).dtype
    for i, image in enumerate(images):
        possible = outcomes(before(image.float()), augment, after)
        assert len(set(draws_of(batch[labels == i], possible))) > 1


def test_the_longest_bands(launches):
    """A band's lines are the bits of one integer. Here a thread takes 30, and the last band 29."""
    images = noise(12, 3, 119, 48, dtype=U8)
    loaders = [DeviceDataLoader(images, 12, augment=CASES["bytes kept"][3], seed=0) for _ in "ab"]
    with planning_for(H100._replace(multiprocessors=1)):
        (ours,) = loaders[0]
    with tritonops.backend("torch"):
        assert_same(ours, *loaders[1])
    assert [launch.programs for launch in launches] == [3]


def test_long_bands_and_many_fields(launches):
    """A batch so large that a thread walks down several rows, and 64 fields in one launch."""
    augment = CASES["bytes kept"][3]
    for fields, count in ([noise(5500, 3, 7, 32, dtype=U8)], 1), ([noise(4, 3, 6, 8, dtype=U8)], 3):
        data = (*fields * count, *[R(len(fields[0]))] * (61 if count > 1 else 0))
        loaders = [DeviceDataLoader(data, 5500, augment=[augment] * count, seed=0) for _ in "ab"]
        (ours,) = loaders[0]
        with tritonops.backend("torch"):
            assert_same(ours, *loaders[1])
    assert len(launches) == 2 and ours[0].equal(ours[2])  # so a mask moves with its image


@pytest.mark.parametrize(
    "fit, inner",
    [
        ("stretch", [(8, 12)] * 4),
        ("letterbox", [(5, 12), (8, 3), (8, 12), (8, 8)]),
        ("crop", [(8, 18), (30, 12), (8, 12), (12, 12)]),
    ],
)
def test_items_of_differing_sizes(backend, launches, fit, inner):
    layer = InputTensor(3, Convert(layout="HWC", size=(8, 12), fit=fit, **NORMAL))
    for scale in (1, 3):  # the second call has new sizes alone
        sizes = [(13 * scale, 30 * scale), (5 * scale, 2 * scale), (8, 12), (1, 1)]
        items = [noise(*size, 3, dtype=U8) for size in sizes]
        expected = [resized(x.permute(2, 0, 1), (8, 12), each) for x, each in zip(items, inner)]
        assert_close(layer(items), normalise(torch.stack(expected)), rtol=0, atol=1e-4)
    assert len(launches) == (2 if backend == "triton" else 0)


def test_tensor_statistics_are_read_at_each_call(backend):
    table, index = torch.randn(5, 3, 300, device=DEVICE), tensor([4, 0])
    mean, std = torch.randn(300, 2, device=DEVICE)[:, 0], torch.nn.Parameter(R(1, 300).double() + 1)
    convert = Convert(mean=mean, std=std, channel_dim=-1)
    loader = DeviceDataLoader(table, 2, indices=index, convert=convert)
    for _ in range(2):
        expected = ((table[index] - mean) / std).detach().float()
        assert_close(gather_rows([table], index, convert=[convert])[0], expected)
        assert_close(InputTensor(2, convert)(table[index]), expected)
        assert_close(list(loader), [expected])
        mean += 1
        std.data *= 2


def test_channel_dim_and_integers(backend, launches):
    x, tokens = R(3, 2, 5, 4), noise(3, 9, dtype=torch.uint16)
    converts = [
        Convert(mean=(1, 2), channels=(4, 0), channel_dim=1),
        Convert(std=(1, 2, 4), channels=(3, 3, 1), channel_dim=-1),
        Convert(torch.int64),
        Convert(torch.int64, channels=(8, 0)),
    ]
    rows = gather_rows([x, x, tokens, tokens], [2, 1], convert=converts)
    x, tokens = x[[2, 1]], tokens.long()[[2, 1]]
    expected = [x[:, :, [4, 0]] - tensor([[1], [2]]), x[..., [3, 3, 1]] / tensor([1, 2, 4])]
    assert_same(rows, [*expected, tokens, tokens[:, [8, 0]]])
    assert len(launches) == (backend == "triton")


@pytest.mark.wide
def test_other_dtypes_and_ranks_agree_with_the_kernel(launches):
    image, window = torch.rand(5, 2, 3, 5, 6, device=DEVICE) * 9, Augment(shift=2, cutout=2)
    fields = [
        (image > 4, None, window),
        (image.to(torch.float8_e4m3fn), None, window),
        (image.to(torch.uint16), Convert(torch.int64), window),
        (image.bfloat16(), Convert(torch.float16, mean=R(2), channel_dim=0), window),
        (image.double(), Convert(torch.float64, size=(7, 4), fit="crop"), window),
        (image[:, 0, 0, 0, 0], Convert(std=tensor(4)), None),
        (image[:, :0], None, window),
    ]
    data, convert, augment = zip(*fields)
    augment = [each and replace(each, view=view) for view, each in enumerate(augment)]
    batches = []
    for backend in BACKENDS:
        with tritonops.backend(backend):
            batches += DeviceDataLoader(data, 5, True, convert=convert, augment=augment, seed=0)
    for batch in batches[1:]:
        assert_close(batch, batches[0])
    assert launches and [x.dtype for x in batches[0][:2]] == [torch.bool, torch.float8_e4m3fn]


def test_far_rows_and_no_rows(backend):
    field, convert = far_rows(3, 8).unflatten(1, (2, 4)), [Convert(size=(2, 2))]
    expected = resized(field[[2, 0]], (2, 2))
    assert_close(gather_rows([field], [2, 0], convert=convert)[0], expected)
    assert_close(InputTensor(3, *convert)(field)[0, [2, 0]], expected)
    assert gather_rows([field], [], convert=convert)[0].shape == (0, 2, 2)


def test_a_far_stride_of_a_single_row(backend):
    line, index = (far_rows(3, 4)[::2][:1] for _ in range(2))
    convert = [Convert(size=(1, 2))]
    assert_close(InputTensor(3, *convert)(line[None])[0], resized(line[None], (1, 2)))
    (rows,) = gather_rows([R(2, 1, 2)], index.fill_(1)[:, 0], convert=convert)
    assert_same(rows, R(2, 1, 2)[1:])


def test_draws_past_2_to_the_31_positions(launches):
    order, text = tensor([0]).expand(2**31 + 9), encode_recipes([None], [Augment(crop=(1, 1))])
    for start in (0, 2**31):
        args = [R(1, 1, 64)], order, start, 9, text, None, tensor([1, 2])
        ours = torch.ops.tritonops._gather_span(*args)
        with tritonops.backend("torch"):
            assert_same(ours, torch.ops.tritonops._gather_span(*args))
    assert len(launches) == 2


def test_a_nan_stays_one_pixel_where_nothing_is_scaled(backend):
    """Depth cameras mark a pixel without a reading so."""
    depth = R(1, 3, 4)
    depth[0, 1, 1] = torch.nan
    (boxed,) = InputTensor(3, Convert(size=(5, 4), fit="letterbox"))(depth)
    assert_same(boxed, F.pad(depth, (0, 0, 1, 1)), any_nan=True)


@pytest.mark.parametrize("interpolation", ["bilinear", "antialias"])
def test_a_nan_spreads_along_the_scaled_axis_only(backend, interpolation):
    image = torch.ones(1, 12, 12, device=DEVICE)
    image[0, 5, 5] = torch.nan
    (out,) = InputTensor(3, Convert(size=(12, 6), interpolation=interpolation))(image)[0]
    assert out.isnan().nonzero().tolist() == [[5, 2], [5, 3]][: 1 + (interpolation == "antialias")]


def test_antialiasing_to_one_column(backend):
    ramp, convert = R(1, 1, 8, 4), Convert(size=(4, 1), interpolation="antialias")
    rows = F.interpolate(ramp, (4, 4), mode="bilinear", antialias=True)
    assert_close(InputTensor(3, convert)(ramp), rows.mean(-1, keepdim=True))
    whole = Augment(crop=(4, 1), scale=(1, 1), ratio=(0.5, 0.5))
    layer = InputTensor(3, Convert(interpolation="antialias"), augment=whole)
    assert_close(layer(ramp), rows.mean(-1, keepdim=True))


def test_gradients_transforms_and_export():
    x, mean, std = torch.rand(2, 4, 6, 4, device=DEVICE), per_plane(MEAN), per_plane(STD)
    order = {"layout": "HWC", "channels": (2, 1, 2), "flip_rows": True}
    convert = Convert(mean=mean, std=std, size=(5, 3), fit="letterbox", **order)
    layer = pickle.loads(pickle.dumps(InputTensor(3, convert)))

    def theirs(x):
        x = F.interpolate(x.permute(0, 3, 1, 2)[:, [2, 1, 2]].flip(2), (2, 3), mode="bilinear")
        return (F.pad(x, (0, 0, 1, 2)) - mean) / std

    def gathered(x):
        return gather_rows([x], tensor([0, 1]), convert=[convert])[0]

    with tritonops.backend("torch"):
        leaf = x.clone().requires_grad_()
        expected = torch.autograd.grad(theirs(leaf).square().sum(), leaf)
        for ours in (layer, gathered):
            for transform in (torch.func.jacrev, torch.func.jacfwd):
                assert_close(transform(ours)(x), transform(theirs)(x))
            assert_close(torch.vmap(ours)(torch.stack([x, -x]))[1], theirs(-x))
        compiled = torch.compile(gathered, backend="aot_eager", fullgraph=True)
        for traced in (compiled, torch.export.export(layer, (x,)).module()):
            assert_close(torch.autograd.grad(traced(leaf).square().sum(), leaf), expected)
        loss = gathered(leaf).square().sum()
        std *= 2  # as running statistics do
        assert_close(torch.autograd.grad(loss, leaf), expected)


def test_tensors_compare_by_their_present_values():
    mean = torch.ones(3)
    convert, other = Convert(mean=mean), Convert(mean=np.ones(3))
    assert len({convert, other}) == 1
    mean += 1
    assert other != convert == Convert(mean=(2, 2, 2)) != Convert(mean=mean, size=(1, 1))


@pytest.mark.parametrize(
    "shape, convert, augment, message",
    [
        ((3, 8, 8), {}, {"crop": 16, "padding": "reflect"}, r"data\['x'\] .* 8 x 8, .*too large"),
        ((8, 8, 3), {}, {"crop": (6, 6)}, r"data\['x'\] .*layout=\"HWC\""),
        ((3, 8, 8), {"size": (4, 4)}, {"cutout": 5}, "images of 4 x 4"),
        ((8,), {}, {"flip": True}, r"data\['x'\] has samples of shape \(8,\), .*two image axes"),
        ((8, 8), {}, {"crop": (4, 6), "cutout": 5}, "cutout=5, which does not fit 4 x 6"),
        ((8, 4), {}, {"shift": 4}, "shift=4, which must be less"),
        ((2, 8), {"mean": (1, 2)}, {"flip": True}, "would move the axis"),
        ((8, 8), {}, {"shift": -1}, "shift is -1"),
        ((8, 8), {}, {"crop": 0.5}, r"give \(height, width\) or one side"),
        ((8, 8), {"size": 4}, {}, 'fit="crop" to scale the shorter side'),
        ((8, 8), {}, {"padding": 4}, "its width as shift"),
        ((8, 8), {}, {"flip": 1.5}, "flip is 1.5"),
        ((8, 8), {}, {"padding": "wrap"}, "padding is 'wrap'"),
        ((8,), {"size": (4, 4)}, {}, r"data\['x'\] .*two image axes"),
        ((2, 8), {"size": (2, 4), "std": (1, 2)}, {}, "an axis that it resizes"),
        ((8, 8), {"size": (0, 4)}, {}, r"size\[0\] is 0"),
        ((8, 8), {"fit": "crop"}, {}, "no size to fit"),
        ((8, 8), {"size": (4, 4), "fit": "pad"}, {}, "fit is 'pad'"),
        ((8, 8), {"size": (4, 4), "dtype": torch.int64}, {}, 'interpolation="nearest"'),
        ((8, 8), {"channel_dim": 2}, {}, r"data\['x'\] .*channel_dim=2"),
        ((8, 5), {"mean": torch.ones(8), "channel_dim": -1}, {}, "8 values of mean for 5"),
        ((8, 8), {"std": torch.zeros(8)}, {}, "cannot be zero"),
    ],
)
def test_bad_options_are_refused_when_the_loader_is_made(shape, convert, augment, message):
    with pytest.raises((TypeError, ValueError), match=message):
        options = {"x": Convert(**convert)}, {"x": Augment(**augment) if augment else None}
        DeviceDataLoader({"y": R(2), "x": R(2, *shape)}, convert=options[0], augment=options[1])


def test_other_bad_input():
    with pytest.raises(ValueError, match=r"augment\['z'\] matches no field"):
        DeviceDataLoader({"x": R(2, 4, 4)}, augment={"z": Augment()})
    with pytest.raises(TypeError, match="augment is a Convert; give an Augment"):
        DeviceDataLoader(R(2, 4, 4), augment=Convert())
    with pytest.raises(ValueError, match=r"items\[1\] has samples of shape \(2, 4, 4\)"):
        InputTensor(3, Convert(size=(2, 2)))([R(3, 4, 4), R(2, 4, 4)])
    with tritonops.backend("torch"), pytest.raises(IndexError, match=r"index\[0\] is 2"):
        gather_rows([R(2, 4, 4)], [2], convert=[Convert(size=(2, 2))])
