"""Decodes a client's image file, within a known amount of memory."""

import io
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, TypeAlias

if TYPE_CHECKING:
    import PIL.Image

Picture: TypeAlias = "PIL.Image.Image"

FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
# The plan reserves this for each of `--max-image-pixels`: a picture, an upright or opaque copy, and a resize.
BYTES_PER_PIXEL = 12
# WebP's decoder holds two more canvases, so it gets fewer pixels in the same memory.
WEBP_BYTES_PER_PIXEL = 20
# A JPEG can be decoded at a half, a quarter or an eighth of its size.
JPEG_REDUCTIONS = (1, 2, 4, 8)
_ONE_AT_A_TIME = threading.Lock()


class BadImage(Exception):
    """Its message goes on from "the image". It never repeats a decoder's, which can hold addresses."""


@contextmanager
def decoded(data: bytes, max_pixels: int) -> Iterator[Picture]:
    """Gives it upright and in RGB, with anything transparent on white.

    Of an animation it is the first frame.
    """
    with _ONE_AT_A_TIME:
        yield _decode(data, max_pixels)


def _decode(data: bytes, max_pixels: int) -> Picture:
    # Most servers never see an image, and are spared the import.
    from PIL import Image, ImageOps

    # Our own limit takes the place of Pillow's, which would only warn.
    Image.MAX_IMAGE_PIXELS = 2 * max_pixels * JPEG_REDUCTIONS[-1] ** 2
    warnings.filterwarnings("ignore", module="PIL")
    try:
        picture = Image.open(io.BytesIO(data), formats=FORMATS)
    except Image.DecompressionBombError as error:
        raise BadImage(f"has far more pixels than the {max_pixels} of `--max-image-pixels`") from error
    except Exception as error:
        raise BadImage("is not a PNG, JPEG, WebP or GIF file") from error
    _bound_size(picture, max_pixels)
    try:
        picture.load()
        ImageOps.exif_transpose(picture, in_place=True)
        return _in_rgb(picture)
    except Exception as error:
        raise BadImage(f"is a damaged or incomplete {picture.format} file") from error


def _bound_size(picture: Picture, max_pixels: int) -> None:
    width, height = picture.size
    allowed = max_pixels * BYTES_PER_PIXEL // WEBP_BYTES_PER_PIXEL if picture.format == "WEBP" else max_pixels
    # A progressive JPEG holds all its coefficients, at whatever size it is decoded.
    if picture.format in ("JPEG", "MPO") and not picture.info.get("progressive"):
        reduction = next((each for each in JPEG_REDUCTIONS if width * height <= allowed * each**2 * 0.99), 1)
        if width * height > allowed:
            picture.draft(None, (max(1, width // reduction), max(1, height // reduction)))
    if picture.width * picture.height > allowed:
        raise BadImage(
            f"has {width} by {height} pixels, and `--max-image-pixels` allows {allowed} in its format"
        )


def _in_rgb(picture: Picture) -> Picture:
    from PIL import Image

    if picture.mode.startswith("I"):
        # Converting would cut 16 bits off at 255.
        picture = picture.point(lambda value: value / 257).convert("L")
    if not picture.has_transparency_data:
        return picture if picture.mode == "RGB" else picture.convert("RGB")
    picture = picture if picture.mode == "RGBA" else picture.convert("RGBA")
    opaque = Image.new("RGB", picture.size, "white")
    opaque.paste(picture, mask=picture)
    return opaque
