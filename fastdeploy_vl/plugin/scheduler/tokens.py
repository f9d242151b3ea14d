"""Mends the faults of FastDeploy's token processor, which collects the workers' tokens."""

from typing import Any

from fastdeploy.engine.request import RequestStatus
from fastdeploy.output.token_processor import TokenProcessor

from fastdeploy_vl.plugin.folder import SERVED_ARCHITECTURES
from fastdeploy_vl.plugin.installation import installed_release
from fastdeploy_vl.plugin.scheduler.aborts import install_safe_aborts


class TokenCollector(TokenProcessor):
    """Collects the tokens of our models. For FastDeploy's other models it behaves as its base class."""

    def __init__(self, cfg: Any, *arguments: Any, **options: Any) -> None:
        super().__init__(cfg, *arguments, **options)
        self._is_ours = cfg.model_config.architectures[0] in SERVED_ARCHITECTURES
        if self._is_ours:
            # Output caching would keep a reply's last block, with a token whose KV was never computed.
            cfg.cache_config.enable_output_caching = False

    def set_resource_manager(self, resource_manager: Any) -> None:
        super().set_resource_manager(resource_manager)
        if not self._is_ours:
            return
        _never_reschedule_finished(resource_manager)
        if not installed_release().aborts_safely:
            install_safe_aborts(resource_manager, self.cached_generated_tokens)

    def _process_per_token(self, task: Any, slot: int, token_ids: Any, result: Any, is_prefill: bool) -> Any:
        """Makes tokens that come over ZeroMQ behave as those that come over the System V queue."""
        if self._is_ours:
            # FastDeploy preempts only the requests that are marked as decoding, and its ZeroMQ path marks
            # none. The scheduler would hang once the KV cache is full.
            if installed_release().marks_decoding and task.status == RequestStatus.RUNNING_PREFILL:
                task.status = RequestStatus.RUNNING_DECODE
            # FastDeploy sets these counts on the first token's result only, but reads usage from the last.
            result.num_cached_tokens = task.num_cached_tokens
            result.num_input_image_tokens = task.multimodal_inputs.get("num_input_image_tokens", 0)
        return super()._process_per_token(task, slot, token_ids, result, is_prefill)

    def _reschedule_preempt_task_use_zmq(self, messages: Any) -> None:
        """Leaves out FastDeploy's guess at which slots are empty, since our worker reports that itself."""
        if not self._is_ours:
            super()._reschedule_preempt_task_use_zmq(messages)


def _never_reschedule_finished(resource_manager: Any) -> None:
    """Stops the resource manager from scheduling a finished request again.

    A request can be preempted between its last token and its removal, which another thread does.
    Its tokens then end in the closing token of `plugin.tasks`, which is not in the vocabulary.
    """
    reschedule = resource_manager.reschedule_preempt_task

    def reschedule_unless_finished(request_id: str, *arguments: Any, **options: Any) -> None:
        request = resource_manager.requests.get(request_id)
        # The closing token is our requests' only end token, so the two lists are equal once it has come.
        has_finished = request is not None and request.output_token_ids[-1:] == request.eos_token_ids
        if not has_finished:
            reschedule(request_id, *arguments, **options)

    resource_manager.reschedule_preempt_task = reschedule_unless_finished
