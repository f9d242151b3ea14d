"""The builder, on two empty sources and a shell script in place of the compiler."""

import functools
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from fastdeploy_vl import Predictor
from fastdeploy_vl.ops import builder, native
from tests.support import assert_recorded, cases_of, checkpoint_of, greedy

WORKING = '#!/bin/sh\necho "$@" >> "$0.log"\nsleep 0.05\nfor output; do :; done\necho built > "$output"\n'
INPUTS = ["sources/cpu/gemm/a.cc", "sources/paddle/b.cc", "sources/include/c.h", "paddle/version/__init__.py"]


@pytest.fixture(autouse=True)
def compiler(tmp_path, monkeypatch):
    for name in INPUTS:
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).touch()
    script = tmp_path / "cxx"
    script.write_text(WORKING)
    script.chmod(0o755)
    monkeypatch.setattr(builder, "source_folder", lambda: tmp_path / "sources")
    monkeypatch.setattr(builder, "paddle_folder", lambda: tmp_path / "paddle")
    monkeypatch.setenv("CXX", str(script))
    monkeypatch.setenv("FASTDEPLOY_VL_CACHE", str(tmp_path / "cache"))
    return script


def test_cached_library_needs_no_compiler(compiler):
    library = builder.build("portable")
    compiler.unlink()
    assert builder.build("portable") == library
    assert library.read_text() == "built\n"


def test_cache_key_covers_sources_paddle_and_options(tmp_path, monkeypatch):
    libraries = [builder.build("portable"), builder.build("avx2")]
    for name in INPUTS:
        (tmp_path / name).write_text(name)
        libraries.append(builder.build("portable"))
    monkeypatch.setenv("FASTDEPLOY_VL_CXXFLAGS", "-DEXTRA")
    libraries.append(builder.build("portable"))
    assert len(set(libraries)) == len(libraries)
    assert "-DEXTRA" in (tmp_path / "cxx.log").read_text()


def test_concurrent_builds_compile_once(tmp_path):
    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(builder.build, ["portable"] * 4))) == 1
    assert (tmp_path / "cxx.log").read_text().count("-shared") == 1


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        ("#!/bin/sh\nprintf 'note\\na.cc:1: error: oops\\nend' >&2; exit 1", "failed: a.cc:1: error: oops$"),
        (WORKING + 'case "$*" in *-shared*) exit 3; esac', "failed: exit status 3"),
        ("not a program", "cannot run .*cxx"),
    ],
    ids=["compiling", "linking", "starting"],
)
def test_failed_build_leaves_only_its_lock(tmp_path, compiler, script, cause):
    compiler.write_text(script)
    with pytest.raises(builder.BuildError, match=cause):
        builder.build("portable")
    assert [path for path in (tmp_path / "cache" / "ops").iterdir() if path.suffix != ".lock"] == []
    compiler.write_text(WORKING)
    assert builder.build("portable").exists()


@pytest.mark.parametrize(
    ("variable", "value", "cause"),
    [
        ("CXX", "absent++ -O1", r"CXX names absent\+\+"),
        ("CXX", "'g++", "CXX cannot be split"),
        ("FASTDEPLOY_VL_CXXFLAGS", "'-g", "FASTDEPLOY_VL_CXXFLAGS cannot be split"),
        ("FASTDEPLOY_VL_CACHE", __file__, "set FASTDEPLOY_VL_CACHE to another folder"),
    ],
)
def test_bad_environment(monkeypatch, variable, value, cause):
    monkeypatch.setenv(variable, value)
    with pytest.raises(builder.BuildError, match=cause):
        builder.build("portable")


def test_without_a_compiler_the_references_answer_after_one_warning(monkeypatch, caplog):
    monkeypatch.setenv("CXX", " ")
    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("FASTDEPLOY_VL_KERNELS", raising=False)
    monkeypatch.setattr(native, "_load", functools.cache(native._load.__wrapped__))
    case = cases_of("deepseek-vl2-mla")["text"]
    with Predictor(checkpoint_of("deepseek-vl2-mla"), dtype="float32") as predictor:
        assert_recorded(predictor.chat(case["messages"], greedy(case)), case)
    [warning] = [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]
    assert "no C++ compiler was found" in warning


def test_importing_the_builder_does_not_import_paddle():
    code = "import sys, fastdeploy_vl.ops.builder; print('paddle' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


@pytest.mark.parametrize("damage", [b"", b"bui", b"built!"])
def test_a_damaged_library_is_built_again(damage):
    builder.build("portable").write_bytes(damage)
    assert builder.build("portable").read_text() == "built\n"


def test_the_next_build_removes_what_a_killed_one_left(tmp_path, compiler):
    # With one source, no second compiler outlives the killed build.
    (tmp_path / "sources/paddle/b.cc").unlink()
    compiler.write_text(WORKING + 'touch "$TMPDIR/own.s"; kill -KILL $PPID')
    folders = f"builder.source_folder = lambda: Path({str(tmp_path / 'sources')!r})"
    code = (
        f"from pathlib import Path; from fastdeploy_vl.ops import builder; {folders}; builder.build('avx2')"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == -9
    assert list(tmp_path.glob("cache/ops/*/own.s"))
    compiler.write_text(WORKING)
    builder.build("portable")
    assert {path.suffix for path in (tmp_path / "cache" / "ops").iterdir()} <= {".lock", ".so", ".sha256"}
