"""Work is done once for all choices, and not for a client that has left."""

from fastdeploy_vl import SamplingParams
from fastdeploy_vl.decoding.grammar import Grammar
from fastdeploy_vl.inputs.images import ImageFile
from tests.server.serving import Gate, data_url, png, user, wait_until


def counted(monkeypatch, owner, name):
    calls, function = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *given: calls.append(1) or function(*given))
    return calls


def test_choices_share_their_schema_their_stops_and_their_image(ocr, monkeypatch):
    steps = (Grammar, "__init__"), (SamplingParams, "__post_init__"), (ImageFile, "decode")
    calls = [counted(monkeypatch, *step) for step in steps]
    fields = {"response_format": {"type": "json_object"}, "stop_token_ids": [5] * 99, "n": 8}
    assert len(ocr.post(user("?", data_url(png(777))), **fields).json()["choices"]) == 8
    assert calls == [[1]] * 3


def test_no_further_image_is_decoded_once_the_client_has_left(ocr, monkeypatch):
    calls, gone = counted(monkeypatch, ImageFile, "decode"), 'requests_total{status="499"}'
    before = ocr.metric(gone)
    with Gate() as gate:
        monkeypatch.setattr(ImageFile, "decode", gate.before(ImageFile.decode))
        connection = ocr.begin(user("?", *(data_url(png(shade)) for shade in range(800, 820))))
        gate.wait_until_reached()
        connection.close()
        wait_until(lambda: ocr.metric(gone) > before)
    assert ocr.post(user("?", data_url(png(821))), max_tokens=50, ignore_eos=True).is_success
    ocr.wait_until_idle()
    assert len(calls) == 2
