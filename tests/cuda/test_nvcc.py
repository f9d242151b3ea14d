"""The build that a GPU gets."""

import re
import subprocess
import sys

from fastdeploy_vl.ops import builder

STRICT = "-Xptxas=-warn-spills,-warn-lmem-usage,-Werror -Werror=all-warnings"
LOAD = """
from fastdeploy_vl.core.runtime import import_paddle
import_paddle()
from fastdeploy_vl.ops import builder, native, selfcheck, trust
library = native.Library(builder.supported_instruction_sets()[0], builder.cuda_for([80, 90]))
native._load = lambda: library
assert library.functions.fdvl_cuda_moe_experts
assert selfcheck.SelfCheck().linear() < selfcheck.TOLERANCE
assert trust.vet_with(library, "gpu:0", "cpu", "hidden GPU") == {}
"""


def test_it_compiles_without_spills_and_registers(monkeypatch):
    monkeypatch.setenv("FASTDEPLOY_VL_NVCCFLAGS", STRICT)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    cuda = builder.cuda_for([80, 90])
    assert "-DPADDLE_WITH_CUDA" in cuda.binding_options
    builder.build(builder.supported_instruction_sets()[0], cuda)
    loading = subprocess.run([sys.executable, "-c", LOAD], capture_output=True, text=True, check=False)
    assert loading.returncode == 0, loading.stderr
    assert re.search("cannot run on gpu:0: (CUDA driver|no CUDA-capable device)", loading.stderr)


def test_local_memory_would_be_noticed(tmp_path):
    source = tmp_path / "local.cu"
    source.write_text(
        "__global__ void kernel(int* p) {\n"
        "int a[999]; for (int i = 0; i < *p; ++i) a[p[i]] = i; *p = a[p[1]]; }"
    )
    command = [*builder.cuda_for([80]).compiler, *STRICT.split(), "-cubin", source, "-o", tmp_path / "out"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode
    assert "local memory" in result.stderr.lower()


def test_the_toolkit_is_found_behind_a_wrapper(tmp_path, monkeypatch):
    direct, wrapper = builder.cuda_for([80]), tmp_path / "bin" / "nvcc"
    wrapper.parent.mkdir()
    wrapper.write_text(f'#!/bin/sh\nexec "{direct.compiler[0]}" "$@"\n')
    wrapper.chmod(0o755)
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    wrapped = builder.cuda_for([80])
    assert (wrapped.compiler[0], wrapped.binding_options) == (str(wrapper), direct.binding_options)
