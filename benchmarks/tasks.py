"""The tasks of `quality.py`. In each the teacher reads a note, and the student reads the bare prompt."""

import calendar
import itertools
import json
import random
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import odistill as od
from odistill.data.scores import contains
from odistill.data.text import words

STUDENT, MEDIUM, LARGE = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M", "1.7B"))


@dataclass
class Task:
    note: str
    examples: list[Any]  # which the teacher reads as earlier turns
    train: list[Any]
    test: list[Any]
    score: Any
    limit: int  # tokens in an answer


def mentions(text: str, fact: str) -> bool:
    return bool(contains(words(fact), words(text)))


def states_the_facts(example: od.Example, text: str) -> bool:
    "Right means whole sentences that hold each of the row's facts, and none of its decoys."
    facts, decoys = ([mentions(text, it) for it in example.fields[name]] for name in ("facts", "decoys"))
    return text.strip().endswith(".") and len(words(text)) > 3 and all(facts) and not any(decoys)


def bank_messages(folder: Path, split: str, intents: dict[str, Any], each: int) -> list[list[tuple[str, Any]]]:
    """Rounds of one message for each intent, with what `intents` holds for it.

    The data is BANKING77, collected and labelled by PolyAI (Casanueva and others, 2020), under CC BY 4.0. Its labels
    give the teacher one example of each intent, and mark the test. Training sees none.
    """
    rows = od.read_prompts(folder / f"banking77_{split}.csv", answer_column="category")
    by_intent = [
        random.Random(0).sample([(row.prompt, value) for row in rows if row.answer == intent], each)
        for intent, value in intents.items()
    ]
    return [list(turn) for turn in zip(*by_intent, strict=True)]


INTENTS = {
    "card_arrival": "delivery", "lost_or_stolen_card": "lost", "exchange_rate": "exchange", "pin_blocked": "pin",
    "request_refund": "refund", "terminate_account": "close", "age_limit": "age", "transfer_timing": "transfer",
}  # fmt: skip


def banking(folder: Path) -> Task:
    "A label: route a bank customer's message to one of eight intents."
    examples, *rounds = bank_messages(folder, "train", INTENTS, 49)
    train = [prompt for prompt, _ in random.Random(0).sample(sum(rounds, []), 384)]
    test = sum(bank_messages(folder, "test", INTENTS, 20), [])
    note = f"Route the customer's message. Reply with one of these words only: {', '.join(INTENTS.values())}."
    examples, test = ([{"prompt": prompt, "answer": word} for prompt, word in rows] for rows in (examples, test))
    return Task(note, examples, train, test, "exact", limit=6)


RULES = {  # invented: for each intent, the rule and the words that show it was given
    "card_swallowed": ("A card kept by a cash machine is replaced within two days.", "two days"),
    "passcode_forgotten": ("A forgotten passcode is reset with a text message.", "text message"),
    "edit_personal_details": ("A name or address is changed on the Profile page.", "profile"),
    "transaction_charged_twice": ("A double charge is refunded within a week.", "week"),
    "verify_my_identity": ("Identity is verified with a photo of a passport.", "passport"),
    "country_support": ("The only countries served are Spain and Portugal.", "spain"),
}


def replies(folder: Path) -> Task:
    "Free sentences: answer a bank's customer by the rule that applies."
    marks = [mark for _, mark in RULES.values()]

    def row(prompt: str, rule: tuple[str, str]) -> dict[str, Any]:
        return {"prompt": prompt, "answer": rule[0], "facts": [rule[1]], "decoys": [m for m in marks if m != rule[1]]}

    examples, *rounds = bank_messages(folder, "train", RULES, 49)
    train = [prompt for prompt, _ in random.Random(0).sample(sum(rounds, []), 288)]
    test = [row(*it) for it in sum(bank_messages(folder, "test", RULES, 20), [])]
    note = "You answer a bank's customers, in one sentence that gives the rule that applies. The rules:\n"
    note += "\n".join(rule for rule, _ in RULES.values())
    return Task(note, [row(*it) for it in examples], train, test, states_the_facts, limit=24)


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


def triage() -> Task:
    "JSON: sort a support message by a policy. The messages are model-written parts, put together by this program."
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
    return Task(POLICY, examples, [row["prompt"] for row in rest[:192]], rest[192:], "json", limit=28)


COUNTRIES = {
    "DE": "Germany", "FR": "France", "ES": "Spain", "IT": "Italy", "JP": "Japan", "BR": "Brazil", "CA": "Canada",
    "SE": "Sweden", "PL": "Poland", "MX": "Mexico", "NO": "Norway", "PT": "Portugal",
}  # fmt: skip
SHOPS = "Acme Birchwood Cobalt Dunmore Evergreen Foxglove Granite Harbor Juniper Kestrel Lakeside Maple".split()
GOODS = "lamps chairs kettles printers tents helmets mirrors ladders rugs drills clocks pumps".split()


def notices() -> Task:
    "Two sentences: write a shipping notice from a record. No setting was chosen on this task."
    rng, rows = random.Random(0), []
    for _ in range(4 + 256 + 96):
        shop, goods, count, code = rng.choice(SHOPS), rng.choice(GOODS), rng.randrange(2, 60), rng.choice([*COUNTRIES])
        month, day = rng.randrange(1, 13), rng.randrange(1, 29)
        facts = [shop, f"{count} {goods}", COUNTRIES[code], f"{day} {calendar.month_name[month]}"]
        answer = "Dear {}, your {} are on their way to {}. They will arrive on {}.".format(*facts)
        prompt = f"due=2027-{month:02}-{day:02} to={code} item={goods} qty={count} buyer={shop}"
        rows.append({"prompt": prompt, "answer": answer, "facts": facts, "decoys": []})
    note = "Write a shipping notice of two sentences from the record. Spell out the country and the month."
    return Task(note, rows[:4], [row["prompt"] for row in rows[4:260]], rows[260:], states_the_facts, limit=32)
