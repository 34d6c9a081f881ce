"""Time imported models beside onnxruntime: MiniLM through from_onnx, and ResNet-50 through from_torch."""

from __future__ import annotations

import argparse
import io
import warnings
from collections.abc import Iterator
from typing import NamedTuple

import _popxl_engine
import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download

import popxl
from benchmarks import kernels
from benchmarks.contest import THREADS
from benchmarks.timing import interleaved
from popxl import ops
from popxl.importers.model import ImportedModel


class Case(NamedTuple):
    """One model at one size, in both forms."""

    title: str
    ours: ImportedModel
    onnx: str | bytes
    inputs: dict[str, np.ndarray]


def _minilm() -> Iterator[Case]:
    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    for shape in [(1, 32), (1, 128), (8, 128)]:
        tokens = np.random.default_rng(0).integers(1000, 20000, shape)
        inputs = {"input_ids": tokens, "attention_mask": np.ones_like(tokens), "token_type_ids": 0 * tokens}
        yield Case(f"MiniLM, {shape[0]} x {shape[1]} tokens", popxl.from_onnx(path, inputs), path, inputs)


def _resnet() -> Iterator[Case]:
    import torch
    from transformers import AutoModelForImageClassification

    module = AutoModelForImageClassification.from_pretrained("microsoft/resnet-50").eval()
    for batch in (1, 8):
        pixels, exported = torch.randn(batch, 3, 224, 224, generator=torch.manual_seed(0)), io.BytesIO()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            torch.onnx.export(module, (pixels,), exported, input_names=["pixels"], dynamo=False)
        ours = popxl.from_torch(module, pixels)
        yield Case(f"ResNet-50, batch {batch}", ours, exported.getvalue(), {"pixels": pixels.numpy()})


MODELS = {"minilm": _minilm, "resnet": _resnet}


def _time(case: Case, rounds: int, by_kernel: bool) -> None:
    model = case.ours
    with model.ir.main_graph:
        streams = [popxl.h2d_stream(spec.shape, spec.dtype) for spec in model.input_specs.values()]
        result = model.call_with_info(*map(ops.host_load, streams)).outputs[0]
        sink = popxl.d2h_stream(result.shape, result.dtype)
        ops.host_store(sink, result)
    feeds = dict(zip(streams, case.inputs.values(), strict=True))
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    peer = onnxruntime.InferenceSession(case.onnx, options)
    with popxl.Session(model.ir, "cpu", weights_to_host_on_exit=False) as session:
        calls = {"ours": lambda: session.run(feeds)[sink], "theirs": lambda: peer.run(None, case.inputs)[0]}
        np.testing.assert_allclose(calls["ours"](), calls["theirs"](), rtol=1e-4, atol=1e-4)
        ours, theirs = interleaved(calls, rounds).values()
    print(
        f"{case.title}: results agree. {ours * 1e3:.4g} ms, onnxruntime {theirs * 1e3:.4g} ms. "
        f"popxl is {theirs / ours:.2f} times as fast",
        flush=True,
    )
    if by_kernel:
        with kernels.KernelTimer() as timer, popxl.Session(model.ir, "cpu") as session:
            timer.print_breakdown(lambda: session.run(feeds), seconds=1)


def main() -> None:
    """Run the chosen models."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.imported", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=MODELS, default=list(MODELS), help="models to run")
    parser.add_argument("--rounds", type=int, default=15, help="turns per contestant")
    parser.add_argument("--kernels", action="store_true", help="also show where our time goes")
    args = parser.parse_args()
    _popxl_engine.set_thread_count(THREADS)
    for name in args.only:
        for case in MODELS[name]():
            _time(case, args.rounds, args.kernels)


if __name__ == "__main__":
    main()
