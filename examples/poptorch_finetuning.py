"""Fine-tunes DistilBERT as a pipeline over four IPUs with ordinary PopTorch code, and writes its report.

The task is to tell praise from complaint. Each sentence is a template around one adjective, and its label follows
by rule from the list that holds the adjective. The two lists are model-labelled. The held-out sentences have only
adjectives that training never sees, so getting them right takes what the pretrained model knows of words.

It needs the `torch-examples` extra, 4 GB of memory and a minute or two. The first run downloads about 270 MB.

    python examples/poptorch_finetuning.py [--model NAME_OR_FOLDER] [--epochs N] [--lr RATE] [--report FILE]
"""

import argparse
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils.data import TensorDataset
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import poptorch

COMPLAINT = """awful bad boring dreadful dull poor horrible mediocre clumsy lousy tedious unpleasant miserable annoying
    sloppy worthless terrible disappointing bland pathetic dismal nasty useless painful"""
PRAISE = """great good superb lovely excellent charming brilliant pleasant splendid enjoyable perfect amazing marvelous
    impressive terrific beautiful wonderful delightful fantastic outstanding magnificent nice flawless satisfying"""
TEMPLATES = (
    "The film was {}.",
    "We had a {} meal there.",
    "I found the hotel {}.",
    "What a {} concert!",
    "Her new book is {}.",
    "Overall, a {} trip.",
    "The service is always {}.",
)
TRAINED_WORDS = 16  # of each list
IPUS, MICRO_BATCH, LENGTH = 4, 2, 12


def sentences(tokenizer: Any, words: slice) -> TensorDataset:
    """The tokens, mask and label of each template around this part of each list."""
    rows = [
        (template.format(word), label)
        for label, listed in enumerate((COMPLAINT, PRAISE))
        for word in listed.split()[words]
        for template in TEMPLATES
    ]
    texts, labels = zip(*rows, strict=True)
    encoded = tokenizer(list(texts), padding="max_length", max_length=LENGTH, return_tensors="pt")
    return TensorDataset(encoded["input_ids"], encoded["attention_mask"], torch.tensor(labels))


def place(model: Any) -> None:
    """Leave IPU 0 to the embeddings, and share the layers among the others. The head follows the last."""
    layers = model.distilbert.transformer.layer
    for index, layer in enumerate(layers):
        poptorch.BeginBlock(layer, ipu_id=1 + index * (IPUS - 1) // len(layers))


def accuracy(validator: poptorch.PoplarExecutor, dataset: TensorDataset) -> float:
    """The share of right answers, with the latest weights."""
    right = [
        validator(ids, mask).logits.argmax(-1) == labels
        for ids, mask, labels in poptorch.DataLoader(validator.options, dataset, MICRO_BATCH)
    ]
    validator.detachFromDevice()  # the two executors take turns on the IPUs
    return torch.cat(right).float().mean().item()


def fine_tune(model: Any, tokenizer: Any, epochs: int, lr: float, report: str) -> None:
    """Train a placed model, print its held-out accuracy before and after each epoch, and write the report."""
    inference = poptorch.Options().useIpuModel(True).deviceIterations(2 * IPUS)
    training = poptorch.Options().useIpuModel(True).outputMode(poptorch.OutputMode.All)
    training.Training.gradientAccumulation(2 * IPUS)
    held_out = sentences(tokenizer, slice(TRAINED_WORDS, None))
    loader = poptorch.DataLoader(
        training, sentences(tokenizer, slice(TRAINED_WORDS)), MICRO_BATCH, shuffle=True
    )

    validator = poptorch.inferenceModel(model.eval(), inference)
    print(f"before: {accuracy(validator, held_out):.1%} of {len(held_out)} held-out sentences are right")

    optimizer = poptorch.optim.AdamW(model.parameters(), lr=lr, max_grad_norm=1.0)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.1, epochs * len(loader))
    trainer = poptorch.trainingModel(model.train(), training, optimizer)
    for epoch in range(1, epochs + 1):
        losses = []
        for ids, mask, labels in loader:
            losses.append(trainer(ids, mask, labels=labels).loss.mean())
            scheduler.step()
            trainer.setOptimizer(optimizer)
        trainer.detachFromDevice()
        loss = torch.stack(losses).mean()
        print(
            f"epoch {epoch}: {accuracy(validator, held_out):.1%} are right, and the mean loss is {loss:.3f}"
        )

    profile = trainer.profile()  # the only call that Graphcore's PopTorch lacks
    profile.save_html(report)
    print(f"\n{profile.summary()}\nThe report is in {report}")


def main(argv: Sequence[str] | None = None) -> None:
    """Load the model with a new head, and fine-tune it."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "--model", default="distilbert/distilbert-base-uncased", help="a DistilBERT on the Hub, or a folder"
    )
    parser.add_argument("--epochs", type=int, default=2, help="how long to train")
    parser.add_argument("--lr", type=float, default=5e-5, help="the first learning rate")
    parser.add_argument("--report", default="popxl_report.html", help="where to write the report")
    args = parser.parse_args(argv)
    if args.epochs < 1 or not args.lr > 0:
        parser.error("--epochs and --lr must be positive")
    torch.manual_seed(0)
    try:
        model = AutoModelForSequenceClassification.from_pretrained(args.model, num_labels=2)
        tokenizer = AutoTokenizer.from_pretrained(args.model)
        place(model)
    except (OSError, ValueError, AttributeError) as error:
        sys.exit(f"cannot use {args.model}: {error}")
    fine_tune(model, tokenizer, args.epochs, args.lr, args.report)


if __name__ == "__main__":
    main()
