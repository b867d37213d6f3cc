"""A key-value file through which the processes of a job, and later jobs, share verification results.

Each line is a JSON pair, and the last line for a key wins. Writers only append, and readers skip corrupt
lines, so a lost write costs a repeated test and nothing else. An I/O error is never raised.
"""

import contextlib
import json
import os
import re
import tempfile
import threading
import time
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from fastload.system import file_io, resources

_MAX_FILE_BYTES = 256 << 10  # a larger journal keeps only its mismatches, so reading it never delays a job
_MISMATCH_LINE, _MAX_RETAINED_MISMATCHES = re.compile(rb'\["\w+:failure".*\n'), 500
_LOCK_TIMEOUT_SECONDS, _LOCK_POLL_SECONDS = 10.0, 0.005


class JournalAddress(NamedTuple):
    """What a worker needs to open the journal of its job."""

    path: str  # empty if no directory is writable
    job_id: str  # part of each key whose value holds for this job only


def get_default_path() -> Path:
    """Returns the path of the journal that persists across jobs."""
    return resources.get_cache_directory() / "verification.jsonl"


class VerificationJournal:
    """One process's view of the journal file at `address`."""

    def __init__(self, address: JournalAddress) -> None:
        self.address = address
        self._values: dict[str, Any] = {}
        self._read_offset = 0
        self._locking_threads: set[tuple[int, int]] = set()
        self.read_new_entries()

    @classmethod
    def create_for_job(cls) -> "VerificationJournal":
        """Opens the default journal. If that is read-only, the job gets a temporary copy of it."""
        path, job_id = get_default_path(), os.urandom(8).hex()
        with contextlib.suppress(OSError):
            if path.is_absolute():  # it is relative for a user with no home directory
                path.parent.mkdir(parents=True, exist_ok=True)
                with path.open("ab") as file:
                    if file.tell() > _MAX_FILE_BYTES:
                        mismatches = _MISMATCH_LINE.findall(path.read_bytes())[-_MAX_RETAINED_MISMATCHES:]
                        file.truncate(0)
                        file.writelines(mismatches)
                return cls(JournalAddress(str(path), job_id))
        try:
            descriptor, temporary_path = tempfile.mkstemp(".jsonl", "fastload-verification-")
        except OSError:
            return cls(JournalAddress("", job_id))
        with contextlib.suppress(OSError), open(descriptor, "wb") as file:
            file.write(path.read_bytes())
        journal = cls(JournalAddress(temporary_path, job_id))
        weakref.finalize(journal, _delete_file, temporary_path, os.getpid())
        return journal

    def get(self, key: str, default: Any = None) -> Any:
        """Returns the value for `key` as of the last `read_new_entries` call."""
        return self._values.get(key, default)

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def put(self, key: str, value: Any) -> None:
        """Stores a JSON-serializable `value`."""
        self._values[key] = value
        with contextlib.suppress(OSError):
            # The leading newline ends any partial line that a failed write has left.
            descriptor = os.open(self.address.path, os.O_WRONLY | os.O_APPEND)
            with open(descriptor, "wb", buffering=0) as file:
                file.write(f"\n{json.dumps([key, value])}\n".encode())

    def read_new_entries(self) -> None:
        """Reads the lines that were appended since the last call."""
        with contextlib.suppress(OSError), open(self.address.path, "rb") as file:
            offset = self._read_offset if self._read_offset <= file.seek(0, os.SEEK_END) else 0
            file.seek(offset)
            complete_lines, newline, _ = file.read().rpartition(b"\n")
            for line in filter(None, complete_lines.split(b"\n")):
                with contextlib.suppress(ValueError, TypeError):
                    key, value = json.loads(line)
                    self._values[key] = value
            self._read_offset = offset + len(complete_lines) + len(newline)

    @contextlib.contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """Waits for any other process that is running a self-test, then reads new entries. It is reentrant.

        The lock only avoids repeated work, so the block also runs after a timeout, or without file locking.
        """
        thread_key = os.getpid(), threading.get_ident()
        with contextlib.ExitStack() as stack:
            if thread_key not in self._locking_threads:
                self._locking_threads.add(thread_key)
                stack.callback(self._locking_threads.remove, thread_key)
                with contextlib.suppress(OSError):
                    descriptor = os.open(self.address.path, os.O_WRONLY)
                    stack.callback(os.close, descriptor)
                    if _acquire_file_lock(descriptor):
                        # Closing is not enough if another thread has forked meanwhile.
                        stack.callback(file_io.unlock_file, descriptor)
            self.read_new_entries()
            yield


def _acquire_file_lock(descriptor: int) -> bool:
    deadline = time.monotonic() + _LOCK_TIMEOUT_SECONDS
    while time.monotonic() < deadline:
        if file_io.try_lock_file(descriptor):
            return True
        time.sleep(_LOCK_POLL_SECONDS)
    return False


def _delete_file(path: str, owner_pid: int) -> None:
    if os.getpid() == owner_pid:
        with contextlib.suppress(OSError):
            os.unlink(path)
