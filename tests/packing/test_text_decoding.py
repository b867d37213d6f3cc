import random
import warnings

import pytest

from fastload.packing.text_decoding import decode_text


def generate_random_strings(alphabet):
    rng = random.Random(0)
    return ["".join(rng.choices(alphabet, k=length)) for length in [*range(40), 5000]]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_arbitrary_unicode_text_is_decoded(encoding):
    for text in ["# coding: cp1252\né", *generate_random_strings("Ã©,\n\x01§¶a猫жλ😀")]:
        with warnings.catch_warnings(action="error"):
            assert decode_text(text.encode(encoding), "rows.csv", None) == text


def test_windows_1252_requires_the_encoding_option():
    for text in generate_random_strings(bytes(range(256)).decode("cp1252", "ignore")):
        data = f"é,{text}".encode("cp1252")
        with pytest.raises(ValueError, match=r"rows\.csv is not UTF-8.*--encoding.*cp1252"):
            decode_text(data, "rows.csv", None)
        assert decode_text(data, "rows.csv", "cp1252") == f"é,{text}"


@pytest.mark.parametrize(
    ("encoding", "message"),
    [(None, "not UTF-8, or UTF-16"), ("utf-8", "not valid utf-8")],
)
def test_invalid_bytes_raise_instead_of_being_replaced(encoding, message):
    with pytest.raises(ValueError, match=message) as caught:
        decode_text("黒,助".encode("cp932"), "rows.csv", encoding)
    assert "--encoding" in str(caught.value)
