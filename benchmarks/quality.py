"""Race the paths of distillation on real models, at equal steps and with the rate, batch size and rank on defaults."""

import argparse
import json
import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from typing import Any

from tasks import STUDENT, Task, banking, payments, triage

import odistill as od
from odistill.measure.evaluation import interval

OFF, FORWARD, REVERSE, BOTH = "off-policy", "on-policy, β = 0", "on-policy, β = 1", "off-policy, then β = 1"


def racers(task: Task, teacher: od.Model, student: od.Model, runs: Path) -> Iterator[tuple[str, od.Model]]:
    "Each model in turn. Every run makes one pass over the prompts, and a stopped benchmark goes on where it was."
    common: dict[str, Any] = {"teacher": teacher, "resume": True, "overwrite": True, "progress": False}

    def off(rows: Any, folder: str) -> od.Model:
        return od.off_policy(
            rows, student=student, max_answer_tokens=task.limit, epochs=1, out=runs / folder, **common
        ).student

    def on(rows: Any, folder: str, start: od.Model, beta: float) -> od.Model:
        return od.on_policy(
            rows, student=start, beta=beta, max_practice_tokens=task.limit, epochs=1, out=runs / folder, **common
        ).student

    yield "teacher", teacher
    yield "before", student
    yield "before, given the note", student.with_note(task.note, examples=task.examples)
    yield OFF, off(task.train, "off")
    if not (runs / "start").exists():
        shutil.copytree(runs / "off", runs / "start")  # so that the teacher's answers are not written twice
    first = len(task.train) * 2 // 3
    yield BOTH, on(task.train[first:], "both", off(task.train[:first], "start"), beta=1)
    yield REVERSE, on(task.train, "reverse", student, beta=1)
    yield FORWARD, on(task.train, "forward", student, beta=0)


def race(task: Task, teacher: od.Model, runs: Path) -> dict[str, Any]:
    "Held-out scores, and each racer's lead over off-policy, prompt by prompt. Both come with 95% intervals."
    each, scores, intervals, answers = {}, {}, {}, {}
    for name, model in racers(task, teacher, od.load(STUDENT), runs):
        result = od.evaluate(task.test, models={name: model}, score=task.score, max_tokens=task.limit)
        each |= result.per_prompt
        scores |= result.scores
        intervals |= result.intervals
        answers[name] = result.answers[name][0]
        print(f"{name}: {scores[name]:.1%}, such as {answers[name]!r}", flush=True)
    leads = {name: [a - b for a, b in zip(each[name], each[OFF], strict=True)] for name in (FORWARD, REVERSE, BOTH)}
    return {
        "scores": scores,
        "intervals": intervals,
        "leads": {name: interval(lead) if any(lead) else (0, 0) for name, lead in leads.items()},
        "first_answers": answers,
    }


def speed(task: Task, teacher: od.Model, runs: Path) -> dict[str, Any]:
    "How many times faster the off-policy student answers 16 prompts than its teacher: three pairs, back to back."
    models, ratios = {"teacher": teacher, "student": od.load(runs / "off")}, []
    for _ in range(3):
        seconds = []
        for name, model in models.items():
            start = time.perf_counter()
            od.evaluate(task.test[:16], models={name: model}, score=task.score, max_tokens=task.limit)
            seconds.append(time.perf_counter() - start)
        ratios.append(round(seconds[0] / seconds[1], 1))
    print(f"The student answers {median(ratios)} times as fast.")
    return {"faster": sorted(ratios)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=["banking", "triage", "payments"])
    parser.add_argument("folder", nargs="?", type=Path, help="holds banking77_train.csv and banking77_test.csv")
    parser.add_argument("--only", choices=["race", "speed"], help="speed needs a finished race, and an idle machine")
    given = parser.parse_args()
    if given.task == "banking" and not (given.folder and (given.folder / "banking77_train.csv").is_file()):
        parser.error("give the folder that holds BANKING77, as banking77_train.csv and banking77_test.csv")
    task = banking(given.folder) if given.task == "banking" else {"triage": triage, "payments": payments}[given.task]()
    teacher, file = od.load(task.teacher).with_note(task.note, examples=task.examples), f"quality_{given.task}.json"
    saved = Path(__file__).with_name(file)
    results = json.loads(saved.read_text(encoding="utf-8")) if given.only and saved.exists() else {}
    for part in (part for part in (race, speed) if given.only in (None, part.__name__)):
        results |= part(task, teacher, Path("runs/quality", given.task))
        saved.write_text(json.dumps(results, indent=1) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
