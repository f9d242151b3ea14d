"""Names what the frontend puts into FastDeploy's requests for the other processes to read.

FastDeploy ends a reply only at an end token, and writes that over the last token that was sampled. So it is
not told the model's end tokens. It gets `closing_token` instead, which no model can sample. The worker sends
that after the reply's last token, and the frontend leaves it out.
"""

# This key of `logits_processors_args` holds the `ReplyRules`. FastDeploy passes that field on unchanged.
RULES_KEY = "fastdeploy_vl"
# This key of `multimodal_inputs` holds the prompt's images.
IMAGES_KEY = "fastdeploy_vl_images"
# This key of `multimodal_inputs` holds images whose features are wanted, and the file to write them to.
ENCODING_KEY = "fastdeploy_vl_encoding"
# This control method aborts requests on a release whose own way to abort them is unsafe.
ABORT_METHOD = "fastdeploy_vl_abort"


def closing_token(vocab_size: int) -> int:
    """Gives the first id that is not in the vocabulary."""
    return vocab_size
