"""Build a handler from a network, a task and the options, and test it before any item is claimed."""

import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from shardrun.errors import DeviceError, HalfPrecisionError, ShardrunError, UsageError, suggest
from shardrun.models import faults
from shardrun.models.base import FIRST_BATCH_ON_A_GPU, Placement
from shardrun.models.network import Network, Port, describe
from shardrun.models.options import Options
from shardrun.models.vision import preprocess, samples
from shardrun.models.vision.fast_paths import Trial
from shardrun.models.vision.preprocess import Preprocess
from shardrun.models.vision.segment import Segment
from shardrun.models.vision.tasks import Classify, Embed, NetworkTask, Raw

TASKS: dict[str, type[NetworkTask]] = {"classify": Classify, "embed": Embed, "segment": Segment, "raw": Raw}
FILE_OPTIONS = ("output", "layout")
_QUICK_MODEL, _QUICK_MODELS_BATCH = 0.002, 32
"""On a CPU, a model that takes under this many seconds is limited by per-call overhead, not by the cache."""


def read_options(
    name: str, task: str | None, values: Mapping[str, Any], more: Iterable[str], tasks: Sequence[str] = tuple(TASKS)
) -> Options:
    """Refuse a misspelt task or option before any time goes into loading the model."""
    if task is not None and task not in tasks:
        raise UsageError(f"{name} cannot do the task {task!r}.{suggest(task, tasks)}\nIt can do: {', '.join(tasks)}.")
    of_tasks = (key for each in tasks for key in TASKS[each].options)
    return Options(values, (*preprocess.OPTIONS, *samples.OPTIONS, *of_tasks, *more, "fast_paths"), name)


def assemble(
    network: Network,
    task: str | None,
    options: Options,
    placement: Placement,
    tune: Callable[[Trial | None], None],
    own: Preprocess | None = None,
    names: list[str] | None = None,
) -> NetworkTask:
    """Make the handler. `own` and `names` are the preprocessing and the labels that the model itself carries.

    `tune` gives the network its final form. It gets a trial for fast paths, if they are wanted and can be tried.
    """
    prepare = _preprocess(network, options, own)
    task = task or _infer_task(network, prepare, options)
    others = (key for name, kind in TASKS.items() if name != task for key in kind.options)
    options.refuse(others, f"does not apply to the task {task}")
    handler = TASKS[task](network, prepare, options)
    if isinstance(handler, Classify):
        handler.labels = handler.labels or names
    tries_fast_paths = options.flag("fast_paths", True)
    options.refuse_unread()
    seconds = _trial_run(handler, tune, placement.threads if tries_fast_paths else None)
    if network.smallest_batch > 1:
        handler.batch_size = network.largest_batch
    elif network.device != "cpu":
        handler.first_batch = FIRST_BATCH_ON_A_GPU
    elif seconds < _QUICK_MODEL and task != "segment":
        handler.batch_size = _QUICK_MODELS_BATCH
    elif prepare is not None:
        # Unresized images run one at a time: out of host memory, there is no exception, only the OOM killer.
        handler.batch_size = network.cpu_batch if prepare.size and task != "segment" else 1
    return handler


def _preprocess(network: Network, options: Options, own: Preprocess | None) -> Preprocess | None:
    if not samples.takes_images(network):
        takes = ", ".join(f"{port.name} ({describe(port.shape or (None,))})" for port in network.inputs)
        options.refuse((*preprocess.OPTIONS, *samples.OPTIONS), f"is for images, and {network.name} takes {takes}")
        return None
    if own is None and network.inputs[0].dtype == "uint8":
        own = Preprocess()  # A model that takes raw pixels scales them itself.
    if (prepare := preprocess.read(options, own)) is None and (given := [k for k in samples.OPTIONS if k in options]):
        raise UsageError(
            f"-o {given[0]} is for images, and {network.name} does not say how they are prepared.\n{preprocess.HINT}"
        )
    return prepare


def _infer_task(network: Network, prepare: Preprocess | None, options: Options) -> str:
    """Choose the task by the output: `classify` for a row of scores, `segment` for a grid, and otherwise `raw`."""
    outputs = network.outputs or _probe_outputs(network, prepare, options)
    chosen = [port for port in outputs if options.text("output", port.name) == port.name]
    if len(chosen) != 1 or chosen[0].dtype is None or chosen[0].dtype.kind != "f":
        return "raw"
    rank = sum(length != 1 for length in (chosen[0].shape or ())[1:])
    if rank <= 1 < len(chosen[0].shape or ()):
        return "classify"
    return "segment" if len(chosen[0].shape or ()) == 4 and samples.takes_images(network) else "raw"


def _probe_outputs(network: Network, prepare: Preprocess | None, options: Options) -> list[Port]:
    """Run a model that does not declare its outputs, to find them."""
    if prepare is None:
        raise UsageError(
            f"{network.name} says neither what it gives (for arrays, name the --task) nor how images are prepared.\n"
            f"{preprocess.HINT}"
        )
    size = prepare.size or options.size("tile", None) or (256, 256)
    example = samples.ImageReader(network, prepare, options).example(size)
    with _explained(network, size):
        columns = network.start([example])()
    return [Port(name, (None, *array.shape), array.dtype) for name, (array,) in columns.items()]


def _trial_run(handler: NetworkTask, tune: Callable[[Trial | None], None], threads: int | None) -> float:
    """Run a synthetic image through, so that a mismatch is one error at the start and not a failure of every item.

    Return the seconds that it took, or infinity if there is no one size to try.
    """
    size, images, network = handler.input_size, handler.images, handler.network
    if size is None or images is None:
        tune(None)
        return math.inf
    if not images.fits(size):
        raise UsageError(
            f"{network.name} takes images of {describe(images.fixed_size)}, and would be given {describe(size)}.\n"
            "Give it that with -o size=HEIGHTxWIDTH" + (" or -o tile." if handler.task == "segment" else ".")
        )
    example = images.example(size)

    def fits_in_memory() -> bool:
        try:
            with _explained(network, size), suppress(HalfPrecisionError):  # A real batch would be rerun in float32.
                handler.predict([example])
        except Exception as error:
            if not faults.is_out_of_memory(error):  # That is the worker's to handle, for example with --cpu-fallback.
                raise
            return False
        return True

    tune(Trial(images, size, threads, handler.reduce) if fits_in_memory() and threads else None)
    started = time.perf_counter()
    fits_in_memory()  # in its final form
    return time.perf_counter() - started


@contextmanager
def _explained(network: Network, size: tuple[int, int]) -> Iterator[None]:
    try:
        yield
    except UsageError:
        raise
    except ShardrunError as error:
        raise UsageError(str(error)) from error
    except Exception as error:
        if faults.is_device_fault(cause := faults.true_cause(error)):
            raise cause from None
        # On a GPU it may be this card alone that cannot run it.
        raise (UsageError if network.device == "cpu" else DeviceError)(
            f"{network.name} fails on a trial image of {describe(size)}: {faults.first_line(error)}\n"
            "Check that the size, the layout and the precision are ones that it takes."
        ) from error
