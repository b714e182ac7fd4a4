"""What each trick of `odistill.engine.fast.layers` gains alone, on SmolLM2. About 10 minutes on 2 idle cores."""

import json
import time
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from statistics import quantiles
from typing import Any
from unittest import mock

import odistill as od
from odistill.engine import comparing
from odistill.engine.fast import layers
from odistill.engine.reading import Transcript
from odistill.engine.sampling import sample
from odistill.llm.adapters import trainable

PAIRS = 9


def speed_up(work: Callable[[], Any], on: Any, off: Any) -> list[float]:
    "The quartiles of time without a trick over time with it. Each pair is back to back, in alternating order."

    def seconds(patch: Any) -> float:
        with patch:
            start = time.perf_counter()
            work()
            return time.perf_counter() - start

    ratios = []
    for pair in range(PAIRS):
        first, second = map(seconds, (off, on) if pair % 2 else (on, off))
        ratios.append(first / second if pair % 2 else second / first)
    return [round(ratio, 2) for ratio in quantiles(ratios)]


def main() -> None:
    student = trainable(od.load("HuggingFaceTB/SmolLM2-135M-Instruct"), 16)
    teacher, results = od.load("HuggingFaceTB/SmolLM2-360M-Instruct"), {}
    nothing = mock.patch.object(layers, "_writing", lambda layer: None)
    tricks = {  # the transposed product is tried beyond its limit too, to show why it has one
        "LoRA folded into strips, 135M": (student, mock.patch.object(layers, "_FEW_ROWS", 0), (8, 32)),
        "The transposed product, 360M": (teacher, mock.patch.object(layers, "_FEW_ROWS", 64), (8, 16, 32)),
    }
    for name, (model, alone, batches) in tricks.items():
        for rows in batches:
            prompts = [[100 + row] for row in range(rows)]
            write = lambda model=model, prompts=prompts: sample(model, prompts, max_tokens=24)  # noqa: E731
            results[f"{name}: writing {rows} answers"] = speed_up(write, alone, nothing)
    batch = [Transcript([5 + row] * 8, list(range(100 + row, 164 + row))) for row in range(4)]
    results["LoRA added in place, 135M: reading 4 answers, and their gradient"] = speed_up(
        lambda: comparing.compare(student, batch, None, lambda chunk: chunk.student.sum(-1), scale=1.0),
        nullcontext(),
        mock.patch.object(comparing, "for_reading", lambda network: nullcontext()),
    )
    Path(__file__).with_suffix(".json").write_text(json.dumps(results, indent=1) + "\n")
    print(*(f"{name}: {ratios}" for name, ratios in results.items()), sep="\n")


if __name__ == "__main__":
    main()
