"""All uses of private Pillow APIs. The self-tests of the tracing hooks verify that they still work."""

from typing import IO, Any

from PIL import Image

ImageInfo = dict[Any, Any]  # an image's `info`

CORE_IMAGE_ATTRIBUTE = "_im" if "_im" in vars(Image.Image()) else "im"  # the attribute that holds the pixels
CORE_IMAGE_TYPE = type(Image.new("L", (1, 1)).im)
_DEFAULT_IMAGE_ATTRIBUTES = {
    name: value for name, value in vars(Image.Image()).items() if name != CORE_IMAGE_ATTRIBUTE
}


def create_image_without_core(mode: str, size: tuple[int, int], info: ImageInfo) -> Image.Image:
    image = Image.Image.__new__(Image.Image)
    vars(image).update(_DEFAULT_IMAGE_ATTRIBUTES, _mode=mode, _size=size, info=info)
    return image


def copy_image_info(image: Image.Image) -> ImageInfo:
    """Returns the `info` that Pillow assigns to an image derived from `image`."""
    return image._copy_info() if hasattr(image, "_copy_info") else image.info.copy()


def get_parsed_exif(image: Image.Image) -> Image.Exif | None:
    """Returns the object that `image.getexif()` has cached, or None if it has not parsed one yet."""
    return vars(image).get("_exif")


def mark_as_loaded(image: Any, core_image: object = None) -> None:
    """Puts `image` in the state that `load()` would, with `core_image` as its pixels, or none if None.

    For a PNG, the file position must be at the end of the pixel data. Pillow then reads the remaining chunks.
    """
    if type(image).__name__ == "PngImageFile":
        image._PngImageFile__idat = 0
        image.load_end()
    if image._exclusive_fp and image._close_exclusive_fp_after_loading:
        image.fp.close()
    image.fp, image.map, image.tile, image.readonly = None, None, [], 0
    if core_image is None:
        del vars(image)[CORE_IMAGE_ATTRIBUTE]
    else:
        vars(image)[CORE_IMAGE_ATTRIBUTE] = core_image


def get_open_file(image: Image.Image) -> IO[bytes] | None:
    """Returns the open file of `image`, if any. After loading, only multi-frame images keep one."""
    for file in (vars(image).get("fp"), vars(image).get("_fp")):
        # A closed image holds a placeholder that raises on any attribute access.
        if hasattr(type(file), "seek") and not getattr(file, "closed", False):
            return file
    return None
