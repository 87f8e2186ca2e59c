"""The timers that all benchmarks share."""

import itertools
import os
import subprocess
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

SMOKE_VARIABLE = "COLBERT_PYSERINI_BENCHMARK_SMOKE"
"""If this environment variable is set, there is no warm-up period and no minimum duration."""
JVM_WARM_UP_SECONDS = 5.0
MIN_DURATION_SECONDS = 1.5


@dataclass
class Timing:
    """The duration and the return value of each call, further figures, and the process's peak resident memory."""

    seconds: list[float]
    outputs: list[Any] = field(default_factory=list)
    figures: dict[str, Any] = field(default_factory=dict)
    peak_megabytes: int = 0

    @property
    def median_ms(self) -> float:
        return 1000 * float(np.median(self.seconds))

    @property
    def mean_ms(self) -> float:
        return 1000 * float(np.mean(self.seconds))

    def map_outputs(self, convert: Callable[[Any], Any]) -> "Timing":
        """Return a copy with `convert` applied to each output, which keeps the conversion out of the timed calls."""
        return replace(self, outputs=list(map(convert, self.outputs)))

    def summarize(self) -> dict[str, Any]:
        """Return the median and 95th percentile as table columns, followed by `figures`."""
        p95_ms = 1000 * float(np.percentile(self.seconds, 95)) if len(self.seconds) > 1 else None
        return {"Median ms": self.median_ms, "p95 ms": p95_ms, **self.figures}


def time_calls(function: Callable[..., Any], *argument_lists: Iterable[Any]) -> Timing:
    """Time one call of `function` for each set of arguments, which are given as for `map`."""
    timing = Timing([])
    for arguments in zip(*argument_lists, strict=True):
        start = time.perf_counter()
        output = function(*arguments)
        timing.seconds.append(time.perf_counter() - start)
        timing.outputs.append(output)
    return timing


def time_repeats(function: Callable[[], Any], count: int = 1) -> Timing:
    """Time `count` calls of a function that takes no arguments."""
    return time_calls(lambda _: function(), range(count))


def warm_up(function: Callable[[Any], Any], items: Sequence[Any], seconds: float) -> None:
    """Call `function` on `items` in a cycle for `seconds`, not counting a first call that may compile or load."""
    function(items[-1])
    deadline = time.perf_counter() + (0 if os.environ.get(SMOKE_VARIABLE) else seconds)
    for item in itertools.takewhile(lambda _: time.perf_counter() < deadline, itertools.cycle(items)):
        function(item)


def time_warm_calls(function: Callable[[Any], Any], items: Sequence[Any], warm_up_seconds: float = 1) -> Timing:
    """Warm up, then time whole passes over `items` for `MIN_DURATION_SECONDS`. The outputs are of the first pass."""
    warm_up(function, items, warm_up_seconds)
    timing = time_calls(function, items)
    while sum(timing.seconds) < MIN_DURATION_SECONDS and not os.environ.get(SMOKE_VARIABLE):
        timing.seconds += time_calls(function, items).seconds
    return timing


def time_interleaved[Key](
    functions: Mapping[Key, Callable[[Any], Any]], items: Sequence[Any], rounds: int = 1
) -> dict[Key, Timing]:
    """Alternate the functions item by item, so that other load affects all equally. A warm-up round comes first."""
    timings = {key: Timing([]) for key in functions}
    for round_index, item, key in itertools.product(range(1 + rounds), items, functions):
        call = time_calls(functions[key], [item])
        if round_index:
            timings[key].seconds += call.seconds
            timings[key].outputs += call.outputs
    return timings


def time_process(command: Sequence[object], count: int, warm_up_count: int) -> Timing:
    """Time `count` runs of `command` from start to exit. The outputs are its standard output."""
    timing = time_repeats(lambda: subprocess.check_output(list(map(str, command)), text=True), warm_up_count + count)
    return Timing(timing.seconds[warm_up_count:], timing.outputs[warm_up_count:])
