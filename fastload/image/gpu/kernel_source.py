"""Provides the kernels' source as one string, and the opcodes that it shares with builder.py."""

import functools
import re
from pathlib import Path

from fastload.image.ops.base import OPERATIONS_BY_NAME

# The kernels name each opcode OP_<NAME>. `store` writes an image to its row through the lookup tables,
# `erase` overwrites a rectangle with given values, and `blend` is one resize pass with taps from the CPU.
OPCODES = {
    name: opcode
    for opcode, name in enumerate(["end", "store", "erase", "blend", *sorted(OPERATIONS_BY_NAME)])
}
_INCLUDE_PATTERN = re.compile(r'^#include "(.+)"$', re.MULTILINE)


def _expand_includes(path: Path) -> str:
    text = path.read_text(encoding="utf-8").replace("#pragma once", "")
    return _INCLUDE_PATTERN.sub(lambda match: _expand_includes(path.parent / match[1]), text)


@functools.cache
def get_kernel_source() -> str:
    """Returns the source with its includes expanded, so that its hash identifies a compiled binary."""
    opcodes = ", ".join(f"OP_{name.upper()}" for name in OPCODES)
    return f"enum {{ {opcodes} }};\n" + _expand_includes(Path(__file__).with_name("csrc") / "kernels.cu")
