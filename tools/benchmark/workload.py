"""Makes requests that share no image and no random prefix, so that no cache can help."""

import io
import random
from typing import Any

from PIL import Image, ImageDraw

from tools.benchmark.job import Job, Point, Request


class Workload:
    """A seeded source of requests, so that every engine gets the same series."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._random = random.Random(0)

    def requests(self, point: Point) -> list[Request]:
        # The ends of a vocabulary hold the special tokens, among them image placeholders.
        ordinary = range(self._job.vocab_size // 8, self._job.vocab_size // 2)
        return [
            Request(
                [self._marked_image() for _ in range(point.images)],
                "Describe what you see, at length.",
                self._random.choices(ordinary, k=point.prompt_tokens),
            )
            for _ in range(point.requests)
        ]

    def _marked_image(self) -> bytes:
        """Returns the image as a PNG with a corner in a random colour, large enough to outlast resizing."""
        with Image.open(self._job.image) as file:
            image = file.convert("RGB")
        colour = tuple(self._random.randbytes(3))
        image.paste(colour, (0, 0, image.width // 8 + 1, image.height // 8 + 1))
        png = io.BytesIO()
        image.save(png, "PNG")
        return png.getvalue()


def dense_page() -> Image.Image:
    """Draws a US Letter page at 144 dpi, full of made-up words, so that no two tiles are equal."""
    page = Image.new("RGB", (1224, 1584), "white")
    generator = random.Random(0)

    def make_word() -> str:
        length = generator.randint(2, 9)
        return "".join(generator.choices("aeioubdhlmnprst", k=length))

    for top in range(90, 1500, 26):
        line = " ".join(make_word() for _ in range(30))
        ImageDraw.Draw(page).text((90, top), line[:105], "black", font_size=20)
    return page


def pictures(request: Request) -> list[Image.Image]:
    return [Image.open(io.BytesIO(png)).convert("RGB") for png in request.images]


def conversation(request: Request) -> list[dict[str, Any]]:
    parts: list[dict[str, Any]] = [{"type": "image", "image": png} for png in request.images]
    return [{"role": "user", "content": [*parts, {"type": "text", "text": request.question}]}]
