"""Observes the image files that a dataset opens, and substitutes their prefetched contents.

`Image.open`, torchvision's loader and timm's reader all call the builtin `open`, so that is patched. The hook
acts only on the fetching thread, and is not installed if other code has already patched `open`.
"""

import contextlib
import inspect
import io
import os
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from fastload.storage.datasets.image_folder import IMAGE_EXTENSIONS
from fastload.system import patch_registry
from fastload.system.monkeypatch import AttributePatch

OpenListener = Callable[[str], "PrefetchedFile | None"]  # called with an image's path


class _OpenListenerState(threading.local):
    listener: OpenListener | None = None


_thread_state = _OpenListenerState()


class PrefetchedFile(io.RawIOBase):
    """A raw file that reads prefetched `data`. It switches to the real file when `fileno` is called."""

    mode = "rb"

    def __init__(self, name: str, data: bytes, on_file_open: Callable[[], None]) -> None:
        self.name, self._on_file_open = name, on_file_open
        self._file: io.BytesIO | io.FileIO = io.BytesIO(data)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int | None:
        return self._file.readinto(buffer)

    def readall(self) -> bytes:
        return self._file.read()

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        return self._file.seek(offset, whence)

    def fileno(self) -> int:
        if isinstance(self._file, io.BytesIO):
            # Pillow 13.1 calls this on every load only to get the length, and seeks if it is unsupported.
            # Other callers read through the descriptor. There is no plain way to tell them apart: `fileno`
            # takes no arguments, always raising would break those callers, and always opening the file would
            # repeat the round trip that prefetching saved. So the caller's frame decides.
            if sys._getframe(1).f_code.co_name == "_get_fp_length":
                raise io.UnsupportedOperation("fileno")
            offset, self._file = self._file.tell(), io.FileIO(self.name)
            self._file.seek(offset)
            self._on_file_open()
        return self._file.fileno()

    def close(self) -> None:
        self._file.close()
        super().close()


class _OpenHook:
    """Replaces `open`. It is a callable object so that, like the builtin, it never binds as a method."""

    def __init__(self, original: Callable[..., Any]) -> None:
        self._original = original

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        listener = _thread_state.listener
        if listener and arguments and (*arguments[1:], *keywords.values()) == ("rb",):
            path = os.fspath(arguments[0]) if isinstance(arguments[0], os.PathLike) else arguments[0]
            # An image may have any extension, and then only the caller's frame shows that Pillow is opening
            # it. There is no plain way: the arguments are those of any binary open, and a patch of
            # `Image.open` would miss the references that were imported before it.
            is_image = isinstance(path, str) and (
                path.lower().endswith(IMAGE_EXTENSIONS)
                or sys._getframe(1).f_globals.get("__name__") == "PIL.Image"
            )
            if is_image and (prefetched := listener(path)) is not None:
                return io.BufferedReader(prefetched)
        return self._original(*arguments, **keywords)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)


patch_registry.OPEN_PATCHES.register_replacement(
    "builtins:open",
    AttributePatch,
    lambda original: _OpenHook(original) if inspect.isbuiltin(original) else None,
)


@contextlib.contextmanager
def intercept_open(listener: OpenListener) -> Iterator[None]:
    previous_listener, _thread_state.listener = _thread_state.listener, listener
    patch_registry.OPEN_PATCHES.acquire()
    try:
        yield
    finally:
        patch_registry.OPEN_PATCHES.release()
        _thread_state.listener = previous_listener
