"""An import loads the files that PyTorch's own tools write for its module."""

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import save_file, save_model
from torch import nn

import popxl
import popxl_addons as addons

IDS = torch.tensor([[1, 3, 2]])


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.drop, self.head = nn.Embedding(5, 4), nn.Dropout(), nn.Linear(4, 5)
        self.head.weight = self.table.weight
        self.register_buffer("scale", torch.full((4,), 3.0), persistent=False)

    def forward(self, ids):
        return self.head(self.drop(self.table(ids) * self.scale))


def assert_loads(make, save, path, prefix=""):
    """Each weight of a fresh import becomes that of the module that was saved."""
    trained = make()
    with torch.no_grad():
        for t in trained.parameters():
            t.normal_() if t.requires_grad else None
    save(trained, path)
    model = popxl.from_torch(make(), IDS)
    with model.ir.main_graph:
        addons.host_store(model.call_with_info(IDS).outputs[0])
    session, variables = popxl.Session(model.ir), model.variables()
    named = {prefix + name: variable for name, variable in variables.items()}
    assert addons.load_weights(session, named, path, rename=lambda name: prefix + name).ok
    for name, t in (*trained.named_parameters(), *trained.named_buffers()):
        np.testing.assert_array_equal(session.get_tensor_data(variables[name]), t.detach(), err_msg=name)
    return session, variables


@pytest.mark.parametrize("prefix", ["", "model."])
@pytest.mark.parametrize(
    "save",
    [
        save_model,
        lambda module, path: save_file({k: t.clone() for k, t in module.state_dict().items()}, path),
    ],
    ids=["one name", "both names"],
)
def test_ties_unsaved_buffers_and_the_seed(save, prefix, tmp_path):
    assert_loads(Tied, save, str(tmp_path / "weights.safetensors"), prefix)


SIZES = {"hidden_size": 8, "intermediate_size": 12, "num_attention_heads": 2, "num_key_value_heads": 2}


def language_model(kind, **settings):
    config = transformers.AutoConfig.for_model(
        kind, vocab_size=8, num_hidden_layers=2, use_cache=False, **SIZES, **settings
    )
    return transformers.AutoModelForCausalLM.from_config(config).eval()


@pytest.mark.parametrize(
    ("kind", "settings"),
    [("llama", {"tie_word_embeddings": True}), ("gpt_neox", {}), ("mixtral", {"num_local_experts": 3})],
    ids=["tied", "renamed", "split"],
)
def test_save_pretrained(kind, settings, tmp_path):
    def save(module, path):
        module.save_pretrained(path, max_shard_size=2000)

    session, variables = assert_loads(lambda: language_model(kind, **settings), save, tmp_path)
    stored = dict(addons.read_weights(tmp_path))
    del stored[max(stored, key=len)]
    with pytest.raises(addons.WeightsError, match="missing"):
        addons.load_weights(session, variables, stored)
