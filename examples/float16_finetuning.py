"""Fine-tunes a pretrained language model in float16 three ways, beside a float32 run.

Neighbouring float16 numbers near 0.1 are 6e-5 apart, and Adam moves a weight by about its learning rate, 1e-5.
Rounding to nearest therefore puts most weights back where they were. Stochastic rounding keeps the updates on
average, and master weights keep them in a float32 copy, at four more bytes a weight. That run trails by a few
steps, as a float16 weight stays put until its copy has moved half way to the next number.

Every step trains on the same short passage, so the losses show how fast the weights move, not how good the model
gets. The rounding errors have the size and bias of an IPU's, but not its bits.

It needs the `torch-examples` extra, 6 GB of memory and several minutes. The first run downloads about 270 MB.

    python examples/float16_finetuning.py [--model NAME_OR_FOLDER] [--steps N] [--lr RATE]
"""

import argparse
import copy
import sys
from collections.abc import Sequence
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import popxl
from popxl_addons.optimizers import Adam
from popxl_addons.trainer import Step, StepPlan, StepSession

TEXT = (
    "The keeper of the Orrow lighthouse logs the tide in green ink and the wind in red. On Thursdays a ferry "
    "brings her lamp oil, pears and last week's crossword, and takes away a jar of pickled samphire."
)
LOSS_SCALING = 128  # keeps small float16 gradients from becoming zero
RUNS: dict[str, dict[str, Any]] = {
    "float32": {"dtype": torch.float32},
    "nearest": {"dtype": torch.float16},
    "stochastic": {"dtype": torch.float16, "stochastic": True},
    "master": {"dtype": torch.float16, "master_weights": True},
}


def fine_tune(
    module: torch.nn.Module,
    tokens: torch.Tensor,
    steps: int,
    lr: float,
    dtype: torch.dtype,
    stochastic: bool = False,
    master_weights: bool = False,
) -> list[float]:
    """Train a copy of the module on the tokens. Returns the loss before each update."""
    inputs = {"input_ids": tokens, "labels": tokens}
    model = popxl.from_torch(copy.deepcopy(module).to(dtype), {**inputs, "use_cache": False})
    model.ir.options.enableStochasticRounding = stochastic
    plan = StepPlan(
        loss="loss",
        optimizer=lambda w: Adam(w, lr=lr, loss_scaling=LOSS_SCALING, master_weights=master_weights),
        outputs=["loss"],
    )
    with StepSession(Step(model, plan), weights_to_host_on_exit=False) as session:
        return [float(session(**inputs)["loss"]) for _ in range(steps)]


def compare(module: torch.nn.Module, tokens: torch.Tensor, steps: int, lr: float) -> None:
    """Print the losses of the four runs side by side."""
    runs = {}
    for name, settings in RUNS.items():
        print(f"training: {name}", file=sys.stderr)
        runs[name] = fine_tune(module, tokens, steps, lr, **settings)
    print("step" + "".join(f"{name:>12}" for name in runs))
    for step, losses in enumerate(zip(*runs.values(), strict=True), start=1):
        print(f"{step:4}" + "".join(f"{loss:12.3f}" for loss in losses))


def main(argv: Sequence[str] | None = None) -> None:
    """Load the model, and compare the runs on the passage."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name on the Hub, or a folder"
    )
    parser.add_argument("--steps", type=int, default=30, help="how long to train")
    parser.add_argument("--lr", type=float, default=1e-5, help="the learning rate")
    args = parser.parse_args(argv)
    if args.steps < 1 or not args.lr > 0:
        parser.error("--steps and --lr must be positive")
    try:
        # Without dropout, only the arithmetic tells the runs apart.
        module = AutoModelForCausalLM.from_pretrained(args.model).eval()
        tokens = AutoTokenizer.from_pretrained(args.model)(TEXT, return_tensors="pt").input_ids
    except (OSError, ValueError) as error:
        sys.exit(f"cannot use {args.model}: {error}")
    compare(module, tokens, args.steps, args.lr)


if __name__ == "__main__":
    main()
