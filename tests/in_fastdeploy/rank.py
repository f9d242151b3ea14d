"""One of two tensor-parallel ranks: `python -m tests.in_fastdeploy.rank OUTPUT FIXTURE...`."""

import inspect
import pickle
import sys
from pathlib import Path

import paddle
from fastdeploy.model_executor.layers.moe.ep import DeepEPEngine

from fastdeploy_vl.models.registry import open_family
from fastdeploy_vl.plugin import choice
from tests.in_fastdeploy.harness import Engine, configure
from tests.in_fastdeploy.shim import deep_ep, experts
from tests.support import chat_cases, checkpoint_of

CASES = ("text", "two_images")
SPREAD = ("deepseek-vl2-mla", "deepseek-vl2-noaux")


def parameters(model):
    """FastDeploy's parameters, by the names of the tensors that were loaded into each."""
    names = {}
    for source in model.sources:
        names.setdefault((source.layer, source.parameter), []).append(source.name)
    return {tuple(group): getattr(*owner).numpy() for owner, group in names.items()}


def run(fixture, rank):
    engine = Engine(configure(checkpoint_of(fixture), rank, tensor_parallel_size=2), rank)
    encoder, encoded = engine.model.image_encoder, []
    encode = encoder.encode

    def watched(images, share):
        def watched_share(count, work):
            return share(count, lambda own: encoded.append((count, list(own))) or work(own))

        return encode(images, watched_share)

    encoder.encode = watched
    replies = engine.answer([chat_cases(fixture)[name] for name in CASES])
    return {"replies": replies, "encoded": encoded, "parameters": parameters(engine.model)}


def spread_experts(fixture, rank):
    """With the fixture's sizes put among those that are compiled."""
    decoder = open_family(checkpoint_of(fixture)).decoder
    choice._DEEP_EP_HIDDEN_SIZES = deep_ep.HIDDEN_SIZES = [decoder.hidden]
    choice._EXPERTS_PER_RANK = experts.EXPERTS_PER_RANK = [decoder.mixture.experts.count // 2]
    inspect.getclosurevars(DeepEPEngine).nonlocals["instances"].clear()  # it keeps the last model's sizes
    config = configure(checkpoint_of(fixture), rank, tensor_parallel_size=2, enable_expert_parallel=True)
    engine = Engine(config, rank)
    with paddle.no_grad():
        engine.worker.execute_model(None, 0)  # with expert parallelism a rank also steps while it is idle
    return engine.answer([chat_cases(fixture)[name] for name in CASES])


if __name__ == "__main__":
    paddle.distributed.init_parallel_env()
    rank = paddle.distributed.get_rank()
    results = {fixture: run(fixture, rank) for fixture in sys.argv[2:]}
    results |= {("spread", fixture): spread_experts(fixture, rank) for fixture in SPREAD}
    Path(sys.argv[1]).write_bytes(pickle.dumps(results))
