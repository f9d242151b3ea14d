"""One of two tensor-parallel ranks: `python -m tests.in_fastdeploy.rank OUTPUT FIXTURE...`."""

import pickle
import sys
from pathlib import Path

import paddle

from tests.in_fastdeploy.harness import Engine, configure
from tests.support import chat_cases, checkpoint_of

CASES = ("text", "two_images")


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


if __name__ == "__main__":
    paddle.distributed.init_parallel_env()
    results = {fixture: run(fixture, paddle.distributed.get_rank()) for fixture in sys.argv[2:]}
    Path(sys.argv[1]).write_bytes(pickle.dumps(results))
