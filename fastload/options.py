"""Parses and validates the keyword arguments that FastDataLoader adds to torch's DataLoader."""

import dataclasses
import functools
import math
import numbers
from typing import Any

import torch

from fastload.system.compat import torch_private

HIDDEN_OPTIONS_ATTRIBUTE = "_hidden_options"  # holds the options whose names a subclass uses


@dataclasses.dataclass(frozen=True)
class LoaderOptions:
    """The keyword arguments specific to FastDataLoader. Its docstring describes each one."""

    device: torch.device | None = None
    keep_on_host: tuple[Any, ...] = ()
    block_shuffle: bool | None = None
    readahead_bytes: int | None = None
    on_error: str = "raise"
    gpu_decode: bool | None = None
    fetch_threads: int | None = None
    decode_cache_bytes: int | None = None

    @functools.cached_property
    def has_cuda_device(self) -> bool:
        return self.device is not None and self.device.type == "cuda"

    @functools.cached_property
    def uses_gpu(self) -> bool:
        return self.has_cuda_device or bool(self.gpu_decode)

    @classmethod
    def from_loader(cls, loader: object) -> "LoaderOptions":
        """Reads the options from the attributes of `loader`, which may have changed since construction."""
        attributes = vars(loader)
        values = (
            {**attributes, **attributes[HIDDEN_OPTIONS_ATTRIBUTE]}
            if HIDDEN_OPTIONS_ATTRIBUTE in attributes
            else attributes
        )
        overrides = {
            name: values[name]
            for name, default in _DEFAULT_VALUES.items()
            if values.get(name, default) is not default
        }
        return cls.from_keywords(**overrides) if overrides else _DEFAULT_OPTIONS

    @classmethod
    def from_keywords(cls, **option_values: Any) -> "LoaderOptions":
        if unknown_names := option_values.keys() - OPTION_NAMES:
            raise TypeError(
                f"Unknown options: {', '.join(sorted(unknown_names))}. "
                f"The options are {', '.join(OPTION_NAMES)}."
            )
        unparsed = cls(**option_values)
        for name in ("block_shuffle", "gpu_decode"):
            if not isinstance(value := getattr(unparsed, name), bool | None):
                raise TypeError(f"{name} must be True, False or None, but got {value!r}")
        if unparsed.on_error not in ("raise", "replace"):
            raise ValueError(f"on_error must be 'raise' or 'replace', but got {unparsed.on_error!r}")
        host_fields: Any = unparsed.keep_on_host
        is_collection = isinstance(host_fields, list | tuple | set | frozenset | range)
        return dataclasses.replace(
            unparsed,
            keep_on_host=tuple(host_fields)
            if is_collection
            else ()
            if host_fields is None
            else (host_fields,),
            readahead_bytes=_parse_byte_count("readahead_bytes", unparsed.readahead_bytes),
            decode_cache_bytes=_parse_byte_count("decode_cache_bytes", unparsed.decode_cache_bytes),
            fetch_threads=_parse_thread_count(unparsed.fetch_threads),
            device=_parse_device(unparsed.device),
        )

    def validate_device(self) -> None:
        """Raises if `device` is unavailable. Does not initialize CUDA, since the script may fork later."""
        if self.device is None or self.device.type in ("cpu", "meta"):
            return
        backend: Any = getattr(torch, self.device.type, None)
        if self.has_cuda_device:
            device_count = torch_private.count_gpus_without_driver()
        elif hasattr(backend, "is_available") and not backend.is_available():
            device_count = 0
        else:
            device_count = backend.device_count() if hasattr(backend, "device_count") else None
        _require_device(self.device, device_count)

    def require_gpu(self) -> None:
        """Raises if `device` or `gpu_decode` needs an unavailable GPU. Called when an epoch starts."""
        if not self.uses_gpu:
            return
        device_count = torch.cuda.device_count() if torch.cuda.is_available() else 0
        if self.device is not None and self.has_cuda_device:
            _require_device(self.device, device_count)
        if not device_count:
            raise RuntimeError(
                "gpu_decode=True needs a CUDA device, but torch finds none. "
                "Omit gpu_decode to decode on the CPU, which yields the same batches."
            )


_DEFAULT_OPTIONS = LoaderOptions()
_DEFAULT_VALUES = dataclasses.asdict(_DEFAULT_OPTIONS)
OPTION_NAMES = tuple(_DEFAULT_VALUES)


def _require_device(device: torch.device, device_count: int | None) -> None:
    if device_count is not None and (device.index or 0) >= device_count:
        raise RuntimeError(
            f"device={str(device)!r} is not available: torch finds {device_count} "
            f"{device.type.upper()} devices. Pass an available device, such as device='cpu'."
        )


def _parse_byte_count(name: str, value: object) -> int | None:
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number of bytes or None, but got {value!r}")
    if not 0 <= float(value) < math.inf:
        raise ValueError(f"{name} must be 0 or more, but got {value!r}")
    return int(float(value))


def _parse_thread_count(value: object) -> int | None:
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"fetch_threads must be an integer or None, but got {value!r}")
    if int(value) < 1:
        raise ValueError(f"fetch_threads must be at least 1, or None, but got {value!r}")
    return int(value)


def _parse_device(value: Any) -> torch.device | None:
    if value is None:
        return None
    try:
        return torch.device(value)
    except RuntimeError as error:
        raise ValueError(
            f"device must be a device such as 'cuda', 'cuda:1' or 'cpu', but got {value!r}: {error}"
        ) from None
