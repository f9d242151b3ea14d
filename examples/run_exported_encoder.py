"""Encodes images with Paddle's own predictor.

fastdeploy-vl export HuggingFaceTB/SmolVLM-256M-Instruct encoder
python examples/run_exported_encoder.py encoder tests/golden/images/page.png
"""

import sys

from paddle import inference

from fastdeploy_vl import encoder_inputs


def main(folder: str, *images: str) -> None:
    config = inference.Config(f"{folder}/encoder.json", f"{folder}/encoder.pdiparams")
    predictor = inference.create_predictor(config)
    for image, inputs in zip(images, encoder_inputs(folder, images), strict=True):
        for name in predictor.get_input_names():
            predictor.get_input_handle(name).copy_from_cpu(inputs[name])
        predictor.run()
        features = predictor.get_output_handle("features").copy_to_cpu()
        print(f"{image}: {features.shape}, from {features.min():.5f} to {features.max():.5f}")


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(f"usage: {sys.argv[0]} FOLDER IMAGE...")
    main(*sys.argv[1:])
