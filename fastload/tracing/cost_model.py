"""Estimates the time that tracing saves. On small images its Python overhead can exceed the saving."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from fastload.image.plan import ImagePlan

# In microseconds, measured on one core. Only their ratios matter.
_SAVED_US_PER_BYTE, _SAVED_US_PER_FILE, _SAVED_US_PER_TRANSFORM = 1 / 300, 30, 25
_SAVED_US_PER_PNG_BYTE = 1 / 500  # for a uniform image; a photo saves several times as much
_SAVED_US_PER_CACHED_DECODE = 200
_TENSOR_CALL_COST_US, _MATERIALIZATION_COST_US = 20, 110
_COPY_OVERHEAD_FRACTION = 0.8  # of a plain decode's saving, if the result must be copied back to Pillow
_IMAGES_PER_EVALUATION = 64


@dataclass
class CostModel:
    """Sums the estimated saving from traced events. It reads no clock, so its decisions are deterministic."""

    saved_microseconds: float = 0.0
    image_count: int = 0
    has_reread_source: bool = False  # whether a materialization had to read a source again

    def record_source(self, plan: ImagePlan) -> None:
        self.image_count += 1
        self.saved_microseconds += _SAVED_US_PER_BYTE * math.prod(plan.shape) + (
            _SAVED_US_PER_FILE if plan.source.header else 0
        )

    def record_png_decode(self, decoded_bytes: int) -> None:
        self.saved_microseconds += _SAVED_US_PER_PNG_BYTE * decoded_bytes

    def record_cached_decode(self) -> None:
        self.saved_microseconds += _SAVED_US_PER_CACHED_DECODE

    def record_fast_decoder(self, plan: ImagePlan) -> None:
        """Records that the library's decoder is as fast as fastload's, so decoding `plan` saves nothing."""
        self.saved_microseconds -= (1 - _COPY_OVERHEAD_FRACTION) * _SAVED_US_PER_BYTE * math.prod(
            plan.shape
        ) + _SAVED_US_PER_FILE

    def record_bypassed_transforms(self, count: int) -> None:
        self.saved_microseconds += _SAVED_US_PER_TRANSFORM * count

    def record_tensor_call(self) -> None:
        self.saved_microseconds -= _TENSOR_CALL_COST_US

    def record_materialization(self, plans: Iterable[ImagePlan] = ()) -> None:
        """Records a call that needed pixels immediately, and the `plans` whose results it copied."""
        self.saved_microseconds -= _MATERIALIZATION_COST_US
        for plan in plans:
            if all(operation.is_copy_only for operation in plan.operations):
                self.saved_microseconds -= (
                    _COPY_OVERHEAD_FRACTION * _SAVED_US_PER_BYTE * math.prod(plan.shape)
                )

    def is_unprofitable(self) -> bool:
        """Returns whether tracing lost time, and resets the totals, once enough images are recorded."""
        if self.image_count < _IMAGES_PER_EVALUATION:
            return False
        has_net_loss, self.saved_microseconds, self.image_count = self.saved_microseconds < 0, 0.0, 0
        return has_net_loss
