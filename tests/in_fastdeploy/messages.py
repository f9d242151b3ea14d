"""Recorded messages as a client sends them."""

import base64
import copy
from pathlib import Path

from tests.support import image_parts


def data_url(data):
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


def inlined(case):
    case = copy.deepcopy(case)
    for part in image_parts(case):
        part["image_url"]["url"] = data_url(Path(part["image_url"]["url"]).read_bytes())
    return case["messages"]
