"""Decodes text strictly: an invalid byte is an error and is never replaced."""

import math

import charset_normalizer

ENCODING_ADVICE = "pass its encoding as --encoding (encoding=), such as cp1252, cp932 or utf-16-le."
# Code pages are excluded: a few labels are too little text to identify one, and a wrong one changes them.
_UNICODE_ENCODINGS = ["utf_8", "utf_16", "utf_32"]


def decode_text(
    data: bytes, source_name: object, encoding: str | None, *, advice: str = ENCODING_ADVICE
) -> str:
    """Decodes `data` as `encoding`, or detects a Unicode encoding if that is None.

    `source_name` and `advice` appear in the ValueError that is raised for undecodable data.
    """
    if encoding is None:
        # The threshold is disabled, since a list of file names scores as noise.
        match = charset_normalizer.from_bytes(
            data, cp_isolation=_UNICODE_ENCODINGS, threshold=math.inf
        ).best()
        if match is None:
            raise ValueError(
                f"{source_name} is not UTF-8, or UTF-16 with a byte-order mark. If it is text, {advice}"
            )
        encoding = match.encoding
    try:
        return data.decode(encoding).removeprefix("\ufeff")
    except UnicodeError as error:
        raise ValueError(
            f"{source_name} is not valid {encoding} ({error}). If it is text, {advice}"
        ) from None
