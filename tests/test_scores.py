import functools
import json
import random
from pathlib import Path

import numpy as np
import pytest

from odistill.data.examples import Example, read_prompts
from odistill.data.scores import scorer
from odistill.data.text import words
from odistill.errors import OdistillError


def example(answer):
    return Example([{"role": "user", "content": "How many?"}], answer)


def score(name, reference, text):
    return scorer(name, [example(reference)])[1](example(reference), text)


@pytest.mark.parametrize(
    "reference, text",
    [
        ("17", "It is 17."),
        ("17", "**17**, I think"),
        ("17", "Between 5-17 of them"),
        ("17", "$17.00"),
        ("17", "17kg"),
        ("17", "１７"),
        ("-17", "It fell to \u221217."),
        ("1200.5", "It is $1,200.50"),
        ("0.5", "About .5"),
        ("100", "100.0"),
        ("007", "Code 007!"),
        ("New York", "in NEW  york, then"),
        ("it's", "It’s late"),
        ("Straße", "STRASSE"),
        ("café", "cafe\u0301"),
        ("東京", "首都は東京です。"),
        ("+", "The sign is +"),
        ("17", "<think>16?</think>17"),
    ],
)
def test_contains_finds(reference, text):
    assert score("contains", reference, text) == 1


@pytest.mark.parametrize(
    "reference, text",
    [
        *[("17", text) for text in ["170", "117", "17.5", "0.17", "-17", "17,000", "A17", "", "<think>17</think>16"]],
        ("7", "007"),
        ("10", "100"),
        ("1.2.3", "1.2.30"),
        ("no", "I know nothing"),
        ("New York", "York is new"),
        ("काल", "कील"),
        ("+", "-"),
    ],
)
def test_contains_does_not_find(reference, text):
    assert score("contains", reference, text) == 0


def test_exact_and_f1():
    assert score("exact", "Paris", " paris. ") == 1
    assert score("exact", "Paris", "In Paris") == 0
    assert score("f1", "a b c d", "a b x") == pytest.approx(4 / 7)
    assert score("f1", "a b", "a a a a") == pytest.approx(1 / 3)  # repeating a word earns nothing
    assert score("f1", "a", "") == 0


def test_scores_agree_with_each_other_on_random_text():
    rng = random.Random(0)
    for _ in range(500):
        reference, text = ("x" + "".join(rng.choices("aB 10.,-é日", k=rng.randrange(6))) for _ in range(2))
        values = {name: score(name, reference, text) for name in ("exact", "contains", "f1")}
        assert 0 <= values["exact"] <= min(values["contains"], values["f1"]) <= max(values.values()) <= 1
        assert score("exact", reference, reference.upper()) == 1
        assert score("contains", reference, f"{text} so {reference} then") == 1
        assert all(words(text))


def test_default_suits_the_references():
    assert scorer(None, [example("17"), example("New York")])[0] == "contains"
    assert scorer(None, [example("EBIT deducts depreciation, and EBITDA adds it back.")])[0] == "f1"
    assert scorer(None, [example(None), example(" ")]) is None


@pytest.mark.parametrize(
    "given, answers, message",
    [
        ("bleu", ["1"], "Unknown score 'bleu'.*contains"),
        (["exact"], ["1"], "Unknown score"),
        ("exact", [None], "1 of 1 have none.*How many"),
        (None, ["1", "", None], "2 of 3 have none"),
        (lambda text: 1, ["1"], r"\(example, text\)"),
    ],
)
def test_refusals(given, answers, message):
    with pytest.raises(OdistillError, match=message):
        scorer(given, [example(answer) for answer in answers])


@pytest.mark.parametrize("value", [None, "1", float("nan"), float("inf"), [1], np.ones(2)])
def test_a_function_must_return_a_number(value):
    with pytest.raises(OdistillError, match="returned.*How many"):
        score(lambda example, text: value, None, "")


@pytest.mark.parametrize("value", [True, 1, np.float32(1), np.bool_(True)])
def test_any_number_becomes_a_float(value):
    result = score(lambda example, text: value, None, "")
    assert type(result) is float and result == 1


def test_names():
    def judge(example, text, strict=False):
        return 1

    def loss(example, text):
        return 1

    functions = [judge, functools.partial(judge, strict=True), lambda example, text: 1, loss]
    assert [scorer(function, [example(None)])[0] for function in functions] == ["judge", "score", "score", "score"]


WORKED = "7 crates hold 7*6=<<7*6=42>>42 jars.\n#### 42"


@pytest.mark.parametrize(
    "reference, text, value",
    [
        (WORKED, "The answer is 42.", 1),
        (WORKED, "7 crates hold 7+6=13 jars.\n#### 13", 0),
        (WORKED, "42 less 2 is 40", 0),
        (WORKED, "#### 42\nThat took 3 steps.", 1),
        (WORKED, "#### 1. Count\nIt is **42**.", 1),
        (WORKED, r"So $\boxed{42 \text{ jars}}$ in 7 crates.", 1),
        (WORKED, "I do not know.", 0),
        (WORKED, "<think>Is it 42", 0),
        (WORKED, "<think>42</think>No idea.", 0),
        ("#### 1,200", "She earns $1200.00", 1),
        ("#### -3", "10-3", 0),
        ("#### -3", "She is left with -$3.", 1),
        ("0.5", r"\frac{1}{2}", 1),
        ("The answer is 5.", "5 m²", 1),
        ("72", "#### 72 clips\nCheck: 48+24", 1),
        (r"It is $\boxed{10,\!000}$ in all.", "10000", 1),
        ("3", r"\boxed{2\sqrt{3}}", 0),
        ("2", "1/2", 0),
        ("2", "1/0", 0),
    ],
)
def test_number_is_the_default_for_references_that_end_in_one(reference, text, value):
    name, judge = scorer(None, [example(reference)])
    assert (name, judge(example(reference), text)) == ("number", value)


@pytest.mark.parametrize(
    "reference",
    [
        "2025-03-01",
        "10:30",
        "007",
        "B-52",
        "LABEL_1",
        "v1.2.3",
        "5 days",
        "Windows 11",
        "March 3, 2020",
        r"\boxed{2\sqrt{3}}",
    ],
)
def test_dates_and_codes_are_not_numbers(reference):
    assert scorer(None, [example(reference)])[0] == "contains"


def test_number_refuses_a_reference_with_none():
    with pytest.raises(OdistillError, match="has no number"):
        scorer("number", [example("Paris")])


def test_number_agrees_with_the_publishers_of_gsm8k():
    folder = Path(__file__).parents[2] / "shared/data/public"
    if not (folder / "gsm8k_solutions.jsonl").is_file():
        pytest.skip("GSM8K is not beside this checkout")
    examples = read_prompts(folder / "gsm8k_test.jsonl")
    name, judge = scorer(None, examples)
    marked = list(map(json.loads, (folder / "gsm8k_solutions.jsonl").read_text(encoding="utf-8").splitlines()))
    assert name == "number"
    assert [judge(row, mark["solution"]) for row, mark in zip(examples, marked, strict=False)] == [
        mark["is_correct"] for mark in marked
    ]
    assert all(judge(row, f"The answer is {row.answer.rpartition('#### ')[2]}.") for row in examples)
    assert sum(judge(row, row.prompt) for row in examples) < 0.03 * len(examples)


@pytest.mark.parametrize(
    "reference, text, value",
    [
        ("spam", "It is not spam.", 0),
        ("spam", "Not spam? No: spam.", 1),
        ("not spam", "It is not spam.", 1),
        ("card_not_working", "virtual_card_not_working", 0),
        ("card_not_working", "Intent: card_not_working.", 1),
        ("17", "17 days", 1),
        ("A", "It is B, a city.", 0),
        ("A", "It is A, a city.", 1),
    ],
)
def test_a_label_inside_a_longer_label_is_no_match(reference, text, value):
    labels = [example(label) for label in ("spam", "not spam", "17", "17 days")]
    assert scorer("contains", [example(reference)], labels)[1](example(reference), text) == value
