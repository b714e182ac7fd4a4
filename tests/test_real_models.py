"""A short run on real models, from the command to plain transformers."""

import json
import subprocess
import sys

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM, AutoTokenizer

import odistill as od

pytestmark = pytest.mark.slow

TEACHER, STUDENT = "HuggingFaceTB/SmolLM2-360M-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"
NOTE = "Answer in one short sentence."


def test_one_pass_closes_most_of_the_gap_and_the_student_is_portable(tmp_path):
    models = ["--teacher", TEACHER, "--teacher-note", NOTE, "--student", STUDENT]
    options = ["--max-practice-tokens", "16", "--epochs", "1", "--out", tmp_path / "run"]
    subprocess.run([sys.executable, "-m", "odistill", "on-policy", "sample:payments", *models, *options], check=True)
    after, held_out = od.load_run(tmp_path / "run").student, od.read_prompts("sample:payments_test")
    models = {"teacher": od.load(TEACHER).with_note(NOTE), "before": STUDENT, "after": after}
    result = od.evaluate(held_out, models=models, score="contains", max_tokens=16)
    assert result.gap_closed["after"] >= 0.7, str(result)

    after = od.load(tmp_path / "run", dtype="float32")
    adapter = json.loads((tmp_path / "run" / "student" / "adapter_config.json").read_text())
    assert adapter["base_model_name_or_path"] == STUDENT and len(adapter["revision"]) == 40
    for kind, folder in [
        (AutoPeftModelForCausalLM, tmp_path / "run" / "student"),
        (AutoModelForCausalLM, after.save(tmp_path / "model")),
    ]:
        network, tokenizer = kind.from_pretrained(folder, dtype=torch.float32), AutoTokenizer.from_pretrained(folder)
        for example, expected in zip(held_out[:4], after.ask(held_out[:4], max_tokens=16), strict=True):
            inputs = tokenizer.apply_chat_template(example.messages, add_generation_prompt=True, return_tensors="pt")
            written = network.generate(**inputs, max_new_tokens=16)[0, inputs["input_ids"].shape[1] :]
            assert tokenizer.decode(written, skip_special_tokens=True) == expected
