"""The parallel sizes that docs/fastdeploy.md offers for each published model."""

import re
from pathlib import Path

from tools.shapes import SHAPES

_MANUAL = Path(__file__).parents[2] / "docs" / "fastdeploy.md"


def shape_of(config_name):
    return SHAPES[config_name.replace("dots.ocr", "dots-ocr")]


def offered(config_name, architecture, ranks, expert_parallel, quantization):
    (row,) = re.findall(rf"^\| .*/configs/{re.escape(config_name)}\.yaml\).*", _MANUAL.read_text(), re.M)
    plain, quantized, spread = (cell.replace(",", "").split() for cell in row.split("|")[-4:-1])
    if expert_parallel:
        return architecture == 90 and str(ranks) in spread
    return str(ranks) in (quantized if quantization else plain)
