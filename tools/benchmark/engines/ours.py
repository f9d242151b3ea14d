"""Runs this project, through `Predictor`."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import fastdeploy_vl
from fastdeploy_vl import Predictor, SamplingParams
from tools.benchmark.job import Job, Request, Served
from tools.benchmark.workload import Workload, conversation


class Adapter:
    def __init__(self, job: Job) -> None:
        self.pid = os.getpid()
        self.version = fastdeploy_vl.__version__
        self._job = job
        self._predictor = Predictor(
            job.model,
            device="cpu",
            dtype=job.dtype,
            quantization=job.quantization,
            max_num_seqs=max(job.max_requests, 2),
            enable_prefix_caching=False,
            mm_processor_kwargs=job.processor_kwargs,
            num_threads=job.threads,
        )

    def serve(self, requests: list[Request], tokens: int) -> list[Served]:
        params = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True)

        def serve_one(request: Request) -> Served:
            if request.images:
                reply = self._predictor.chat(conversation(request), params)
            else:
                reply = self._predictor.generate(request.token_ids, params=params)
            now = time.perf_counter()
            decode_s = reply.timings.total - reply.timings.first_token
            return Served(len(reply.prompt_token_ids), len(reply.token_ids), now - decode_s, now)

        with ThreadPoolExecutor(len(requests)) as pool:
            return list(pool.map(serve_one, requests))

    def achieved(self, result: dict[str, Any]) -> dict[str, Any]:
        """Returns the bandwidth and FLOPS behind the measured rates, also for the points of `scaling`."""
        from tools.benchmark import costs

        job = self._job
        decoder = costs.DecoderCost.of(job.model, job.dtype, job.quantization)
        image_flop = 0
        if job.has_images:
            (request,) = Workload(job).requests(job.point("tiles", 1))
            image_flop = costs.tower_flop(job.model, conversation(request), job.processor_kwargs)

        def rates(row: dict[str, Any], images: int) -> dict[str, float]:
            mean_context = row["prompt_tokens"] + job.tokens / 2
            token_bytes = decoder.bytes_per_token(mean_context)
            prefill_flop = decoder.prefill_flop(row["prompt_tokens"])
            tower_flop = images * image_flop
            return {
                "mb_per_token": token_bytes / 1e6,
                "decode_gb_s": token_bytes * row["decode_tok_s"] / 1e9,
                "tower_gflop": tower_flop / 1e9,
                "decoder_gflop": prefill_flop / 1e9,
                "ttft_gflops": (tower_flop + prefill_flop) / row["ttft_s"] / 1e9,
            }

        scaling = []
        for row in result["scaling"]:
            point = job.point(row["axis"], row["value"])
            if point.requests == 1:
                row = row | rates(row, point.images)
            scaling.append(row)
        return rates(result, job.point().images) | {"scaling": scaling}

    def close(self) -> None:
        self._predictor.close()
