import json
import re

import numpy as np
import pytest
import safetensors.numpy
import tokenizers
import torch

import popxl
from examples import gpt2

MODEL = "distilbert/distilgpt2"
PROMPT, NEW_TOKENS = "The first computer was built in", 16


@pytest.fixture(scope="module")
def reference():
    """The model of `transformers`, and its greedy continuation with the prompt in front."""
    from transformers import GPT2LMHeadModel

    model = GPT2LMHeadModel.from_pretrained(MODEL).eval()
    prompt = torch.tensor([gpt2.load(MODEL)[1].encode(PROMPT).ids])
    tokens = model.generate(prompt, max_new_tokens=NEW_TOKENS, do_sample=False, pad_token_id=0)
    return model, tokens[0].tolist()


def test_logits_match_transformers(reference):
    model, tokens = reference
    config, _, weights = gpt2.load(MODEL)
    decoder = gpt2.Decoder(config, weights, len(tokens))
    assert {variable.ipu for variable in decoder.ir.main_graph.variables} == {0, 1, 2, 3}
    with popxl.Session(decoder.ir, "ipu_model", weights_to_host_on_exit=False) as session:
        logits = [decoder.next_logits(session, token, position) for position, token in enumerate(tokens)]
    with torch.no_grad():
        expected = model(torch.tensor([tokens])).logits[0].numpy()
    np.testing.assert_allclose(logits, expected, rtol=0, atol=1e-3)


def test_greedy_text_is_that_of_transformers(reference, capsys):
    gpt2.main([PROMPT, "--model", MODEL, "--tokens", str(NEW_TOKENS)])
    printed = capsys.readouterr().out
    assert printed.startswith(gpt2.load(MODEL)[1].decode(reference[1]) + "\n\n")
    assert len(re.findall(r"^[\d.]+ tokens per second", printed, re.M)) == 2


def test_a_folder_without_the_model_is_named(tmp_path):
    with pytest.raises(SystemExit, match=r"lacks config\.json"):
        gpt2.main(["--model", str(tmp_path)])


@pytest.mark.parametrize(
    ("settings", "tokenizer", "message"),
    [
        ({"activation_function": "relu"}, None, "activation_function is 'relu'"),
        ({"tie_word_embeddings": False}, None, "tie_word_embeddings is False"),
        ({}, "not JSON", r"tokenizer\.json is damaged"),
        ({}, None, "lack 'n_positions'"),
    ],
)
def test_a_variant_or_a_damaged_folder_is_refused(tmp_path, settings, tokenizer, message):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gpt2", "bos_token_id": 0, **settings}))
    (tmp_path / "tokenizer.json").write_text(
        tokenizer or tokenizers.Tokenizer(tokenizers.models.BPE()).to_str()
    )
    safetensors.numpy.save_file({}, tmp_path / "model.safetensors")
    with pytest.raises(SystemExit, match=message):
        gpt2.main(["--model", str(tmp_path)])


def test_a_missing_folder_is_not_sought_on_the_hub(tmp_path):
    with pytest.raises(SystemExit, match="no such folder"):
        gpt2.main(["--model", str(tmp_path / "absent")])
