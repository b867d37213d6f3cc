"""libjpeg-turbo's TurboJPEG API, through simplejpeg or PyTurboJPEG."""

import functools
import os
from collections.abc import Callable

import numpy as np

from fastload.image.pixels import encode_jpeg, make_test_pixels, open_jpeg, to_image
from fastload.system import fallback
from fastload.verification.verifier import get_verifier

# Decodes into an (H, W, 1 or 3) array. Returns the library's first error or warning, or "" on success.
JpegDecodeFn = Callable[[bytes | bytearray, np.ndarray], str]


def _create_simplejpeg_decoder() -> JpegDecodeFn:
    import simplejpeg

    def decode(data: bytes | bytearray, out: np.ndarray) -> str:
        try:
            simplejpeg.decode_jpeg(data, "RGB" if out.shape[2] == 3 else "GRAY", buffer=out.reshape(-1))
        except ValueError as error:
            return str(error) or "failed"
        return ""

    return decode


def _create_pyturbojpeg_decoder() -> JpegDecodeFn:
    import turbojpeg

    class StrictTurboJpeg(turbojpeg.TurboJPEG):  # type: ignore[misc]
        def _TurboJPEG__report_error(self, handle: object) -> None:
            """Raises for warnings too. Catching a Python warning instead would serialize all threads."""
            raise OSError(self._TurboJPEG__get_error_string(handle))

    library = StrictTurboJpeg()

    def decode(data: bytes | bytearray, out: np.ndarray) -> str:
        pixel_format = turbojpeg.TJPF_RGB if out.shape[2] == 3 else turbojpeg.TJPF_GRAY
        try:
            return "" if library.decode(data, pixel_format, dst=out) is out else "unexpected size"
        except OSError as error:
            return str(error) or "failed"

    return decode


_DECODER_FACTORIES = {"simplejpeg": _create_simplejpeg_decoder, "pyturbojpeg": _create_pyturbojpeg_decoder}


def can_use_native_decoder() -> bool:
    """Returns whether FASTLOAD_JPEG is unset, in which case fastload's decoder is tried first."""
    return not os.environ.get("FASTLOAD_JPEG")


def get_decoder() -> JpegDecodeFn | None:
    """Returns the binding that FASTLOAD_JPEG selects, or else the first that loads. None means Pillow."""
    return _load_decoder(os.environ.get("FASTLOAD_JPEG", "").lower())


@functools.cache
def _load_decoder(requested_library: str) -> JpegDecodeFn | None:
    if requested_library == "pillow":
        return None
    if requested_library and requested_library not in _DECODER_FACTORIES:
        raise ValueError(
            f"FASTLOAD_JPEG must be simplejpeg, pyturbojpeg or pillow, but got {requested_library!r}"
        )
    for name in [requested_library] if requested_library else _DECODER_FACTORIES:
        try:
            decode = _DECODER_FACTORIES[name]()
        except (ImportError, OSError, RuntimeError) as error:
            if requested_library:
                message = (
                    f"FASTLOAD_JPEG={name} cannot be loaded: {error}. Install it, or unset the variable."
                )
                raise ImportError(message) from error
            fallback.logger.debug("%s cannot be loaded: %s", name, error)
        else:
            verifier = get_verifier(name, ("PIL", name.removeprefix("py")))
            if verifier.passes_self_test(functools.partial(_compare_with_pillow, decode)):
                return decode
    return None


def _compare_with_pillow(decode: JpegDecodeFn) -> bool:
    """Returns whether `decode` matches Pillow on a valid file, and reports an error on a corrupt one."""
    data = encode_jpeg(to_image(make_test_pixels(3, 24, 24)), subsampling=2)  # 4:2:0
    actual = np.empty((24, 24, 3), np.uint8)
    if not decode(data[:-99] + data[-2:], actual) or decode(data, actual):
        return False
    return np.array_equal(actual, np.asarray(open_jpeg(data)))
