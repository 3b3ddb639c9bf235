"""Data as people hold it gives the values of clean data, or an error that names the cause."""

from collections import UserDict
from types import MappingProxyType

import numpy as np
import pytest
import torch

import tritonops
from tests.support import DEVICE, R, assert_same
from tritonops.data import DeviceDataLoader, LabelSampler, ReplayBuffer, WeightedSampler

IDS, TIMES = 2**60 + np.arange(4), 1700000001.25 + np.arange(4)
VECTORS = np.arange(8, dtype=np.int16).reshape(4, 2)


def read(data):
    return next(iter(DeviceDataLoader(data, 99)))


def readers():
    """Each front door, as a function of a column of 3 rows."""

    def add(column):
        ReplayBuffer(9, num_envs=3).add(R(3), R(3), column, R(3), R(3), R(3))

    return {
        "data": read,
        "indices": lambda column: DeviceDataLoader(R(9), indices=column),
        "weights": WeightedSampler,
        "labels": lambda column: LabelSampler(column, 1),
        "reward": add,
        "items": tritonops.nn.InputTensor(1),
        "labels ": lambda column: tritonops.nn.DataSequence()(R(3), column),
    }


def column_with_a_gap(library):
    if library == "numpy":
        return np.ma.masked_values(np.float32([1, 1e36, 2]), 1e36)
    module = pytest.importorskip(library)
    if library == "pandas":
        return module.Series([1, None, 2], dtype="Int64")
    return module.array([1, None, 2]) if library == "pyarrow" else module.Series([1, None, 2])


@pytest.mark.parametrize("library", ["numpy", "pandas", "polars", "pyarrow"])
def test_a_missing_value_is_refused_by_its_field(library):
    for name, reader in readers().items():
        with pytest.raises(TypeError, match=rf"{name.strip()}.*(row 1 has no|entry \[1\] is mask)"):
            reader(column_with_a_gap(library))


def test_a_masked_array_is_read_if_nothing_is_masked_and_is_found_in_a_list():
    assert read(np.ma.array([1, 2], mask=False)).tolist() == [1, 2]
    with pytest.raises(TypeError, match="is masked"):
        tritonops.data.collate([column_with_a_gap("numpy")] * 2)
    with pytest.raises(TypeError, match="is masked"):
        WeightedSampler([1.0, np.ma.masked])


def frame(library, columns):
    module = pytest.importorskip(library)
    return module.table(columns) if library == "pyarrow" else module.DataFrame(columns)


@pytest.mark.parametrize("library", ["pandas", "polars", "pyarrow"])
def test_a_table_is_a_matrix_only_if_that_holds_every_value(library):
    exact = frame(library, {"n": np.arange(4), "v": np.ones(4, "f4"), "b": np.arange(4) > 1})
    assert read(exact).tolist() == [[0, 1, 0], [1, 1, 0], [2, 1, 1], [3, 1, 1]]
    lossy = frame(library, {"id": IDS, "v": np.ones(4, "f4")})
    with pytest.raises(TypeError, match=r"data.*column 'id'.*give a dict of columns"):
        read(lossy)
    assert read({"id": lossy["id"]})["id"].tolist() == IDS.tolist()
    with pytest.raises(TypeError, match="column 'name' is not one number a row"):
        read(frame(library, {"v": [1.0], "name": ["a"]}))


def test_a_list_keeps_its_large_integers():
    with pytest.raises(TypeError, match="integers that float64 cannot hold"):
        read([2**60 + 1, 0.5])
    assert read([2**60, 0.5]).tolist() == [2**60, 0.5]


def test_dummies():
    pandas = pytest.importorskip("pandas")
    dummies = pandas.get_dummies(pandas.DataFrame({"x": [0.5, 2.0], "kind": ["a", "b"]}))
    assert read(dummies).tolist() == [[0.5, 1, 0], [2, 0, 1]]
    assert read(pandas.Series(list(VECTORS))).tolist() == VECTORS.tolist()
    assert read(pandas.Series([0.5, np.nan])).isnan().tolist() == [False, True]


def test_arrow_columns():
    pa, polars = pytest.importorskip("pyarrow"), pytest.importorskip("polars")
    lists = pa.array(list(VECTORS))
    fixed = pa.FixedSizeListArray.from_arrays(VECTORS.flatten(), 2)
    tensors = pa.FixedShapeTensorArray.from_numpy_ndarray(VECTORS)
    for column in (lists, fixed, tensors, pa.chunked_array([lists[:1], lists[1:]])):
        assert_same(read(column[1:]), torch.from_numpy(VECTORS[1:]))
    for column in (polars.Series(lists), polars.Series(fixed)):
        assert_same(read(column[1:]), torch.from_numpy(VECTORS[1:]))
    assert_same(read(pa.array([True, False, True])[1:]), torch.tensor([False, True]))
    holed = pa.array([[1, 2], [3, None]])
    for column in (holed, polars.Series(holed)):
        with pytest.raises(TypeError, match=r"data\['x'\].*row 1 holds a null"):
            read({"x": column})


def test_a_hugging_face_dataset_loads_by_column_and_exactly():
    datasets = pytest.importorskip("datasets")
    columns = {"id": IDS, "time": TIMES, "v": VECTORS}
    dataset = datasets.Dataset.from_dict(columns | {"text": list("abcd")})
    with pytest.raises(TypeError, match=r"data\['text'\]"):
        read(dataset)
    shown = dataset.with_format("torch", columns=list(columns)).select([3, 1])
    for batch in (read(shown), read((shown,))[0]):
        assert_same(list(batch.values()), [torch.from_numpy(x[[3, 1]]) for x in columns.values()])
    assert read(dataset["time"]).tolist() == TIMES.tolist()
    for other in (dataset.with_transform(dict), datasets.DatasetDict(train=dataset)):
        with pytest.raises(TypeError, match="one split as it is stored"):
            read(other)


def test_any_mapping_at_any_depth(backend):
    class Encoding(dict):
        pass

    pair = UserDict(ids=[[1, 2], [3, 4]]), {"deep": MappingProxyType({"x": Encoding(y=R(2))})}
    convert = UserDict({0: UserDict(ids=tritonops.Convert(scale=2))})
    first, second = next(iter(DeviceDataLoader(pair, 2, device=DEVICE, convert=convert)))
    assert first["ids"].tolist() == [[2, 4], [6, 8]] and second["deep"]["x"]["y"].equal(R(2))
    buffer, obs = ReplayBuffer(4), UserDict(a=UserDict(b=R(1, 2)))
    for _ in range(2):
        buffer.add(obs, R(1), 0, obs, 0, 0, extras=UserDict(c=R(1) + 5))
    batch = buffer.sample(1)
    assert batch.obs["a"]["b"].equal(R(1, 2)) and batch.extras["c"] == 5


def test_a_missing_label_among_strings():
    with pytest.raises(ValueError, match=r"labels\[2\] is NaN"):
        LabelSampler(["a", "a", np.nan, np.nan], 2)


def test_rows_that_may_not_be_the_ones_meant():
    with pytest.warns(UserWarning, match="if it is a mask"):
        DeviceDataLoader(R(4), indices=np.uint8([1, 0, 1, 1]))
    sampler = torch.utils.data.RandomSampler(range(6))
    with tritonops.backend("torch"):
        with pytest.warns(UserWarning, match="does not seem to know of the 2 ranks"):
            next(iter(DeviceDataLoader(R(6), sampler=sampler, rank=0, world_size=2)))
        with pytest.warns(UserWarning, match="the epoch is empty"):
            assert not list(DeviceDataLoader(R(4), 6, sampler=LabelSampler([0, 0, 1, 1], 3)))


def test_a_huge_range_is_refused_before_it_is_written_out():
    with pytest.raises(IndexError, match="out of range for 4 rows"):
        DeviceDataLoader(R(4), indices=range(10**15))


def test_a_format_that_was_asked_for_holds():
    datasets = pytest.importorskip("datasets")
    image = pytest.importorskip("PIL.Image").new("L", (3, 2), 7)
    dataset = datasets.Dataset.from_dict({"x": [0.5, 2], "n": [1, 2], "image": [image] * 2})
    assert read(dataset.with_format("torch")["x"]).dtype == torch.float32
    batch = read(dataset.with_format("numpy", ["n", "image"], output_all_columns=True))
    assert batch["image"].unique().tolist() == [7] and batch["x"].tolist() == [0.5, 2]
    assert read(dataset.with_format("torch", ["n"], dtype=torch.half))["n"].dtype == torch.half
    assert read(dataset.remove_columns("image").select([0, 1]).data).tolist() == [[0.5, 1], [2, 2]]


def test_objects_are_checked_as_lists_are():
    pandas, large = pytest.importorskip("pandas"), 2**60 + 1
    LabelSampler(pandas.Series(list(zip("aabb", [1, 1, 2, 2]))), 2)
    assert read(pandas.Series([1, np.nan], dtype="Sparse[float]"))[0] == 1
    for column, message in [
        (pandas.Series([large, 0.5], dtype=object), "cannot hold"),
        (pandas.Series([[large, 1], [0.5, 1]]), "cannot hold"),
        (pandas.DataFrame({"x": [large, 0.5]}, dtype=object), "cannot hold"),
        ([np.int64(large), np.float32(1)], "cannot hold"),
        (pandas.Series([column_with_a_gap("numpy")] * 2), "is masked"),
        (pandas.Series([[1, 2], [3, None]]), "None in row 1"),
    ]:
        with pytest.raises(TypeError, match=message):
            read(column)
    with pytest.raises(TypeError, match="mean is masked_array"):
        tritonops.Convert(mean=column_with_a_gap("numpy"))
    obs = [np.array([1700000001]), np.float32([0.5])]
    with pytest.raises(TypeError, match=r"obs\[0\] has integers"):
        ReplayBuffer(4).extend(obs, R(2), R(2), obs, R(2), R(2))


def test_nulls_that_lie_deeper():
    pa, polars = pytest.importorskip("pyarrow"), pytest.importorskip("polars")
    compute, gap = pytest.importorskip("pyarrow.compute"), pa.array([1, None, 1])
    lists = pa.array([[1, 2], [3, None]], pa.list_(pa.int64(), 2))
    for column in (
        pa.ExtensionArray.from_storage(pa.fixed_shape_tensor(pa.int64(), [2]), lists),
        gap.dictionary_encode(null_encoding="encode"),
        compute.run_end_encode(gap),
        polars.DataFrame({"x": gap}).to_struct(),
    ):
        with pytest.raises(TypeError, match="row 1 h"):
            read(column)
    with tritonops.backend("torch"):
        assert tritonops.data.collate([pa.array([1, 2])] * 2).tolist() == [[1, 2]] * 2
    mixed = polars.DataFrame({"x": [0.5], "y": [2], "z": [3]})
    assert read(mixed.cast({"y": polars.Decimal(9, 2), "z": polars.Int128})).tolist() == [
        [0.5, 2, 3]
    ]


def test_a_state_follows_drop_last():
    loader = DeviceDataLoader(R(5), 2)
    list(loader)
    loader.drop_last = True
    loader.load_state_dict(loader.state_dict())
    assert len(list(loader)) == 2
