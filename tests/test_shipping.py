"""What a saved model's folder holds beside its weights."""

import os

import pytest
from helpers import random_model
from huggingface_hub import ModelCard
from made_up_tokenizers import bpe_tokenizer
from small_runs import PAIRS, contents, train

import odistill as od
from odistill import OdistillError, OdistillWarning

pytestmark = pytest.mark.filterwarnings("ignore:.*(cut off|No step validated):odistill.errors.OdistillWarning")


def test_the_card_follows_a_student_through_folders_and_names_no_path(tmp_path):
    for name, licence in [("base", "mit"), ("big", "gemma")]:
        folder = random_model(seed=len(name)).save(tmp_path / name)
        (folder / ".odistill").unlink()
        (folder / "README.md").write_text(f"---\nlicense: {licence}\n---\n")
    teacher = od.load(tmp_path / "big").with_note("A secret policy")
    train("off_policy", teacher=teacher, student=tmp_path / "base", out=tmp_path / "off")
    od.load(tmp_path / "off").save(tmp_path / "middle")
    run = train("finetune", student=tmp_path / "middle", validation=PAIRS[:2], score="f1", keep_best=False)
    folder = run.student.save(tmp_path / "model")
    card = ModelCard.load(folder / "README.md")
    assert card.data.license == "mit" and card.data.base_model is None
    assert "1. **Off-policy distillation**, 4 steps" in card.text and "2. **Fine-tuning**" in card.text
    assert "`big` (licence: `gemma`), which read a note" in card.text
    assert (
        "on 2 rows): {:.3f} before, {:.3f} after".format(*(run.validations[at]["value"] for at in (0, -1))) in card.text
    )
    assert not [path for path, text in contents(folder).items() if b"secret" in text or tmp_path.name.encode() in text]


def test_a_name_stays_text_in_the_card(tmp_path, server):
    run = train("off_policy", teacher=od.connect("<img src=x>[a](b)*", url=server.url))
    text = (run.student.save(tmp_path) / "README.md").read_text(encoding="utf-8")
    assert "<img" not in text and "[a]" not in text and "provider's terms" in text and "127.0.0.1" not in text


@pytest.mark.skipif(os.name == "nt", reason="Windows has no modes")
@pytest.mark.parametrize("umask", [0o022, 0o077])
def test_weights_are_as_readable_as_any_other_file(tmp_path, umask):
    was = os.umask(umask)
    try:
        train("finetune", out=tmp_path / "run").student.save(tmp_path / "model")
    finally:
        os.umask(was)
    assert {path.stat().st_mode & 0o777 for path in contents(tmp_path)} == {0o666 & ~umask}


def test_saving_again_keeps_your_card_and_leaves_no_old_gguf(tmp_path):
    model = random_model(tokenizer=bpe_tokenizer("gpt-2"))
    model.save(tmp_path, gguf="f16")
    with pytest.warns(OdistillWarning, match="held the old weights"):
        model.save(tmp_path)
    assert not {"model.gguf", "Modelfile"} & set(os.listdir(tmp_path))
    (tmp_path / "README.md").write_text("Mine")
    for _ in range(2):
        with pytest.warns(OdistillWarning, match="has your changes"):
            model.save(tmp_path)
    assert (tmp_path / "README.md").read_text() == "Mine"


YARN = {"rope_type": "yarn", "factor": 2.0, "rope_theta": 1e4}


@pytest.mark.parametrize(
    "family, config, kind, cause",
    [
        ("gpt2", {}, "f16", "Llama, Qwen2 and Qwen3.*gpt2"),
        ("llama", {}, "q4_k_m", "'f16' or 'q8_0'"),
        ("llama", {}, True, "'f16' or 'q8_0'"),
        ("llama", {"hidden_act": "gelu"}, "f16", "activation gelu"),
        ("qwen2", {"rope_parameters": YARN}, "f16", "yarn"),
        ("qwen2", {"use_sliding_window": True, "max_window_layers": 0}, "f16", "sliding window"),
    ],
)
def test_what_gguf_cannot_hold_is_refused_before_anything_is_written(tmp_path, family, config, kind, cause):
    with pytest.raises(OdistillError, match=cause):
        random_model(family, tokenizer=bpe_tokenizer("gpt-2"), **config).save(tmp_path / "model", gguf=kind)
    assert not os.listdir(tmp_path)


def test_a_tokenizer_that_llama_cpp_would_cut_otherwise_is_refused(tmp_path):
    with pytest.raises(OdistillError, match="no match for this model's tokenizer"):
        od.tiny.student().save(tmp_path, gguf="f16")


def test_your_own_peft_config_is_trained_and_saved(tmp_path):
    from peft import LoraConfig, get_peft_model

    base = random_model()
    config = LoraConfig(r=2, lora_alpha=7, target_modules=["q_proj"], use_dora=True, task_type="CAUSAL_LM")
    run = train("finetune", student=od.load(get_peft_model(base.network, config), base.tokenizer))
    kept = run.student.network.active_peft_config
    assert (kept.r, kept.lora_alpha, kept.use_dora, set(kept.target_modules)) == (2, 7, True, {"q_proj"})
    assert od.load(run.student.save(tmp_path)).ask("a", max_tokens=8) == run.student.ask("a", max_tokens=8)
