"""Opens any ordinary picture as upright, opaque, 8-bit RGB."""

import contextlib
import io
import itertools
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
MAX_IMAGE_SIDE = 1_000_000  # Resizing takes tens of bytes per pixel of a side, however thin the image.
# Pillow knows more formats, but some start other programs, and ICO decodes while it opens.
FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "GIF", "BMP", "AVIF", "JPEG2000", "PPM", "HEIF")

_STRIP_PIXELS = 1 << 20  # Conversions take this many pixels at a time, so their copies are a few MB each.

_JPEG_END = b"\xff\xd9"  # JPEG 2000 ends with this marker too.
_JPEG_START_OF_SCAN = b"\xff\xda"
_JPEG_COEFFICIENTS = 64  # Each component has this many in a block of 8 x 8 pixels.
_JPEG_FILLER_BYTES = 64  # This many bytes are put in front of a missing end marker.

_PNG_HEADER_BYTES = 33  # These are the signature and the IHDR chunk.
_PNG_CHUNK_OVERHEAD = 12  # A chunk's length, type and checksum take 4 bytes each.
_PNG_METADATA_CHUNKS = (b"eXIf", b"tEXt", b"zTXt", b"iTXt")
_PNG_WHITE_BY_RAW_MODE = {"L;2": 3, "L;4": 15}

_TIFF_WHITE_IS_ZERO = 0  # Pillow inverts such greys only up to 8 bits.
_MAX_UNIT_RANGE_PEAK = 1.5  # Floats up to this count as a range of 0 to 1, since filters overshoot a little.

# These are EXIF orientations.
_UPRIGHT = 1
_SIDEWAYS = (5, 6, 7, 8)
_TRANSPOSE_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def load_image(source: ImageSource, label: str = "the image") -> Image.Image:
    """Returns a new image. An animation or a multi-page file gives its first frame.

    Error messages begin with `label`.
    """
    return ImageFile(source, label).decode()


def open_header(file: BinaryIO) -> DecodableImage:
    """Opens an image and decodes no pixel. Raises UnidentifiedImageError for a format not in `FORMATS`."""
    Image.init()
    may_be_heif = file.read(8)[4:] == b"ftyp"
    if may_be_heif and "HEIF" not in Image.OPEN:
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
        self.size: Size = image.size
        self.density = image.info.get("dpi")  # This has the dots per inch, across and down.
        if self._orientation in _SIDEWAYS:
            self.size = (image.height, image.width)
            if self.density:
                self.density = self.density[::-1]

    def decode(self, backdrop: Callable[[Image.Image], str] = lambda _image: "white") -> Image.Image:
        """Returns a new, upright RGB image. `backdrop` chooses the colour behind any transparency."""
        with self._explained():
            image = _to_rgb(_loaded(self.content), backdrop)
        image.info = {}
        if self._orientation in _TRANSPOSE_BY_ORIENTATION:
            return image.transpose(_TRANSPOSE_BY_ORIENTATION[self._orientation])
        return image

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        """Turns any error in the block into an `InputError` that begins with the image's label."""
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
    if not isinstance(source, str | os.PathLike):
        data = bytes(source)
    elif access is not None:
        data = access.fetch(source)
    else:
        data = fetch(source)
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
    if image.format == "JPEG2000" and _JPEG_END not in data:  # Missing tiles would decode as black.
        raise InputError("the file is truncated: get a whole copy of it")
    if image.format == "PNG" and image.tile and "transparency" in image.info:
        raw_mode = str(image.tile[0][3])
        image.info["transparency"] = _eight_bit_key(image.info["transparency"], raw_mode)
    return image


def _loaded(content: bytes | Image.Image) -> Image.Image:
    """Returns the image with its pixels decoded."""
    image = _open(content)
    if image.format == "JPEG" and isinstance(content, bytes) and not _has_end_marker(content):
        return _load_unfinished_jpeg(content, components=len(image.getbands()))
    image.load()
    return image


def _has_end_marker(jpeg: bytes) -> bool:
    last_scan = jpeg.rfind(_JPEG_START_OF_SCAN)
    return _JPEG_END in jpeg[last_scan:]


def _load_unfinished_jpeg(jpeg: bytes, components: int) -> Image.Image:
    """Decodes a JPEG that lacks its end marker, and rejects one that lacks pixels too.

    If no pixel is missing, what is put before that marker changes nothing. So two fillers are compared.
    """
    first = _open(_with_end_marker(jpeg, filler=b"\x55"))
    second = _open(_with_end_marker(jpeg, filler=b"\xaa"))
    if not _has_every_scan(jpeg, components) or not _have_same_pixels(first, second):
        raise InputError("the file is truncated: get a whole copy of it")
    return first


def _with_end_marker(jpeg: bytes, filler: bytes) -> bytes:
    return jpeg.removesuffix(b"\xff") + filler * _JPEG_FILLER_BYTES + _JPEG_END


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
    """Tells whether the scans bring every coefficient of every component down to its lowest bit.

    A progressive file that is cut between two scans would decode, but blurred.
    """
    # A thumbnail has scans of its own, which come before its end marker.
    scans = jpeg.rpartition(_JPEG_END)[2].split(_JPEG_START_OF_SCAN)[1:]
    finished: set[tuple[int, int]] = set()
    for scan in scans:
        # After its length and a count, a header has two bytes for each component, and three more.
        header_length = int.from_bytes(scan[:2], "big")
        header = scan[3:header_length]
        if len(header) < 5:
            continue
        component_ids = header[:-3:2]
        first_coefficient, last_coefficient, bit_positions = header[-3:]
        lowest_bit = bit_positions & 0x0F
        if lowest_bit == 0:
            coefficients = range(first_coefficient, last_coefficient + 1)
            finished.update(itertools.product(component_ids, coefficients))
    return len(finished) >= _JPEG_COEFFICIENTS * components


def _eight_bit_key(key: Any, raw_mode: str) -> Any:
    """Scales a PNG's transparent colour to 8 bits, which Pillow does only for the pixels."""
    if raw_mode == "RGB;16B":
        return tuple(channel >> 8 for channel in key)
    white = _PNG_WHITE_BY_RAW_MODE.get(raw_mode)
    if white is not None and key <= white:
        return key * 255 // white
    return key


def _check_pixels(image: Image.Image) -> None:
    width, height = image.size
    if width * height > MAX_IMAGE_PIXELS:
        raise InputError(f"too large: {width}x{height} is over the limit of {MAX_IMAGE_PIXELS:,} pixels")
    if max(width, height) > MAX_IMAGE_SIDE:
        raise InputError(f"too large: {width}x{height} is over the limit of {MAX_IMAGE_SIDE:,} pixels a side")
    if width * height == 0:
        raise InputError(f"empty: it has {width}x{height} pixels")


def _orientation(image: Image.Image, content: bytes | Image.Image) -> int:
    """Returns the EXIF orientation that remains to be undone."""
    if image.format == "TIFF":  # Pillow turns a TIFF itself.
        return _UPRIGHT
    try:
        if image.format == "PNG" and isinstance(content, bytes):
            without_pixels = Image.open(io.BytesIO(_png_metadata(content)))
            exif = Image.Image.getexif(without_pixels)  # A PNG's own method would load the pixels.
        else:
            exif = image.getexif()
        return int(exif.get(ExifTags.Base.Orientation, _UPRIGHT))
    except Exception:  # Damaged EXIF data does not spoil the picture.
        return _UPRIGHT


def _png_metadata(data: bytes) -> bytes:
    """Returns the file without its pixels, which Pillow would decode to reach the metadata behind them."""
    kept = [data[:_PNG_HEADER_BYTES]]
    start = _PNG_HEADER_BYTES
    while start < len(data):
        length = int.from_bytes(data[start : start + 4], "big")
        kind = data[start + 4 : start + 8]
        if kind == b"IEND":
            break
        end = start + _PNG_CHUNK_OVERHEAD + length
        if kind in _PNG_METADATA_CHUNKS:
            kept.append(data[start:end])
        start = end
    kept.append(bytes(4) + b"IDAT")  # This begins an empty chunk of pixels, at which Pillow stops reading.
    return b"".join(kept)


def _to_rgb(image: Image.Image, backdrop: Callable[[Image.Image], str]) -> Image.Image:
    """Returns a new RGB image. At most two whole copies of the pixels exist at any time."""
    if image.mode[0] in "IF":  # These are the deep greys, in integers or floats.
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
    inverted = tiff_tags.get(ExifTags.Base.PhotometricInterpretation) == _TIFF_WHITE_IS_ZERO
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
    """Returns the value that stands for white.

    Where neither the mode nor the file states a range, it takes the smallest usual one that fits the peak.
    """
    if image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM"):
        tiff_tags = getattr(image, "tag_v2", {})
        bits: int = tiff_tags.get(ExifTags.Base.BitsPerSample, (16,))[0]
        return (1 << bits) - 1
    if image.mode == "F" and peak <= _MAX_UNIT_RANGE_PEAK:
        return 1
    if peak <= 255:
        return 255
    return max(peak, 65535)
