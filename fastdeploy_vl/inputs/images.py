"""Any ordinary picture as upright, opaque, 8-bit RGB."""

import contextlib
import io
import os
from typing import Any, TypeAlias

import numpy as np
from PIL import ExifTags, Image, ImageCms, UnidentifiedImageError

from fastdeploy_vl.core.errors import InputError
from fastdeploy_vl.core.validation import brief
from fastdeploy_vl.inputs.access import ImageAccess
from fastdeploy_vl.inputs.fetch import check_size, fetch

ImageSource: TypeAlias = str | os.PathLike[str] | bytes | bytearray | memoryview | Image.Image

MAX_IMAGE_PIXELS = 128_000_000
MAX_IMAGE_SIDE = 1_000_000  # resizing takes tens of bytes per pixel of a side, however thin the image
# Not everything that Pillow knows: some formats start other programs, and ICO decodes while it opens.
FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "GIF", "BMP", "AVIF", "JPEG2000", "PPM")

_JPEG2000_END = b"\xff\xd9"
_WHITE_IS_ZERO = 0  # in a TIFF; Pillow inverts such greys only up to 8 bits
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def load_image(
    source: ImageSource, label: str = "the image", access: ImageAccess | None = None
) -> Image.Image:
    """A new image; of an animation or a multi-page file, the first frame. Errors begin with `label`."""
    if isinstance(source, str | os.PathLike) and str(source)[:5].lower() != "data:":
        label += f" ({brief(os.fspath(source))})"
    try:
        image = _open(source, access)
        _check_pixels(image)
        image.load()
        turn = _UPRIGHT.get(_orientation(image))
        rgb = _to_rgb(image)
    except InputError as error:
        raise InputError(f"{label}: {error}") from None
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise InputError(f"{label}: too large: the limit is {MAX_IMAGE_PIXELS:,} pixels") from None
    except Exception as error:  # decoders raise almost anything on damaged files
        raise InputError(f"{label}: the file is truncated or damaged ({error})") from error
    rgb.info = {}
    return rgb if turn is None else rgb.transpose(turn)


def _open(source: ImageSource, access: ImageAccess | None) -> Image.Image:
    if isinstance(source, Image.Image):
        return source
    if not isinstance(source, str | os.PathLike | bytes | bytearray | memoryview):
        raise InputError(f"must be a path, a URL, bytes or a PIL image, not {type(source).__name__}")
    read = access.fetch if access else fetch
    data = read(source) if isinstance(source, str | os.PathLike) else bytes(source)
    check_size(len(data))
    if not data:
        raise InputError("the file is empty")
    Image.init()
    try:
        image = Image.open(io.BytesIO(data), formats=[name for name in FORMATS if name in Image.OPEN])
    except UnidentifiedImageError:
        raise InputError(f"not an image, or a truncated one; the formats are {', '.join(FORMATS)}") from None
    if image.format == "JPEG2000" and _JPEG2000_END not in data:  # missing tiles would decode as black
        raise InputError("the file is truncated")
    if image.format == "PNG" and image.tile and "transparency" in image.info:
        image.info["transparency"] = _eight_bit_key(image.info["transparency"], str(image.tile[0][3]))
    return image


def _eight_bit_key(key: Any, raw_mode: str) -> Any:
    """Pillow scales a PNG's pixels to 8 bits, but not its transparent colour."""
    if raw_mode == "RGB;16B":
        return tuple(channel >> 8 for channel in key)
    white = {"L;2": 3, "L;4": 15}.get(raw_mode)
    return key * 255 // white if white and key <= white else key


def _check_pixels(image: Image.Image) -> None:
    width, height = image.size
    if width * height > MAX_IMAGE_PIXELS:
        raise InputError(f"too large: {width}x{height} is over the limit of {MAX_IMAGE_PIXELS:,} pixels")
    if max(width, height) > MAX_IMAGE_SIDE:
        raise InputError(f"too large: {width}x{height} is over the limit of {MAX_IMAGE_SIDE:,} pixels a side")
    if not width * height:
        raise InputError(f"empty: it has {width}x{height} pixels")


def _orientation(image: Image.Image) -> int:
    """Damaged EXIF data does not spoil the picture."""
    try:
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:
        return 1


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode[0] in "IF":
        image = _to_eight_bits(image)
    elif image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        # Ink amounts mean little without their profile. RGB profiles are ignored, as the makers do.
        with contextlib.suppress(ImageCms.PyCMSError):
            srgb = ImageCms.createProfile("sRGB")
            image = ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode="RGB") or image
    if not image.has_transparency_data:
        return image.convert("RGB")
    rgba = (image.convert("LA") if image.mode == "La" else image).convert("RGBA")
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), rgba).convert("RGB")


def _to_eight_bits(image: Image.Image) -> Image.Image:
    """Pillow would clip deep greys instead of scaling them."""
    values = np.asarray(image, dtype=np.float32)
    white = _white_level(image, float(values.max(initial=0, where=np.isfinite(values))))
    grey = np.rint(np.nan_to_num(values).clip(0, white) * (255 / white)).astype(np.uint8)
    if getattr(image, "tag_v2", {}).get(ExifTags.Base.PhotometricInterpretation) == _WHITE_IS_ZERO:
        grey = 255 - grey
    if isinstance(transparent := image.info.get("transparency"), int):
        grey[values == transparent] = 255
    return Image.fromarray(grey)


def _white_level(image: Image.Image, peak: float) -> float:
    """Where neither the mode nor the file states a range, the least of the usual ones that fits."""
    if image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM"):
        bits: int = getattr(image, "tag_v2", {}).get(ExifTags.Base.BitsPerSample, (16,))[0]
        return (1 << bits) - 1
    if image.mode == "F" and peak <= 1.5:  # filters overshoot a little
        return 1
    return 255 if peak <= 255 else max(peak, 65535)
