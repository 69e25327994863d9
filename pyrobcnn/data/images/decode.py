"""One image, in any form, as grey or RGB pixels."""

import io
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from pyrobcnn.data.kinds import IMAGE_FORMATS
from pyrobcnn.data.limits import MAX_PIXELS
from pyrobcnn.messages import warn

Picture = Path | Image.Image | np.ndarray  # an array is pixels or, with one axis, the bytes of a file


def decode(picture: Picture, name: str, side: int) -> np.ndarray:
    """Upright pixels [H, W, C]. Those of a file or a PIL image are uint8, or floats with white at 1.

    A large JPEG is decoded at reduced size, which is much faster, but to well above `side` pixels a side.
    """
    if isinstance(picture, np.ndarray) and picture.ndim > 1:
        return channels_last(picture)
    try:
        if isinstance(picture, Image.Image):
            return _pixels(_upright(picture.copy(), name))
        # Given a path, Pillow maps a TIFF into memory, and scrambles one that is stored on its side.
        file = picture.open("rb") if isinstance(picture, Path) else io.BytesIO(picture.tobytes())
        with file, Image.open(file, formats=IMAGE_FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            image.draft(None, (4 * side, 4 * side))
            image.load()
            return _pixels(_upright(image, name))
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise ValueError(f"{name} is above the limit of {MAX_PIXELS:,} pixels. Scale it down.") from None
    except Exception as error:  # Pillow's decoders raise many kinds on damaged files
        why = "unknown format" if isinstance(error, Image.UnidentifiedImageError) else error
        raise ValueError(f"{name} cannot be read as an image ({why}). Replace or remove it.") from None


def channels_last(pixels: np.ndarray) -> np.ndarray:
    """One image as [H, W, C], from that, [H, W] or [C, H, W]."""
    first = pixels.ndim == 3 and pixels.shape[2] not in (1, 3) and pixels.shape[0] < pixels.shape[2]
    return pixels.transpose(1, 2, 0) if first else np.atleast_3d(pixels)


def _upright(image: Image.Image, name: str) -> Image.Image:
    try:
        ImageOps.exif_transpose(image, in_place=True)
    except Exception:  # the pixels are sound, whatever is wrong with the tags
        warn(f"{name} has a damaged EXIF block, so it may not be upright.")
    return image


def _pixels(image: Image.Image) -> np.ndarray:
    if image.mode != "F" and not image.mode.startswith("I"):  # convert() would clip those at 255
        mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        image = image.convert(mode)
    pixels = np.atleast_3d(np.asarray(image))
    return pixels.astype(np.float32) / 65_535 if image.mode.startswith("I") else pixels
