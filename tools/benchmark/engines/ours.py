"""This project, through `Predictor`."""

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
        self.pid, self.version, self._job = os.getpid(), fastdeploy_vl.__version__, job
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

        def one(request: Request) -> Served:
            if request.images:
                reply = self._predictor.chat(conversation(request), params)
            else:
                reply = self._predictor.generate(request.token_ids, params=params)
            now, decoding = time.perf_counter(), reply.timings.total - reply.timings.first_token
            return Served(len(reply.prompt_token_ids), len(reply.token_ids), now - decoding, now)

        with ThreadPoolExecutor(len(requests)) as pool:
            return list(pool.map(one, requests))

    def achieved(self, result: dict[str, Any]) -> dict[str, Any]:
        """The bandwidth and FLOPS behind the measured rates, also for each point of `scaling`."""
        from tools.benchmark import costs

        job, tower = self._job, 0
        decoder = costs.DecoderCost.of(job.model, job.dtype, job.quantization)
        if not job.prompt_tokens or "tiles" in job.scaling:
            (request,) = Workload(job).requests(job.point("tiles", 1))
            tower = costs.tower_flop(job.model, conversation(request), job.processor_kwargs)

        def rates(row: dict[str, Any], images: int) -> dict[str, float]:
            prompt = row["prompt_tokens"]
            read, prefill = decoder.bytes_per_token(prompt + job.tokens / 2), decoder.prefill_flop(prompt)
            return {
                "mb_per_token": read / 1e6,
                "decode_gb_s": read * row["decode_tok_s"] / 1e9,
                "tower_gflop": images * tower / 1e9,
                "decoder_gflop": prefill / 1e9,
                "ttft_gflops": (images * tower + prefill) / row["ttft_s"] / 1e9,
            }

        points = [(row, job.point(row["axis"], row["value"])) for row in result["scaling"]]
        scaling = [row | rates(row, point.images) if point.requests == 1 else row for row, point in points]
        return rates(result, job.point().images) | {"scaling": scaling}

    def close(self) -> None:
        self._predictor.close()
