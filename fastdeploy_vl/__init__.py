"""Vision-language models on PaddlePaddle. The names exported here are the whole Python interface.

Start at `predictor.py`, which answers prompts, or at `documents/api.py`, which turns files into text and
data. docs/architecture.md shows how the folders fit together.
"""

import importlib
from typing import TYPE_CHECKING

from fastdeploy_vl.core import __version__ as __version__
from fastdeploy_vl.core.errors import CheckpointError, FastDeployVLError, InputError
from fastdeploy_vl.core.params import SamplingParams
from fastdeploy_vl.core.reply import Piece, Reply, Timings
from fastdeploy_vl.models.deepseek_vl2.grounding import Grounding, find_boxes

if TYPE_CHECKING:
    from fastdeploy_vl.conversion.convert import convert
    from fastdeploy_vl.conversion.export import encoder_inputs, export_encoder
    from fastdeploy_vl.corpus.api import parse_corpus
    from fastdeploy_vl.documents.api import ParsedPage, parse, read_pages
    from fastdeploy_vl.documents.parsing import ParsedDocument
    from fastdeploy_vl.inputs.embedding import ImageEmbedding
    from fastdeploy_vl.models.chat_processors import load_pil_images
    from fastdeploy_vl.models.deepseek_vl.chat_processor import VLChatProcessor
    from fastdeploy_vl.models.deepseek_vl2.chat_processor import DeepseekVLV2Processor
    from fastdeploy_vl.models.standalone import load_layers
    from fastdeploy_vl.predictor import Predictor

__all__ = [
    "CheckpointError",
    "DeepseekVLV2Processor",
    "FastDeployVLError",
    "Grounding",
    "ImageEmbedding",
    "InputError",
    "ParsedDocument",
    "ParsedPage",
    "Piece",
    "Predictor",
    "Reply",
    "SamplingParams",
    "Timings",
    "VLChatProcessor",
    "convert",
    "encoder_inputs",
    "export_encoder",
    "find_boxes",
    "load_layers",
    "load_pil_images",
    "parse",
    "parse_corpus",
    "read_pages",
]

# These names are imported on first use, each from its module.
_LAZY_IMPORTS = {
    "DeepseekVLV2Processor": "models.deepseek_vl2.chat_processor",
    "ImageEmbedding": "inputs.embedding",
    "ParsedDocument": "documents.parsing",
    "ParsedPage": "documents.api",
    "Predictor": "predictor",
    "VLChatProcessor": "models.deepseek_vl.chat_processor",
    "convert": "conversion.convert",
    "encoder_inputs": "conversion.export",
    "export_encoder": "conversion.export",
    "load_layers": "models.standalone",
    "load_pil_images": "models.chat_processors",
    "parse": "documents.api",
    "parse_corpus": "corpus.api",
    "read_pages": "documents.api",
}


def __getattr__(name: str) -> object:
    """Puts off importing Paddle until something that needs it is asked for."""
    if name not in _LAZY_IMPORTS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from fastdeploy_vl.core.runtime import collection_paused, import_paddle

    module_name = _LAZY_IMPORTS[name]
    if not module_name.startswith(("documents.", "corpus.")):  # These also work with only a server.
        import_paddle()
    with collection_paused():
        module = importlib.import_module(f"{__name__}.{module_name}")
        return getattr(module, name)
