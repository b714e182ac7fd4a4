"""Several scores, JSON fields, groups, drift, and an evaluation as a file."""

import csv
import json
import math
import random

import pandas as pd
import pytest

import odistill as od
from odistill import OdistillError

ROWS = [
    {"prompt": "a", "answer": {"team": "billing", "refund": True}, "Lang": "en"},
    {"prompt": "b", "answer": {"team": "billing", "refund": False}, "Lang": "de"},
    {"prompt": "c", "answer": {"team": "repairs", "refund": False, "part": {"name": "bell"}}, "Lang": "en"},
    {"prompt": "d", "answer": {"team": "billing", "refund": True}, "Lang": None},
]
SAID = {
    "a": '{"refund": true, "team": " Billing"}',
    "b": '{"team": "billing", "refund": 0}',
    "c": '{"team": "billing", "refund": false, "part": {"name": "bell"}}',
    "d": 'Sure! {"team": "billing", "refund": true}',
}
MODELS = {"m": lambda messages: SAID[messages[-1]["content"]]}
pytestmark = pytest.mark.filterwarnings("ignore:Columns in no prompt")


def test_json_reports_validity_and_each_field():
    result = od.evaluate(ROWS, models=MODELS)
    assert result.per_prompt["m"] == pytest.approx([1, 0.5, 2 / 3, 0])
    others = {name: row["m"] for name, row in result.all_scores.items() if name != "json"}
    assert others == {"valid JSON": 0.75, "json.team": 0.5, "json.refund": 0.5, "json.part.name": 1}
    assert "json.refund" in repr(result) and "json.refund" in result.to_html()


@pytest.mark.parametrize("suffix", ["jsonl", "csv"])
def test_an_object_is_the_same_reference_in_every_file(tmp_path, suffix):
    table, file = pd.DataFrame(ROWS), tmp_path / f"rows.{suffix}"
    if suffix == "csv":
        table.assign(answer=table.answer.map(json.dumps)).to_csv(file, index=False)
    else:
        file.write_text("\n".join(map(json.dumps, ROWS)))
    assert od.read_prompts(file) == od.read_prompts(ROWS) == od.read_prompts(table)


@pytest.mark.parametrize(
    "by, groups",
    [("lang", {"en": 5 / 6, "de": 0.5, "(none)": 0}), ("refund", {"true": 0.5, "false": 7 / 12})],
)
def test_the_main_score_is_split(by, groups):
    result = od.evaluate(ROWS, models=MODELS, by=by)
    assert {label: row["m"] for label, row in result.groups.items()} == pytest.approx(groups)


@pytest.mark.parametrize(
    "given, cause",
    [({"by": "x"}, "no column 'x'.*'Lang'"), ({"score": {}}, "empty"), ({"score": ["f1", "f1"]}, "taken")]
    + [({"drift": True}, "starting one")],
)
def test_a_mistake_is_refused_before_any_model_is_asked(given, cause):
    with pytest.raises(OdistillError, match=cause):
        od.evaluate(ROWS, models={"m": lambda messages: 1 / 0}, **given)


@pytest.mark.parametrize("seed", range(20))
def test_a_score_between_0_and_1_has_its_interval_there(seed):
    rng = random.Random(seed)
    values = {str(at): rng.choice([0, 1, rng.random() ** 4, 0.99]) for at in range(rng.randint(1, 6))}
    result = od.evaluate(list(values), models={"m": str}, score=lambda example, text: values[example.prompt])
    low, high = result.intervals["m"]
    assert 0 <= low <= result.scores["m"] <= high <= 1


def test_drift_is_told_only_of_a_student_that_has_lost_general_answers():
    facts = {row.prompt: row.answer for row in od.read_prompts("sample:general")}

    def knows(messages):
        return facts.get(messages[-1]["content"], "{}")

    models = {"teacher": lambda turns: SAID[turns[-1]["content"]], "narrow": lambda turns: "{}", "before": knows}
    result = od.evaluate(ROWS, models=models | {"cured": knows}, drift=True)
    assert result.drift.scores == {"before": 1, "narrow": 0, "cured": 1}
    for text in (" ".join(repr(result).split()), result.to_html()):
        assert text.count("has drifted") == 1 and "“narrow” has drifted" in text and "lesson 8" in text


def test_saved_files_keep_text_as_text(tmp_path):
    texts = ["=1+1", "+x", "@SUM(A1)", "-2+3", "\t=1", "-5", 'a,"b"\r\nc', "日本 👩‍🎨", "<b>"]
    rows = [{"prompt": f"={at}", "answer": "x"} for at in range(len(texts))]
    scores = {"=main": "exact", "size": lambda example, text: len(text)}
    result = od.evaluate(rows, models={"=m": lambda turns: texts[int(turns[-1]["content"][1:])]}, score=scores)
    saved = json.loads(result.save(tmp_path / "a.json").read_bytes())
    assert [row["answer"] for row in saved["rows"]] == texts and saved["all_scores"] == result.all_scores
    with result.save(tmp_path / "deep" / "a.CSV").open(encoding="utf-8-sig", newline="") as file:
        table = list(csv.DictReader(file))
    assert [row["answer"] for row in table] == ["'" + text for text in texts[:5]] + texts[5:]
    assert (table[0]["prompt"], table[0]["model"], float(table[0]["'=main"])) == ("'=0", "'=m", 0)
    assert math.isclose(float(table[2]["size"]), 8)
    with pytest.raises(OdistillError, match=".csv or .json"):
        result.save(tmp_path / "a.xlsx")


def test_the_command_takes_several_scores_a_split_and_a_file(odistill, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "m.py").write_text(
        """def ask(turns):\n    return '{"team": "billing"}'\ndef size(e, text):\n    return 3\n"""
    )
    out = odistill("evaluate sample:triage --models m=m.py:ask --score json,m.py:size --by team --save s.json").out
    saved = json.loads((tmp_path / "s.json").read_bytes())
    assert saved["all_scores"]["size"] == {"m": 3} and saved["groups"]["billing"] == {"m": pytest.approx(1 / 3)}
    assert "json by team" in out


def test_keys_that_are_data_get_no_columns():
    rows = [{"prompt": str(at), "answer": {"team": "a", "items": {f"sku-{at}": 1}}} for at in range(50)]
    assert list(od.evaluate(rows, models={"m": lambda turns: "{}"}).all_scores) == ["json", "valid JSON", "json.team"]


def test_a_prompt_that_is_too_long_is_refused_before_any_model_is_asked():
    with pytest.raises(OdistillError, match="no room.*number 2"):
        od.evaluate(
            ["a", "1+2 " * 999], models={"paid": lambda turns: 1 / 0, "m": od.tiny.student()}, score=lambda *_: 0
        )
