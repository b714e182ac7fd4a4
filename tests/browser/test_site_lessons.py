"""A lesson's page opens on its picture, and gives away no answer."""

import re

import nbformat
import pytest
from built_site import LESSONS, ROOT, SCREENS, parsed
from helpers import need
from test_install import run


@pytest.mark.parametrize("screen", SCREENS)
def test_each_lessons_picture_starts_well_inside_the_first_screen(tab, screen):
    page, tops = tab(*screen), {}
    for name in LESSONS:
        page.goto(name)
        tops[name] = page.locator("main :is(.od, svg, img):visible").first.bounding_box()["y"]
    assert not {name: top for name, top in tops.items() if top > screen[1] - 100}


@pytest.mark.parametrize("name", LESSONS)
def test_asserts_are_hidden_and_imports_folded(site, name):
    cells = parsed(site / name).select(".cell-code")
    assert cells and not [cell.text for cell in cells if re.search(r"^\s*assert\b", cell.text, re.M)]
    unfolded = [cell.text for cell in cells if not cell.css.closest("details.code-fold:not([open])")]
    assert not [code for code in unfolded if re.search(r"^(from \S+ )?import ", code, re.M)]


@pytest.mark.parametrize("name", LESSONS)
def test_each_prediction_is_followed_by_a_closed_reveal(site, name):
    prose = "\n".join(cell.source for cell in nbformat.read(LESSONS[name], 4).cells if cell.cell_type == "markdown")
    reveals = parsed(site / name).select(".predict + details.reveal:not([open])")
    assert len(reveals) == prose.count("**Predict") > 0


@pytest.mark.parametrize("name", LESSONS)
def test_each_slow_cell_is_marked(site, name):
    flags = [set(re.findall(r"^#\| *(\w+)", cell.source, re.M)) for cell in nbformat.read(LESSONS[name], 4).cells]
    marks = parsed(site / name).select(".cell > .slow-mark")
    assert len(marks) == sum("slow" in cell and "hide" not in cell for cell in flags)


def test_a_reveal_ends_at_a_heading_a_prediction_or_a_comment(tmp_path):
    blocks = ["**Predict.** a", "in1", "## out1", "**Predict:** b", "in2", "**Predict** c", "in3", "<!-- answered -->"]
    blocks += ["out2", "**Predict.** d", "in4 <!-- answered -->", "out3", "**Prediction** e", "out4"]
    blocks += ["**Predict.** f", "in5"]
    (tmp_path / "page.md").write_text("\n\n".join(blocks), encoding="utf-8")
    run(need("quarto"), "render", "page.md", "--lua-filter", ROOT / "nbs/site/pages.lua", cwd=tmp_path)
    reveals = parsed(tmp_path / "page.html").select("details.reveal")
    assert [re.findall(r"\b(?:in|out)\d", reveal.text) for reveal in reveals] == [[f"in{n}"] for n in range(1, 6)]


def test_a_view_in_a_reveal_works_once_it_is_opened(tab):
    page = tab()
    page.goto("lessons/the_wrong_token.html")
    reveal = page.locator("details.reveal:has(.od input[type=range])").first
    view = reveal.locator(".od").first
    assert not view.is_visible()
    reveal.get_by_text("Show the answer").click()
    before = view.inner_text()
    view.locator("input[type=range]").first.press("Home")
    page.wait_for_function("([view, before]) => view.innerText !== before", arg=[view.element_handle(), before])
