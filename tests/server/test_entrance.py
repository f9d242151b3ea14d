import logging

import pytest

from fastdeploy_vl import InputError
from fastdeploy_vl.protocol.callers import origins_in
from tests.server.serving import CHAT_PATH, body, refusal, user

APP = "https://app.example"


def test_each_request_has_an_id_and_one_line_without_its_content(ocr, caplog):
    caplog.set_level(logging.INFO, "fastdeploy_vl")
    reply = ocr.http.post(CHAT_PATH, json=body(user("a secret")), headers={"X-Request-Id": "job 41"})
    assert (reply.headers["X-Request-Id"], reply.json()["id"]) == ("job 41", "chatcmpl-job 41")
    others = [
        ocr.post(stream=True),
        ocr.post(user("a secret"), n="secret"),
        ocr.http.get("/a%0Ab?key=secret"),
    ]
    ids = [response.headers["X-Request-Id"] for response in others]
    assert [line.split()[:3] + line.split()[4:5] for line in caplog.messages] == [
        ["POST", CHAT_PATH, "200", "id=job%2041"],
        ["POST", CHAT_PATH, "200", f"id={ids[0]}"],
        ["POST", CHAT_PATH, "400", f"id={ids[1]}"],
        ["GET", "/a%0Ab", "404", f"id={ids[2]}"],
    ]
    assert caplog.messages[0].endswith(
        f"prompt_tokens={reply.json()['usage']['prompt_tokens']} completion_tokens=4"
    )
    assert "secret" not in caplog.text
    assert len(set(ids)) == 3


@pytest.mark.parametrize("keys", [[], ["key"]])
def test_only_allowed_origins_may_read_replies(serve, ocr, keys):
    served, asking = (
        serve("dots-ocr", origins=[APP], api_keys=keys),
        {"Access-Control-Request-Method": "POST"},
    )
    preflight = served.http.options(
        CHAT_PATH, headers={"Origin": APP, "Access-Control-Request-Headers": "authorization", **asking}
    )
    assert (preflight.status_code, preflight.headers["Access-Control-Allow-Origin"]) == (200, APP)
    reply = served.http.post(CHAT_PATH, json=body(), headers={"Origin": APP, "Authorization": "Bearer key"})
    assert (reply.status_code, reply.headers["Access-Control-Allow-Origin"]) == (200, APP)
    for server, origin in ((served, f"{APP}:8443"), (served, f"{APP}.test"), (ocr, APP)):
        response = server.http.options(CHAT_PATH, headers={"Origin": origin, **asking})
        assert response.is_client_error
        assert "Access-Control-Allow-Origin" not in response.headers
    if keys:
        for path in ("/tokenize", "/detokenize", "/v1/completions", "/v1/image_embeddings"):
            refusal(served.http.post(path, json={}), 401)
    else:
        refusal(served.http.get("/health", headers={"Origin": APP, "Host": "app.example"}), 403)


def test_origins_are_read_as_browsers_send_them():
    assert origins_in(['["HTTP://a.test:80/", "*"]', f"{APP}:443,http://[::1]:3000", ""]) == [
        "http://a.test",
        "*",
        APP,
        "http://[::1]:3000",
    ]
    for wrong in ("app.example", f"{APP}/page", "[", "null"):
        with pytest.raises(InputError, match="origin"):
            origins_in([wrong])
