"""Image files to upright 8-bit images, whatever their colour mode."""

import numpy as np
from PIL import ExifTags, Image, ImageOps

from edgeprune.data.preprocess import Pixels
from edgeprune.errors import InputError

SUFFIXES = (
    ".jpg",
    ".jpeg",
    ".jfif",
    ".png",
    ".bmp",
    ".webp",
    ".avif",
    ".tif",
    ".tiff",
    ".ppm",
    ".pgm",
    ".gif",
)
# Pillow goes by content, and hands some other formats to outside programs.
FORMATS = ("JPEG", "PNG", "BMP", "WEBP", "AVIF", "TIFF", "PPM", "GIF")
MAX_PIXELS = 128_000_000
BROKEN = (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError)


def read_image(path: str, pixels: Pixels) -> tuple[Image.Image, bool]:
    """The image, and whether its EXIF orientation turned it."""
    with _opened(path) as image:
        # A JPEG can be decoded at a fraction of its size; at twice what is needed the resize hides that.
        side = int(2 * max(pixels.size) / pixels.crop_fraction)
        image.draft(None, (side, side))
        turned = _orientation(image) in range(2, 9)
        ImageOps.exif_transpose(image, in_place=True)
        return _eight_bit(image).convert("RGB" if pixels.colour == "RGB" else "L"), turned


def read_mask(path: str) -> Image.Image:
    """The class numbers of a grey, palette or one-bit mask."""
    with _opened(path) as image:
        if image.format == "JPEG":
            raise InputError(f"{path} is a JPEG, which blurs class numbers. Save the masks as PNG.")
        values = np.asarray(ImageOps.exif_transpose(image))
    if values.ndim == 3:
        if values.shape[2] > 2 and (values[..., 1:3] != values[..., :1]).any():
            raise InputError(f"{path} holds colours. Save masks as grey or palette PNGs of class numbers.")
        values = values[..., 0]
    if values.max() > 255:
        raise InputError(f"{path} holds class {values.max()}. Number the classes from 0 to 254.")
    return Image.fromarray(values.astype(np.uint8))


def upright_size(path: str) -> tuple[int, int] | None:
    """Height and width, from the header; None for a broken file."""
    try:
        with _opened(path) as image:
            return image.size if _orientation(image) in range(5, 9) else image.size[::-1]
    except BROKEN:
        return None


def _opened(path: str) -> Image.Image:
    """Only the header has been read."""
    image = Image.open(path, formats=FORMATS)
    if image.width * image.height > MAX_PIXELS:
        image.close()
        raise ValueError(
            f"{image.height}x{image.width} is over the limit of {MAX_PIXELS // 10**6} megapixels"
        )
    return image


def _orientation(image: Image.Image) -> int | None:
    return image.getexif().get(ExifTags.Base.Orientation)


def _eight_bit(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clamps deep images at 255, which turns them white."""
    if image.mode == "P":
        return image.convert("RGBA")  # Pillow warns when palette transparency goes straight to RGB
    if not image.mode.startswith(("I", "F")):
        return image
    values = np.asarray(image) / (1 if image.mode == "F" else 65535)
    if not 0 <= values.min() <= values.max() <= 1:
        raise ValueError("its values fit neither 16 bits nor 0 to 1; pass such data as an .npz")
    return Image.fromarray(np.rint(values * 255).astype(np.uint8))
