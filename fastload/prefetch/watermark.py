"""Synchronizes the read-ahead thread with the training loop. A position is an index into the epoch's order.

A worker that overtook read-ahead would cause extra disk seeks, or fetch the same bytes twice, so its task is
held until the watermark has passed its samples. The watermark stops blocking permanently if the thread fails
or stalls.
"""

import math
import os
import threading
import time
from collections.abc import Callable

_POLL_SECONDS, _STALL_TIMEOUT_SECONDS = 0.02, 10.0
_MAX_LEAD_SAMPLES = 4096  # how far read-ahead may lead consumption


class ReadWatermark:
    """The position up to which workers may read. The first `first_batch_size` samples never wait."""

    def __init__(
        self, first_batch_size: int, can_block: bool, is_abandoned: Callable[[], bool] | None
    ) -> None:
        self.consumed_count = 0  # updated by the training thread
        self.can_block = can_block
        self._is_abandoned = is_abandoned
        self._start_position = first_batch_size if can_block else 0
        self._ready_position = first_batch_size if can_block else math.inf
        self._requested_position = 0
        self._condition = threading.Condition()
        self._is_stopping = False
        self._heartbeat_time = time.monotonic()
        self._pid = os.getpid()

    # Called by the training thread.

    def is_ready(self, end: int, timeout: float = 0) -> bool:
        """Returns whether workers may read the samples before position `end`, waiting up to `timeout`."""
        if end > self._ready_position and timeout:
            with self._condition:
                self._condition.wait_for(lambda: end <= self._ready_position, timeout)
        return end <= self._ready_position

    def wait_until_ready(self, end: int) -> None:
        """Blocks until `is_ready(end)`, and notifies the read-ahead thread that the consumer is blocked."""
        if end > self._ready_position and self._pid == os.getpid():
            with self._condition:
                self._requested_position = end
                self._condition.notify_all()
            while not self.is_ready(end, 0.5):
                if time.monotonic() - self._heartbeat_time > _STALL_TIMEOUT_SECONDS:
                    self.can_block = False
                    self.advance_to(math.inf)

    def request_stop(self) -> bool:
        """Stops blocking permanently. Returns False in a forked child, which has no thread to stop."""
        if is_owner_process := self._pid == os.getpid():
            self._is_stopping = True
            self.advance_to(math.inf)
        return is_owner_process

    # Called by the read-ahead thread.

    @property
    def min_read_position(self) -> int:
        """The first position that is still worth reading ahead."""
        return max(self.consumed_count, self._start_position)

    @property
    def is_blocking(self) -> bool:
        return self._ready_position < math.inf

    @property
    def is_consumer_blocked(self) -> bool:
        return self._requested_position > self._ready_position

    def is_within_lead(self, position: int) -> bool:
        return self.consumed_count >= position - _MAX_LEAD_SAMPLES

    def advance_to(self, position: float) -> None:
        with self._condition:
            self._ready_position = position if self.can_block and not self._is_stopping else math.inf
            self._condition.notify_all()

    def should_continue(self) -> bool:
        while not self._is_stopping and self._is_abandoned and self._is_abandoned():
            self.wait_for_change()
        self._heartbeat_time = time.monotonic()
        return not self._is_stopping

    def wait_until(self, condition: Callable[[], bool]) -> None:
        """Waits for `condition`, or until the training loop is blocked and so cannot make it true."""
        while self.should_continue() and not condition() and not self.is_consumer_blocked:
            self.wait_for_change()

    def wait_for_change(self) -> None:
        with self._condition:
            if not self._is_stopping:
                self._condition.wait(_POLL_SECONDS)
