import pytest
from helpers import random_model

import odistill as od

HOSTILE = '</script><img src=x onerror=alert(1)> "$x$" שלום ' + "long" * 30


@pytest.fixture(scope="module")
def found():
    prompts, models = (
        [f"{n} {HOSTILE}" for n in range(12)],
        {"teacher": random_model(seed=1), "student": random_model()},
    )
    return od.diagnose(prompts, **models, max_practice_tokens=40, progress=False)


@pytest.mark.parametrize("phone", [False, True])
def test_every_entry_opens_its_own_token(show, found, phone):
    page = show(found.to_html(), phone=phone)
    buttons = page.locator(".od-spots button").all()
    for button, spot in zip(buttons, [*found.tokens[:8], *found.prompts[:8], *found.positions], strict=True):
        button.click()
        assert page.locator(".od-prompt").text_content() == f"{spot.row} {HOSTILE}"
        assert page.locator(".od-where").text_content().startswith(f"Token {spot.at + 1}:")
        assert float(page.locator(".od-value").text_content().split()[0]) == pytest.approx(
            found.nats[spot.row][spot.at], abs=0.011
        )
    assert page.locator('.od-spots [aria-pressed="true"]').count() == page.locator(".od-controls").count() == 1
    page.get_by_label("Next token" if spot.at == 0 else "Previous token").click()
    assert not page.locator(".od-where").text_content().startswith(f"Token {spot.at + 1}:")
    assert page.evaluate("document.documentElement.scrollWidth") <= page.viewport_size["width"]


def test_it_reads_without_its_script(show, found):
    page = show(found.to_html(), scripts=False)
    assert page.locator(".od-where").text_content().startswith(f"Token {found.tokens[0].at + 1}:")
    assert "Choose one" not in page.locator("body").inner_text()
