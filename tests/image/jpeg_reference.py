"""Pillow's decoding of a JPEG, as the reference for the native decoder."""

import io

import numpy as np
import pytest
from PIL import JpegImagePlugin

from fastload.image import native

needs_extension = pytest.mark.skipif(not native.IS_COMPILED, reason="needs the C extension")


def decode_with_pillow(data):
    return np.atleast_3d(np.asarray(JpegImagePlugin.JpegImageFile(io.BytesIO(data))))
