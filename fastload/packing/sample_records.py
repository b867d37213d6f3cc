"""Encodes the samples of any dataset or iterable as records, in worker processes if forking is safe."""

import contextlib
import functools
import itertools
import multiprocessing
import sys
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
import xxhash
from torch.utils.data import IterableDataset

from fastload.inspection.generators import find_dataset_generators, serialize_generator_state
from fastload.inspection.object_graph import find_open_file, traverse_object_graph
from fastload.packing import provenance
from fastload.packing.image_records import ImageTranscoder
from fastload.packing.record_encoder import (
    EncodedSample,
    LossyEncodingError,
    encode_as_image_file,
    encode_as_sample,
)
from fastload.packing.worker_pool import MAX_CHUNK_BYTES, MAX_CHUNK_SAMPLES, encode_in_workers
from fastload.storage.formats import sample_codec
from fastload.system import fallback, file_io
from fastload.system.exception_notes import add_error_context
from fastload.system.rng_state import RngStates

_MIN_SAMPLES_FOR_WORKERS = 32
_RNG_CHECK_INTERVAL_SAMPLES = 128
_RANDOM_DATASET_WARNING = (
    "The dataset consumes random numbers, so the pack will store one fixed augmentation of each sample. "
    "Pack it without its random transforms, and pass those to PackedDataset as transform."
)

SampleLoader = Callable[[], Any]  # returns one sample


class PackSampleSource(NamedTuple):
    """A source of samples of any structure: a map-style dataset or an iterable."""

    dataset: Any = None  # a map-style dataset, or None if `sample_loaders` is used
    sample_loaders: Iterable[tuple[str, SampleLoader]] = ()  # (sample name, loader) pairs
    names: list[str] | None = None  # set only for an ImageFolder-like dataset
    class_to_idx: dict[str, int] | None = None
    removed_transforms: tuple[str, ...] = ()  # names of the transform attributes that are not applied


def describe_error(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error).partition(" <_io.")[0] or type(error).__name__


def create_unreadable_error(name: str, error: Exception) -> ValueError:
    filename = getattr(error, "filename", None)
    reason = describe_error(error) + (f" ({filename})" if filename and str(filename) != name else "")
    return ValueError(
        f"{name} cannot be read: {reason}. Pass --skip-bad (skip_bad=True) to skip unreadable samples."
    )


def is_map_style(source: object) -> bool:
    is_indexed = hasattr(type(source), "__getitem__") and hasattr(type(source), "__len__")
    return is_indexed and not isinstance(source, IterableDataset)


def create_sample_source(source: Any) -> PackSampleSource:
    if type(source).__name__ == "DataFrame":
        raise TypeError("source is a DataFrame. Save it with to_csv, and pack that file.")
    if isinstance(source, Mapping | bytes) or not (is_map_style(source) or isinstance(source, Iterable)):
        raise TypeError(
            f"source must be a path, a URL, a dataset or an iterable, but got {type(source).__name__}"
        )
    return (
        PackSampleSource(source)
        if is_map_style(source)
        else PackSampleSource(sample_loaders=_iter_sample_loaders(source))
    )


class _EndOfIterable(Exception):
    pass


def _iter_sample_loaders(source: Iterable[Any]) -> Iterator[tuple[str, SampleLoader]]:
    iterator = iter(source)

    def load_next_sample() -> Any:
        try:
            return next(iterator)
        except StopIteration:
            raise _EndOfIterable from None
        except Exception as error:  # a generator that has raised is exhausted, so the error cannot be skipped
            raise _EndOfIterable from error

    while True:
        yield "", load_next_sample


def _encode_or_skip(
    index: int, name: str, encode_fn: Callable[[], EncodedSample], skip_bad: bool
) -> EncodedSample:
    """Calls `encode_fn`, and identifies the sample in any error. `skip_bad` applies only to read errors."""
    try:
        return encode_fn()
    except sample_codec.UnsupportedValueError as error:
        raise TypeError(f"Sample {name or index} cannot be packed: {error}") from None
    except (_EndOfIterable, LossyEncodingError):
        raise
    except MemoryError as error:
        add_error_context(error, f"packing sample {name or index}")
        raise
    except Exception as error:
        if not skip_bad:
            raise create_unreadable_error(f"Sample {name or index}", error) from error
        return EncodedSample(name or f"sample {index}", None, failure_reason=describe_error(error))


def _add_rng_warning(encoded: EncodedSample, consumed_rng: bool) -> EncodedSample:
    return (
        encoded._replace(warnings=(*encoded.warnings, _RANDOM_DATASET_WARNING)) if consumed_rng else encoded
    )


class _DatasetEncoder:
    """Encodes the samples of a map-style dataset.

    The index `sample_count` reads sample 0 again, so that the caller can check that reads are deterministic.
    """

    def __init__(self, source: PackSampleSource, transcoder: ImageTranscoder | None, skip_bad: bool) -> None:
        self._source, self._transcoder, self._skip_bad = source, transcoder, skip_bad
        self._generators = list(find_dataset_generators(traverse_object_graph(source.dataset)).values())
        self.sample_count = len(source.dataset)

    def _get_sample_name(self, index: int) -> str:
        return self._source.names[index] if self._source.names else ""

    def _encode_sample(self, index: int) -> EncodedSample:
        name, load_sample = self._get_sample_name(index), lambda: self._source.dataset[index]
        if self._transcoder:
            return encode_as_image_file(name, load_sample, self._transcoder)
        return encode_as_sample(name, load_sample, is_image_folder=bool(self._source.names))

    def try_read_sample(self, index: int) -> EncodedSample:
        """Returns a sample with `record=None` on any error, so that the main process retries it."""
        with fallback.suppress_and_log("reading a sample"):
            return self._encode_sample(index % self.sample_count)
        return EncodedSample("", None)

    def read_sample(self, index: int) -> EncodedSample:
        if index == self.sample_count:
            return self.try_read_sample(index)
        return _encode_or_skip(
            index, self._get_sample_name(index), lambda: self._encode_sample(index), self._skip_bad
        )

    def _get_rng_states(self) -> list[object]:
        return [RngStates.from_global_rngs(), *map(serialize_generator_state, self._generators)]

    def iter_chunks(
        self, read_sample: Callable[[int], EncodedSample], indices: range
    ) -> Iterator[list[EncodedSample]]:
        """Yields samples in chunks. If a chunk consumed random numbers, its last sample has a warning."""
        initial_states, chunk, chunk_bytes = self._get_rng_states(), [], 0
        for index in indices:
            chunk.append(read_sample(index))
            chunk_bytes += len(chunk[-1].record or b"")
            if len(chunk) == MAX_CHUNK_SAMPLES or chunk_bytes >= MAX_CHUNK_BYTES or index == indices[-1]:
                chunk[-1] = _add_rng_warning(chunk[-1], self._get_rng_states() != initial_states)
                yield chunk
                chunk, chunk_bytes = [], 0


def _can_fork(dataset: Any) -> bool:
    is_safe = (
        sys.platform == "linux"
        and file_io.fcntl is not None
        and not torch.cuda.is_initialized()
        and not find_open_file(traverse_object_graph(dataset))
    )
    return (
        is_safe and not multiprocessing.current_process().daemon and len(dataset) >= _MIN_SAMPLES_FOR_WORKERS
    )


def _read_all_samples(encoder: _DatasetEncoder, worker_count: int) -> Generator[EncodedSample, None, None]:
    """Yields indices 0 to `sample_count` inclusive. Samples that fail in a worker are retried here."""
    next_index, stop_index = 0, encoder.sample_count + 1
    if worker_count > 1:
        worker_chunks = encode_in_workers(
            functools.partial(encoder.iter_chunks, encoder.try_read_sample), stop_index, worker_count
        )
        with contextlib.closing(worker_chunks):
            for encoded in itertools.chain.from_iterable(worker_chunks):
                yield encoder.read_sample(next_index) if encoded.record is None else encoded
                next_index += 1
    yield from itertools.chain.from_iterable(
        encoder.iter_chunks(encoder.read_sample, range(next_index, stop_index))
    )


def _encode_map_style_dataset(
    encoder: _DatasetEncoder, worker_count: int, warn: Callable[[str], None]
) -> Iterator[EncodedSample]:
    first_digest = None
    with contextlib.closing(_read_all_samples(encoder, worker_count)) as samples:
        for index, encoded in enumerate(samples):
            for message in encoded.warnings:
                warn(message)
            if index == 0 and encoded.record is not None:
                first_digest = xxhash.xxh3_128_digest(encoded.record)
            if index < encoder.sample_count:
                yield encoded
            elif (
                first_digest
                and encoded.record is not None
                and xxhash.xxh3_128_digest(encoded.record) != first_digest
            ):
                # Only the second read detects a generator that is created per sample or is unreachable
                # from the dataset's attributes.
                warn(_RANDOM_DATASET_WARNING)


def _encode_from_loaders(
    sample_loaders: Iterable[tuple[str, SampleLoader]], skip_bad: bool, warn: Callable[[str], None]
) -> Iterator[EncodedSample]:
    initial_states, index, failure = RngStates.from_global_rngs(), 0, None
    try:
        for index, (name, load_sample) in enumerate(sample_loaders):
            encoded = _encode_or_skip(
                index, name, functools.partial(encode_as_sample, name, load_sample, False), skip_bad
            )
            consumed_rng = (
                index % _RNG_CHECK_INTERVAL_SAMPLES == 0 and RngStates.from_global_rngs() != initial_states
            )
            for message in _add_rng_warning(encoded, consumed_rng).warnings:
                warn(message)
            yield encoded
    except _EndOfIterable as stop:
        failure = stop.__cause__
    if failure:
        add_error_context(failure, f"packing sample {index}")
        raise failure
    if RngStates.from_global_rngs() != initial_states:
        warn(_RANDOM_DATASET_WARNING)


def encode_samples(
    source: PackSampleSource, worker_count: int, skip_bad: bool, transcoder: ImageTranscoder | None
) -> Generator[EncodedSample, None, None]:
    """Yields the encoded samples of `source` in order. With `transcoder`, each record is an image file."""
    warn: Callable[[str], None] = functools.cache(warnings.warn)
    with provenance.track_opened_images():
        if source.dataset is None:
            yield from _encode_from_loaders(source.sample_loaders, skip_bad, warn)
        elif len(source.dataset):
            encoder = _DatasetEncoder(source, transcoder, skip_bad)
            yield from _encode_map_style_dataset(
                encoder, worker_count if _can_fork(source.dataset) else 1, warn
            )
