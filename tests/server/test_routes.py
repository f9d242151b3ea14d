import openai
import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from schemathesis import GenerationMode

from fastdeploy_vl import InputError
from fastdeploy_vl.server import run
from tests.server.serving import CHAT_PATH, NAME, body, data_url, png, refusal, serving, user


@pytest.fixture(scope="module")
def guarded():
    with serving("dots-ocr", api_keys=["first", "voilà"], any_name=False) as server:
        yield server


def test_models_and_health(ocr):
    [card] = ocr.client.models.list()
    assert (card.id, card.max_model_len) == (NAME, ocr.model.max_model_len)
    assert ocr.client.models.retrieve(NAME) == card
    assert refusal(ocr.http.get("/v1/models/a/b"), 404)["code"] == "model_not_found"
    assert ocr.http.get("/health").json() == {"status": "ok"}


def test_wrong_paths_and_methods(ocr):
    refusal(ocr.http.post("/v1/responses"), 404)
    refusal(response := ocr.http.get(CHAT_PATH), 405)
    assert response.headers["allow"] == "POST"


def test_any_name_will_do_unless_one_is_set(ocr, guarded):
    assert ocr.create(model="other").model == NAME
    with pytest.raises(openai.NotFoundError, match="other"):
        guarded.create(model="other")


def test_metrics(ocr):
    names = ['requests_total{status="200"}', 'requests_total{status="400"}', "completion_tokens_total"]
    names += ["time_to_first_token_seconds_count", "prompt_tokens_total"]
    before = {name: ocr.metric(name) for name in names}
    prompt = ocr.create(n=2).usage.prompt_tokens
    refusal(ocr.post(n=0))
    assert [ocr.metric(name) - before[name] for name in names] == [1, 1, 8, 2, prompt]
    ocr.wait_until_idle()
    assert ocr.metric("kv_blocks_free") == ocr.metric("kv_blocks") > 0


@pytest.mark.parametrize("header", [None, "Bearer", "Bearer firs", "Bearer first1", "Basic first", "first"])
def test_a_wrong_key_is_refused(guarded, header):
    headers = {"authorization": header} if header else {}
    assert (
        refusal(guarded.http.post(CHAT_PATH, json=body(), headers=headers), 401)["code"] == "invalid_api_key"
    )
    refusal(guarded.http.get("/v1/models", headers=headers), 401)


def test_each_key_admits_and_probes_need_none(guarded):
    assert guarded.create().usage.completion_tokens == 4
    assert guarded.http.get("/v1/models", headers={"authorization": "bearer voilà".encode()}).is_success
    assert [guarded.http.get(path).status_code for path in ("/health", "/metrics")] == [200, 200]


def test_a_taken_port(ocr):
    with pytest.raises(InputError, match="cannot listen"):
        run.bind("127.0.0.1", int(ocr.url.rpartition(":")[2]))


REPAIRS = {  # random prompts alone would never reach the engine
    CHAT_PATH: {"messages": user("?"), "max_completion_tokens": 2},
    "/v1/completions": {"prompt": "?", "max_tokens": 2},
    "/v1/image_embeddings": {"images": [data_url(png())]},
    "/v1/documents": {"file": data_url(png()), "task": None, "pages": None, "prompt": "?"},
    "/tokenize": {"prompt": "?", "messages": None},
    "/detokenize": {"tokens": [40]},
}


@pytest.mark.parametrize("path", REPAIRS)
@pytest.mark.parametrize("mode", GenerationMode)
def test_schemathesis_finds_no_server_error(ocr, mode, path):
    operation = schemathesis.openapi.from_dict(ocr.http.get("/openapi.json").json())[path]["POST"]
    statuses = set()

    @settings(max_examples=20, suppress_health_check=list(HealthCheck), phases=[Phase.generate])
    @given(operation.as_strategy(generation_mode=mode), st.booleans())
    def check(case, repaired):
        sent = case.body
        if isinstance(sent, dict):
            sent = sent | {
                key: value for key, value in REPAIRS[path].items() if repaired or key.startswith("max_")
            }
        response = ocr.http.post(path, json=sent if isinstance(sent, dict | list | str | int) else None)
        statuses.add(response.status_code)
        if response.is_success:
            assert "server_error" not in response.text
        else:
            refusal(response, 404 if "model_not_found" in response.text else 400)

    check()
    assert statuses - {200}
    assert 200 in statuses or mode is GenerationMode.NEGATIVE
