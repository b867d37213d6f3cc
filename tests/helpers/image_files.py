"""PNG and JPEG edge cases, and a comparison of traced and eager decoding."""

import functools
import struct
import warnings
import zlib

import numpy as np
from PIL import Image

from fastload.image.cpu_backend import CpuBackend
from fastload.metrics.counters import FetchCounters
from fastload.tracing.trace import BatchTrace
from tests.helpers.oracle import assert_same
from tests.helpers.sample_data import create_image, encode_image

HEIGHT, WIDTH = 66, 71


def encode_png_chunk(chunk_type, body=b""):
    return (
        struct.pack(">I4s", len(body), chunk_type) + body + struct.pack(">I", zlib.crc32(chunk_type + body))
    )


def create_filtered_rows(channels=3, height=HEIGHT, width=WIDTH):
    rows = np.random.default_rng(0).integers(0, 9, (height, 1 + width * channels), np.uint8)
    rows[:, 0] = np.arange(height) % 5
    return rows.tobytes()


def create_png(stream=None, before=b"", after=b"", between=b"", color_type=2, bit_depth=8, interlace=0):
    """Returns a PNG that uses every filter type and has two IDAT chunks."""
    channels = {0: 1, 2: 3, 3: 1, 4: 2, 6: 4}[color_type] * bit_depth // 8
    stream = zlib.compress(create_filtered_rows(channels)) if stream is None else stream
    header = encode_png_chunk(
        b"IHDR", struct.pack(">IIBBBBB", WIDTH, HEIGHT, bit_depth, color_type, 0, 0, interlace)
    )
    rows = encode_png_chunk(b"IDAT", stream[:99]) + between + encode_png_chunk(b"IDAT", stream[99:])
    return b"\x89PNG\r\n\x1a\n" + header + before + rows + after + encode_png_chunk(b"IEND")


def create_exif(orientation):
    tags = Image.Exif()
    tags[0x010F], tags[0x0112] = "maker", orientation
    return tags.tobytes()


def flip_bit(data, offset):
    return data[:offset] + bytes([data[offset] ^ 1]) + data[offset + 1 :]


@functools.cache
def create_png_cases():
    rows, image = create_filtered_rows(), create_image(HEIGHT, WIDTH)
    stream, palette = zlib.compress(rows), encode_png_chunk(b"PLTE", bytes(range(256)) * 3)
    passes = [(9, 9), (9, 9), (8, 18), (17, 18), (16, 36), (33, 35), (33, 71)]
    interlaced = b"".join(create_filtered_rows(3, *size) for size in passes)
    return {
        "rgb": create_png(),
        "grey": create_png(color_type=0),
        "alpha": create_png(color_type=6),
        "palette": create_png(color_type=3, before=palette),
        "short palette": create_png(color_type=3, before=encode_png_chunk(b"PLTE", bytes(range(30)))),
        "long palette": create_png(color_type=3, before=encode_png_chunk(b"PLTE", bytes(900))),
        "palette with tRNS": create_png(
            color_type=3, before=palette + encode_png_chunk(b"tRNS", bytes(range(99)))
        ),
        "tRNS": create_png(before=encode_png_chunk(b"tRNS", bytes(6))),
        "gamma": create_png(
            before=encode_png_chunk(b"gAMA", struct.pack(">I", 20_000)) + encode_png_chunk(b"sBIT", b"\5\5\5")
        ),
        "late text": create_png(after=encode_png_chunk(b"tEXt", b"date\0today")),
        "late private chunk": create_png(after=encode_png_chunk(b"teST", b"x")),
        "eXIf": create_png(before=encode_png_chunk(b"eXIf", create_exif(6)[6:])),
        "late eXIf": create_png(after=encode_png_chunk(b"eXIf", create_exif(6)[6:])),
        "unknown critical chunk": create_png(before=encode_png_chunk(b"ABCD")),
        "late tRNS": create_png(after=encode_png_chunk(b"tRNS", bytes(6))),
        "bad late text": create_png(after=encode_png_chunk(b"zTXt", b"key\0\7x")),
        "grey with alpha": create_png(color_type=4),
        "16 bits": create_png(bit_depth=16),
        "16 bits of grey": create_png(color_type=0, bit_depth=16),
        "one bit": encode_image(image.convert("1"), "PNG"),
        "interlaced": create_png(zlib.compress(interlaced), interlace=1),
        "animated": encode_image(image, "PNG", save_all=True, append_images=[image.rotate(90)]),
        "tiny": encode_image(create_image(5, 5), "PNG"),
        "bad checksum": flip_bit(create_png(), -14),
        "bad checksum of the rows": create_png(flip_bit(stream, -2)),
        "bad filter": create_png(zlib.compress(b"\7" + rows[1:])),
        "bad last filter": create_png(zlib.compress(rows[: -1 - 3 * WIDTH] + b"\7" + rows[-3 * WIDTH :])),
        "too few rows": create_png(zlib.compress(rows[: -1 - 3 * WIDTH])),
        "too many rows": create_png(zlib.compress(rows * 2)),
        "bytes after the rows": create_png(stream + b"extra"),
        "short window": create_png(b"\x08\x1d" + stream[2:]),
        "a chunk among the rows": create_png(between=encode_png_chunk(b"tEXt", b"a\0b")),
        "truncated": create_png()[:999],
        "no end": create_png()[:-12],
        "bytes after the end": create_png() + b"extra",
    }


@functools.cache
def create_jpeg_cases():
    image = create_image(133, 150)
    # At a lower quality, fastload leaves the decoding to OpenCV.
    encode_high_quality = functools.partial(encode_image, quality=98)
    baseline = encode_high_quality(image)
    return {
        "420": baseline,
        "422": encode_high_quality(image, subsampling=1),
        "444": encode_high_quality(image, subsampling=0, restart_marker_blocks=3),
        "grey": encode_high_quality(image.convert("L")),
        "upright": encode_high_quality(image, exif=create_exif(1)),
        "second picture": encode_high_quality(image, "MPO", save_all=True, append_images=[image.rotate(90)]),
        "a segment that Pillow refuses": baseline[:2] + b"\xff\xe0\0\7JFIF\0" + baseline[2:],
        "turned": encode_high_quality(image, exif=create_exif(6)),
        "cut EXIF": encode_high_quality(image, exif=create_exif(6)[:38]),
        "scan stops early": baseline[: len(baseline) // 2].rstrip(b"\xff") + b"\xff\xd9",
        "truncated": baseline[: len(baseline) // 2],
        "cmyk": encode_high_quality(image.convert("CMYK")),
        "rgb coded": encode_high_quality(image, keep_rgb=True),
        "progressive": encode_high_quality(image, progressive=True),
        "tiny": encode_image(create_image(9, 9)),
        "empty": b"",
    }


def _capture_outcome(call):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            result = call()
        except Exception as error:
            result = type(error), str(error).partition("\n")[0]
    return result, [str(warning.message) for warning in caught if warning.category is not ResourceWarning]


def count_traced_decodes(call):
    """Checks that tracing changes no result, error or warning. Returns how many files fastload decoded."""
    with BatchTrace(counters := FetchCounters(), CpuBackend()):
        actual = _capture_outcome(call)
    assert_same(actual[0], (expected := _capture_outcome(call))[0])
    assert set(actual[1]) == set(expected[1])  # a self-test may repeat a warning
    return counters.native["decode"] + counters.native["decode_png"] + counters.pillow["decode"]
