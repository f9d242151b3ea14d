"""Reads what the kernels are compiled for from the source of the release under test."""

import json
import os
import re
from pathlib import Path

_KERNELS = Path(os.environ["FASTDEPLOY_SOURCE"], "custom_ops", "gpu_ops")


def text_of(file):
    return (_KERNELS / file).read_text(errors="replace")


def _found(pattern, text):
    found = re.findall(pattern, text)
    assert found, f"FastDeploy's source has no {pattern}"
    return found


def dispatched(file, macro):
    """The numbers that a dispatching macro has branches for."""
    (body,) = _found(rf"#define {macro}\((?:.*\\\n)+", text_of(file))
    return [int(number) for number in _found(r"(?:== |case )(\d+)", body)]


def defined(file, name):
    return int(_found(rf"#define {name} (\d+)", text_of(file))[0])


def inputs_of(file):
    """The names of an op's input tensors."""
    return re.findall(r"\w+", _found(r"\.Inputs\(\{([^}]*)\}", text_of(file))[0])


def attention_templates(parameter):
    """The values that attention over a 16-bit cache is instantiated for."""
    templates = json.loads(text_of("append_attn/template_config.json"))
    return templates["multiquery_attention_c16"]["dispatch_params"][parameter]


def types_with_own_branch(file):
    """The 16-bit types whose `case` runs the template of that same type."""
    pairs = _found(r"case paddle::DataType::(\w+):\s*\w+<paddle::DataType::(\w+)>", text_of(file))
    return [case.lower() for case, template in pairs if case == template]


def op_names():
    """Every op that Python can call."""
    files = [path for path in _KERNELS.rglob("*.c[cu]") if "autogen" not in path.parts]
    pattern = re.compile(r'(?:PD_BUILD_(?:STATIC_)?OP\(|m\.def\(\s*")(\w+)')
    return {name for path in files for name in pattern.findall(path.read_text(errors="replace"))}
