"""Reads the scheduler's outputs for one reply, and makes them what the embedded engine would have given."""

from typing import Any

from fastdeploy_vl.core.errors import FastDeployVLError
from fastdeploy_vl.decoding.rules import RuledReply
from fastdeploy_vl.plugin.tasks import closing_token


class FollowedReply:
    """One reply, whose tokens come from FastDeploy's scheduler and become text here."""

    def __init__(self, reply: RuledReply, vocab_size: int, end_token: int) -> None:
        """`end_token` is the model's own. It stands last in a reply that the operator aborts."""
        self.reply = reply
        self._vocab_size = vocab_size
        self._end_token = end_token

    @property
    def stopped_at_limit(self) -> bool:
        """Tells whether it ended by itself with its last allowed token. FastDeploy says "length" then."""
        return self.reply.finish_reason == "stop" and len(self.reply.token_ids) == self.reply.max_tokens

    def read(self, output: dict[str, Any], *, stream: bool) -> str:
        """Changes one of FastDeploy's outputs in place, and gives the new text in it.

        It cuts off the tokens after the reply's end, and fills in the text. Without `stream`, the last
        output gets the whole text. It raises if the engine has ended a reply that its rules do not end.
        """
        content = output["outputs"]
        tokens = content["token_ids"]
        text = ""
        kept = 0
        for token in tokens:
            if self.reply.finish_reason or token == closing_token(self._vocab_size):
                break
            text += self.reply.add(token)
            kept += 1
        was_closed = kept < len(tokens)
        del tokens[kept:]
        for column in content.get("top_logprobs") or ():
            del column[kept:]

        if self.reply.finish_reason:
            output["finished"] = True
        elif output["finished"]:
            if "Aborted" in (output.get("error_msg") or ""):
                tokens.append(self._end_token)
            elif was_closed:
                self._raise_cause()
            text += self.reply.flush()

        shows_whole_text = output["finished"] and not stream
        shown = self.reply.text if shows_whole_text else text
        content.update(text=shown, completion_tokens=shown, skipped=False, tool_calls=None)
        if stream:
            content["reasoning_content"] = ""
        return text

    def _raise_cause(self) -> None:
        # The worker closes a reply when no token may come next. The same question raises the same error here.
        self.reply.allowed(self._vocab_size)
        raise FastDeployVLError("FastDeploy's engine ended the reply before it was complete")
