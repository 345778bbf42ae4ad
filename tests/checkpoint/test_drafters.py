"""Block drafters' checkpoints. The expected values come from mlx-dspark."""

import json
import re
from fractions import Fraction

import pytest
import torch
from safetensors.torch import load_file
from support import edited, expected, folder

import looplm
from looplm.checkpoint.drafters import is_block_drafter, open_block_drafter, write_block_drafter
from looplm.model.block_drafter import BlockDrafter
from looplm.model.block_pass import eager_rows, run_blocks
from looplm.util.errors import LooplmError

DSPARK = "nanbeige-dspark"
DFLASH = "nanbeige-dflash"
OWN_KEYS = json.loads((folder(DSPARK) / "config.json").read_text())["dflash_config"]
ROWS = eager_rows(torch.zeros((), dtype=torch.long))


@pytest.fixture(scope="module")
def target():
    return looplm.load(folder("nanbeige"))


def load(path, target):
    source = open_block_drafter(path, target.spec)
    drafter = BlockDrafter(source.spec)
    drafter.assign(source.read)
    return drafter


def block(drafter, target, want):
    position = torch.tensor([[len(want["input_ids"])]])
    return run_blocks(drafter, target.embedding, want["tapped_states"][None], want["anchor"][None], position)[0, 0]


def assert_near(found, wanted):
    torch.testing.assert_close(found, wanted, atol=1e-3, rtol=0)


@pytest.mark.parametrize("name", [DSPARK, DFLASH])
def test_a_block_equals_the_oracles(name, target):
    want = expected(name)
    drafter = load(folder(name), target)
    assert_near(drafter.context(want["tapped_states"], ROWS), want["context"])
    hidden = block(drafter, target, want)
    logits = target.head(hidden, ROWS)
    assert_near(logits, want["base_logits"])
    if name == DSPARK:
        markov = drafter.markov(torch.cat([want["anchor"], want["draft_ids"][:-1]]), ROWS)
        logits = logits + drafter.markov_logits(markov, ROWS)
        assert_near(drafter.confidence(hidden, markov, ROWS)[:, 0], want["confidence"])
    assert logits.argmax(-1).tolist() == want["draft_ids"].tolist()


def test_blocks_see_neither_each_other_nor_later_context(target):
    tapped = expected(DSPARK)["tapped_states"][None]
    drafter = load(folder(DSPARK), target)
    together = run_blocks(drafter, target.embedding, tapped, torch.tensor([[9, 4]]), torch.tensor([[3, 5]]))
    alone = run_blocks(drafter, target.embedding, tapped[:, :3], torch.tensor([[9]]), torch.tensor([[3]]))
    assert_near(together[:, :1], alone)


@pytest.mark.parametrize("name", [DSPARK, DFLASH])
def test_writing_gives_the_published_tensors_and_overwrites_nothing(name, target, tmp_path):
    drafter = load(folder(name), target)
    write_block_drafter(drafter, tmp_path / "copy", torch.float32)
    assert open_block_drafter(tmp_path / "copy", target.spec).spec == drafter.spec
    published = load_file(folder(name) / "model.safetensors")
    torch.testing.assert_close(load_file(tmp_path / "copy" / "model.safetensors"), published, atol=0, rtol=0)
    with pytest.raises(LooplmError, match="exists already"):
        write_block_drafter(drafter, tmp_path / "copy")


def test_a_drafter_is_told_from_a_model():
    assert [is_block_drafter(folder(name)) for name in (DSPARK, DFLASH, "nanbeige")] == [True, True, False]


def test_the_layouts(target, tmp_path):
    def spec(layout, **config):
        return open_block_drafter(edited(tmp_path / layout, DSPARK, **config), target.spec).spec

    usual = spec("specforge")
    assert spec("deepspec", dflash_config=None, **OWN_KEYS) == usual
    assert spec("shadowed", mask_token_id=3) == usual
    assert spec("liquid", architectures=["Lfm2DSparkDraftModel"], rope_is_neox_style=False).rope.adjacent
    assert spec("skips", sample_from_anchor=False).drafts == 6


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"speculators_model_type": "dspark"}, "speculators layout"),
        ({"architectures": ["DFlash2DraftModel"]}, "DFlash2DraftModel"),
        ({"model_type": "llama"}, "model_type"),
        ({"dflash_config": OWN_KEYS | {"markov_head_type": "gated"}}, "markov_head_type"),
        ({"mtp_config": {"markov_head_type": "rnn"}}, "mtp_config.markov_head_type"),
        ({"layer_types": ["sliding_attention"] * 2}, "layer_types"),
        ({"dflash_config": OWN_KEYS | {"causal": True}}, "causal"),
        ({"attention_bias": True}, "attention_bias"),
        ({"rope_scaling": {"rope_type": "yarn", "factor": 2}}, "rope_scaling"),
        ({"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ({"draft_vocab_size": 100}, "draft_vocab_size"),
        ({"dflash_config": OWN_KEYS | {"target_layer_ids": [0, 2, 5]}}, "from 0 to 4"),
        ({"dflash_config": OWN_KEYS | {"target_layer_ids": [2, 0, 4]}}, "that ascend"),
        ({"dflash_config": OWN_KEYS | {"mask_token_id": 256}}, "mask_token_id"),
        ({"block_size": 10**9}, "block_size"),
        ({"block_size": 33}, "block_size must be from 1 to 32"),
        ({"num_hidden_layers": 3}, "missing tensor layers.2"),
        ({"vocab_size": 300}, "another model: its vocabulary has 300 tokens, and the model's has 256"),
        ({"hidden_size": 128}, "another model: its width is 128"),
        ({"num_target_layers": 44}, "another model: it reads a model of 44 layers"),
    ],
)
def test_refusals_name_the_cause(config, cause, target, tmp_path):
    path = edited(tmp_path, DSPARK, **config)
    assert is_block_drafter(path)
    with pytest.raises(LooplmError, match=re.escape(cause)):
        open_block_drafter(path, target.spec)


def test_a_learned_mask_embedding_replaces_the_mask_tokens(target, tmp_path):
    want = expected(DFLASH)
    keys = {"mask_token_id": 7, "target_layer_ids": [1, 2, 3, 4]}
    path = edited(tmp_path, DFLASH, dflash_config=keys)
    torch.save({"embedding": target.embedding[254].detach().clone()}, path / "mask_embedding.pt")
    assert_near(target.head(block(load(path, target), target, want), ROWS), want["base_logits"])

    torch.save({"embedding": Fraction(1, 2)}, path / "mask_embedding.pt")
    with pytest.raises(LooplmError, match="holds more than tensors"):
        open_block_drafter(path, target.spec)
