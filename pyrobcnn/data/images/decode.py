"""Decoding an image file to grey or RGB pixels."""

from pathlib import Path
from typing import IO

import numpy as np
from PIL import Image, ImageOps

from pyrobcnn.data.limits import MAX_PIXELS

_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "PPM", "TIFF", "WEBP", "AVIF")


def decode(file: Path | IO[bytes], name: str, side: int) -> np.ndarray:
    """Upright pixels [H, W, 1 or 3], as uint8 or as floats with white at 1.

    A large JPEG is decoded at reduced size, which is much faster, but to well above `side` pixels a side.
    """
    try:
        with Image.open(file, formats=_FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            image.draft(None, (4 * side, 4 * side))
            ImageOps.exif_transpose(image, in_place=True)
            return np.atleast_3d(_pixels(image))
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise ValueError(f"{name} is above the limit of {MAX_PIXELS:,} pixels. Scale it down.") from None
    except Exception as error:  # Pillow's decoders raise many kinds on damaged files
        why = "unknown format" if isinstance(error, Image.UnidentifiedImageError) else error
        raise ValueError(f"{name} cannot be read as an image ({why}). Replace or remove it.") from None


def _pixels(image: Image.Image) -> np.ndarray:
    if image.mode == "F":
        return np.asarray(image)
    if image.mode.startswith("I"):  # convert() would clip 16 bits at 255
        return np.asarray(image).astype(np.float32) / 65_535
    mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return np.asarray(image.convert(mode))
