"""FastDeploy's scheduler, worker and token processor in one process, stepped by hand."""

import functools
import itertools
import json
import os
import pickle
import queue
import sys
import time
from concurrent import futures
from dataclasses import dataclass, field
from unittest import mock

import numpy as np
import paddle
from fastdeploy.engine.common_engine import TokenProcessor
from fastdeploy.engine.request import Request, RequestType
from fastdeploy.engine.sched.resource_manager_v1 import ResourceManagerV1
from fastdeploy.input.preprocess import InputPreprocessor
from fastdeploy.inter_communicator import IPCSignal
from fastdeploy.worker import worker_process
from fastdeploy.worker.gpu_worker import GpuWorker

from fastdeploy_vl.layers.kit import LatentHeads
from fastdeploy_vl.models.registry import open_family
from fastdeploy_vl.plugin.folder import is_native, prepare_folder
from fastdeploy_vl.plugin.installation import installed_release
from tests.in_fastdeploy.messages import inlined
from tests.support import TOLERANCE

RELEASE = installed_release()
_numbers = itertools.count()
_join_ranks = functools.cache(worker_process.init_distributed_environment)


@dataclass
class Reply:
    prompt_token_ids: list
    images: list  # the positions that each spans
    token_ids: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    chunks: list = field(default_factory=list)
    preempted_at: list = field(default_factory=list)  # how many tokens it had each time
    finished: bool = False


def words(flags, joiner="_"):
    """A flag that is True takes no value."""
    named = {f"--{name.replace('_', joiner)}": value for name, value in flags.items() if value}
    return [name if value is True else f"{name}={value}" for name, value in named.items()]


def configure(checkpoint, rank=0, dtype="bfloat16", **flags):
    """The configuration that a worker makes from its command line."""
    family = open_family(checkpoint)
    latent = isinstance(family.decoder.attention, LatentHeads)
    os.environ["FD_ATTENTION_BACKEND"] = "MLA_ATTN" if latent else "APPEND_ATTN"
    if scheme := flags.get("quantization"):
        flags["quantization"] = json.dumps({"quantization": scheme})
    flags = {
        "model": checkpoint if is_native(family.checkpoint) else prepare_folder(family, dtype),
        "max_model_len": 2048,
        "max_num_seqs": 4,
        "max_num_batched_tokens": 256,
        "num_gpu_blocks_override": 128,
        "enable_chunked_prefill": True,
        "enable_prefix_caching": True,
        "enable_overlap_schedule": RELEASE.overlaps_safely,
        "enable_logprob": True,
        "speculative_config": "{}",
        "load_choices": "default_v1",
        "engine_worker_queue_port": 20000 + (os.getpid() * 100 + next(_numbers)) % 40000,  # names its signals
        "eos_tokens_lens": 1,
        "ori_vocab_size": family.decoder.vocab_size,
    } | flags
    os.environ["FD_USE_GET_SAVE_OUTPUT_V1"] = "1"  # as `serve` sets it for logprobs
    os.environ["FD_TP_GROUP_GID_OFFSET"] = str(1000 + next(_numbers))  # Paddle takes a group id only once
    with mock.patch.object(sys, "argv", ["worker", *words(flags)]):
        arguments = worker_process.parse_args()
    return worker_process.initialize_fd_config(arguments, arguments.tensor_parallel_size, rank)


def ready_signal(config):
    """A runner expects the engine to have made it."""
    parallel = config.parallel_config
    flags, port = np.zeros(parallel.tensor_parallel_size, np.int32), parallel.local_engine_worker_queue_port
    return IPCSignal("cache_ready_signal", flags, np.int32, port, create=True)


class Engine:
    @paddle.no_grad()
    def __init__(self, config, rank=0):
        self.config, ranks = config, config.parallel_config.tensor_parallel_size
        self._ready = ready_signal(config)
        if ranks == 1:
            _join_ranks()  # FastDeploy's own embeddings ask for the group, even of one
        self.processor = InputPreprocessor(config.model_config).create_processor()
        self.worker = GpuWorker(config, rank, rank)
        self.worker.init_device()
        self.worker.load_model()
        self.worker.initialize_cache(config.cache_config.total_block_num)
        self.worker.graph_optimize_and_warm_up_model()
        self.runner, self.model = self.worker.model_runner, self.worker.get_model()
        self._outputs = self.runner.async_output_queue = queue.Queue()  # read here, and not by a thread
        # A worker's configuration lacks these two. One is only logged, and the other is off by default.
        config.cache_config.bytes_per_token_per_layer = config.cache_config.max_processor_cache = 0
        self.scheduler = ResourceManagerV1(config.scheduler_config.max_num_seqs, config, ranks, "mixed")
        self._tokens = TokenProcessor(config, None, None, None)
        self._tokens.set_resource_manager(self.scheduler)

    def answer(self, cases):
        """Asks for as many tokens as were recorded. A case may have further `fields` of the request."""
        replies = dict(self._add(case) for case in cases)
        for _ in range(2000):
            if all(reply.finished for reply in replies.values()):
                return list(replies.values())
            self._step(replies)
        raise AssertionError("the scheduler hangs")

    def _add(self, case):
        fields = {
            "request_id": f"request-{next(_numbers)}",
            "messages": inlined(case),
            "temperature": 0,
            "max_tokens": len(case["token_ids"]),
            "logprobs": 20,
        } | case.get("fields", {})
        fields = self.processor.process_request_dict(fields, self.config.model_config.max_model_len)
        request = Request.from_dict(fields | {"prompt_token_ids_len": len(fields["prompt_token_ids"])})
        for name in request.metrics.__dataclass_fields__:
            if name.endswith("_time"):  # which the parts between HTTP and the scheduler would stamp
                setattr(request.metrics, name, time.time())
        self.scheduler.add_request(request)
        futures.wait(request.async_process_futures)  # else the order of admission would be a matter of chance
        spans = (request.multimodal_inputs or {}).get("mm_positions", [])
        images = [range(span.offset, span.offset + span.length) for span in spans]
        return request.request_id, Reply(list(request.prompt_token_ids), images)

    @paddle.no_grad()
    def _step(self, replies):
        tasks, errors = self.scheduler.schedule()
        assert not errors
        for task in tasks:
            reply = replies[task.request_id]
            if task.task_type == RequestType.PREFILL:
                reply.chunks.append(range(task.prefill_start_index, task.prefill_end_index))
            elif task.task_type == RequestType.PREEMPTED:
                reply.preempted_at.append(len(reply.token_ids))
        tasks = pickle.loads(pickle.dumps(tasks))
        if tasks:
            self._slots = self.scheduler.get_real_bsz()
            self.worker.preprocess_new_task(tasks, self._slots)
        self.worker.execute_model(tasks or None, self._slots)
        for result in self._tokens._process_batch_output_use_zmq(self._sampled()):
            reply = replies[result.request_id]
            output = self.processor.process_response_dict(result.to_dict())["outputs"]
            reply.token_ids += output["token_ids"]
            ids, logprobs, _ranks = output["top_logprobs"]
            reply.logprobs += [dict(zip(*row, strict=True)) for row in zip(ids, logprobs, strict=True)]
            reply.finished = result.finished
        self.scheduler.finish_execution_pool.submit(int).result()

    def _sampled(self):
        """Only the first rank reports tokens, so it tells the others' schedulers."""
        sampled = [[item for _ in range(self._outputs.qsize()) for item in self._outputs.get()]]
        if self.config.parallel_config.tensor_parallel_size > 1:
            paddle.distributed.broadcast_object_list(sampled, 0)
        return sampled[0]


def assert_recorded(reply, case):
    assert reply.prompt_token_ids == case["prompt_token_ids"]
    assert reply.token_ids == case["token_ids"], case["name"]
    for found, recorded in zip(reply.logprobs, case["logprobs"], strict=True):
        tokens, values = zip(*recorded, strict=True)
        np.testing.assert_allclose([found[token] for token in tokens], values, rtol=0, atol=TOLERANCE)
