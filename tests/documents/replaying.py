"""A server that replays replies, and documents whose pages it can tell apart by their width."""

import base64
import contextlib
import ctypes
import io
import json
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pypdfium2 as pdfium
from PIL import Image


@dataclass
class Request:
    body: dict
    image: Image.Image | None
    prompt: str
    authorization: str | None = None
    client_port: int = 0


@dataclass
class Replay:
    answer: object  # from a Request to text, an HTTP status, or an iterator of texts and raw events
    url: str = ""
    key: str | None = None
    requests: list = field(default_factory=list)
    listing: dict = field(default_factory=dict)  # more about the model
    blips: int = 0  # how often listing it fails first

    def widths(self):
        """Of the pages that were asked for since the last call."""
        requests, self.requests = self.requests, []
        return sorted(request.image.width for request in requests)


def by_width(request):
    return f"Width {request.image.width}."


def ending(reason):
    return {"choices": [{"delta": {}, "finish_reason": reason}]}


def _image_and_prompt(content):
    if isinstance(content, str):
        return None, content
    image, text = content
    data = base64.b64decode(image["image_url"]["url"].partition(",")[2])
    return Image.open(io.BytesIO(data)), text["text"]


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        replay = self.server.replay
        key, replay.blips = replay.key, replay.blips - 1
        if replay.blips >= 0:
            return self._json(503, {})
        if key and self.headers["Authorization"] != f"Bearer {key}":
            return self._json(401, {"error": {"message": "wrong key"}})
        return self._json(200, {"data": [{"id": "model", **replay.listing}]})

    def do_POST(self):
        replay = self.server.replay
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        image, prompt = _image_and_prompt(body.pop("messages")[0]["content"])
        request = Request(body, image, prompt, self.headers["Authorization"], self.client_address[1])
        replay.requests.append(request)
        answer = replay.answer(request)
        if isinstance(answer, int):
            self._json(answer, {"error": {"message": "out of order"}})
            return
        if isinstance(answer, str):
            answer = [*(answer[start : start + 7] for start in range(0, len(answer), 7)), ending("stop")]
        with contextlib.suppress(ConnectionError):
            self.send_response(200)
            self.send_header("Content-Type", "text/event-stream")
            self.end_headers()
            for piece in answer:
                event = {"choices": [{"delta": {"content": piece}}]} if isinstance(piece, str) else piece
                self.wfile.write(f"data: {json.dumps(event)}\n\n".encode())

    def _json(self, status, value):
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(value).encode())

    def log_message(self, *_arguments):
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size = 64


@contextlib.contextmanager
def replaying(answer=by_width):
    with _Server(("127.0.0.1", 0), _Handler) as server:
        server.replay = Replay(answer, f"http://127.0.0.1:{server.server_port}")
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server.replay
        finally:
            server.shutdown()


def write_pdf(path, widths, height=200, texts=None):
    """Sizes are in points, and `texts` has each page's lines. Without them it is half grey."""
    with contextlib.closing(pdfium.PdfDocument.new()) as document:
        for index, width in enumerate(widths):
            page = document.new_page(width, height)
            if not texts:
                shape = pdfium.raw.FPDFPageObj_CreateNewRect(0, 0, width, height / 2)
                pdfium.raw.FPDFPageObj_SetFillColor(shape, 128, 128, 128, 255)
                pdfium.raw.FPDFPath_SetDrawMode(shape, pdfium.raw.FPDF_FILLMODE_WINDING, False)
                pdfium.raw.FPDFPage_InsertObject(page, shape)
            for row, line in enumerate(texts[index] if texts else ()):
                text = pdfium.raw.FPDFPageObj_NewTextObj(document, b"Helvetica", 16)
                wide = ctypes.create_string_buffer(f"{line}\0".encode("utf-16-le"))
                pdfium.raw.FPDFText_SetText(text, ctypes.cast(wide, pdfium.raw.FPDF_WIDESTRING))
                pdfium.raw.FPDFPageObj_Transform(text, 1, 0, 0, 1, 20, height - 40 - 30 * row)
                pdfium.raw.FPDFPage_InsertObject(page, text)
            page.gen_content()
        path.parent.mkdir(parents=True, exist_ok=True)
        document.save(path)
    return path


def shaded(size, mode="L"):
    """An image without text that is not blank."""
    return Image.linear_gradient("L").resize(size).convert(mode, dither=Image.Dither.NONE)


def pages_of(document):
    return json.loads(document.json.read_text(encoding="utf-8"))["pages"]
