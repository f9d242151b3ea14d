"""Run by `make test-paddlenlp`, since PaddleNLP needs an environment of its own."""

import numpy as np
import paddle
import pytest
from safetensors.numpy import save_file

from fastdeploy_vl import Predictor, SamplingParams, convert
from fastdeploy_vl.checkpoint.listing import list_tensors
from fastdeploy_vl.inputs.tokenizer import Tokenizer
from fastdeploy_vl.models.registry import open_family
from tests.support import REAL_SMOLVLM, TOLERANCE, ask, checkpoint_of, copy_checkpoint, edit_json

transformers = pytest.importorskip("paddlenlp.transformers")

TEXT = "Read the text: 12 apples, naïve café."


def assert_same_model(source, output, architecture):
    """Compares the logits, less each row's constant, along a reply."""
    convert(source, output, language_model_only=True)
    model = transformers.AutoModelForCausalLM.from_pretrained(str(output), dtype="float32")
    assert type(model).__name__ == architecture
    model.eval()
    with Predictor(source, dtype="float32") as predictor:
        reply = predictor.chat(ask(TEXT), SamplingParams(temperature=0, max_tokens=8, logprobs=20))
    logits = model(paddle.to_tensor([reply.prompt_token_ids + reply.token_ids[:-1]]), return_dict=True).logits
    rows = paddle.nn.functional.log_softmax(logits[0, -len(reply.token_ids) :]).numpy()
    assert rows.argmax(axis=1).tolist() == reply.token_ids
    for row, ours in zip(rows, reply.logprobs, strict=True):
        np.testing.assert_allclose(row[list(ours)], list(ours.values()), rtol=0, atol=TOLERANCE)

    ours = Tokenizer(open_family(source).checkpoint)
    theirs = transformers.AutoTokenizer.from_pretrained(str(output))
    text = TEXT + ours.roles["eos_token"]
    assert theirs(text, add_special_tokens=False)["input_ids"] == ours.encode(text)
    assert len(theirs) == ours.backend.get_vocab_size()


@pytest.mark.parametrize(
    ("fixture", "architecture"),
    [("deepseek-vl", "Llama"), ("deepseek-vl-hf", "Llama"), ("dots-ocr", "Qwen2")],
)
def test_equal_logits(fixture, architecture, tmp_path):
    assert_same_model(checkpoint_of(fixture), tmp_path / "text", f"{architecture}ForCausalLM")


@pytest.mark.download
def test_real_smolvlm(tmp_path):
    assert_same_model(REAL_SMOLVLM, tmp_path / "text", "LlamaForCausalLM")


@pytest.mark.parametrize(("fixture", "architecture"), [("deepseek-vl-hf", "Llama"), ("dots-ocr", "Qwen2")])
def test_tied_head(fixture, architecture, tmp_path):
    source = copy_checkpoint(fixture, tmp_path)
    tensors = {name: tensor.read() for name, tensor in list_tensors(checkpoint_of(fixture)).items()}
    del tensors["lm_head.weight"]
    save_file(tensors, source / "model.safetensors")
    edit_json(source / "config.json", lambda config: config.update(tie_word_embeddings=True))
    assert_same_model(source, tmp_path / "text", f"{architecture}ForCausalLM")


def test_scaled_rotary_positions(tmp_path):
    source = copy_checkpoint("deepseek-vl", tmp_path)
    scaling = {"type": "linear", "factor": 4.0}
    edit_json(source / "config.json", lambda config: config["language_config"].update(rope_scaling=scaling))
    assert_same_model(source, tmp_path / "text", "LlamaForCausalLM")
