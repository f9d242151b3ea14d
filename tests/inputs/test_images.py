import io
import struct
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image, ImageFile, ImageOps

from fastdeploy_vl import InputError
from fastdeploy_vl.inputs import images
from fastdeploy_vl.inputs.images import load_image

NOISE = np.random.default_rng(0).integers(0, 256, (16, 24, 3), dtype=np.uint8)
PICTURE = Image.fromarray(NOISE)
WHITE = [255, 255, 255]
# How the stored rows and columns are shown, by the EXIF standard.
SHOWN = {
    1: lambda pixels: pixels,
    2: np.fliplr,
    3: lambda pixels: np.rot90(pixels, 2),
    4: np.flipud,
    5: lambda pixels: pixels.swapaxes(0, 1),
    6: lambda pixels: np.rot90(pixels, -1),
    7: lambda pixels: np.rot90(pixels, 2).swapaxes(0, 1),
    8: np.rot90,
}
LOSSLESS = {
    "png": {"format": "PNG"},
    "webp": {"format": "WEBP", "lossless": True},
    "tiff": {"format": "TIFF"},
    "tiff-lzw": {"format": "TIFF", "compression": "tiff_lzw"},
    "bmp": {"format": "BMP"},
    "ppm": {"format": "PPM"},
    "jpeg2000": {"format": "JPEG2000"},
}
ENCODINGS = LOSSLESS | {
    "jpeg": {"format": "JPEG"},
    "jpeg-progressive": {"format": "JPEG", "progressive": True},
    "mpo": {"format": "MPO", "save_all": True, "append_images": [ImageOps.invert(PICTURE)]},
    "webp-lossy": {"format": "WEBP"},
    "gif": {"format": "GIF"},
}


def saved(image, format, **options):
    file = io.BytesIO()
    image.copy().save(file, format, **options)
    return file.getvalue()


def decoded(data):
    return np.asarray(Image.open(io.BytesIO(data)).convert("RGB"))


def oriented(orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return exif


def row(mode, *pixels):
    image = Image.new(mode, (len(pixels), 1))
    for x, pixel in enumerate(pixels):
        image.putpixel((x, 0), pixel)
    if mode == "P":
        image.putpalette([10, 20, 30, 0, 0, 0, 200, 100, 0])
    return image


def png(width, height, depth=8, colour_type=0, pixels=b"", **chunks):
    """A PNG of one row, or with no pixels, in forms that Pillow does not write."""
    header = struct.pack(">IIBBBBB", width, height, depth, colour_type, 0, 0, 0)
    data = b"\x89PNG\r\n\x1a\n"
    for name, body in {"IHDR": header, **chunks, "IDAT": zlib.compress(b"\0" + pixels), "IEND": b""}.items():
        chunk = name.encode() + body
        data += struct.pack(">I", len(body)) + chunk + struct.pack(">I", zlib.crc32(chunk))
    return data


def grey_tiff(bits, width, pixels, photometric=1):
    tags = {256: width, 257: 1, 258: bits, 259: 1, 262: photometric, 273: 110, 278: 1, 279: len(pixels)}
    entries = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items())
    return b"II*\0" + struct.pack("<IH", 8, len(tags)) + entries + bytes(4) + pixels


def assert_loads_as(source, expected):
    image = load_image(source)
    assert image.mode == "RGB"
    np.testing.assert_array_equal(np.asarray(image), expected)


@pytest.mark.parametrize("orientation", SHOWN)
@pytest.mark.parametrize("encoding", ["jpeg", "mpo", "png", "webp", "tiff", "tiff-lzw"])
def test_orientation_is_applied_once(encoding, orientation, tmp_path):
    expected = SHOWN[orientation](decoded(saved(PICTURE, **ENCODINGS[encoding])))
    data = saved(PICTURE, **ENCODINGS[encoding], exif=oriented(orientation))
    assert_loads_as(data, expected)
    assert_loads_as(load_image(data), expected)
    assert_loads_as(ImageOps.exif_transpose(Image.open(io.BytesIO(data))), expected)
    (tmp_path / "image").write_bytes(data)
    with Image.open(tmp_path / "image") as image:
        assert_loads_as(image, expected)
        assert_loads_as(image, expected)


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "P", "I;16"])
@pytest.mark.parametrize("orientation", [1, 6])
def test_a_callers_image_is_neither_changed_nor_shared(mode, orientation):
    image = Image.open(io.BytesIO(saved(row(mode, 0, 1, 2), "PNG", exif=oriented(orientation))))
    before = (image.tobytes(), image.size, image.mode, dict(image.info))
    load_image(image).paste("red", (0, 0, 3, 3))
    assert (image.tobytes(), image.size, image.mode, image.info) == before
    assert image.getexif()[ExifTags.Base.Orientation] == orientation


@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
@pytest.mark.parametrize("exif", [oriented(0), oriented(9), b"Exif\0\0junk", b"Exif\0\0II*\0\xff\xff\0\0"])
def test_senseless_exif_is_ignored(exif):
    assert_loads_as(saved(PICTURE, "PNG", exif=exif), NOISE)


RGBA = row("RGBA", (10, 20, 30, 255), (0, 0, 0, 0), (0, 255, 0, 51))
BLENDED = [[10, 20, 30], WHITE, [204, 255, 204]]
TRANSPARENT = {
    **{name: (saved(RGBA, **LOSSLESS[name]), BLENDED) for name in ("png", "webp", "tiff")},
    "premultiplied": (RGBA.convert("RGBa"), BLENDED),
    "grey": (saved(row("LA", (9, 255), (0, 0), (0, 51)), "PNG"), [[9] * 3, WHITE, [204] * 3]),
    "grey-premultiplied": (row("La", (9, 255), (0, 0)), [[9] * 3, WHITE]),
    "palette-index": (saved(row("P", 0, 1), "PNG", transparency=1), [[10, 20, 30], WHITE]),
    "palette-alphas": (
        saved(row("P", 0, 1, 2), "PNG", transparency=b"\xff\x33\x00"),
        [[10, 20, 30], [204] * 3, WHITE],
    ),
    "quantized": (RGBA.quantize(), BLENDED),
    "gif": (saved(row("P", 0, 1), "GIF", transparency=1), [[10, 20, 30], WHITE]),
    "key-rgb": (saved(row("RGB", (1, 2, 3), (1, 2, 4)), "PNG", transparency=(1, 2, 3)), [WHITE, [1, 2, 4]]),
    "key-grey": (saved(row("L", 0, 7), "PNG", transparency=0), [WHITE, [7] * 3]),
    "key-1-bit": (png(2, 1, 1, 0, b"\x40", tRNS=b"\0\0"), [WHITE, WHITE]),
    "key-2-bit": (png(2, 1, 2, 0, b"\x60", tRNS=b"\0\1"), [WHITE, [170] * 3]),
    "key-4-bit": (png(2, 1, 4, 0, b"\x12", tRNS=b"\0\1"), [WHITE, [34] * 3]),
    "key-16-bit-rgb": (png(2, 1, 16, 2, b"\7\1" * 3 + b"\1\1" * 3, tRNS=b"\7\1" * 3), [WHITE, [1] * 3]),
    "key-16-bit": (png(2, 1, 16, 0, b"\7\7\x08\x08", tRNS=b"\7\7"), [WHITE, [8] * 3]),
}


@pytest.mark.parametrize(("source", "expected"), TRANSPARENT.values(), ids=TRANSPARENT)
def test_transparency_is_laid_on_white(source, expected):
    assert_loads_as(source, [expected])


def ramp(dtype, *values):
    return Image.fromarray(np.array([values], dtype))


SIXTEEN = (0, 100 * 257, 65535)
GREYS = {
    "8-bit": (saved(row("L", 0, 100, 255), "PNG"), [0, 100, 255]),
    "1-bit": (saved(row("1", 0, 1), "PNG"), [0, 255]),
    "1-bit-fax": (saved(row("1", 0, 1), "TIFF", compression="group4"), [0, 255]),
    "12-bit-tiff": (grey_tiff(12, 2, b"\x64\x6f\xff"), [100, 255]),
    "16-bit-png": (saved(ramp("<u2", *SIXTEEN), "PNG"), [0, 100, 255]),
    "16-bit-png-dark": (saved(ramp("<u2", 0, 255), "PNG"), [0, 1]),
    "16-bit-tiff-little": (saved(ramp("<u2", 0, 25600, 65535), "TIFF"), [0, 100, 255]),
    "16-bit-tiff-big": (saved(ramp(">u2", 0, 25600, 65535), "TIFF"), [0, 100, 255]),
    "16-bit-tiff-white-is-zero": (grey_tiff(16, 3, struct.pack("<3H", *SIXTEEN), 0), [255, 155, 0]),
    "16-bit-pgm": (b"P5 3 1 65535\n" + struct.pack(">3H", *SIXTEEN), [0, 100, 255]),
    "16-bit-pgm-dark": (b"P5 2 1 65535\n" + struct.pack(">2H", 0, 255), [0, 1]),
    "10-bit-pgm": (b"P5 2 1 1023\n" + struct.pack(">2H", 401, 1023), [100, 255]),
    "16-bit-rgb": (png(1, 1, 16, 2, b"\x64\x64" * 3), [100]),
    "int-bytes": (ramp("i4", -5, 100, 200), [0, 100, 200]),
    "int-words": (ramp("i4", *SIXTEEN), [0, 100, 255]),
    "int-wide": (ramp("i4", 0, 200_000, 1_000_000), [0, 51, 255]),
    "float-unit": (saved(ramp("f4", 0, 0.2, 1.01), "TIFF"), [0, 51, 255]),
    "float-bytes": (ramp("f4", 0, 100, 200), [0, 100, 200]),
    "float-not-finite": (ramp("f4", np.nan, -np.inf, 0.2, np.inf), [0, 0, 51, 255]),
}


@pytest.mark.parametrize(("source", "expected"), GREYS.values(), ids=GREYS)
def test_greys_of_any_depth_are_scaled(source, expected):
    assert_loads_as(source, [[[grey] * 3 for grey in expected]])


@pytest.mark.parametrize("encoding", [{"format": "JPEG", "quality": 100}, {"format": "TIFF"}])
@pytest.mark.parametrize("options", [{}, {"icc_profile": b"damaged"}])
@pytest.mark.parametrize(
    ("inks", "colour"), [((0, 0, 0, 0), WHITE), ((255, 0, 0, 0), [0, 255, 255]), ((0, 0, 0, 255), [0, 0, 0])]
)
def test_cmyk(encoding, options, inks, colour):
    assert_loads_as(saved(row("CMYK", inks), **encoding, **options), [[colour]])


@pytest.mark.parametrize("encoding", LOSSLESS)
@pytest.mark.parametrize("size", [(1, 1), (900, 4), (5000, 1), (1, 5000)])
def test_formats_and_sizes(encoding, size):
    image = PICTURE.resize(size)
    assert_loads_as(saved(image, **LOSSLESS[encoding]), np.asarray(image))


@pytest.mark.parametrize("encoding", ["gif", "png", "webp", "tiff"])
def test_the_first_frame_is_taken(encoding):
    first, second = row("RGB", (255, 0, 0)), row("RGB", (0, 0, 255))
    data = saved(first, **ENCODINGS[encoding], save_all=True, append_images=[second])
    assert_loads_as(data, [[[255, 0, 0]]])


@pytest.mark.parametrize("kind", [bytearray, memoryview])
def test_buffers(kind):
    assert_loads_as(kind(saved(PICTURE, "PNG")), NOISE)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("encoding", ENCODINGS)
@given(data=st.data())
def test_a_cut_file_is_refused_or_whole(encoding, data):
    whole = saved(PICTURE, **ENCODINGS[encoding], exif=oriented(3))
    lost = data.draw(st.integers(1, 150) | st.integers(1, len(whole)))
    try:
        image = load_image(whole[:-lost])
    except InputError:
        return
    assert image == load_image(whole)


def test_a_jpeg2000_cut_between_tiles_is_refused():
    whole = saved(PICTURE, "JPEG2000", tile_size=(16, 16))
    last_tile = whole.rindex(b"\xff\x90")
    with pytest.raises(InputError, match="truncated"):
        load_image(whole[: last_tile + 2])


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (b"", "the file is empty"),
        (b"<html>Not found</html>", "not an image"),
        (b"%PDF-1.7\n", "not an image"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 1 1\n", "not an image"),
        pytest.param(saved(PICTURE, "JPEG")[:-60], "truncated", id="cut"),
        (Image.new("RGB", (0, 5)), "empty: it has 0x5"),
        (NOISE, "must be a path, a URL, bytes or a PIL image, not ndarray"),
        (None, "not NoneType"),
    ],
)
def test_refusals_name_the_image_and_the_cause(source, cause):
    with pytest.raises(InputError, match=f"^image 2: .*{cause}"):
        load_image(source, "image 2")


@pytest.mark.parametrize(
    "action", [pytest.param(a, marks=pytest.mark.filterwarnings(a)) for a in ("ignore", "error")]
)
@pytest.mark.parametrize("size", [(12_000, 11_000), (60_000, 60_000), (80_000_000, 1)])
def test_oversized_images_are_refused_from_the_header(size, action, monkeypatch):
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda _: pytest.fail("decoded"))
    with pytest.raises(InputError, match="too large"):
        load_image(png(*size))


@pytest.mark.filterwarnings("ignore")
def test_an_icon_cannot_hide_an_oversized_image(monkeypatch):
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda _: pytest.fail("decoded"))
    inner = png(12_000, 11_000)
    with pytest.raises(InputError):
        load_image(struct.pack("<3H4B2H2I", 0, 1, 1, 16, 16, 0, 0, 1, 32, len(inner), 22) + inner)


@pytest.mark.parametrize("mode", ["LA", "RGBA", "I;16", "I", "F"])
def test_strips_give_the_pixels_of_a_whole_conversion(monkeypatch, mode):
    if mode in ("LA", "RGBA"):
        image = PICTURE.convert(mode)
        image.putalpha(PICTURE.getchannel("R"))
    else:
        values = NOISE[..., 0].astype({"I;16": np.uint16, "I": np.int32, "F": np.float32}[mode])
        values[-1, -1] = 60_000  # The last strip alone tells the range.
        image = Image.fromarray(values)
    whole = load_image(image)
    monkeypatch.setattr(images, "_STRIP_PIXELS", 5 * image.width)
    assert_loads_as(image, np.asarray(whole))
