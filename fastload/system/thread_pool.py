"""Thread utilities: a pool that survives fork and interpreter shutdown, and a bounded parallel map."""

import contextlib
import functools
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

from fastload.system.process_state import ProcessLocal

ResultT = TypeVar("ResultT")


def try_start_thread(target: Callable[[], object], name: str) -> threading.Thread | None:
    """Runs `target` on a daemon thread. Returns None if no thread can be started, as under `ulimit -u`."""
    thread = threading.Thread(target=target, name=name, daemon=True)
    try:
        thread.start()
    except RuntimeError:
        return None
    return thread


def _run_call(future: Future[ResultT], function: Callable[..., ResultT], args: tuple[Any, ...]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(function(*args))
        except BaseException as error:
            future.set_exception(error)


class ThreadPool:
    """A thread pool that starts its threads on first use, and again after a fork.

    No thread can be started at the process limit, or once the main thread has exited.
    """

    def __init__(self, thread_count: int, name: str) -> None:
        self._create_executor = functools.partial(ThreadPoolExecutor, thread_count, name)
        self._executor = ProcessLocal(self._create_executor)
        self._started_executor: ThreadPoolExecutor | None = None  # has at least one thread

    def try_submit(self, function: Callable[..., ResultT], *args: Any) -> Future[ResultT] | None:
        """Submits optional work. If no thread is available, returns None and never calls `function`."""
        future: Future[ResultT] = Future()
        executor = self._executor.get()
        try:
            executor.submit(_run_call, future, function, args)
            self._started_executor = executor
        except RuntimeError:
            # The executor queues a call before it starts a thread, so another thread may be running it.
            if executor is not self._started_executor:  # nothing would empty its queue
                self._executor = ProcessLocal(self._create_executor)
            if future.cancel():
                return None
        return future

    def submit(self, function: Callable[..., ResultT], *args: Any) -> Future[ResultT]:
        """Submits required work. If no thread is available, the calling thread runs it."""
        if (future := self.try_submit(function, *args)) is None:
            _run_call(future := Future(), function, args)
            if isinstance(error := future.exception(), KeyboardInterrupt):
                raise error
        return future

    def map(self, function: Callable[[Any], ResultT], items: Iterable[Any]) -> Iterator[ResultT]:
        """Submits all `items` immediately, and returns an iterator over the results in order."""
        return map(Future.result, [self.submit(function, item) for item in items])

    def close(self, cancel_futures: bool = True, wait: bool = False) -> None:
        """Shuts down. `cancel_futures` cancels the work that has not started, and `wait` awaits the rest."""
        self._executor.get().shutdown(wait=wait, cancel_futures=cancel_futures)
        self._executor = ProcessLocal(self._create_executor)


class ByteSemaphore:
    """Limits the bytes that threads reserve in total. A request above `capacity_bytes` runs exclusively."""

    def __init__(self, capacity_bytes: int) -> None:
        self._capacity_bytes, self._reserved_bytes = capacity_bytes, 0
        self._condition = threading.Condition()

    @contextlib.contextmanager
    def reserve_bytes(self, byte_count: int) -> Iterator[None]:
        with self._condition:
            self._condition.wait_for(
                lambda: not self._reserved_bytes or self._reserved_bytes + byte_count <= self._capacity_bytes
            )
            self._reserved_bytes += byte_count
        try:
            yield
        finally:
            with self._condition:
                self._reserved_bytes -= byte_count
                self._condition.notify_all()


def map_in_order(
    function: Callable[[Any], ResultT],
    items: Iterable[Any],
    thread_count: int,
    get_size: Callable[[Any], int] = lambda _: 0,
    max_bytes: int = 0,
) -> Iterator[ResultT]:
    """Yields `function(item)` for each of `items`, in order, with a bounded number of calls in flight.

    The items in flight total at most `max_bytes`, as measured by `get_size`, unless there is only one.
    Closing the generator cancels or awaits all remaining calls.
    """
    pool = ThreadPool(thread_count, "fastload-map")
    in_flight: deque[tuple[Future[ResultT], int]] = deque()
    in_flight_bytes = 0
    try:
        for item in items:
            in_flight_bytes += (size := get_size(item))
            while in_flight and in_flight_bytes > max_bytes:
                in_flight_bytes -= in_flight[0][1]
                yield in_flight.popleft()[0].result()
            in_flight.append((pool.submit(function, item), size))
            if len(in_flight) > 2 * thread_count:
                in_flight_bytes -= in_flight[0][1]
                yield in_flight.popleft()[0].result()
        while in_flight:
            yield in_flight.popleft()[0].result()
    finally:
        pool.close(wait=True)
