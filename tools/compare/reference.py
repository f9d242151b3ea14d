"""Computes the logprobs that the implementation by a model's authors gives to the tokens of our replies.

An interpreter that has their code runs it: reference.py JOB.json ANSWERS.json.

The job has the model's `folder` and `model_type`, a `prompt`, `processor_kwargs`, an optional `dtype`, and
`cases`. A case has the path of an `image`, the `token_ids` of our reply, and `best_ids`, which lists for each
step the tokens whose logprobs are wanted. The answers are a list, with the result of `follow` for each case.
"""

import importlib
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from PIL import Image, ImageOps

# Each loader below returns such a function. Given an image, it returns the prompt's ids, the model that
# generates, and the arguments for its `generate`.
Prepare = Callable[[Image.Image], tuple[Any, Any, dict[str, Any]]]


def native(job: dict[str, Any]) -> Prepare:
    """Loads one of transformers' own models. Only these take another dtype than float32."""
    folder = job["folder"]
    dtype = getattr(torch, job.get("dtype", "float32"))
    # The slow processor resizes with Pillow, as we do. torchvision rounds differently.
    processor = transformers.AutoProcessor.from_pretrained(folder, use_fast=False, trust_remote_code=False)
    model = _load(transformers.AutoModelForImageTextToText, folder, dtype, trust_remote_code=False)
    parts = [{"type": "image"}, {"type": "text", "text": job["prompt"]}]
    text = processor.apply_chat_template([{"role": "user", "content": parts}], add_generation_prompt=True)

    def prepare(image: Image.Image) -> tuple[Any, Any, dict[str, Any]]:
        inputs = processor(text=[text], images=[image], return_tensors="pt", **job["processor_kwargs"])
        return inputs["input_ids"], model, dict(inputs.to(dtype))

    return prepare


def dots_ocr(job: dict[str, Any]) -> Prepare:
    folder = job["folder"]
    processor = transformers.AutoProcessor.from_pretrained(folder, use_fast=False, trust_remote_code=True)
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=True)
    config.vision_config.attn_implementation = "sdpa"  # Flash attention has no float32.
    model = _load(transformers.AutoModelForCausalLM, folder, config=config, trust_remote_code=True)
    # Unless told otherwise, the tower casts its pixels to bfloat16.
    model.vision_tower.register_forward_pre_hook(
        lambda _tower, arguments, named: (arguments, named | {"bf16": False}), with_kwargs=True
    )
    message = {"role": "user", "content": "<|img|><|imgpad|><|endofimg|>" + job["prompt"]}
    text = processor.apply_chat_template([message], add_generation_prompt=True, tokenize=False)

    def prepare(image: Image.Image) -> tuple[Any, Any, dict[str, Any]]:
        inputs = processor(text=[text], images=[image], return_tensors="pt", **job["processor_kwargs"])
        return inputs["input_ids"], model, dict(inputs)

    return prepare


def deepseek_vl2(job: dict[str, Any]) -> Prepare:
    code = importlib.import_module("deepseek_vl2.models")
    model = _load(code.DeepseekVLV2ForCausalLM, job["folder"])
    processor = code.DeepseekVLV2Processor.from_pretrained(job["folder"])
    turns = [
        {"role": "<|User|>", "content": "<image>\n" + job["prompt"]},
        {"role": "<|Assistant|>", "content": ""},
    ]
    return _deepseek(processor, model, model.language, turns)


def deepseek_vl(job: dict[str, Any]) -> Prepare:
    code = importlib.import_module("deepseek_vl.models")
    model = _load(code.MultiModalityCausalLM, job["folder"])
    processor = code.VLChatProcessor.from_pretrained(job["folder"])
    turns = [
        {"role": "User", "content": "<image_placeholder>" + job["prompt"]},
        {"role": "Assistant", "content": ""},
    ]
    return _deepseek(processor, model, model.language_model, turns)


def _deepseek(processor: Any, model: Any, decoder: Any, turns: list[dict[str, str]]) -> Prepare:
    def prepare(image: Image.Image) -> tuple[Any, Any, dict[str, Any]]:
        batch = processor(conversations=turns, images=[image]).to("cpu", torch.float32)
        ids = batch.input_ids.clone()
        end = processor.tokenizer.eos_token_id
        inputs = {
            "inputs_embeds": model.prepare_inputs_embeds(**batch),
            "attention_mask": batch.attention_mask,
        }
        tokens = {"bos_token_id": processor.tokenizer.bos_token_id, "eos_token_id": end, "pad_token_id": end}
        return ids, decoder, inputs | tokens

    return prepare


def _load(model_class: Any, folder: str, dtype: Any = torch.float32, **options: Any) -> Any:
    return model_class.from_pretrained(folder, torch_dtype=dtype, **options).eval()


def follow(prepare: Prepare, case: dict[str, Any]) -> dict[str, Any]:
    """Scores one case by teacher forcing: at each step, the model is made to choose our token.

    Returns the reference's `prompt_token_ids` and its `logprobs`. Each step of those is a list of
    [token, logprob] pairs, for the step's `best_ids` and for the reference's own likeliest token.
    """
    with Image.open(case["image"]) as file:
        upright = ImageOps.exif_transpose(file) or file
        ids, model, inputs = prepare(upright.convert("RGB"))
    forced = iter(case["token_ids"])

    def force(_ids: Any, scores: Any) -> Any:
        only = torch.full_like(scores, -torch.inf)
        only[:, next(forced)] = 0
        return only

    output = model.generate(
        **inputs,
        do_sample=False,
        use_cache=True,  # granite-docling's settings turn it off.
        max_new_tokens=len(case["token_ids"]),
        logits_processor=[force],
        output_logits=True,
        return_dict_in_generate=True,
    )
    steps = []
    for logits, wanted in zip(output.logits, case["best_ids"], strict=False):
        logprobs = logits[0].double().log_softmax(-1)
        tokens = {*wanted, int(logprobs.argmax())}
        steps.append([[token, float(logprobs[token])] for token in tokens])
    return {"prompt_token_ids": ids[0].tolist(), "logprobs": steps}


def main() -> None:
    job = json.loads(Path(sys.argv[1]).read_text())
    authors = {"deepseek_vl_v2": deepseek_vl2, "multi_modality": deepseek_vl, "dots_ocr": dots_ocr}
    with torch.no_grad():
        load_model = authors.get(job["model_type"], native)
        prepare = load_model(job)
        answers = [follow(prepare, case) for case in job["cases"]]
    Path(sys.argv[2]).write_text(json.dumps(answers))


if __name__ == "__main__":
    main()
