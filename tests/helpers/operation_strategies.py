"""Hypothesis strategies for image operations."""

import PIL
from hypothesis import strategies as st

from fastload.image.ops import color, geometry, tensor

SIDE_LENGTHS, PIXEL_VALUES = st.integers(1, 150), st.integers(0, 255)
FILL_COLORS = st.tuples(PIXEL_VALUES, PIXEL_VALUES, PIXEL_VALUES)
FILTERS = st.sampled_from([geometry.NEAREST, geometry.BILINEAR, geometry.BICUBIC])
FACTORS = st.floats(-1, 3) | st.integers(-10, 30).map(lambda n: n / 10) | st.floats(-1e6, 1e6)
SIGMAS = st.floats(1e-3, 6) | st.floats(1e-3, color.MAX_BLUR_SIGMA)
SLOPES = st.floats(-2, 2) | st.integers(-20, 20).map(lambda n: n / 10) | st.floats(-90, 90)
SHIFTS = st.floats(-150, 150) | st.integers(-300, 300).map(lambda n: n / 2) | st.floats(-4000, 4000)
MATRICES = st.tuples(SLOPES, SLOPES, SHIFTS, SLOPES, SLOPES, SHIFTS) | st.tuples(
    SLOPES, st.just(0.0), SHIFTS, st.just(0.0), SLOPES, SHIFTS
)
MARGINS = [st.integers(0, 40)] * 4
OPERATION_STRATEGIES = {
    "resize": st.builds(
        geometry.ResizeOp, SIDE_LENGTHS, SIDE_LENGTHS, st.sampled_from(geometry.RESAMPLE_FILTERS)
    ),
    "tensor_resize": st.builds(
        tensor.TensorResizeOp,
        SIDE_LENGTHS,
        SIDE_LENGTHS,
        st.sampled_from([geometry.BILINEAR, geometry.BICUBIC]),
    ),
    "affine": st.builds(geometry.AffineOp, SIDE_LENGTHS, SIDE_LENGTHS, MATRICES, FILTERS, FILL_COLORS),
    "pad": st.builds(geometry.PadOp, *MARGINS, st.just("constant"), FILL_COLORS),
    "flip": st.builds(geometry.TransposeOp, st.integers(0, 6)),
    "brightness": st.builds(color.BrightnessOp, FACTORS),
    "contrast": st.builds(color.ContrastOp, FACTORS),
    "saturation": st.builds(color.SaturationOp, FACTORS),
    "sharpness": st.builds(color.SharpnessOp, FACTORS),
    "hue": st.builds(color.HueOp, PIXEL_VALUES),
    "gaussian_blur": st.builds(color.GaussianBlurOp, SIGMAS, SIGMAS),
    "autocontrast": st.just(color.AutocontrastOp()),
    "equalize": st.just(color.EqualizeOp()),
}
IS_PILLOW_SIMD = "post" in PIL.__version__
