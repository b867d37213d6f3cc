"""Decides whether a fast path may be used, and when its result must be compared with the library's.

A fast path is verified in three stages:

1. Self-test: a comparison on generated inputs, once for each environment. It is wider if a library's
   fingerprint is not validated.
2. Probation: with such a fingerprint, the first `PROBATION_USE_COUNT` real uses are compared before each
   result is delivered. Progress is kept in the journal, so workers and jobs share the cost.
3. Sampled checks: from then on, random real uses are compared, within `_MAX_CPU_FRACTION` of the process's
   CPU time.

A mismatch disables the fast path. The caller then runs the library, and the user is warned once.
"""

import functools
import random
import time
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
import xxhash

from fastload.system import fallback
from fastload.system.content_hash import compute_content_hash
from fastload.system.process_state import register_after_fork
from fastload.verification import libraries
from fastload.verification.isolation import UnsupportedRngError, get_rng_state, is_isolated, isolate_calls
from fastload.verification.journal import JournalAddress, VerificationJournal

ResultT = TypeVar("ResultT")
Computation = Callable[[], object]

PROBATION_USE_COUNT = 400  # misses a difference in 5% of the uses with a probability of 1e-9
MAX_SAMPLING_INTERVAL = 2000  # uses between two sampled checks of one fast path, before the CPU limit applies
_MAX_CPU_FRACTION = 0.005
_USES_PER_JOURNAL_WRITE = 20
_BITS_PER_SIZE_CLASS = 4  # the classes of square images meet at sides of 45, 181, 724 and 2,896 pixels


class _VerificationState:
    """The verifiers of this process, with the journal and the CPU budget that they share."""

    def __init__(self, address: JournalAddress | None = None) -> None:
        self.verifiers: dict[Hashable, FastPathVerifier] = {}
        self.probe_results: dict[Callable[[], Any], Any] = {}
        self.address = address
        self.rng = random.Random()
        self.next_check_time = 0.0  # on the `time.process_time` clock

    @functools.cached_property
    def journal(self) -> VerificationJournal:
        return VerificationJournal(self.address) if self.address else VerificationJournal.create_for_job()


_state = _VerificationState()


def _make_journal_key(module_names: Sequence[str], *parts: object) -> str:
    """Returns a journal key that changes with `parts`, with those libraries and with fastload itself."""
    fingerprints = map(libraries.compute_fingerprint, module_names)
    return xxhash.xxh3_64_hexdigest(repr((libraries.compute_build_digest(), *fingerprints, parts)).encode())


class FastPathVerifier:
    """The verification state of one variant of a fast path. Get it from `get_verifier`.

    Attributes:
        name: The fast path's name, for warnings and reports.
        failure_reason: Why the fast path is disabled. It is empty while the path is enabled.
        is_validated: Whether `validated.txt` lists the fingerprints of all its libraries.
        check_count: How many real uses this process has compared with the library.
    """

    def __init__(
        self, name: str, module_names: Sequence[str], variant: Hashable, needs_probation: bool
    ) -> None:
        fingerprints = list(map(libraries.compute_fingerprint, module_names))
        self.name, self.failure_reason, self.check_count = name, "", 0
        self.is_validated = not needs_probation and all(
            fingerprint.is_validated for fingerprint in fingerprints
        )
        self._versions = ", ".join(fingerprint.label for fingerprint in fingerprints)
        self._journal, self._key = _state.journal, _make_journal_key(module_names, name, variant)
        self._job_key = f"{self._key}:{self._journal.address.job_id}"
        self._has_run_self_test = False
        self._unsaved_use_counts = Counter[str]()
        self.load_failure_reason()
        self.schedule_check()

    def is_on_probation(self, pixel_count: int = 0) -> bool:
        """Returns whether every use on an image of about `pixel_count` pixels must still be checked.

        Each size class has its own probation, since matches on small images do not validate large ones.
        """
        return (
            not self.is_validated and self._count_uses(self._get_use_key(pixel_count)) < PROBATION_USE_COUNT
        )

    def _get_use_key(self, pixel_count: int) -> str:
        return f"{self._key}:uses:{pixel_count.bit_length() // _BITS_PER_SIZE_CLASS}"

    def _count_uses(self, use_key: str) -> int:
        saved_count: int = self._journal.get(use_key, 0)
        return saved_count + self._unsaved_use_counts[use_key]

    @property
    def is_verified(self) -> bool:
        """Whether `passes_self_test` has run and would return True. Hot paths use it to skip that call."""
        return self._has_run_self_test and not self.failure_reason

    def load_failure_reason(self) -> None:
        """Sets `failure_reason` from the journal, if it records a failure of this fast path."""
        for key in (self._key, self._job_key):
            self.failure_reason = self.failure_reason or self._journal.get(f"{key}:failure", "")

    def schedule_check(self) -> None:
        """Randomly chooses the number of uses until the next sampled check."""
        self._uses_until_check = _state.rng.uniform(0, MAX_SAMPLING_INTERVAL)

    def passes_self_test(
        self,
        test: Callable[[], bool],
        wide_test: Callable[[], bool] | None = None,
        depends_on_job: bool = False,
    ) -> bool:
        """Returns whether the fast path is enabled, and reports a fallback if it is not.

        Args:
            test: Compares the fast path with the library. It runs only if the journal has no result.
            wide_test: A slower comparison, which also runs if a library is not validated.
            depends_on_job: Whether `test` uses the job's own data, so that a pass is not kept for later jobs.
        """
        if not self._has_run_self_test:
            key = f"{self._job_key if depends_on_job else self._key}:passed"
            if key not in self._journal and not self.failure_reason:
                tests = [test] if self.is_validated or wide_test is None else [test, wide_test]
                self._run_self_tests(key, tests)
            self._has_run_self_test = True
        if self.failure_reason:
            fallback.report_fallback(self.name, self.failure_reason)
        return not self.failure_reason

    def _run_self_tests(self, key: str, tests: Sequence[Callable[[], bool]]) -> None:
        with self._journal.acquire_lock():
            self.load_failure_reason()
            if key in self._journal or self.failure_reason:
                return
            try:
                with isolate_calls(torch.Generator().manual_seed(0).get_state(), not self.is_validated):
                    has_passed = all(test() for test in tests)
            except fallback.FallbackError:
                raise
            except Exception as error:
                fallback.logger.debug("The self-test of %s raised", self.name, exc_info=True)
                self._disable_fast_path(
                    self._job_key, f"its self-test raised {error!r} with {self._versions}"
                )
                return
            if has_passed:
                self._journal.put(key, True)
            else:  # the next job repeats the test, in case this one had patched the library
                self._disable_fast_path(
                    self._job_key, f"its self-test differs from the result of {self._versions}"
                )

    def is_check_due(self, pixel_count: int = 0, use_count: int = 1) -> bool:
        """Counts `use_count` real uses, and returns whether they must pass `check_result` before delivery."""
        if self.failure_reason or (not self.is_validated and self.is_on_probation(pixel_count)):
            return True
        self._uses_until_check -= use_count
        if self._uses_until_check >= 0:
            return False
        self.schedule_check()
        return not is_isolated() and time.process_time() >= _state.next_check_time

    def check_result(
        self, run_fast_path: Computation, run_library: Computation, pixel_count: int = 0, use_count: int = 1
    ) -> bool:
        """Compares one real use with the library. If it returns False, the caller must run the library.

        Both callables run isolated, from the same generator state, and may run twice. So they must have no
        other side effect. `pixel_count` is the value that `is_check_due` was given.
        """
        is_sampled, start_time = not self.is_on_probation(pixel_count), time.thread_time()
        is_match = not self.failure_reason and self._compare_results(run_fast_path, run_library, is_sampled)
        if not is_isolated():  # a check inside another check repeats that one's input
            self.check_count += use_count
            if is_match and not is_sampled:
                self._unsaved_use_counts[self._get_use_key(pixel_count)] += use_count
            is_write_due = self._unsaved_use_counts.total() >= _USES_PER_JOURNAL_WRITE
            if is_write_due or not self.is_on_probation(pixel_count):
                self._sync_journal()
            if is_sampled:
                _state.next_check_time = (
                    time.process_time() + (time.thread_time() - start_time) / _MAX_CPU_FRACTION
                )
        if self.failure_reason:
            fallback.report_fallback(self.name, self.failure_reason)
        return is_match and not self.failure_reason

    def _compare_results(
        self, run_fast_path: Computation, run_library: Computation, is_sampled: bool
    ) -> bool:
        rng_state = get_rng_state()
        observe = functools.partial(_capture_outcome, rng_state=rng_state, block_other_rngs=not is_sampled)
        with fallback.suppress_and_log(f"checking {self.name}, whose result cannot be compared"):
            actual, expected = observe(run_fast_path), observe(run_library)
            if expected.error_type is UnsupportedRngError:
                self._disable_fast_path(
                    self._key, f"{self._versions} used Python's or numpy's global generator"
                )
            elif actual == expected:
                # If another thread has consumed random numbers meanwhile, the real use gets parameters that
                # were not checked.
                has_used_rng = expected.rng_state != _serialize_rng_state(rng_state)
                return not expected.error_type and (
                    not has_used_rng or torch.equal(rng_state, get_rng_state())
                )
            # A mismatch that does not repeat comes from an input that another thread or process changed.
            elif (observe(run_fast_path), observe(run_library)) == (actual, expected):
                if error_type := actual.error_type or expected.error_type:
                    reason = f"checking a sample raised {error_type.__name__} with {self._versions}"
                    self._disable_fast_path(self._job_key, reason)
                else:
                    reason = f"a sample differs from the result of {self._versions}"
                    if is_sampled:
                        reason += ", and samples that were delivered unchecked may have differed too"
                    self._disable_fast_path(self._key, reason)
        return False

    def _sync_journal(self) -> None:
        """Saves this process's probation progress, and reads the other processes' results."""
        self._journal.read_new_entries()
        for use_key in list(self._unsaved_use_counts):
            use_count = self._unsaved_use_counts.pop(use_key, 0)
            self._journal.put(use_key, self._journal.get(use_key, 0) + use_count)
        for verifier in list(_state.verifiers.values()):
            verifier.load_failure_reason()

    def _disable_fast_path(self, key: str, reason: str) -> None:
        self._journal.put(f"{key}:failure", reason)
        self.load_failure_reason()


def get_verifier(
    name: str, module_names: Sequence[str], variant: Hashable = None, needs_probation: bool = False
) -> FastPathVerifier:
    """Returns the process's verifier for a fast path.

    Args:
        name: The fast path's name.
        module_names: The imported libraries whose behavior it reproduces.
        variant: Separates code paths that must be verified separately. Its `repr` must be the same in every
            process.
        needs_probation: Whether it depends on hardware that the test suite has not validated.
    """
    if (verifier := _state.verifiers.get((name, variant))) is None:
        verifier = FastPathVerifier(name, module_names, variant, needs_probation)
        verifier = _state.verifiers.setdefault((name, variant), verifier)
    return verifier


def list_verifiers() -> list[FastPathVerifier]:
    """Returns the verifier of every fast path that this process has tried to use."""
    return list(_state.verifiers.values())


def _serialize_rng_state(rng_state: torch.Tensor) -> bytes:
    return rng_state.numpy().tobytes()


class _CallOutcome(NamedTuple):
    """The digest of a call's result, its error type, and the generator's state afterwards."""

    digest: str
    error_type: type[Exception] | None
    rng_state: bytes


def _capture_outcome(function: Computation, rng_state: torch.Tensor, block_other_rngs: bool) -> _CallOutcome:
    with isolate_calls(rng_state, block_other_rngs):
        try:
            result, error_type = function(), None
        except fallback.FallbackError:
            raise
        except Exception as error:
            fallback.logger.debug("A checked call raised", exc_info=True)
            result, error_type = None, type(error)
        return _CallOutcome(
            compute_content_hash(result, with_strides=True), error_type, _serialize_rng_state(get_rng_state())
        )


def are_results_equal(run_fast_path: Computation, run_library: Computation) -> bool:
    """Returns whether both give the same values, types and strides, and consume the same random numbers.

    It is for self-tests. An error in either callable propagates.
    """
    outcomes = []
    for function in (run_fast_path, run_library):
        with isolate_calls():
            outcomes.append(
                (compute_content_hash(function(), with_strides=True), _serialize_rng_state(get_rng_state()))
            )
    return outcomes[0] == outcomes[1]


def cache_library_probe(module_name: str) -> Callable[[Callable[[], ResultT]], Callable[[], ResultT]]:
    """Decorates a function that detects a library's behavior, so that it runs once for each environment.

    Its result must survive a round trip through JSON.
    """

    def decorate(probe: Callable[[], ResultT]) -> Callable[[], ResultT]:
        @functools.wraps(probe)
        def get_result() -> ResultT:
            if probe not in _state.probe_results:
                key = _make_journal_key([module_name], probe.__module__, probe.__qualname__)
                if key not in _state.journal:
                    with isolate_calls():
                        _state.journal.put(key, probe())
                _state.probe_results[probe] = _state.journal.get(key)
            result: ResultT = _state.probe_results[probe]
            return result

        return get_result

    return decorate


def prepare_for_workers() -> JournalAddress:
    """Does the work that each worker would repeat, before a fork. Returns the argument for `join_job`."""
    for module_name in libraries.filter_imported_modules():
        libraries.compute_fingerprint(module_name)
    _state.journal.read_new_entries()
    return _state.journal.address


def join_job(address: JournalAddress) -> None:
    """Makes a worker use its job's journal, and gives it a sampling schedule of its own."""
    global _state
    if "journal" not in vars(_state) or _state.journal.address != address:  # it was not forked from the job
        _state = _VerificationState(address)
    _state.journal.read_new_entries()
    for verifier in list(_state.verifiers.values()):
        verifier.load_failure_reason()
        verifier.schedule_check()


def _reset_after_fork() -> None:
    _state.rng.seed()
    _state.next_check_time = 0.0  # the child's CPU clock starts from zero
    for verifier in _state.verifiers.values():
        verifier._unsaved_use_counts.clear()


register_after_fork(_reset_after_fork)
