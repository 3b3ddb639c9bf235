"""`Stream`: a loader's batches without end, from a position that lies on the device."""

import copy
from collections.abc import Mapping
from operator import methodcaller
from typing import Any, Self

from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.cuda import is_current_stream_capturing

from tritonops._core.checks import read_version
from tritonops._ops.images.recipe import statistics_on
from tritonops._runtime.atomic import commit
from tritonops.data._loader.checksums import check_setup
from tritonops.data._loader.host_draws import host_random_state
from tritonops.data._loader.iterator import transformed
from tritonops.data._loader.options import Options
from tritonops.data._loader.stream_reader import StreamPosition

STATE_VERSION = 2


class Stream:
    """Endless batches from a position on the device. `DeviceDataLoader.stream()` makes one.

    Passes over the data follow one another, in order or each in a new shuffle. Every batch is full,
    and may span two passes. The shuffles differ from those of the loader's epochs, and take no
    memory. Ranks deal the rows between them; with `shard` each passes over its own. Samplers draw
    without end, whatever their `num_samples`.

    An option that is set on the loader holds from the next batch. With a new `batch_size` the
    stream continues at the same row, rounded down to a batch, and `step` counts in the new size.
    While a CUDA graph holds the stream, setting `batch_size`, `shuffle` or `transform` raises.

    Args:
        loader: The loader whose data, options and position it uses.

    Examples:
        >>> batches = tritonops.data.DeviceDataLoader(torch.arange(5), 3).stream()
        >>> next(batches), next(batches), batches.step
        (tensor([0, 1, 2]), tensor([3, 4, 0]), tensor(2))
    """

    __slots__ = ("__weakref__", "_is_early", "_loader", "_stream_reader")

    def __init__(self, loader: Options) -> None:
        self._loader, self._stream_reader = loader, loader._own_stream_reader()
        self._is_early = loader._place is None  # the process group may start before the first batch

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        stream_reader, is_eager = self._stream_reader, not is_dynamo_compiling()
        if is_eager and self._is_early:
            self._loader._own_stream_reader()
            self._is_early = False
        table, transform = stream_reader.table, stream_reader.transform
        means = table.statistics and statistics_on(table.device, table.statistics)
        outs = stream_reader.read(
            table.tensors,
            table.text,
            means,
            table.kinds,
            stream_reader.rng_state,
            stream_reader.step,
            *stream_reader.order,
        )
        batch = table.build(outs) if is_eager else table.nest(outs)
        if stream_reader.on_gpu and is_eager and is_current_stream_capturing():
            batch = _transformed_in_graph(transform, batch) if transform else batch
            stream_reader.keep_for_graph(means)
            return batch
        return transformed(transform, batch) if transform else batch

    @property
    def step(self) -> Tensor:
        """The number of batches read so far, as a 0-d int64 device tensor that changes in place.

        A batch counts even if `transform` then raises.
        """
        return self._stream_reader.step

    def state_dict(self) -> dict[str, Any]:
        """The position, which is the same on every rank. Synchronises with the GPU.

        Returns:
            A small dict of plain values, for `load_state_dict`.
        """
        seed, step = self._loader._own_stream_reader().position()
        return {"version": STATE_VERSION, "seed": seed, "step": step, "setup": self._setup()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore the position. It is written in place, so a captured graph continues from there.

        Args:
            state: From a stream with the same fields, `indices`, `shuffle`, `sampler`, `shard` and
                `batch_size * world_size`. Its seed replaces this stream's; with `shard` the two
                must be equal.
        """
        if not (
            isinstance(state, Mapping)
            and state.keys() >= {"seed", "step", "setup"}
            and isinstance(state["setup"], Mapping)
            and state["seed"] is not None
        ):
            raise ValueError("state is not the state_dict() of a loader's stream()")
        check_setup(self._setup(), state["setup"], read_version(state, STATE_VERSION) >= 2)
        position = StreamPosition.checked(state["seed"], state["step"])
        stream_reader = self._loader._own_stream_reader()
        if stream_reader.options.seed not in (None, position.seed):
            raise ValueError(
                f"the state's seed is {position.seed}, but the rows were split by the seed "
                f"{stream_reader.options.seed}; give the loader that of the state"
            )
        commit(stream_reader.following(self._loader, position))

    def __copy__(self) -> "Stream":
        """It has a position of its own."""
        return Stream(copy.copy(self._loader))

    def __reduce__(self) -> tuple[Any, ...]:
        return methodcaller("stream"), (self._loader,), self.state_dict()

    __setstate__ = load_state_dict

    def _setup(self) -> dict[str, Any]:
        return {name: x for name, x in self._loader._setup().items() if name != "drop_last"}


def _transformed_in_graph(transform: Any, batch: Any) -> Any:
    random_state = host_random_state(transform)
    before = random_state()
    batch = transformed(transform, batch)
    if random_state() != before:
        raise RuntimeError(
            "transform draws random numbers on the host, so every replay of a CUDA graph would "
            "use the same ones; draw them on the batch's device, as with "
            "torch.rand((), device=x.device)"
        )
    return batch
