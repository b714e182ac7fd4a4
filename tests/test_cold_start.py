"""A student that never tries what the teacher wants is noticed, by the probe and by the run, and no other is."""

import warnings

import pytest
from small_runs import record

import odistill as od
from odistill import tiny
from odistill.train import hooks

PROMPTS = tiny.prompts(64)
QUICK = {"steps": 4, "batch_size": 8, "max_practice_tokens": 12, "progress": False, "learning_rate": 1e-4}


@pytest.fixture(scope="module")
def labeller():
    """A teacher that answers with one word, which the student has never opened with."""
    rows = [{"prompt": prompt, "answer": "Largest"} for prompt in PROMPTS]
    return od.finetune(rows, student=tiny.teacher(), steps=30, batch_size=8, progress=False).student


def cold_warnings(**given):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        od.on_policy(given.pop("prompts", PROMPTS), **{"student": tiny.student()} | QUICK | given)
    return [str(each.message) for each in caught if "cold start" in str(each.message)]


def test_the_run_and_the_probe_both_advise_an_off_policy_start_or_forward_kl(labeller):
    [told] = cold_warnings(teacher=labeller)
    report = od.check(PROMPTS, teacher=labeller, student=tiny.student(), probe=True, **QUICK)
    for message in (told, report.warnings[0]):
        assert "cold start" in message and "off_policy" in message and "beta=0" in message


def test_either_piece_of_advice_ends_the_warning_and_works(labeller):
    start = od.off_policy(PROMPTS, teacher=labeller, student=tiny.student(), steps=20, batch_size=8, progress=False)
    assert not cold_warnings(teacher=labeller, student=start.student) and not cold_warnings(teacher=labeller, beta=0)
    settings = QUICK | {"steps": 30, "learning_rate": 2e-3, "beta": 0}
    forward = od.on_policy(PROMPTS, teacher=labeller, student=tiny.student(), **settings)
    assert {*start.student.ask(PROMPTS[:8]), *forward.student.ask(PROMPTS[:8])} == {"Largest"}


def test_the_courses_students_are_not_cold():
    assert not cold_warnings(teacher=tiny.teacher())
    search = tiny.search
    assert not cold_warnings(prompts=search.prompts(64), teacher=search.teacher(), student=search.student())


def test_looking_changes_nothing_in_the_run(labeller, monkeypatch):
    looked = od.on_policy(PROMPTS, teacher=labeller, student=tiny.student(), **QUICK)
    monkeypatch.setattr(hooks, "cold_start", lambda *_: None)
    assert record(looked) == record(od.on_policy(PROMPTS, teacher=labeller, student=tiny.student(), **QUICK))
