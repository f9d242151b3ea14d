"""Exported encoders, run by Paddle's predictor in a process without our package."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import paddle
import pytest

from fastdeploy_vl import CheckpointError, InputError, Predictor, convert, encoder_inputs, export_encoder
from fastdeploy_vl.checkpoint import checksums
from fastdeploy_vl.cli.export import export
from fastdeploy_vl.conversion import export as exporting
from tests.support import IMAGES, SMALL, checkpoint_of

PICTURES = [IMAGES / name for name in ("tiny.png", "page.png", "strip.png")]
EXAMPLE = Path(__file__).parents[2] / "examples" / "run_exported_encoder.py"

# One process traces all fixtures, since starting Paddle takes longer than tracing.
TRACE = """
import sys
from fastdeploy_vl.conversion.graph import main
for model, prefix in zip(sys.argv[1::2], sys.argv[2::2]):
    main(model, prefix)
"""
RUN = """
import sys
from pathlib import Path
sys.modules["fastdeploy_vl"] = None
import numpy as np
from paddle import inference
for folder in Path(sys.argv[1]).iterdir():
    for onednn in (False, True):
        config = inference.Config(f"{folder}/encoder.json", f"{folder}/encoder.pdiparams")
        config.enable_onednn() if onednn else config.disable_onednn()
        predictor = inference.create_predictor(config)
        for path in sorted(folder.glob("*.npz")):
            for name, array in np.load(path).items():
                predictor.get_input_handle(name).copy_from_cpu(array)
            predictor.run()
            np.save(folder / f"{path.stem}-{onednn}", predictor.get_output_handle("features").copy_to_cpu())
"""


def python(*arguments):
    ended = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, timeout=300)
    assert ended.returncode == 0, ended.stderr[-2000:]
    return ended.stdout


def pictures_for(fixture):
    """DeepSeek-VL's inputs have one size. DeepSeek-OCR's views are slow, so it gets one image with tiles."""
    if fixture.startswith("deepseek-ocr"):
        return [IMAGES / "tiny.png", IMAGES / "portrait.png"]
    return PICTURES if fixture.split("-")[:2] != ["deepseek", "vl"] else PICTURES[1:2]


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    root, arguments = tmp_path_factory.mktemp("graphs"), []
    for fixture in SMALL:
        (root / fixture).mkdir()
        arguments += checkpoint_of(fixture), root / fixture / "encoder"
        for index, inputs in enumerate(encoder_inputs(checkpoint_of(fixture), pictures_for(fixture))):
            np.savez(root / fixture / str(index), **inputs)
    python("-c", TRACE, *arguments)
    python("-c", RUN, root)
    return root


@pytest.mark.parametrize("fixture", SMALL)
def test_the_stock_predictor_gives_the_eager_features(results, fixture):
    with Predictor(checkpoint_of(fixture), device="cpu", dtype="float32") as predictor:
        embeddings = predictor.encode_images(pictures_for(fixture))
    for index, embedding in enumerate(embeddings):
        for onednn in (False, True):
            found = np.load(results / fixture / f"{index}-{onednn}.npy")
            np.testing.assert_allclose(found, embedding.features, rtol=0, atol=1e-4)


def test_a_quantized_folder_exports_and_the_example_runs_it(tmp_path, monkeypatch):
    (tmp_path / "json.py").write_text("raise SystemExit('the current folder was searched')")
    monkeypatch.setattr(sys, "path", [str(Path(entry).absolute()) for entry in sys.path])
    monkeypatch.chdir(tmp_path)
    model = convert(checkpoint_of("smolvlm"), tmp_path / "model", quantization="wint8")
    folder = tmp_path / "encoder"
    with Predictor(model, device="cpu", dtype="float32") as predictor:
        export(str(model), str(folder))
        assert paddle.in_dynamic_mode()
        features = predictor.encode_images(PICTURES[1:2])[0].features
    manifest = json.loads((folder / "manifest.json").read_text())
    assert (manifest["format_version"], manifest["inputs"]["pixels"]["shape"][0]) == (1, -1)

    words = python(EXAMPLE, folder, PICTURES[1]).splitlines()[-1]
    assert str(features.shape) in words
    low, _, high = words.split()[-3:]
    assert [float(low), float(high)] == pytest.approx([features.min(), features.max()], abs=1e-4)

    with pytest.raises(InputError, match="--overwrite"):
        export_encoder(model, folder)
    with pytest.raises(InputError, match="earlier conversion"):
        export_encoder(model, model, overwrite=True)
    with pytest.raises(InputError, match="earlier export, which no conversion replaces"):
        convert(model, folder, overwrite=True)
    monkeypatch.setattr(exporting, "_trace", lambda _source, _prefix: {"again": True})
    assert checksums.verify(export_encoder(model, folder, overwrite=True)) == []
    assert json.loads((folder / "manifest.json").read_text())["again"]


def test_a_source_that_fails_its_checksums_is_not_exported(tmp_path):
    model = convert(checkpoint_of("smolvlm"), tmp_path / "model")
    with (model / "tokenizer.json").open("a") as file:
        file.write("\n")
    with pytest.raises(CheckpointError, match=r"tokenizer\.json has changed"):
        export_encoder(model, tmp_path / "encoder")


def test_inputs_follow_the_options_and_refuse_a_bare_image():
    model = checkpoint_of("smolvlm")
    (whole,) = encoder_inputs(model, PICTURES[1:2], mm_processor_kwargs={"do_image_splitting": False})
    assert len(whole["pixels"]) == 1 < len(encoder_inputs(model, PICTURES[1:2])[0]["pixels"])
    with pytest.raises(InputError, match="must be a list"):
        encoder_inputs(model, PICTURES[0])
