"""Our rule for clients' paths and URLs, inside FastDeploy's own PaddleOCR-VL, which would open any."""

from pathlib import Path
from typing import Any, NoReturn

from fastdeploy_vl.checkpoint.files import read_json
from fastdeploy_vl.errors import InputError
from fastdeploy_vl.inputs.access import ImageAccess


def restrict_paddleocr_vl(folder: str) -> None:
    """Replaces, in this process, the methods that open them. Other models are left alone."""
    if "PaddleOCRVL" not in str(read_json(Path(folder) / "config.json").get("architectures")):
        return
    try:
        from fastdeploy.entrypoints.chat_utils import MultimodalPartParser
        from fastdeploy.input.paddleocr_vl_processor.process import DataProcessor

        access = ImageAccess.from_environment()
    except Exception as error:  # FastDeploy would catch it, and serve without the rule
        raise SystemExit(f"fastdeploy_vl: {error}") from error
    MultimodalPartParser.load_from_url = lambda self, url, media_io: media_io.load_bytes(access.fetch(url))
    # A video can also arrive as a bare path, in `multimodal_data`.
    MultimodalPartParser.parse_video = DataProcessor._load_and_process_video = _refuse_video


def _refuse_video(*arguments: Any) -> NoReturn:
    raise InputError("this server takes no videos")
