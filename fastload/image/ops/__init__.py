"""The operations of an `ImagePlan`. Each class registers itself in `base.OPERATIONS_BY_NAME`."""

from fastload.image.ops import color, geometry, tensor

__all__ = ["color", "geometry", "tensor"]
