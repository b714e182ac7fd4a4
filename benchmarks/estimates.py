"""What `check(probe=True)` predicts, against what the run then takes: `python benchmarks/estimates.py [SET-UP ...]`.

The prediction and the run each get a fresh process. Time is that of the whole call, with the models already loaded.
Memory is the peak of the process, loading included.
"""

import json
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

TEACHER, STUDENT = "HuggingFaceTB/SmolLM2-360M-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"
FINANCE = Path(__file__).with_name("prompts.jsonl")
SETUPS: dict[str, tuple[str, Any, dict[str, Any]]] = {
    "short": ("on_policy", "sample:payments", {"max_practice_tokens": 16, "steps": 6, "validation": 0.05}),
    "long": ("on_policy", FINANCE, {"max_practice_tokens": 48, "steps": 6, "batch_size": 4}),
    "off": ("off_policy", FINANCE, {"max_answer_tokens": 24, "epochs": 1, "lora_rank": None}),
}


def trial(name: str, kind: str) -> dict[str, float]:
    from trials import peak_gb

    import odistill as od

    method, prompts, settings = SETUPS[name]
    given = {role: od.load(name, dtype="float32") for role, name in (("teacher", TEACHER), ("student", STUDENT))}
    given |= {"progress": False, **settings} | ({"teacher_warmup": 0} if method == "on_policy" else {})
    if kind == "predicted":
        report = od.check(prompts, method=method, probe=True, **given)
        assert report.cost and report.cost.seconds and report.memory, report
        return {"seconds": report.cost.seconds, "gb": report.memory.total / 1e9}
    start = time.perf_counter()
    getattr(od, method)(prompts, **given)
    return {"seconds": time.perf_counter() - start, "gb": peak_gb()}


def in_own_process(name: str, kind: str) -> dict[str, float]:
    command = [sys.executable, "-W", "ignore", __file__, "--trial", name, kind]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout.splitlines()[-1])


def main(names: list[str]) -> None:
    if unknown := set(names) - SETUPS.keys():
        sys.exit(f"No set-up is called {unknown.pop()!r}. Choose from {', '.join(SETUPS)}.")
    for name in names or SETUPS:
        predicted, measured = in_own_process(name, "predicted"), in_own_process(name, "measured")
        for key, unit in {"seconds": "s", "gb": "GB"}.items():
            guess, truth = predicted[key], measured[key]
            figures = f"predicted {guess:5.1f} {unit:2}  measured {truth:5.1f} {unit:2}  {guess / truth - 1:+.0%}"
            print(f"{name:6}{figures}", flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--trial"]:
        print(json.dumps(trial(*sys.argv[2:])))
    else:
        main(sys.argv[1:])
