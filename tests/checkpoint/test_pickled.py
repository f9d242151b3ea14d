import json
import os
import pickle
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fastdeploy_vl import CheckpointError
from fastdeploy_vl.checkpoint.listing import list_tensors
from fastdeploy_vl.checkpoint.pickled import read_pickled
from fastdeploy_vl.core.dtypes import BFLOAT16

FILES = Path(__file__).parent / "pickled"
GRID = np.arange(24, dtype=np.float32).reshape(4, 6)
VALUES = {
    "float32": GRID,
    "tied": GRID,
    "transposed": GRID.T,
    "window": GRID[1:3, 2::2],
    "repeated": GRID[[2, 2, 2]],
    "scalar": GRID[3, 1],
    "empty": GRID[4:],
    "float16": GRID.astype(np.float16),
    "bfloat16": GRID.astype(BFLOAT16)[1:],
    "parameter": GRID + 1,
}


def rezipped(path, changes, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(FILES / "zip.bin") as source, zipfile.ZipFile(path, "w", compression) as target:
        for name in source.namelist():
            target.writestr(name, changes.get(name.partition("/")[2], source.read(name)))
    return path


def test_reads_what_torch_wrote(tmp_path):
    shutil.copy(FILES / "zip.bin", tmp_path / "pytorch_model.bin")
    tensors = list_tensors(tmp_path)
    assert set(tensors) == {*VALUES, "odd", "position_ids"}
    for name, values in VALUES.items():
        found = tensors[name].read()
        assert (tensors[name].shape, found.shape, found.dtype) == (values.shape, values.shape, values.dtype)
        assert found.tobytes() == values.tobytes()
    assert not tensors["float16"].read().flags.writeable  # mapped
    assert (tensors["position_ids"].type_name, tensors["position_ids"].shape) == ("I64", (1, 5))


def test_shards(tmp_path):
    names = ["pytorch_model-00001-of-00002.bin", "pytorch_model-00002-of-00002.bin"]
    shutil.copy(FILES / "zip.bin", tmp_path / names[0])
    shutil.copy(FILES / "other.bin", tmp_path / names[1])
    shutil.copy(FILES / "other.bin", tmp_path / "pytorch_model-stale.bin")
    with pytest.raises(CheckpointError, match="other is in both"):
        list_tensors(tmp_path)
    index = tmp_path / "pytorch_model.bin.index.json"
    index.write_text(json.dumps({"weight_map": {"float32": names[0], "other": names[1]}}))
    tensors = list_tensors(tmp_path)
    np.testing.assert_array_equal(tensors["other"].read(), -tensors["float32"].read())
    (tmp_path / names[1]).unlink()
    with pytest.raises(CheckpointError, match=f"cannot read .*{names[1]}"):
        list_tensors(tmp_path)
    index.write_text(json.dumps({"weight_map": {"other": "../other.bin"}}))
    with pytest.raises(CheckpointError, match="files of its own folder"):
        list_tensors(tmp_path)


def test_runs_no_code(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    path, data = tmp_path / "weights.bin", pickle.dumps({"weight": MakesAFolder()})
    rezipped(path, {"data.pkl": data})
    with pytest.raises(CheckpointError, match=r"refers to .*mkdir.* no code is run"):
        read_pickled(path)
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    ("changes", "compression", "message"),
    [
        ({"data/1": bytes(92)}, zipfile.ZIP_STORED, "float32 reaches past its storage"),
        ({"byteorder": b"big"}, zipfile.ZIP_STORED, "big-endian"),
        ({"data.pkl": pickle.dumps([])}, zipfile.ZIP_STORED, "no dictionary of tensors"),
        ({}, zipfile.ZIP_DEFLATED, "is compressed"),
    ],
)
def test_unusable_archives(changes, compression, message, tmp_path):
    with pytest.raises(CheckpointError, match=message):
        read_pickled(rezipped(tmp_path / "weights.bin", changes, compression))


def test_the_format_before_torch_1_6_is_named():
    with pytest.raises(CheckpointError, match=r"before 1\.6: .* save it again"):
        read_pickled(FILES / "legacy.bin")


def test_training_state_is_refused():
    with pytest.raises(CheckpointError, match="its entry 'model' is something else"):
        read_pickled(FILES / "nested.bin")


def test_truncated_anywhere(tmp_path):
    data, path = (FILES / "zip.bin").read_bytes(), tmp_path / "zip.bin"
    for length in [*range(0, len(data), 41), len(data) - 1]:
        path.write_bytes(data[:length])
        with pytest.raises(CheckpointError, match="truncated or damaged"):
            read_pickled(path)


@settings(max_examples=50)
@given(position=st.integers(0, 1 << 16), byte=st.integers(0, 255))
def test_a_changed_byte_is_refused_or_stays_inside_the_file(position, byte, tmp_path_factory):
    data, path = bytearray((FILES / "zip.bin").read_bytes()), tmp_path_factory.getbasetemp() / "zip.bin"
    data[position % len(data)] = byte
    path.write_bytes(data)
    try:
        tensors = read_pickled(path)
    except CheckpointError:
        return
    for tensor in tensors.values():
        assert "F" not in tensor.type_name or tensor.read().shape == tensor.shape
