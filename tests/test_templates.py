"""Every real chat template: a given answer is what the template writes, and what a model writes is read back."""

import random
from dataclasses import replace

import pytest
from helpers import real_templates, tokenizer_for

from odistill.llm.chat import Chat

TEMPLATES = real_templates()
ASK = [{"role": "user", "content": "6+7?"}]
TALK = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}, *ASK]
THOUGHT, ANSWER = "is 12 ok? no", "It is 13."
BOTH = f"<think>\n{THOUGHT}\n</think>\n\n{ANSWER}"
PARTS_ONLY = ("idefics", "llava", "smolvlm.", "smolvlm_training")


def chat_of(name, pieces=False, **options):
    return replace(Chat.of(tokenizer_for(TEMPLATES[name], pieces=pieces)), options=options)


def variants(name):
    switched = [{"enable_thinking": on} for on in (True, False)] if "enable_thinking" in TEMPLATES[name] else [{}]
    return [chat_of(name, pieces, **options) for pieces in (False, True) for options in switched]


def own_ids(name, chat, turns, **how):
    """By transformers alone."""
    if f"{name}.".startswith(PARTS_ONLY):
        turns = [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in turns]
    return chat.tokenizer.apply_chat_template(turns, return_dict=False, **how, **chat.options)


def test_there_are_many_templates():
    assert len([name for name in TEMPLATES if "training" not in name]) >= 108


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_template(name):
    for chat in variants(name):
        decode = chat.tokenizer.decode
        for turns in (ASK, TALK):
            prompt = chat.prompt_ids(turns)
            assert prompt == own_ids(name, chat, turns, add_generation_prompt=True) and "6+7?" in decode(prompt)
            thoughts = dict.fromkeys(("reasoning_content", "thinking", "reasoning"), THOUGHT)
            for text, fields in [(ANSWER, {}), (BOTH, thoughts)]:
                ids, whole = (
                    chat.answer_ids(text),
                    own_ids(name, chat, [*turns, {"role": "assistant", "content": ANSWER} | fields]),
                )
                assert ids[-1] == chat.end_id and not chat.stop_ids & set(ids[:-1])
                if (
                    whole[: len(prompt)] == prompt
                    and (THOUGHT in decode(whole)) == bool(fields)
                    and not (fields and chat.form.frame.off)
                ):
                    assert whole[len(prompt) :][: len(ids) - 1] == ids[:-1]
                turn = decode(prompt + ids).rpartition("6+7?")[2]
                assert turn.count("<think>") <= min(1, turn.partition(ANSWER)[0].count("</think>"))
                assert chat.split(ids) == (THOUGHT if fields and not chat.form.frame.off else None, ANSWER)
        assert chat.text(chat.answer_ids(ANSWER)) == ANSWER
        assert chat.text(chat.answer_ids(BOTH)).rpartition("</think>")[2].strip() == ANSWER
        if not chat.form.frame.off:
            assert chat.split(chat.answer_ids(f"<think>\n{THOUGHT}", end=False)) == (THOUGHT, "")


@pytest.mark.parametrize("name", [name for name in TEMPLATES if "training" not in name])
def test_control_tokens_in_a_users_text_stay_text(name):
    rng, chat = random.Random(0), chat_of(name)
    controls = {i: t.content for i, t in chat.tokenizer.added_tokens_decoder.items()}
    text = "a " + "".join(mark + rng.choice(["", " ", "é"]) for mark in controls.values()) + " z"

    def steering(ids):
        return [token for token in ids if token in controls]

    def talk(words):
        turns = [{"role": role, "content": words} for role in ("system", "user", "assistant", "user")]
        return chat.with_note(words).prompt_ids(turns)

    assert steering(talk(text)) == steering(talk("a z"))
    assert text in chat.tokenizer.decode(talk(text)).replace("< |", "<|")  # one family escapes them itself
    assert steering(chat.answer_ids(text)) == steering(chat.answer_ids("a z")) and not steering(chat.plain_ids(text))
    assert chat.text(chat.answer_ids(text)).replace("< |", "<|") == text


@pytest.mark.parametrize(
    "name, options, plain, reasoned",
    [
        ("qwen3_5_think", {}, "\n</think>\n\nA<|im_end|>", "R\n</think>\n\nA<|im_end|>"),
        ("qwen3", {}, "<think>\n\n</think>\n\nA<|im_end|>", "<think>\nR\n</think>\n\nA<|im_end|>"),
        ("qwen3", {"enable_thinking": False}, "A<|im_end|>", "A<|im_end|>"),
        ("qwen2_5", {}, "A<|im_end|>", "<think>R</think>A<|im_end|>"),
        ("deepseek_r1_distill", {}, "\n</think>\n\nA<｜end▁of▁sentence｜>", "R\n</think>\n\nA<｜end▁of▁sentence｜>"),
        ("glm4_7", {}, "</think>A<|end_of_text|>", "R</think>A<|end_of_text|>"),
        ("gemma4_v9", {"enable_thinking": True}, "A<turn|>", "<|channel>thought\nR\n<channel|>A<turn|>"),
        ("gemma4_v9", {"enable_thinking": False}, "A<turn|>", "A<turn|>"),
        (
            "gptoss",
            {},
            "<|channel|>final<|message|>A<|return|>",
            "<|channel|>analysis<|message|>R<|end|><|start|>assistant<|channel|>final<|message|>A<|return|>",
        ),
    ],
)
def test_the_turns_of_known_families(name, options, plain, reasoned):
    chat = chat_of(name, **options)
    assert [chat.tokenizer.decode(chat.answer_ids(text)) for text in ("A", "<think>R</think>A")] == [plain, reasoned]


def test_a_model_that_stops_by_opening_the_users_turn_is_taught_to():
    tokenizer = tokenizer_for(TEMPLATES["glm4_7"])
    user = tokenizer.convert_tokens_to_ids("<|user|>")
    assert Chat.of(tokenizer, [tokenizer.eos_token_id, user]).answer_ids("A")[-1] == user


def test_an_earlier_turns_reasoning_is_the_templates_to_drop():
    chat, inline = chat_of("qwen3"), [TALK[0], {"role": "assistant", "content": "<think>hm</think>Hello"}, *ASK]
    assert chat.prompt_ids(inline) == chat.prompt_ids(TALK)


@pytest.mark.parametrize(
    "name, written, parts",
    [
        ("qwen3_5_think", "maybe 4<|im_end|>", ("maybe 4", "")),
        (
            "gptoss",
            "<|channel|>analysis<|message|>R<|end|><|start|>assistant<|channel|>commentary<|message|>A",
            ("R", "A"),
        ),
        ("gptoss", "<|channel|>analysis<|message|>R<|end|><|start|>assistant<|channel|>fin", ("R", "")),
        ("gemma4_v10", "<|channel>thought\nR<channel|>A<turn|>", ("R", "A")),
    ],
)
def test_a_thought_that_ends_in_another_way_is_still_no_answer(name, written, parts):
    chat = chat_of(name)
    assert chat.split(chat.tokenizer.encode(written, add_special_tokens=False)) == parts


def test_reasoning_as_an_opened_prompt_continues_it():
    chat = chat_of("glm4_7")
    assert chat.answer_ids("R</think>A") == chat.answer_ids("<think>R</think>A")


def test_a_token_that_belongs_in_answers_stays_whole():
    tokenizer = tokenizer_for(TEMPLATES["qwen2_5"])
    tokenizer.add_tokens(["<tool_call>"])
    assert len(Chat.of(tokenizer).answer_ids("<tool_call>")) == 2
