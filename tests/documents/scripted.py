"""Makes a fixture with random weights say what a test needs."""

from fastdeploy_vl.engine.tasks import Generation


def script_replies(monkeypatch, *replies, before_token=lambda index: None):
    """Each request gets the next reply. All but the choice of tokens is real."""
    waiting, start = list(replies), Generation.__init__

    def scripted(self, prompt, params, processor, context):
        start(self, prompt, params, processor, context)
        ids = processor.tokenizer.backend.encode(waiting.pop(0), add_special_tokens=False).ids
        steps = enumerate([*ids, min(processor.stop_ids)])

        def sample(*_arguments):
            index, token = next(steps)
            before_token(index)
            return token

        self._sampler.sample = sample

    monkeypatch.setattr(Generation, "__init__", scripted)
