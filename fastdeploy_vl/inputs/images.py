"""Any ordinary picture as upright, opaque, 8-bit RGB."""

import contextlib
import io
import os
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO, TypeAlias

import numpy as np
from PIL import ExifTags, Image, ImageCms, UnidentifiedImageError
from PIL.ImageFile import ImageFile as DecodableImage

from fastdeploy_vl.core.errors import InputError
from fastdeploy_vl.core.validation import brief
from fastdeploy_vl.inputs.access import ImageAccess
from fastdeploy_vl.inputs.fetch import check_size, fetch

ImageSource: TypeAlias = str | os.PathLike[str] | bytes | bytearray | memoryview | Image.Image
Size: TypeAlias = tuple[int, int]  # width, height

MAX_IMAGE_PIXELS = 128_000_000
MAX_IMAGE_SIDE = 1_000_000  # resizing takes tens of bytes per pixel of a side, however thin the image
# Not everything that Pillow knows: some formats start other programs, and ICO decodes while it opens.
FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "GIF", "BMP", "AVIF", "JPEG2000", "PPM", "HEIF")

_JPEG_END = b"\xff\xd9"  # of JPEG 2000 too
_PNG_HEADER_BYTES, _PNG_METADATA = 33, (b"eXIf", b"tEXt", b"zTXt", b"iTXt")
_SIDEWAYS = (5, 6, 7, 8)  # EXIF orientations
_STRIP_PIXELS = 1 << 20  # Conversions take so many pixels at a time, so their copies are a few MB each.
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


def load_image(source: ImageSource, label: str = "the image") -> Image.Image:
    """A new image; of an animation or a multi-page file, the first frame. Errors begin with `label`."""
    return ImageFile(source, label).decode()


def open_header(file: BinaryIO) -> DecodableImage:
    """Raises UnidentifiedImageError for any other format than ours."""
    Image.init()
    if file.read(8)[4:] == b"ftyp" and "HEIF" not in Image.OPEN:
        import pi_heif  # type: ignore[import-untyped]

        pi_heif.register_heif_opener()
    return Image.open(file, formats=[name for name in FORMATS if name in Image.OPEN])


class ImageFile:
    """An image whose bytes and header have been read, and no pixel. `size` is the upright one."""

    def __init__(self, source: ImageSource, label: str | None, access: ImageAccess | None = None) -> None:
        """Errors begin with `label`. A caller that names the file itself gives none."""
        if label and isinstance(source, str | os.PathLike) and str(source)[:5].lower() != "data:":
            label = f"{label} ({brief(os.fspath(source))})"
        self._error_start = f"{label}: " if label else ""
        with self._explained():
            self.content = source if isinstance(source, Image.Image) else _read(source, access)
            image = _open(self.content)
            _check_pixels(image)
            if image is source:
                image.load()
            self._orientation = _orientation(image, self.content)
        dots = image.info.get("dpi")  # per inch, across and down
        self.density = dots[::-1] if dots and self._orientation in _SIDEWAYS else dots
        self.size: Size = (image.height, image.width) if self._orientation in _SIDEWAYS else image.size

    def decode(self, backdrop: Callable[[Image.Image], str] = lambda _image: "white") -> Image.Image:
        """`backdrop` chooses the colour behind an image that has transparency."""
        with self._explained():
            image = _to_rgb(_loaded(self.content), backdrop)
        image.info = {}
        return image.transpose(_UPRIGHT[self._orientation]) if self._orientation in _UPRIGHT else image

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            raise InputError(f"{self._error_start}{error}") from None
        except (Image.DecompressionBombError, Image.DecompressionBombWarning):
            raise InputError(
                f"{self._error_start}too large: the limit is {MAX_IMAGE_PIXELS:,} pixels"
            ) from None
        except Exception as error:  # Decoders raise almost anything, in words that help no user.
            message = f"{self._error_start}the file is truncated or damaged: get a whole copy of it"
            raise InputError(message) from error


def _read(source: object, access: ImageAccess | None) -> bytes:
    if not isinstance(source, str | os.PathLike | bytes | bytearray | memoryview):
        raise InputError(f"must be a path, a URL, bytes or a PIL image, not {type(source).__name__}")
    read = access.fetch if access else fetch
    data = read(source) if isinstance(source, str | os.PathLike) else bytes(source)
    check_size(len(data))
    if not data:
        raise InputError("the file is empty")
    return data


def _open(data: bytes | Image.Image) -> Image.Image:
    if isinstance(data, Image.Image):
        return data
    try:
        image = open_header(io.BytesIO(data))
    except UnidentifiedImageError:
        raise InputError(f"not an image, or a truncated one; the formats are {', '.join(FORMATS)}") from None
    if image.format == "JPEG2000" and _JPEG_END not in data:  # missing tiles would decode as black
        raise InputError("the file is truncated: get a whole copy of it")
    if image.format == "PNG" and image.tile and "transparency" in image.info:
        image.info["transparency"] = _eight_bit_key(image.info["transparency"], str(image.tile[0][3]))
    return image


def _loaded(content: bytes | Image.Image) -> Image.Image:
    image = _open(content)
    if (
        image.format != "JPEG"
        or not isinstance(content, bytes)
        or _JPEG_END in content[content.rfind(b"\xff\xda") :]
    ):
        image.load()
        return image
    # It lacks its last marker. If no pixel is missing too, what is put before that marker changes nothing.
    first, second = (
        _open(content.removesuffix(b"\xff") + filler * 64 + _JPEG_END) for filler in (b"\x55", b"\xaa")
    )
    if not _has_every_scan(content, len(image.getbands())) or not _have_same_pixels(first, second):
        raise InputError("the file is truncated: get a whole copy of it")
    return first


def _strips(image: Image.Image) -> Iterator[tuple[int, Image.Image]]:
    """Yields the image in strips, each with its top row, so that a conversion never copies all of it."""
    rows = max(_STRIP_PIXELS // image.width, 1)
    for top in range(0, image.height, rows):
        bottom = min(top + rows, image.height)
        yield top, image.crop((0, top, image.width, bottom))


def _have_same_pixels(first: Image.Image, second: Image.Image) -> bool:
    pairs = zip(_strips(first), _strips(second), strict=True)
    return all(one.tobytes() == other.tobytes() for (_, one), (_, other) in pairs)


def _has_every_scan(jpeg: bytes, components: int) -> bool:
    """A progressive file that is cut between two scans would decode, but blurred."""
    finished = set[tuple[int, int]]()
    for scan in jpeg.rpartition(_JPEG_END)[2].split(b"\xff\xda")[1:]:  # after any thumbnail
        header = scan[3 : int.from_bytes(scan[:2], "big")]  # two bytes a component, a band, and its bits
        if len(header) >= 5 and header[-1] % 16 == 0:
            finished |= {(part, k) for part in header[:-3:2] for k in range(header[-3], header[-2] + 1)}
    return len(finished) >= 64 * components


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


def _orientation(image: Image.Image, content: bytes | Image.Image) -> int:
    """What remains to be turned: Pillow turns a TIFF itself. Damaged EXIF data does not spoil the picture."""
    try:
        if image.format == "PNG" and isinstance(content, bytes):
            image = Image.open(io.BytesIO(_png_metadata(content)))
            return int(Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1))
        return 1 if image.format == "TIFF" else int(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:
        return 1


def _png_metadata(data: bytes) -> bytes:
    """The file without its pixels, which Pillow would decode to reach the metadata behind them."""
    kept, start = [data[:_PNG_HEADER_BYTES]], _PNG_HEADER_BYTES
    while start < len(data) and (kind := data[start + 4 : start + 8]) != b"IEND":
        end = start + 12 + int.from_bytes(data[start : start + 4], "big")
        kept += [data[start:end]] if kind in _PNG_METADATA else []
        start = end
    return b"".join([*kept, bytes(4), b"IDAT"])


def _to_rgb(image: Image.Image, backdrop: Callable[[Image.Image], str]) -> Image.Image:
    """Returns a new RGB image. At most two whole copies of the pixels exist at any time."""
    if image.mode[0] in "IF":
        return _to_eight_bits(image).convert("RGB")
    if image.mode == "CMYK":
        # Ink amounts mean little without their profile. RGB profiles are ignored, as the authors do.
        converted = _to_srgb_by_profile(image)
        if converted is not None:
            return converted
    if image.has_transparency_data:
        return _flattened(image, backdrop(image))
    return image.convert("RGB")


def _to_srgb_by_profile(image: Image.Image) -> Image.Image | None:
    """Converts the image through its ICC profile. Returns None if it has no usable one."""
    profile = image.info.get("icc_profile")
    if not profile:
        return None
    try:
        srgb = ImageCms.createProfile("sRGB")
        return ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode="RGB")
    except ImageCms.PyCMSError:
        return None


def _flattened(image: Image.Image, colour: str) -> Image.Image:
    """Composites an image that has transparency over a plain colour."""
    rgb = Image.new("RGB", image.size)
    for top, strip in _strips(image):
        if strip.mode == "La":  # Pillow converts premultiplied grey only to LA.
            strip = strip.convert("LA")
        background = Image.new("RGBA", strip.size, colour)
        opaque = Image.alpha_composite(background, strip.convert("RGBA"))
        rgb.paste(opaque.convert("RGB"), (0, top))
    return rgb


def _to_eight_bits(image: Image.Image) -> Image.Image:
    """Scales deep greys to 8 bits, where Pillow would clip them."""
    peak = max(_finite_peak(strip) for _, strip in _strips(image))
    white = _white_level(image, peak)
    tiff_tags = getattr(image, "tag_v2", {})
    inverted = tiff_tags.get(ExifTags.Base.PhotometricInterpretation) == _WHITE_IS_ZERO
    transparent_value = image.info.get("transparency")

    result = Image.new("L", image.size)
    for top, strip in _strips(image):
        values = np.asarray(strip, dtype=np.float32)
        clipped = np.fmin(np.fmax(values, 0), white)  # NaN becomes 0.
        grey = np.rint(clipped * (255 / white)).astype(np.uint8)
        if inverted:
            grey = 255 - grey
        if isinstance(transparent_value, int):
            grey[values == transparent_value] = 255
        result.paste(Image.fromarray(grey), (0, top))
    return result


def _finite_peak(image: Image.Image) -> float:
    values = np.asarray(image, dtype=np.float32)
    return float(values.max(initial=0, where=np.isfinite(values)))


def _white_level(image: Image.Image, peak: float) -> float:
    """Where neither the mode nor the file states a range, the least of the usual ones that fits."""
    if image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM"):
        bits: int = getattr(image, "tag_v2", {}).get(ExifTags.Base.BitsPerSample, (16,))[0]
        return (1 << bits) - 1
    if image.mode == "F" and peak <= 1.5:  # filters overshoot a little
        return 1
    return 255 if peak <= 255 else max(peak, 65535)
