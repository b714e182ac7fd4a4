"""The tasks of `quality.py`. In each the teacher reads a note, and the student reads the bare prompt."""

import itertools
import json
import random
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import odistill as od

STUDENT, MEDIUM, LARGE = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M", "1.7B"))


@dataclass
class Task:
    teacher: str
    note: str
    examples: list[Any]  # that the teacher reads as earlier turns
    train: list[Any]
    test: list[Any]
    score: Any
    limit: int  # tokens in an answer


INTENTS = {
    "card_arrival": "delivery", "lost_or_stolen_card": "lost", "exchange_rate": "exchange", "pin_blocked": "pin",
    "request_refund": "refund", "terminate_account": "close", "age_limit": "age", "transfer_timing": "transfer",
}  # fmt: skip


def banking(folder: Path) -> Task:
    """Route a bank customer's message to one of eight intents.

    The data is BANKING77, collected and labelled by PolyAI (Casanueva and others, 2020), under CC BY 4.0. Its labels
    give the teacher one example of each intent, and mark the test. Training sees none.
    """

    def messages(split: str, each: int) -> list[list[od.Example]]:
        "Rounds of one message for each intent."
        rows = od.read_prompts(folder / f"banking77_{split}.csv", answer_column="category")
        by_intent = [
            random.Random(0).sample([od.Example(row.messages, word) for row in rows if row.answer == intent], each)
            for intent, word in INTENTS.items()
        ]
        return [list(turn) for turn in zip(*by_intent, strict=True)]

    examples, *rounds = messages("train", 49)
    train = [row.messages for row in random.Random(0).sample(sum(rounds, []), 384)]
    note = f"Route the customer's message. Reply with one of these words only: {', '.join(INTENTS.values())}."
    return Task(LARGE, note, examples, train, sum(messages("test", 20), []), "exact", limit=6)


POLICY = """You triage support messages for an online shop. Reply with one JSON object and nothing else.
team: "billing" for charges, invoices and payments; "shipping" for parcels that are late or lost; "repairs" for \
products that are broken or faulty; "accounts" for logins and passwords.
order: the order's number.
urgent: true only if the customer says that it is urgent or names a deadline."""
TROUBLES = {
    "billing": [
        "I was charged twice",
        "the invoice shows the wrong amount",
        "my payment was declined",
        "I see a fee that I never agreed to",
    ],
    "shipping": [
        "the parcel has not arrived",
        "the courier lost my package",
        "the delivery is a week late",
        "the tracking page has not moved",
    ],
    "repairs": [
        "the kettle is broken",
        "the screen is cracked",
        "the motor stopped working",
        "the lamp will not switch on",
    ],
    "accounts": ["I cannot log in", "I forgot my password", "my account is locked", "the sign-in code never works"],
}
ENDINGS = {
    True: ["This is urgent.", "I need it fixed by Friday.", "Please sort it out today."],
    False: ["No rush.", "Thank you.", "Whenever you have time."],
}
FRAMES = ["About order {order}: {trouble}.", "Hello, {trouble} (order {order}).", "Order {order} here, and {trouble}."]


def fields_right(example: od.Example, text: str) -> float:
    "The share of the reference's fields that `text` has right. Anything but a JSON object has none."
    try:
        written, wanted = dict(json.loads(text)), json.loads(example.answer or "")
    except (ValueError, TypeError):
        return 0.0
    return sum(json.dumps(written.get(name)) == json.dumps(value) for name, value in wanted.items()) / len(wanted)


def triage() -> Task:
    "Turn a support message into JSON, by a policy. The messages are model-written parts, put together by this program."
    rng, rows = random.Random(0), []
    for team, urgent, frame in itertools.product(TROUBLES, ENDINGS, FRAMES):
        for trouble, ending in itertools.product(TROUBLES[team], ENDINGS[urgent]):
            fields = {"team": team, "order": rng.randrange(100, 1000), "urgent": urgent}
            prompt = f"{frame.format(order=fields['order'], trouble=trouble)} {ending}"
            rows.append((team, urgent, {"prompt": prompt, "answer": json.dumps(fields)}))
    rng.shuffle(rows)
    kinds = zip(TROUBLES, (True, False, False, True), strict=True)
    examples = [next(row for *its, row in rows if tuple(its) == kind) for kind in kinds]
    rest = [row for *_, row in rows if row not in examples]
    return Task(MEDIUM, POLICY, examples, [row["prompt"] for row in rest[:192]], rest[192:256], fields_right, limit=28)


def payments() -> Task:
    "Two templated facts and a question about one: the sample prompts that come with odistill."
    train, test = od.read_prompts("sample:payments"), od.read_prompts("sample:payments_test")
    return Task(MEDIUM, "Answer in one short sentence.", [], train, test, "contains", limit=16)
