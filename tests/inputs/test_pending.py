"""Images wait as their files, and their pixels are bounded."""

import contextlib
import io
import os
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from PIL import Image, ImageFile, PngImagePlugin

from fastdeploy_vl import InputError
from fastdeploy_vl.core import host
from fastdeploy_vl.core.runtime import release_free_memory
from fastdeploy_vl.inputs import image_decoder, images, pending
from fastdeploy_vl.inputs.processor import ImagePlan
from fastdeploy_vl.models.registry import open_family
from tests.support import IMAGES, ask, checkpoint_of, memory_growth, prompts_of


def saved(kind="PNG", size=(64, 48), **options):
    file = io.BytesIO()
    Image.linear_gradient("L").resize(size).save(file, kind, **options)
    return file.getvalue()


def waiting(use=lambda image: {"pixels": np.asarray(image)}, pixels=0):
    return pending.PendingImage(images.ImageFile(saved(), "it"), ImagePlan([0], use, pixels=pixels))


@pytest.fixture
def decodings(monkeypatch):
    sizes, decode = [], images.ImageFile.decode
    monkeypatch.setattr(images.ImageFile, "decode", lambda file: sizes.append(file.size) or decode(file))
    return sizes


@pytest.mark.parametrize("kind", images.FORMATS)
def test_a_prompt_is_made_or_refused_from_headers(monkeypatch, kind):
    processor = open_family(checkpoint_of("dots-ocr")).processor()
    file = (IMAGES / "turned.heic").read_bytes() if kind == "HEIF" else saved(kind, (280, 280))
    monkeypatch.setattr(ImageFile.ImageFile, "load_prepare", lambda _: pytest.fail("decoded"))
    assert len(prompts_of(processor).from_messages(ask("?", file, file)).images) == 2
    with pytest.raises(InputError, match="too long"):
        prompts_of(processor, context=100).from_messages(ask("?", file, file))


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF"])
@pytest.mark.parametrize("orientation", [1, 3, 6, 7])
def test_the_header_gives_the_upright_size(kind, orientation):
    (exif := Image.Exif())[0x0112] = orientation
    file = images.ImageFile(saved(kind, exif=exif), "it")
    assert file.size == file.decode().size == ((48, 64) if orientation > 4 else (64, 48))


def test_a_png_s_orientation_may_follow_its_pixels():
    (exif := Image.Exif())[0x0112] = 6
    PngImagePlugin.putchunk(chunk := io.BytesIO(), b"eXIf", exif.tobytes()[6:])
    data = saved()
    file = images.ImageFile(data[:-12] + chunk.getvalue() + data[-12:], "it")
    assert file.size == file.decode().size == (48, 64)


def test_pixels_are_kept_while_there_is_room_and_else_made_again(decodings):
    first, second, third = (waiting(pixels=pending.READY_PIXELS * 2 // 5) for _ in range(3))
    for image in (first, second, third, third):
        image.check(bool)
    first.take_inputs(), second.take_inputs()
    assert len(decodings) == 3
    assert third.take_inputs()["pixels"].shape == (48, 64, 3)
    assert len(decodings) == 4


def test_a_dropped_image_gives_its_room_back(decodings):
    waiting(pixels=pending.READY_PIXELS * 3 // 4).check(bool)
    (image := waiting(pixels=pending.READY_PIXELS * 3 // 4)).check(bool)
    image.take_inputs()
    assert len(decodings) == 2


def test_a_cancelled_image_is_not_decoded(decodings):
    waiting().check(lambda: True)
    assert decodings == []


def test_large_images_are_decoded_one_after_another_on_few_threads(monkeypatch):
    monkeypatch.setattr(image_decoder, "DECODING_PIXELS", 64 * 48 * 3 // 2)
    alone, threads = threading.Lock(), set()

    def use(_image):
        assert alone.acquire(blocking=False)
        threading.Event().wait(0.01)
        alone.release()
        return threads.add(threading.get_ident())

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(pending.PendingImage.take_inputs, [waiting(use) for _ in range(16)]))
    assert len(threads) <= host.usable_cores()


def test_the_first_threads_to_decode_share_one_budget(monkeypatch):
    threads = 4
    all_have_asked = threading.Barrier(threads)

    def slow_core_count():
        with contextlib.suppress(threading.BrokenBarrierError):  # A lock would let only one thread ask.
            all_have_asked.wait(timeout=5)
        return 1

    monkeypatch.setattr(os, "getpid", lambda: -1)  # This is a process that has decoded nothing yet.
    monkeypatch.setattr(host, "usable_cores", slow_core_count)
    queued = [waiting(lambda _image: threading.current_thread()) for _ in range(threads)]
    with ThreadPoolExecutor(threads) as pool:
        decoding_threads = set(pool.map(pending.PendingImage.take_inputs, queued))
    assert len(decoding_threads) == 1


@pytest.mark.parametrize("fault", ["truncated file", "failed resize"])
def test_an_error_holds_no_pixels(monkeypatch, fault):
    opened = []
    open_header = images.open_header

    def watched(file):
        image = open_header(file)
        opened.append(weakref.ref(image))
        return image

    def resize(image):
        opened.append(weakref.ref(image))
        raise MemoryError

    data = saved("BMP")[:-100] if fault == "truncated file" else saved("BMP")
    image = pending.PendingImage(images.ImageFile(data, "it"), ImagePlan([0], resize, pixels=0))
    monkeypatch.setattr(images, "open_header", watched)
    with pytest.raises((InputError, MemoryError)) as caught:
        image.check()
    assert caught.value.__traceback__
    assert opened
    assert not any(reference() for reference in opened)


def test_it_works_after_a_fork_and_after_the_main_thread_has_ended():
    program = """
import os, threading
from PIL import Image
from fastdeploy_vl.inputs.images import ImageFile
from fastdeploy_vl.inputs.pending import ImagePlan, PendingImage
def width(pixels):
    file = ImageFile(Image.new("L", (pixels, 1)), "")
    return PendingImage(file, ImagePlan([], lambda image: image.width, pixels)).take_inputs()
width(1)
if not os.fork():
    os._exit(width(7))
print(os.waitstatus_to_exitcode(os.wait()[1]))
threading.Thread(target=lambda: (threading.main_thread().join(), print(width(8)))).start()
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True, timeout=60) == "7\n8\n"


@pytest.mark.own_process
@pytest.mark.parametrize("mode", ["LA", "I;16"])
def test_converting_holds_few_copies_of_an_image(mode):
    Image.new(mode, (5000, 5000)).save(file := io.BytesIO(), "PNG", compress_level=1)
    with memory_growth() as growth:
        images.load_image(file.getvalue())
    assert growth.bytes < 13 * 5000**2


def large_file(kind, side):
    """Returns a file of a kind whose conversion takes more than one step."""
    file = io.BytesIO()
    if kind == "JPEG without its end":
        Image.new("RGB", (side, side)).save(file, "JPEG")
        return file.getvalue()[:-2]
    if kind == "turned RGBA":
        exif = Image.Exif()
        exif[0x0112] = 6
        Image.new("RGBA", (side, side)).save(file, "PNG", compress_level=1, exif=exif)
    else:
        Image.new(kind, (side, side)).save(file, "TIFF", compression="packbits")
    return file.getvalue()


@pytest.mark.own_process
@pytest.mark.parametrize("kind", ["F", "turned RGBA", "JPEG without its end"])
def test_converting_holds_two_copies_of_four_bytes_a_pixel(kind):
    side = 5000
    data = large_file(kind, side)
    release_free_memory()
    with memory_growth() as growth:
        images.load_image(data)
    assert growth.bytes < 10 * side**2


@pytest.mark.own_process
def test_decoding_threads_return_a_large_images_memory():
    side = 5000
    file = images.ImageFile(large_file("LA", side), "it")
    kept = []

    def resize(image):
        # What is allocated after the pixels and outlives them stops the heap from shrinking by itself.
        kept.append(np.asarray(image.resize((1500, 1500), Image.Resampling.NEAREST)))

    before = psutil.Process().memory_info().rss
    for _ in range(3):
        pending.PendingImage(file, ImagePlan([0], resize, pixels=0)).take_inputs()
    assert psutil.Process().memory_info().rss - before < 4 * side**2  # That is one copy of the pixels.
