"""Finds a loader's sampler, and unwraps batch samplers."""

from typing import Any

from torch.utils.data import BatchSampler, DataLoader


def get_index_sampler(loader: DataLoader[Any]) -> Any:
    """Returns the sampler that `loader` iterates: its `batch_sampler` if any, else its `sampler`."""
    return loader.sampler if loader.batch_sampler is None else loader.batch_sampler


def unwrap_torch_batch_sampler(sampler: Any) -> Any:
    """Unwraps torch's own BatchSampler. Other types may reorder indices, and are returned unchanged."""
    return sampler.sampler if type(sampler) is BatchSampler else sampler


def unwrap_any_batch_sampler(sampler: Any) -> Any:
    """Unwraps any batch sampler. The result determines the set of indices, but not their order."""
    return getattr(sampler, "sampler", sampler)


def get_unbatched_sampler(loader: DataLoader[Any]) -> Any:
    """Returns the sampler of individual indices, as far as the attributes of `loader` expose it."""
    return getattr(loader.batch_sampler, "sampler", loader.sampler)


def is_accelerate_sampler(sampler: Any, *class_names: str) -> bool:
    return type(sampler).__module__ == "accelerate.data_loader" and type(sampler).__name__ in class_names


def get_sampler_chain(sampler: Any) -> list[Any]:
    """Returns `sampler` and the samplers that it wraps, following only torch's and accelerate's wrappers."""
    if is_accelerate_sampler(sampler, "BatchSamplerShard", "SkipBatchSampler"):
        return [sampler, *get_sampler_chain(sampler.batch_sampler)]
    return [sampler, sampler.sampler] if type(sampler) is BatchSampler else [sampler]
