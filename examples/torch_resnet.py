"""Runs a pretrained ResNet-50 from Hugging Face over two IPUs through `from_torch`, and compares it with PyTorch.

It needs the `torch-examples` extra. The first run downloads about 100 MB.
"""

import numpy as np
import torch
from sklearn.datasets import load_sample_image
from transformers import AutoModelForImageClassification

import popxl
from popxl_addons.trainer import Step, StepPlan, StepSession

NAME = "microsoft/resnet-50"
MEAN, DEVIATION = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])


def prepared(photo: np.ndarray) -> torch.Tensor:
    """The central square of a `(height, width, 3)` photo, as a batch of one image that the model can read."""
    height, width, _ = photo.shape
    side = min(height, width)
    square = photo[(height - side) // 2 :, (width - side) // 2 :][:side, :side]
    pixels = ((torch.tensor(square) / 255 - MEAN) / DEVIATION).permute(2, 0, 1)[None]
    return torch.nn.functional.interpolate(pixels, (224, 224), mode="bicubic", antialias=True)


def logits_of(module: torch.nn.Module, pixels: torch.Tensor) -> np.ndarray:
    """Run the module with its last stage and its classifier on IPU 1."""
    model = popxl.from_torch(module, pixels, ipus={"resnet.encoder.stages.3": 1})
    with StepSession(Step(model, StepPlan(outputs=["logits"])), "ipu_model") as session:
        return session(pixels)["logits"]


def main() -> None:
    """Classify one of scikit-learn's sample photos both ways."""
    module = AutoModelForImageClassification.from_pretrained(NAME).eval()
    pixels = prepared(load_sample_image("flower.jpg"))
    ours, theirs = logits_of(module, pixels), module(pixels).logits.detach().numpy()
    for name, logits in (("popxl", ours), ("PyTorch", theirs)):
        print(f"{name}: {module.config.id2label[int(logits.argmax())]}")
    print(f"largest difference between logits: {np.abs(ours - theirs).max():.1e}")


if __name__ == "__main__":
    main()
