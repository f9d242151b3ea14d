"""Makes tokens that return over ZeroMQ (FD_USE_GET_SAVE_OUTPUT_V1=1) behave as those of the default queue."""

from typing import Any

from fastdeploy.engine.request import RequestStatus
from fastdeploy.output.token_processor import TokenProcessor

from fastdeploy_vl.plugin.folder import SERVED_ARCHITECTURES


class PreemptibleTokenProcessor(TokenProcessor):
    def _process_per_token(self, task: Any, slot: int, token_ids: Any, result: Any, is_prefill: bool) -> Any:
        if self.cfg.model_config.architectures[0] in SERVED_ARCHITECTURES:
            # Only decoding requests are preempted, and this path never marks one so: it would hang when full.
            if task.status == RequestStatus.RUNNING_PREFILL:
                task.status = RequestStatus.RUNNING_DECODE
            # It gives these with the first token, and a whole reply's usage is taken from the last.
            result.num_cached_tokens = task.num_cached_tokens
            result.num_input_image_tokens = (task.multimodal_inputs or {}).get("num_input_image_tokens", 0)
        return super()._process_per_token(task, slot, token_ids, result, is_prefill)
