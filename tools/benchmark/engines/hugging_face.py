"""Runs transformers' `generate`. Requests that come together form one batch."""

import os
import time
from typing import Any

import torch
import transformers

from tools.benchmark.job import Job, Request, Served
from tools.benchmark.workload import conversation, pictures


class Adapter:
    def __init__(self, job: Job) -> None:
        torch.set_num_threads(job.threads)
        self.pid = os.getpid()
        self.version = transformers.__version__
        self._options = job.processor_kwargs
        self._processor = transformers.AutoProcessor.from_pretrained(job.model, trust_remote_code=False)
        self._model = transformers.AutoModelForImageTextToText.from_pretrained(
            job.model, dtype=job.dtype, attn_implementation="sdpa", trust_remote_code=False
        )

    def serve(self, requests: list[Request], tokens: int) -> list[Served]:
        inputs = self._inputs(requests)
        times = []

        def note_time(_ids: Any, scores: Any) -> Any:
            times.append(time.perf_counter())
            return scores

        self._model.generate(
            **inputs,
            do_sample=False,
            min_new_tokens=tokens,
            max_new_tokens=tokens,
            logits_processor=[note_time],
        )
        return [Served(len(ids), len(times), times[0], times[-1]) for ids in inputs["input_ids"]]

    def _inputs(self, requests: list[Request]) -> Any:
        """Returns the batch. Its prompts have one length, so they need no padding."""
        if not requests[0].images:
            ids = torch.tensor([request.token_ids for request in requests])
            return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        texts = [
            self._processor.apply_chat_template(conversation(request), add_generation_prompt=True)
            for request in requests
        ]
        images = [pictures(request) for request in requests]
        return self._processor(text=texts, images=images, return_tensors="pt", **self._options)

    def close(self) -> None:
        del self._model
