"""The real SmolVLM with every linear layer quantized, the tower's too. `-s` shows the shifts."""

import shutil

import pytest

from fastdeploy_vl import Predictor
from fastdeploy_vl.models.registry import open_family
from tests.quantizers.checkpoints import write_both
from tests.quantizers.writers import WRITERS
from tests.support import IMAGES, REAL_SMOLVLM, TOLERANCE
from tools.benchmark.commands.quantization_shift import QUESTIONS, answer, mean_shift

pytestmark = pytest.mark.download

OPTIONS = {"mm_processor_kwargs": {"do_image_splitting": False}}
MAX_ADDED_SHARE = 0.5  # of the shift that the writer's own rounding causes


def answers_of(model):
    images = [str(IMAGES / f"{name}.png") for name in ("page", "landscape")]
    with Predictor(model, dtype="float32", **OPTIONS) as predictor:
        return [answer(predictor, image, question, 48) for image in images for question in QUESTIONS]


def shift(model, answers, **options):
    with Predictor(model, **OPTIONS, **options) as predictor:
        return mean_shift(predictor, answers)


@pytest.mark.parametrize(
    "name", ["w4a16-32", "gptq-128", "awq-32", "gptq-permuted", "fp8-channel", "nf4-nested"]
)
def test_loading_adds_less_than_the_writer_lost(name, tmp_path):
    quantized, decoded = write_both(open_family(REAL_SMOLVLM).checkpoint.folder, WRITERS[name], tmp_path)
    answers = answers_of(decoded)
    assert shift(quantized, answers, dtype="float32") < TOLERANCE
    lost = shift(REAL_SMOLVLM, answers)
    added = shift(quantized, answers)
    print(f"\n{name}: the writer shifts a token's logprob by {lost:.3f}, and loading by {added:.3f}")
    assert added < MAX_ADDED_SHARE * lost
    shutil.rmtree(tmp_path)  # more than a gigabyte
