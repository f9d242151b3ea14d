"""Lets FastDeploy preempt requests when tokens return over ZeroMQ (FD_USE_GET_SAVE_OUTPUT_V1=1)."""

from typing import Any

from fastdeploy.engine.request import RequestStatus
from fastdeploy.output.token_processor import TokenProcessor

from fastdeploy_vl.plugin.folder import SERVED_ARCHITECTURES


class PreemptibleTokenProcessor(TokenProcessor):
    """Only decoding requests are preempted, and that path never marks one so: it would hang when full."""

    def _process_per_token(self, task: Any, *arguments: Any, **options: Any) -> Any:
        if (
            self.cfg.model_config.architectures[0] in SERVED_ARCHITECTURES
            and task.status == RequestStatus.RUNNING_PREFILL
        ):
            task.status = RequestStatus.RUNNING_DECODE
        return super()._process_per_token(task, *arguments, **options)
