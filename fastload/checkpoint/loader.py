"""ResumableDataLoader: selects a checkpointer, resumes epochs and synchronizes with Lightning."""

import dataclasses
import warnings
import weakref
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

from torch.utils import data

from fastload.checkpoint.base import BaseCheckpointer, get_inner_sampler
from fastload.checkpoint.custom_samplers import SamplerCheckpointer
from fastload.checkpoint.indexed import KNOWN_SAMPLER_TYPES, IndexedCheckpointer, count_remaining_batches
from fastload.checkpoint.iterable_datasets import IterableDatasetCheckpointer
from fastload.checkpoint.state import ResumePosition, migrate_state
from fastload.inspection.generators import find_dataset_generators
from fastload.inspection.object_graph import traverse_object_graph
from fastload.iterator.epoch_order import EpochOrder, ProgressListener
from fastload.loader import FastDataLoader
from fastload.options import LoaderOptions
from fastload.system import fallback
from fastload.system.compat import lightning
from fastload.workers.protocol import TaskResult

T_co = TypeVar("T_co", covariant=True)


class ResumableDataLoader(FastDataLoader[T_co]):
    """A FastDataLoader that can save its position and resume in mid-epoch.

    After `load_state_dict`, it yields the batches that the saved run would have yielded next:

        checkpoint["loader"] = loader.state_dict()
        ...
        loader.load_state_dict(checkpoint["loader"])

    It seeds each batch itself, so its random numbers differ from those of torch's DataLoader. With torch's
    own samplers, an epoch can resume with a different `num_workers`, world size or `batch_size`.

    Args:
        dataset: Any map-style or iterable dataset except a DataPipe. All other arguments are those of
            FastDataLoader, and any sampler is accepted.

    Raises:
        ValueError: `dataset` is a DataPipe, `in_order` is False, or `fetch_threads` is greater than 1.
    """

    _is_resumable = True
    # Set while Lightning holds a prefetched batch that it has not trained on.
    _position_before_prefetch: ResumePosition | None = None
    _state_from_lightning: object = None

    def _validate_options(self) -> None:
        super()._validate_options()
        if isinstance(self.dataset, data.IterDataPipe | data.MapDataPipe):
            raise ValueError(
                f"dataset is a {type(self.dataset).__name__}, but ResumableDataLoader does not support a "
                "DataPipe. Pass a Dataset or an IterableDataset."
            )
        if not self.in_order:
            raise ValueError(f"ResumableDataLoader requires in_order=True, but got {self.in_order!r}")
        if (fetch_threads := LoaderOptions.from_loader(self).fetch_threads or 1) > 1:
            raise ValueError(
                f"ResumableDataLoader requires fetch_threads to be None or 1, but got {fetch_threads}: "
                "threads consume random numbers in a nondeterministic order."
            )
        self._checkpointer: BaseCheckpointer
        if isinstance(self.dataset, data.IterableDataset):
            self._checkpointer = IterableDatasetCheckpointer()
        else:
            self._checkpointer = (
                IndexedCheckpointer()
                if type(get_inner_sampler(self)) in KNOWN_SAMPLER_TYPES
                else SamplerCheckpointer(self)
            )
            for path in find_dataset_generators(traverse_object_graph(self.dataset)):
                warnings.warn(f"The random number generator {path} will not be resumed.", stacklevel=3)
        self._position = ResumePosition(self._checkpointer.create_initial_seed(self))

    def state_dict(self) -> dict[str, Any]:
        """Saves the training loop's position. Batches that were only prefetched are not counted.

        Returns:
            A dict of integers and strings, to pass to `load_state_dict`.
        """
        return self._checkpointer.save_state(self, self._position_before_prefetch or self._position)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restores a saved position, from which the next `iter()` continues.

        Args:
            state: A dict returned by `state_dict`, in this or an earlier release.

        Raises:
            ValueError: `state` is invalid, or was saved in mid-epoch with a dataset, sampler or settings that
                this loader cannot resume from. A replay that yields different batches raises later, during
                iteration.
        """
        self._position = self._checkpointer.load_state(self, migrate_state(state), self._position)
        self._position_before_prefetch = None

    def _get_start_position(self, lightning_epoch: int | None) -> ResumePosition:
        """Returns the next iterator's start position, as a copy that older iterators cannot advance."""
        position = dataclasses.replace(self._position)
        # Lightning may treat the loaded epoch as finished, and start the next without requesting a batch.
        is_epoch_finished = not position.is_loaded or (lightning_epoch or 0) > position.epoch
        if position.is_mid_epoch and is_epoch_finished:
            if position.segments:
                warnings.warn(
                    "An epoch that was resumed with a different world size or batch size stopped with "
                    f"{count_remaining_batches(self, position)} batches remaining, whose samples were "
                    "skipped. Iterate such an epoch until StopIteration, regardless of len(loader).",
                    RuntimeWarning,
                    stacklevel=2,
                )
            position.end_epoch()
        return position

    def _create_epoch_order(self, options: LoaderOptions) -> EpochOrder:
        lightning_epoch = lightning.get_current_epoch()
        if lightning_epoch is not None:
            self._load_lightning_state()
        position = self._position = self._get_start_position(lightning_epoch)
        self._position_before_prefetch = None
        order = self._checkpointer.create_epoch_order(self, position)
        if lightning_epoch is None or order.listener is None:
            return order
        return order._replace(listener=_LightningListener(self, order.listener, position, lightning_epoch))

    def _load_lightning_state(self) -> bool:
        """Loads the loader state that Lightning's checkpoint has not restored. Returns whether it did."""
        state = lightning.get_unrestored_loader_state(self)
        if state is None or state is self._state_from_lightning:
            return False
        self._state_from_lightning = state
        try:
            self.load_state_dict(state)
        except ValueError as error:
            if not lightning.is_resuming_between_epochs():
                raise
            fallback.logger.warning("The loader starts the next epoch without its saved state: %s", error)
            return False
        return True

    def _sync_with_lightning(self, position: ResumePosition, lightning_epoch: int) -> Iterator[Any] | None:
        """Returns a new iterator if Lightning's epoch or state, known only after `iter()`, needs one."""
        if position is not self._position:
            return None
        if not self._load_lightning_state():
            if position.is_loaded and position.segments:
                lightning.set_remaining_batches(count_remaining_batches(self, position), len(self))
            if position.is_loaded and lightning.is_fetching_past_epoch_end():
                self._position = dataclasses.replace(position, is_loaded=False)
                return iter(())
            epoch = lightning.get_current_epoch() or 0
            if epoch == lightning_epoch or epoch <= position.epoch:
                return None
            self._position = ResumePosition(
                position.seed, epoch, replay_state=position.replay_state, is_loaded=position.is_loaded
            )
        self._iterator = None
        return data.DataLoader.__iter__(self)


class _LightningListener(ProgressListener):
    """Wraps `listener` to follow Lightning's epoch number and its prefetch of one batch."""

    def __init__(
        self,
        loader: ResumableDataLoader[Any],
        listener: ProgressListener,
        position: ResumePosition,
        lightning_epoch: int,
    ) -> None:
        self._loader = weakref.ref(loader)  # the iterator must not keep the loader alive
        self._listener, self._position, self._lightning_epoch = listener, position, lightning_epoch
        self._is_prefetching = False

    def find_successor(self) -> Iterator[Any] | None:
        self._is_prefetching = lightning.is_prefetching()
        loader = self._loader()
        return None if loader is None else loader._sync_with_lightning(self._position, self._lightning_epoch)

    def record_result(self, result: TaskResult) -> None:
        loader, position = self._loader(), self._position
        if (
            self._is_prefetching
            and result.outcome != "exhausted"
            and loader is not None
            and loader._position is position
        ):
            if position.batch == 1 and loader._load_lightning_state():
                raise RuntimeError(
                    "Lightning prefetched a batch before restoring its checkpoint, so the loader cannot "
                    "resume. Do not read trainer.estimated_stepping_batches, or define the dataset's __len__."
                )
            loader._position_before_prefetch = dataclasses.replace(position)
        self._listener.record_result(result)

    def record_end(self) -> None:
        if (loader := self._loader()) is not None and loader._position is self._position:
            loader._position_before_prefetch = None
        self._listener.record_end()
