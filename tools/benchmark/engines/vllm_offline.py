"""Runs vLLM's engine, and steps it in this process so that its memory is this process's."""

import json
import os
import tempfile
import time
import uuid
from pathlib import Path
from typing import Any

import vllm  # type: ignore[import-not-found]

from tools.benchmark.engines import vllm_shapes
from tools.benchmark.job import Job, Request, Served
from tools.benchmark.workload import conversation, pictures

_MIN_CACHE_BYTES = 512 << 20
_CACHE_BYTES_PER_TOKEN = 64 << 10  # DeepSeek-VL2-tiny takes 60 KiB in bfloat16, the most of the OCR shapes.
_MIN_STEP_TOKENS = 4096
# The config files of shapes, which are models with random weights, are kept here between runs.
_SHAPES_FOLDER = Path(vllm.envs.VLLM_CACHE_ROOT, "fastdeploy_vl_shapes")


class Adapter:
    def __init__(self, job: Job) -> None:
        self.pid = os.getpid()
        self.version = vllm.__version__
        config = json.loads(Path(job.model, "config.json").read_text())
        if not config.get("language_config", {}).get("use_mla", True):
            os.environ["VLLM_MLA_DISABLE"] = "1"
        self._scratch = tempfile.TemporaryDirectory()
        self._llm = vllm.LLM(
            **_model_options(job, Path(self._scratch.name)),
            dtype=job.dtype,
            enforce_eager=job.eager,
            max_model_len=job.context,
            max_num_seqs=max(job.max_requests, 2),
            # A page is encoded and prefilled in one step.
            max_num_batched_tokens=max(job.context, _MIN_STEP_TOKENS),
            kv_cache_memory_bytes=_cache_bytes(job),
            enable_prefix_caching=False,
        )
        if job.has_images and job.random_weights:
            self._processor = self._llm.get_tokenizer()
        elif job.has_images:
            from transformers import AutoProcessor

            self._processor = AutoProcessor.from_pretrained(job.model, trust_remote_code=False)

    def serve(self, requests: list[Request], tokens: int) -> list[Served]:
        engine = self._llm.llm_engine
        served: dict[str, Served] = {}
        for request in requests:
            params = vllm.SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True)
            engine.add_request(uuid.uuid4().hex, self._prompt(request), params)
        while engine.has_unfinished_requests():
            outputs = engine.step()
            now = time.perf_counter()
            for output in outputs:
                earlier = served.get(output.request_id)
                served[output.request_id] = Served(
                    prompt_tokens=len(output.prompt_token_ids),
                    tokens=len(output.outputs[0].token_ids),
                    first=earlier.first if earlier else now,
                    last=now,
                )
        return list(served.values())

    def _prompt(self, request: Request) -> dict[str, Any]:
        if not request.images:
            return {"prompt_token_ids": request.token_ids}
        text = self._processor.apply_chat_template(
            conversation(request), add_generation_prompt=True, tokenize=False
        )
        return {"prompt": text, "multi_modal_data": {"image": pictures(request)}}

    def close(self) -> None:
        del self._llm
        self._scratch.cleanup()


def _cache_bytes(job: Job) -> int:
    """Returns a size of KV cache that holds all requests at once, so that none waits or is preempted."""
    per_token = _CACHE_BYTES_PER_TOKEN * (2 if job.dtype == "float32" else 1)
    return max(_MIN_CACHE_BYTES, job.max_requests * job.context * per_token)


def _register_dots_ocr() -> None:
    """Registers a config class that vLLM has, but looks for in a checkpoint's remote code."""
    from transformers import AutoConfig
    from vllm.transformers_utils.configs.dotsocr import DotsOCRConfig  # type: ignore[import-not-found]

    AutoConfig.register("dots_ocr", DotsOCRConfig, exist_ok=True)


def _model_options(job: Job, scratch: Path) -> dict[str, Any]:
    """Returns the arguments of `vllm.LLM` that say which model it loads."""
    if not job.has_images:
        decoder = _decoder_alone(Path(job.model), scratch)
        if decoder:
            return decoder
    return _whole_model(job)


def _whole_model(job: Job) -> dict[str, Any]:
    source = {"model": job.model}
    if job.random_weights:
        _register_dots_ocr()
        folder = vllm_shapes.write_folder(Path(job.model), _SHAPES_FOLDER)
        source = {"model": str(folder), "load_format": "dummy"}
    return {
        **source,
        "mm_processor_cache_gb": 0,
        "mm_processor_kwargs": job.processor_kwargs,
        "limit_mm_per_prompt": {"image": job.max_images if job.has_images else 0},
        "skip_mm_profiling": True,
    }


def _decoder_alone(model: Path, scratch: Path) -> dict[str, Any] | None:
    """Returns the arguments that load only DeepSeek-VL2's decoder, or None for another type of model.

    vLLM makes random weights for it, whether `model` is a real checkpoint or a shape's.
    """
    whole = json.loads((model / "config.json").read_text())
    if whole.get("model_type") != "deepseek_vl_v2":
        return None
    config = vllm_shapes.deepseek_decoder(whole)
    (scratch / "config.json").write_text(json.dumps(config))
    return {"model": str(scratch), "load_format": "dummy", "skip_tokenizer_init": True}
