"""vLLM's engine, stepped in this process so that its memory is this process's."""

import os
import time
import uuid
from typing import Any

import vllm  # type: ignore[import-not-found]

from tools.benchmark.job import Job, Request, Served
from tools.benchmark.workload import conversation, pictures

_LEAST_CACHE_BYTES = 512 << 20
_CACHE_BYTES_PER_TOKEN = 64 << 10


class Adapter:
    def __init__(self, job: Job) -> None:
        self.pid, self.version = os.getpid(), vllm.__version__
        has_images = not job.prompt_tokens or "tiles" in job.scaling
        self._llm = vllm.LLM(
            job.model,
            dtype=job.dtype,
            enforce_eager=job.eager,
            max_model_len=job.context,
            max_num_seqs=max(job.most_requests, 2),
            kv_cache_memory_bytes=max(_LEAST_CACHE_BYTES, job.context * _CACHE_BYTES_PER_TOKEN),
            enable_prefix_caching=False,
            mm_processor_cache_gb=0,
            mm_processor_kwargs=job.processor_kwargs,
            limit_mm_per_prompt={"image": job.most_images if has_images else 0},
            skip_mm_profiling=True,
        )
        if has_images:
            from transformers import AutoProcessor

            self._processor = AutoProcessor.from_pretrained(job.model, trust_remote_code=False)

    def serve(self, requests: list[Request], tokens: int) -> list[Served]:
        engine, served = self._llm.llm_engine, dict[str, Served]()
        for request in requests:
            params = vllm.SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True)
            engine.add_request(uuid.uuid4().hex, self._prompt(request), params)
        while engine.has_unfinished_requests():
            outputs, now = engine.step(), time.perf_counter()
            for output in outputs:
                earlier = served.get(output.request_id)
                counts = len(output.prompt_token_ids), len(output.outputs[0].token_ids)
                served[output.request_id] = Served(*counts, earlier.first if earlier else now, now)
        return list(served.values())

    def _prompt(self, request: Request) -> dict[str, Any]:
        if not request.images:
            return {"prompt_token_ids": request.token_ids}
        text = self._processor.apply_chat_template(conversation(request), add_generation_prompt=True)
        return {"prompt": text, "multi_modal_data": {"image": pictures(request)}}

    def close(self) -> None:
        del self._llm
