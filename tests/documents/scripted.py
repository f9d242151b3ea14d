"""Makes a fixture with random weights say what a test needs."""

from fastdeploy_vl.engine.request import Draw
from fastdeploy_vl.engine.tasks import Generation


def script_replies(monkeypatch, *replies, before_token=lambda index: None):
    """Each request gets the next reply. All but the choice of tokens is real."""
    waiting, start = list(replies), Generation.__init__

    def scripted(self, prompt, job, plan, *numbers):
        start(self, prompt, job, plan, *numbers)
        steps = enumerate([*plan.processor.tokenizer.encode(waiting.pop(0)), min(plan.processor.stop_ids)])

        def draws(_count):
            index, token = next(steps)
            before_token(index)
            return [Draw(plan.settings._replace(forced=token))]

        self.draws = draws
        # A rejected draft token would use up a token of the script.
        self.propose_drafts = lambda _max_tokens: []

    monkeypatch.setattr(Generation, "__init__", scripted)
