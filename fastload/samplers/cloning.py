"""Clones samplers of known types. Any other sampler may be infinite or have side effects."""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.utils import data

from fastload.samplers.wrappers import is_accelerate_sampler

INDEX_SEQUENCE_TYPES = (list, tuple, range, np.ndarray, torch.Tensor)
RANDOM_SAMPLER_TYPES = (data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler)


def clone_generator(generator: torch.Generator | None) -> torch.Generator:
    return (generator or torch.default_generator).clone_state()


def generate_seed(generator: torch.Generator | None) -> int:
    """Generates a seed from `generator` in the same way as a RandomSampler without a generator."""
    device = generator.device if generator else None
    return int(torch.empty((), dtype=torch.int64, device=device).random_(generator=generator).item())


def clone_sampler(sampler: Any) -> Any:
    """Returns a copy that yields the same order and changes no shared state, or None for an unknown type."""
    sampler_type = type(sampler)
    if sampler_type in INDEX_SEQUENCE_TYPES or sampler_type is data.SequentialSampler:
        return sampler
    if sampler_type is data.DistributedSampler:
        return copy.copy(sampler)
    if sampler_type not in RANDOM_SAMPLER_TYPES and not is_accelerate_sampler(
        sampler, "SeedableRandomSampler"
    ):
        return None
    clone = copy.copy(sampler)
    clone.generator = clone_generator(sampler.generator)
    if sampler_type is data.RandomSampler and sampler.generator is None:
        clone.generator.manual_seed(generate_seed(clone.generator))
    return clone


def clone_batch_sampler(batch_sampler: Any, replace_sampler: Callable[[Any], Any]) -> Any:
    """Returns a copy whose sampler is `replace_sampler(sampler)`, or None if either type is unknown."""
    if type(batch_sampler) in INDEX_SEQUENCE_TYPES:
        return batch_sampler if all(type(batch) in INDEX_SEQUENCE_TYPES for batch in batch_sampler) else None
    if type(batch_sampler) is data.BatchSampler:
        name, inner = "sampler", replace_sampler(batch_sampler.sampler)
    elif is_accelerate_sampler(batch_sampler, "BatchSamplerShard", "SkipBatchSampler"):
        name, inner = "batch_sampler", clone_batch_sampler(batch_sampler.batch_sampler, replace_sampler)
    else:
        return None
    if inner is None:
        return None
    clone = copy.copy(batch_sampler)
    setattr(clone, name, inner)
    return clone
