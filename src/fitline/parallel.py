"""Thread pools and progress reporting for passes over large tables.

NumPy releases the GIL, so threads run in parallel.
"""

import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar

_MAX_CORES = 4  # With more, passes are limited by memory bandwidth.


def get_usable_core_count() -> int:
    """Return the number of cores available to this process, up to _MAX_CORES."""
    return min(os.process_cpu_count() or 1, _MAX_CORES)


_thread_count: ContextVar[int] = ContextVar("threads", default=1)
_progress_callback: ContextVar[Callable[[str], None]] = ContextVar("progress", default=lambda _: None)


@contextmanager
def configure_parallelism(thread_count: int, on_progress: Callable[[str], None] = lambda _: None) -> Iterator[None]:
    """Set the thread count and the progress callback for the duration of the block."""
    thread_count_token = _thread_count.set(thread_count)
    callback_token = _progress_callback.set(on_progress)
    try:
        yield
    finally:
        _thread_count.reset(thread_count_token)
        _progress_callback.reset(callback_token)


def report_progress(activity: str) -> None:
    """Pass the description `activity` to the current progress callback."""
    _progress_callback.get()(activity)


def map_in_order[T, R](
    progress_label: str | None, function: Callable[[T], R], items: Sequence[T], sequential: bool = False
) -> Iterator[R]:
    """Yield `function(item)` for each of `items`, computed on the configured threads unless `sequential`.

    Results keep the order of `items`, so that sums do not depend on the thread count. Progress is reported under
    `progress_label`, unless that is None.
    """
    thread_count = 1 if sequential else _thread_count.get()

    def report_fraction(completed_count: int) -> None:
        if progress_label:
            report_progress(f"{progress_label}, {completed_count / len(items):.0%}")

    if len(items) < 2 or thread_count == 1:
        for completed_count, item in enumerate(items):
            if completed_count:
                report_fraction(completed_count)
            yield function(item)
        return
    with ThreadPoolExecutor(thread_count) as pool:
        prefetch_count = thread_count + 1
        pending: deque[Future[R]] = deque(pool.submit(function, item) for item in items[:prefetch_count])
        for completed_count in range(len(items)):
            report_fraction(completed_count)
            result = pending.popleft().result()
            pending.extend(
                pool.submit(function, item)
                for item in items[completed_count + prefetch_count : completed_count + prefetch_count + 1]
            )
            yield result


def run_in_background[R](function: Callable[[], R]) -> Callable[[], R]:
    """Start `function` on another thread, and return a callable that waits for its result.

    With a thread count of 1, `function` runs immediately on the calling thread.
    """
    if _thread_count.get() == 1:
        result = function()
        return lambda: result
    pool = ThreadPoolExecutor(1)
    future = pool.submit(function)
    pool.shutdown(wait=False)
    return future.result
