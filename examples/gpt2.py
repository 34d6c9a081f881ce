"""Generates text with GPT-2, split over four IPUs, with a KV cache that is updated in place.

    python examples/gpt2.py "The first computer" --model distilbert/distilgpt2

IPU 0 holds the embedding, which also projects to the logits. IPUs 1 to 3 share out the blocks. One run takes
one token, and the keys and values of earlier tokens stay on the device in variables.
"""

from __future__ import annotations

import argparse
import json
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import huggingface_hub
import ml_dtypes  # noqa: F401 (lets NumPy read bfloat16 weights)
import numpy as np
import safetensors.numpy
from tokenizers import Tokenizer

import popxl
from popxl import Tensor, TensorByRef, ops

BLOCK_IPUS = (1, 2, 3)
BLOCK_LAYERS = ("ln_1", "attn.c_attn", "attn.c_proj", "ln_2", "mlp.c_fc", "mlp.c_proj")
FILES = ("config.json", "tokenizer.json", "model.safetensors")
# GPT-2 has variants, which this program would get wrong.
SETTINGS = {
    "activation_function": "gelu_new",
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "tie_word_embeddings": True,
}


def load(model: str) -> tuple[dict[str, Any], Tokenizer, dict[str, np.ndarray]]:
    """The configuration, tokeniser and weights, from a folder or from the Hugging Face Hub."""
    folder = Path(model).expanduser()
    if not folder.is_dir() and (folder.is_absolute() or folder.exists() or model.startswith(".")):
        raise FileNotFoundError("there is no such folder")
    paths = [
        folder / name if folder.is_dir() else Path(huggingface_hub.hf_hub_download(model, name))
        for name in FILES
    ]
    if missing := [path.name for path in paths if not path.is_file()]:
        raise FileNotFoundError(f"{folder} lacks {' and '.join(missing)}")
    config = json.loads(paths[0].read_text(encoding="utf-8-sig"))
    if config.get("model_type") != "gpt2":
        raise ValueError(f"{model} is a {config.get('model_type')} model, not a GPT-2")
    for name, value in SETTINGS.items():
        if config.get(name, value) != value:
            raise ValueError(f"its {name} is {config[name]!r}, and only {value!r} is supported")
    try:
        tokenizer = Tokenizer.from_file(str(paths[1]))
    except Exception as error:  # the library has no class for its errors
        raise ValueError(f"{paths[1].name} is damaged: {error}") from None
    weights = {
        name.removeprefix("transformer."): w for name, w in safetensors.numpy.load_file(paths[2]).items()
    }
    return config, tokenizer, weights


class Decoder:
    """The program that takes a token at a position, and gives the logits of the next."""

    def __init__(
        self,
        config: dict[str, Any],
        weights: dict[str, np.ndarray],
        length: int,
        dtype: popxl.dtype = popxl.float32,
    ) -> None:
        if length > config["n_positions"]:
            raise ValueError(
                f"{length} tokens are asked for, but the model has {config['n_positions']} positions"
            )
        self.heads, self.epsilon, self.length = config["n_head"], config["layer_norm_epsilon"], length
        self.ir = popxl.Ir()

        def variables(*layers: str) -> list[Tensor]:
            names = [f"{layer}.{part}" for layer in layers for part in ("weight", "bias")]
            return [popxl.variable(weights[name], dtype, name) for name in names]

        with self.ir.main_graph, popxl.in_sequence():
            self.token = popxl.h2d_stream((1,), popxl.int32, "token")
            self.position = popxl.h2d_stream((1,), popxl.int32, "position")
            self.logits = popxl.d2h_stream((config["vocab_size"],), dtype, "logits")
            words = popxl.variable(weights["wte.weight"], dtype, "wte")
            places = popxl.variable(weights["wpe.weight"][:length], dtype, "wpe")

            position = ops.host_load(self.position)
            x = words[ops.host_load(self.token)] + places[position]
            cache = np.zeros((self.heads, length, config["n_embd"] // self.heads))
            for ipu, layers in zip(
                BLOCK_IPUS, np.array_split(range(config["n_layer"]), len(BLOCK_IPUS)), strict=True
            ):
                x, position, graph = x.copy_to_ipu(ipu), position.copy_to_ipu(ipu), None
                for layer in layers:
                    caches = [
                        popxl.variable(cache, dtype, f"h.{layer}.{name}") for name in ("keys", "values")
                    ]
                    arguments = (
                        x,
                        position,
                        *caches,
                        *variables(*(f"h.{layer}.{name}" for name in BLOCK_LAYERS)),
                    )
                    with popxl.ipu(ipu), popxl.name_scope("block"):
                        # The IPU's layers share one graph.
                        graph = graph or self.ir.create_graph(self.block, *arguments)
                    (x,) = ops.call(graph, *arguments)
            x = ops.layer_norm(x.copy_to_ipu(0), *variables("ln_f"), self.epsilon)
            ops.host_store(self.logits, (x @ words.T).flatten())

    def block(
        self, x: Tensor, position: Tensor, keys: TensorByRef, values: TensorByRef, *weights: Tensor
    ) -> Tensor:
        """One transformer block on one token, whose key and value join the caches."""
        norm1, qkv, out, norm2, up, down = zip(weights[::2], weights[1::2], strict=True)
        q, k, v = ops.split(
            dense(ops.layer_norm(x, *norm1, self.epsilon), *qkv).reshape((3 * self.heads, 1, -1)), 3
        )
        ops.dynamic_update_(keys, position, k, axes=[1], sizes=[1], no_overlap=True)
        ops.dynamic_update_(values, position, v, axes=[1], sizes=[1], no_overlap=True)
        scores = (q * q.shape[-1] ** -0.5) @ keys.transpose((0, 2, 1))
        in_future = ops.greater(popxl.constant(np.arange(self.length)), position)
        attention = ops.softmax(ops.where(in_future, popxl.constant(-1e4, x.dtype), scores), axis=-1)
        x = x + dense((attention @ values).reshape(x.shape), *out)
        return x + dense(ops.gelu(dense(ops.layer_norm(x, *norm2, self.epsilon), *up)), *down)

    def next_logits(self, session: popxl.Session, token: int, position: int) -> np.ndarray:
        """Feed one token. Those before it must have been fed in order."""
        return session.run({self.token: [token], self.position: [position]})[self.logits]

    def generate(self, session: popxl.Session, prompt: Sequence[int]) -> Iterator[int]:
        """The likeliest next token, again and again, until the cache is full."""
        for position, token in enumerate(prompt[:-1]):
            self.next_logits(session, token, position)
        token = prompt[-1]
        for position in range(len(prompt) - 1, self.length - 1):
            token = int(self.next_logits(session, token, position).argmax())
            yield token


def dense(x: Tensor, matrix: Tensor, bias: Tensor) -> Tensor:
    """A fully connected layer."""
    return x @ matrix + bias


def main(argv: Sequence[str] | None = None) -> None:
    """Continue a prompt, and say how fast that went."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("prompt", nargs="?", default="The first computer")
    parser.add_argument("--model", default="openai-community/gpt2", help="a name on the Hub, or a folder")
    parser.add_argument("--tokens", type=int, default=60, help="how many to generate")
    parser.add_argument("--dtype", choices=("float32", "float16"), default="float32")
    args = parser.parse_args(argv)
    if args.tokens < 1:
        parser.error("--tokens must be at least 1")
    try:
        config, tokenizer, weights = load(args.model)
        prompt = tokenizer.encode(args.prompt).ids or [config["bos_token_id"]]
        decoder = Decoder(config, weights, len(prompt) + args.tokens, popxl.dtype.from_name(args.dtype))
    except (OSError, ValueError, safetensors.SafetensorError) as error:
        sys.exit(f"cannot use {args.model}: {error}")
    except KeyError as error:
        sys.exit(f"cannot use {args.model}: its files lack {error}")

    with popxl.Session(decoder.ir, "ipu_model", weights_to_host_on_exit=False) as session:
        start = time.perf_counter()
        generated = list(decoder.generate(session, prompt))
        seconds = time.perf_counter() - start
    print(tokenizer.decode(prompt + generated))
    print(f"\n{(decoder.length - 1) / seconds:.1f} tokens per second on this machine")
    profile = popxl.estimate(decoder.ir)
    print(f"{1 / profile.seconds:.0f} tokens per second estimated for four {profile.chip.name} IPUs")


if __name__ == "__main__":
    main()
