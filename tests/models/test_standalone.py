import numpy as np
import paddle
import pytest

from fastdeploy_vl import InputError, Predictor, load_layers
from tests.support import SMALL, TOLERANCE, chat_cases, checkpoint_of


@pytest.mark.parametrize("fixture", SMALL)
def test_the_layers_give_the_recorded_logprobs(fixture):
    layers, case = load_layers(checkpoint_of(fixture), dtype="float32"), chat_cases(fixture)["landscape"]
    prompt = layers.prepare(case["messages"], mm_processor_kwargs=case.get("processor_kwargs"))
    x = layers.embed(prompt.token_ids)
    for inputs, rows in zip(prompt.images, prompt.image_rows, strict=True):
        x[rows] = layers.projector(layers.tower(inputs), inputs)
    logprobs = paddle.nn.functional.log_softmax(
        layers.head(layers.decoder(x, positions=prompt.positions)[None])
    )[:, -1][0].numpy()
    recorded = dict(case["logprobs"][0])
    assert {token: logprobs[token] for token in recorded} == pytest.approx(recorded, abs=TOLERANCE)
    owned = [set(map(id, part.parameters())) for part in (layers.tower, layers.projector, layers.decoder)]
    assert all(owned)
    assert sum(map(len, owned)) == len(set.union(*owned))


def test_wrong_arguments_never_reach_a_kernel():
    layers = load_layers(checkpoint_of("smolvlm"))
    for ids in ([10**6], [-1], [[1]], [0.5]):
        with pytest.raises(InputError, match="token ids"):
            layers.embed(paddle.to_tensor(ids))
    with pytest.raises(InputError, match="embeddings"):
        layers.decoder(paddle.zeros([3, 5]))


@pytest.mark.parametrize("fixture", ["deepseek-vl2-mha", "smolvlm", "dots-ocr"])
def test_the_tokenizer(fixture):
    case = chat_cases(fixture)["text"]
    with Predictor(checkpoint_of(fixture)) as predictor:
        tokenizer = predictor.tokenizer
    text = tokenizer.decode(np.array(case["prompt_token_ids"]))
    assert tokenizer.encode(text, add_special_tokens=False) == case["prompt_token_ids"]
    assert tokenizer.batch_decode(
        [[*tokenizer.encode("Hé"), tokenizer.eos_token_id]], skip_special_tokens=True
    ) == ["Hé"]
    assert tokenizer.convert_tokens_to_ids(tokenizer.convert_ids_to_tokens([40, 41])) == [40, 41]
