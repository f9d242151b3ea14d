"""Lists all that the plugin relies on inside FastDeploy, and how the supported releases differ.

No other file asks which release is installed. It asks the `Release` for the behaviour that it needs.

The tables list names by module. Each is a top-level name, or `Class.member`. Parentheses give the parameters
of a method that we override, or call by position. `installation.check_fastdeploy` looks for each name in the
installed source, and a test checks that the plugin uses no private name that is missing here.

A slot is a running request's row in the worker's batch.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

Names = Mapping[str, Sequence[str]]  # The keys are modules within the package `fastdeploy`.


@dataclass(frozen=True)
class Release:
    """Records what sets one supported release of FastDeploy apart from the others."""

    commit: str  # The tests have run against this one.
    own_names: Names  # These come on top of `SHARED_NAMES`.
    # These environment variables must keep the default values given here, since others bypass our checks.
    variables: Mapping[str, int]

    # Whether each server has a System V queue of its own for its tokens. If not, the queue's key takes only
    # the low byte of a port, so two servers on a machine can get each other's tokens. We then use ZeroMQ.
    has_own_token_queue: bool
    # Whether it can abort a request that has no slot yet. If not, `scheduler.aborts` does the aborting.
    aborts_safely: bool
    # Whether it sends control requests, such as a pause, in the form that its scheduler reads.
    pickles_control_requests: bool
    # Whether an idle worker tells the scheduler that it has emptied a slot.
    reports_preemption_when_idle: bool
    # Whether its scheduler preempts only the requests that are marked as decoding.
    marks_decoding: bool
    # Whether --enable-overlap-schedule is sound. If not, a late copy from the GPU can overwrite the flag
    # that says that there is work, and a new request's step is dropped.
    overlaps_safely: bool
    # Whether the penalties find a slot's reply behind its prompt in `token_ids_all`, or alone in `pre_ids`.
    history_has_prompt: bool
    # Whether its default sampler applies top-k. If not, `worker.top_k` adds that.
    applies_top_k: bool
    # Whether `insert_tasks_v1` fills a slot's table of 3D positions. If not, that is left to the method
    # that encodes images, which we replace.
    fills_rope_tables: bool
    # Whether the runner computes positions for FastDeploy's MLA, or the model does, together with a mask.
    runner_gives_positions: bool

    def names(self) -> list[tuple[str, str]]:
        """Gives every name that the plugin needs of this release, each after its module."""
        pairs = []
        for table in (SHARED_NAMES, self.own_names):
            for module, names in table.items():
                pairs += [(module, name) for name in names]
        return pairs


SHARED_NAMES: Names = {
    # These are used by more than one process.
    "envs": [
        "environment_variables.ENABLE_V1_KVCACHE_SCHEDULER",
        "environment_variables.FD_API_KEY",
        "environment_variables.FD_ATTENTION_BACKEND",
        "environment_variables.FD_DEBUG",
        "environment_variables.FD_DISABLE_CHUNKED_PREFILL",
        "environment_variables.FD_ENABLE_ASYNC_LLM",
        "environment_variables.FD_ENABLE_INTERNAL_ADAPTER",
        "environment_variables.FD_ENABLE_MODEL_LOAD_CACHE",
        "environment_variables.FD_ENABLE_RETURN_TEXT",
        "environment_variables.FD_PD_REORDER",
        "environment_variables.FD_USE_GET_SAVE_OUTPUT_V1",
    ],
    "config": [
        "PREEMPTED_TOKEN_ID",
        "CacheConfig.enable_output_caching",
        "EarlyStopConfig.enable_early_stop",
        "ModelConfig.enable_mm",
        "ParallelConfig.enable_chunked_moe",
        "ParallelConfig.use_sequence_parallel_moe",
        "RoutingReplayConfig.enable_routing_replay",
    ],
    "engine.request": [
        "ControlRequest.args",
        "ImagePosition",
        "Request.num_total_tokens",
        "Request.output_token_ids",
        "Request.prefill_end_index",
        "Request.prefill_start_index",
        "RequestOutput",
        "RequestStatus.ABORT",
        "RequestStatus.PREEMPTED",
        "RequestType.DECODE",
        "RequestType.EXTEND",
        "RequestType.PREFILL",
    ],
    # These are used by the frontend.
    "utils": ["ParameterError", "api_server_logger", "parse_quantization"],
    "entrypoints.openai.api_server": ["app", "args", "tokens"],
    "entrypoints.openai.protocol": ["ChatCompletionRequest", "CompletionRequest"],
    "entrypoints.openai.serving_models": [
        "OpenAIServingModels.is_supported_model",
        "OpenAIServingModels.list_models",
        "OpenAIServingModels.model_name",
    ],
    "entrypoints.openai.utils": [
        "DealerConnectionManager.get_connection(request_id, num_choices)",
        "DealerConnectionManager.request_map",
    ],
    "entrypoints.engine_client": [
        "EngineClient.connection_manager",
        "EngineClient.data_processor",
        "EngineClient.enable_logprob",
        "EngineClient.fd_config",
        "EngineClient.max_model_len",
        "EngineClient.valid_parameters(data)",
    ],
    # These are used by the scheduler.
    "engine.sched.resource_manager_v1": [
        "ResourceManagerV1.requests",
        "ResourceManagerV1.reschedule_preempt_task(request_id, process_func)",
    ],
    "output.token_processor": [
        "TokenProcessor._process_per_token(task, batch_id, token_ids, result, is_prefill)",
        "TokenProcessor._reschedule_preempt_task_use_zmq(datas)",
        "TokenProcessor.set_resource_manager(resource_manager)",
    ],
    # These are used by the workers.
    "worker.gpu_model_runner": [
        "GPUModelRunner._dummy_prefill_inputs(input_length_list, max_dec_len_list, block_num)",
        "GPUModelRunner._process_mm_features(request_list)",
        "GPUModelRunner.extract_vision_features(multi_vision_inputs)",
        "GPUModelRunner.insert_tasks_v1(req_dicts, num_running_requests)",
        "GPUModelRunner.load_model()",
        "GPUModelRunner.num_gpu_blocks",
        "GPUModelRunner.profile_run()",
        "GPUModelRunner.sampler",
        "GPUModelRunner.share_inputs",
    ],
    "worker.input_batch": [
        "InputBatch.block_tables",
        "InputBatch.cu_seqlens_q",
        "InputBatch.ids_remove_padding",
        "InputBatch.last_preempted_idx",
        "InputBatch.logits_processors",
        "InputBatch.max_dec_len",
        "InputBatch.min_dec_len",
        "InputBatch.prompt_lens",
        "InputBatch.rope_emb",
        "InputBatch.sampled_token_ids",
    ],
    "worker.output": ["SamplerOutput.sampled_token_ids"],
    "model_executor.forward_meta": [
        "ForwardMeta.batch_id_per_token",
        "ForwardMeta.block_tables",
        "ForwardMeta.caches",
        "ForwardMeta.cu_seqlens_q",
        "ForwardMeta.ids_remove_padding",
        "ForwardMeta.max_len_tensor_cpu",
        "ForwardMeta.seq_lens_decoder",
        "ForwardMeta.seq_lens_encoder",
        "ForwardMeta.seq_lens_this_time",
        "ForwardMeta.step_use_cudagraph",
    ],
    "model_executor.graph_optimization.decorator": ["support_graph_optimization"],
    "model_executor.layers.activation": ["SiluAndMul"],
    "model_executor.layers.attention.attention": ["Attention"],
    "model_executor.layers.linear": [
        "ColumnParallelLinear",
        "KVBatchLinear.process_weights_after_loading()",
        "MergedColumnParallelLinear",
        "QKVParallelLinear",
        "ReplicatedLinear",
        "RowParallelLinear",
    ],
    "model_executor.layers.moe.moe": [
        "FusedMoE.expert_id_offset",
        "FusedMoE.gate_correction_bias",
        "FusedMoE.num_local_experts",
    ],
    "model_executor.layers.normalization": ["RMSNorm"],
    "model_executor.layers.sample.meta_data": ["SamplingMetadata.seed", "SamplingMetadata.step_idx"],
    "model_executor.layers.quantization.weight_only": [
        "MacheteWeightOnlyLinearMethod",
        "WeightOnlyConfig.group_size",
        "query_machete_supported_group_size",
    ],
    "model_executor.model_loader.default_loader_v1": ["get_weight_iterator"],
    "model_executor.models.deepseek_v3": [
        "DeepseekV3MLAAttention.kv_a_layernorm",
        "DeepseekV3MLAAttention.kv_b_proj",
        "DeepseekV3MLAAttention.kv_b_proj_bmm",
        "DeepseekV3MLAAttention.o_proj",
        "DeepseekV3MLAAttention.q_a_layernorm",
        "DeepseekV3MLAAttention.q_b_proj",
        "DeepseekV3MLAAttention.qkv_a_proj_with_mqa",
    ],
    "model_executor.models.model_base": [
        "ModelCategory.MULTIMODAL",
        "ModelForCasualLM",
        "ModelRegistry.register_model_class",
    ],
    "model_executor.models.paddleocr_vl.paddleocr_vl": [
        "PaddleOCRVLForConditionalGeneration.get_input_embeddings"
        "(ids_remove_padding, image_features, forward_meta)",
        "PaddleOCRVLModel.get_input_embeddings(ids_remove_padding, forward_meta)",
    ],
    "model_executor.utils": ["default_weight_loader", "process_weights_after_loading"],
}

_RELEASE_2_5 = Release(
    commit="39f69125d4c37e6ccac7a4d58205fa864b4e6d07",
    own_names={
        "envs": ["environment_variables.ENABLE_V1_DATA_PROCESSOR"],
        "engine.common_engine": ["EngineService.run_control_method(control_req)"],
        "engine.resource_manager": [
            "ResourceManager.abort_req_ids_set",
            "ResourceManager.req_dict",
            "ResourceManager.stop_flags",
            "ResourceManager.tasks_list",
        ],
        "engine.sched.resource_manager_v1": [
            "ResourceManagerV1._free_blocks(request)",
            "ResourceManagerV1._prepare_preempt_task(request)",
            "ResourceManagerV1.lock",
            "ResourceManagerV1.running",
            "ResourceManagerV1.schedule()",
            "ResourceManagerV1.waiting",
        ],
        "entrypoints.engine_client": ["EngineClient.run_control_method(request)", "EngineClient.zmq_client"],
        "entrypoints.openai.utils": ["DealerConnectionManager.cleanup_request(request_id)"],
        "inter_communicator.zmq_client": ["ZmqClientBase.send_json", "ZmqClientBase.send_pyobj"],
        "model_executor.models.deepseek_v3": [
            "DeepseekV3MLAAttention.forward(forward_meta, hidden_states, position_ids, mask_encoder_batch)",
            "get_position_ids_and_mask_encoder_batch",
        ],
        "model_executor.layers.sample.sampler": ["top_k_top_p_sampling"],
        "model_executor.layers.sample.ops.top_k_top_p_sampling": [
            "top_k_top_p_sampling",
            "top_k_renorm_probs",
        ],
        "output.token_processor": ["TokenProcessor.cached_generated_tokens"],
        "scheduler.local_scheduler": ["LocalScheduler.put_results(results)", "LocalScheduler.requests"],
        "worker.gpu_model_runner": [
            "GPUModelRunner._save_model_output(model_output_data, sampler_output, post_process_event)",
            "GPUModelRunner.prepare_rope3d(position_ids, max_len_lst, cumsum_seqlens)",
            "set_stop",
        ],
        "worker.input_batch": ["InputBatch.not_need_stop", "InputBatch.pre_ids"],
    },
    variables={"ENABLE_V1_DATA_PROCESSOR": 0},
    has_own_token_queue=False,
    aborts_safely=False,
    pickles_control_requests=False,
    reports_preemption_when_idle=False,
    marks_decoding=False,
    overlaps_safely=False,
    history_has_prompt=False,
    applies_top_k=False,
    fills_rope_tables=False,
    runner_gives_positions=False,
)

_RELEASE_2_6 = Release(
    commit="0a5d4b65d4dfd86a745b5b2b825112ff09c7d25b",
    own_names={
        "envs": ["environment_variables.ZMQ_SEND_BATCH_DATA"],
        "config": [
            "ModelConfig.enable_keep_sampling_mask",
            "ParallelConfig.enable_flashinfer_allreduce_fusion",
        ],
        "engine.request": ["RequestStatus.RUNNING_DECODE", "RequestStatus.RUNNING_PREFILL"],
        "entrypoints.engine_client": ["EngineClient._send_task(task)"],
        "model_executor.forward_meta": ["ForwardMeta.position_ids"],
        "model_executor.models.deepseek_v3": [
            "DeepseekV3MLAAttention.forward(forward_meta, hidden_states, position_ids)"
        ],
        "worker.gpu_model_runner": ["GPUModelRunner._save_model_output(model_output_data, sampler_output)"],
        "worker.input_batch": ["InputBatch.token_ids_all"],
    },
    variables={"ZMQ_SEND_BATCH_DATA": 1},
    has_own_token_queue=True,
    aborts_safely=True,
    pickles_control_requests=True,
    reports_preemption_when_idle=True,
    marks_decoding=True,
    overlaps_safely=True,
    history_has_prompt=True,
    applies_top_k=True,
    fills_rope_tables=True,
    runner_gives_positions=True,
)

RELEASES = {"2.5": _RELEASE_2_5, "2.6": _RELEASE_2_6}
PUBLISHED_VERSION = "2.5.0"  # This one has a wheel and an image.


def release_of(version: str) -> Release | None:
    """Gives the release of a version such as 2.5.0, if it is supported."""
    major_minor = ".".join(version.split(".")[:2])
    return RELEASES.get(major_minor)
