import random
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from odistill import tiny
from odistill.data.examples import read_prompts
from odistill.errors import OdistillError, OdistillWarning

QUICK = tiny.Recipe("quick", width=8, steps=2)


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ODISTILL_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def same(first, second):
    return all(map(torch.equal, first.network.parameters(), second.network.parameters()))


def accuracy(model, temperature=0.0):
    prompts = tiny.prompts(200, seed=1)
    return sum(map(tiny.score, prompts, model.ask(prompts, max_tokens=40, temperature=temperature))) / len(prompts)


def test_seeds_give_repeatable_prompts_that_never_overlap():
    everything = [prompt for seed in (0, 1, 2, 50) for prompt in tiny.prompts(5000, seed)]
    assert len(set(everything)) == 20_000
    assert tiny.prompts(3) == everything[:3]
    assert tiny.prompts(0) == []
    assert len(set(tiny.prompts(10, seed=-123456789))) == 10


@pytest.mark.parametrize(
    "call",
    [
        lambda: tiny.prompts(-1),
        lambda: tiny.prompts(10**9),
        lambda: tiny.prompts(2.5),
        lambda: tiny.prompts(2, seed=None),
        lambda: tiny.question([3]),
        lambda: tiny.question([3, 3]),
        lambda: tiny.question([3, 10]),
        lambda: tiny.answer("Hello"),
        lambda: tiny.build(replace(QUICK, width=12)),
    ],
)
def test_bad_input_is_refused(call):
    with pytest.raises(OdistillError):
        call()


def test_every_order_scores_and_any_changed_total_does_not():
    rng = random.Random(0)
    for seed, example in enumerate(read_prompts(tiny.prompts(200))):
        words = tiny.answer(example, seed).split()
        assert tiny.score(example, " ".join(words)) == 1
        place = rng.choice([i + 1 for i, word in enumerate(words) if word == "is"])
        words[place] = f"{int(words[place][:-1]) + 1}{words[place][-1]}"
        assert tiny.score(example, " ".join(words)) == 0
    assert len({tiny.answer("1+2+3=?", seed) for seed in range(100)}) == 6


@pytest.mark.parametrize(
    "text",
    [
        "",
        "14",
        "Take seven, plus five is 12.",
        "Take seven, plus five is 12, plus two is 14",
        "Take seven, plus five is 12, plus two is 14. Take",
        "Take seven, plus five is 12, plus two is 14, plus two is 16.",
        "Take seven, plus six is 13, plus one is 14.",
        "Take seven, plus five is 13, plus two is 14.",
        "Take seven, plus five is ١٢, plus two is 14.",
        pytest.param("Take seven, plus five is " + "9" * 5000 + ".", id="huge"),
    ],
)
def test_wrong_answers_score_zero(text):
    assert tiny.score("2+5+7=?", text) == 0


@pytest.mark.parametrize(
    "text", ["", "Hello, wörld 🙂 日本語", " two  spaces \n\ttab\r\n", "it 's . ?", "\x00", "שלום"]
)
def test_any_text_survives_the_tokenizer(text):
    chat = tiny.build(replace(QUICK, steps=0)).chat
    assert chat.has_system_role
    assert chat.text(chat.answer_ids(text)) == text


def test_the_teacher_is_good_and_varied_and_the_student_partly_trained():
    teacher, student = tiny.teacher(), tiny.student()
    assert accuracy(teacher) >= 0.97 and accuracy(teacher, temperature=1) >= 0.88
    assert 0.1 < accuracy(student) < 0.7
    assert student.network.num_parameters() < teacher.network.num_parameters()
    assert len(set(teacher.ask(["1+2+3+4+5+6=?"] * 20, temperature=1))) > 15


def test_the_teacher_obeys_its_notes():
    ask = tiny.teacher().with_note("Smallest first.").ask
    assert ask("9+2+5+3=?") == "Take two, plus three is 5, plus five is 10, plus nine is 19."


def test_a_saved_model_answers_alike_in_plain_transformers(tmp_path):
    teacher, prompt = tiny.teacher(), tiny.prompts(1)[0]
    teacher.save(tmp_path / "model")
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "model")
    inputs = tokenizer.apply_chat_template(
        [{"role": "user", "content": prompt}], add_generation_prompt=True, return_tensors="pt"
    )
    ids = AutoModelForCausalLM.from_pretrained(tmp_path / "model").generate(**inputs, max_new_tokens=40)
    assert ids[0, inputs["input_ids"].shape[1] :].tolist() == teacher.chat.answer_ids(teacher.ask(prompt))
    assert tokenizer.encode("Take the tea 🙂") == teacher.tokenizer.encode("Take the tea 🙂")


def test_a_model_trains_once_for_each_recipe_and_copies_are_private(cache, capsys):
    first, second = tiny.build(QUICK), tiny.build(QUICK)
    assert same(first, second) and capsys.readouterr().err.count("Training") == 1
    second.network.lm_head.weight.data.zero_()
    assert same(first, tiny.build(QUICK))
    assert not same(first, tiny.build(replace(QUICK, seed=1)))
    assert len(list(cache.glob("*.weights"))) == 2


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:-9], lambda data: data[:-4] + b"flip"])
def test_a_damaged_cache_is_rebuilt(cache, damage):
    first = tiny.build(QUICK)
    (file,) = cache.glob("*.weights")
    whole = file.read_bytes()
    file.write_bytes(damage(whole))
    assert same(first, tiny.build(QUICK)) and file.read_bytes() == whole


def test_a_cache_that_cannot_be_written_only_warns(cache, monkeypatch):
    first = tiny.build(QUICK)
    monkeypatch.setenv("ODISTILL_CACHE", str(next(cache.glob("*.weights")) / "inside"))
    with pytest.warns(OdistillWarning, match="ODISTILL_CACHE"):
        assert same(first, tiny.build(QUICK))


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_building_leaves_the_global_generators_alone_in_any_grad_mode(cache, mode):
    python_state, torch_state = random.getstate(), torch.get_rng_state()
    with mode():
        trained = tiny.build(QUICK)
    assert random.getstate() == python_state and torch.equal(torch.get_rng_state(), torch_state)
    assert not same(trained, tiny.build(replace(QUICK, steps=0)))


@pytest.mark.slow
def test_of_two_processes_only_one_trains(cache):
    code = "from odistill import tiny; print(tiny.build(tiny.Recipe('both', 8, 100)).network.lm_head.weight.sum())"
    pipes = dict(stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    jobs = [subprocess.Popen([sys.executable, "-c", code], **pipes) for _ in range(2)]
    outputs = [job.communicate()[0] for job in jobs]
    assert [job.returncode for job in jobs] == [0, 0], outputs
    assert "".join(outputs).count("Training both") == 1
    assert outputs[0].splitlines()[-1] == outputs[1].splitlines()[-1]
