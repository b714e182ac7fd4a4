"""Builds the site from a copy of the project and reads it in Chromium, with every other host unreachable."""

import os
import shutil
import subprocess
import sysconfig
import threading
from functools import cache, partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from bs4 import BeautifulSoup
from helpers import need

ROOT = Path(__file__).parents[2]


def nbdev(command, project):
    need("quarto")  # without it, nbdev would try to install one with sudo
    program = shutil.which(command, path=sysconfig.get_path("scripts"))
    subprocess.run([program], cwd=project, check=True, stdin=subprocess.DEVNULL)


def copy_project(project):
    shutil.copy(ROOT / "pyproject.toml", project)
    for folder in ["nbs", "odistill", "images"]:
        shutil.copytree(ROOT / folder, project / folder, ignore=shutil.ignore_patterns("runs", ".*", "__pycache__"))
    return project


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """The built site. ODISTILL_SITE names one that is built already, such as _docs."""
    if built := os.environ.get("ODISTILL_SITE"):
        return Path(built).resolve()
    project = copy_project(tmp_path_factory.mktemp("site"))
    nbdev("nbdev-docs", project)
    return (project / "_docs").resolve()


@pytest.fixture(scope="module")
def pages(site):
    return sorted(page.relative_to(site).as_posix() for page in site.rglob("*.html") if "site_libs" not in page.parts)


@pytest.fixture(scope="module")
def address(site):
    """The site under a sub-path, as GitHub Pages serves it, so that a link to `/` breaks here too."""

    class Quiet(SimpleHTTPRequestHandler):
        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Quiet, directory=site.parent)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/{site.name}/"
        server.shutdown()


@pytest.fixture
def tab(browser, address):
    """Opens a tab. A script error, a missing file or a request to another host fails the test."""
    contexts, problems = [], []

    def open_tab(width=1280, **options):
        contexts.append(browser.new_context(base_url=address, viewport={"width": width, "height": 800}, **options))
        page = contexts[-1].new_page()
        page.set_default_timeout(120_000)

        def refuse(route):
            problems.append(f"{page.url} asks for {route.request.url}")
            route.abort()

        page.route(lambda url: not url.startswith(address), refuse)
        page.on("pageerror", lambda error: problems.append(f"{page.url}: {error}"))
        page.on("response", lambda response: response.status >= 400 and problems.append(response.url))
        return page

    yield open_tab
    for context in contexts:
        context.close()
    assert not problems


@cache
def parsed(file):
    return BeautifulSoup(file.read_text(encoding="utf-8"), "html.parser")


def broken_links(file):
    for element in parsed(file).select("[href], [src]"):
        link = element.get("href", element.get("src"))
        parts = urlsplit(link)
        if parts.scheme or parts.netloc:
            continue
        target = (file.parent / unquote(parts.path)).resolve() if parts.path else file
        target = target / "index.html" if target.is_dir() else target
        if parts.path.startswith("/") or not target.is_file() or target.suffix == ".ipynb":
            yield link
        elif parts.fragment and target.suffix == ".html" and unquote(parts.fragment) not in anchors(target):
            yield link


@cache
def anchors(file):
    return {element["id"] for element in parsed(file).select("[id]")}


def test_the_link_check_notices_a_missing_page_and_a_missing_anchor(tmp_path):
    page = tmp_path / "a.html"
    page.write_text('<p id="x"><a href="a.html#x"></a><a href="#y"></a><a href="b.html"></a><img src="/a.html">')
    assert list(broken_links(page)) == ["#y", "b.html", "/a.html"]


def test_no_internal_link_is_broken(site, pages):
    assert not [(page, link) for page in pages for link in broken_links(site / page)]


def test_every_notebook_is_a_page_and_the_sidebar_starts_with_the_course(site, pages):
    notebooks = [path for path in ROOT.glob("nbs/**/*.ipynb") if ".ipynb_checkpoints" not in path.parts]
    assert len(pages) == len(notebooks)
    listed = [link["href"].removeprefix("./") for link in parsed(site / "index.html").select("#quarto-sidebar a[href]")]
    lessons = [f"lessons/{lesson.stem[3:]}.html" for lesson in sorted(ROOT.glob("nbs/lessons/*.ipynb"))]
    assert listed[1 : len(lessons) + 1] == lessons
    assert sorted(listed) == pages


def test_a_slider_recolours_the_front_page(tab):
    page = tab()
    page.goto("index.html")
    view = page.locator(".od.od-live").first
    colours = "view => [...view.querySelectorAll('*')].map(part => getComputedStyle(part).backgroundColor).join()"
    slider = view.locator("input[type=range]").first
    slider.focus()
    before = view.evaluate(colours)
    slider.press("Home")
    page.wait_for_function(f"([view, before]) => ({colours})(view) !== before", arg=[view.element_handle(), before])


def test_every_page_fits_a_phone_and_starts_its_views(tab, pages):
    page, faults = tab(width=375), []
    for name in pages:
        page.goto(name)
        page.evaluate("document.querySelectorAll('main details').forEach(details => details.open = true)")
        if (width := page.evaluate("document.documentElement.scrollWidth")) > 375:
            faults.append(f"{name} is {width} pixels wide")
        if page.locator(".od:not(.od-live):has(> script.od-data)").count():
            faults.append(f"{name} has a view whose script did not start")
    assert not faults


def test_maths_is_drawn(tab, site, pages):
    page = tab()
    page.goto("guides/glossary.html")
    above, below = (part.bounding_box() for part in page.locator("math mfrac").first.locator("> *").all())
    assert above["y"] + above["height"] <= below["y"]
    assert not [(name, tex.text) for name in pages for tex in parsed(site / name).select("span.math")]  # left as TeX


def test_search_finds_the_glossary(tab):
    page = tab()
    page.goto("index.html")
    page.locator("#quarto-search button").click()
    page.locator("input.aa-Input").fill("exposure bias")
    page.locator(".aa-Item a[href*='glossary.html']").first.wait_for()


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_pages_views_and_outputs_follow_the_system_theme(tab, scheme):
    page = tab(color_scheme=scheme)

    def is_dark(part, style):
        colour = page.locator(part).first.evaluate(f"part => getComputedStyle(part).{style}")
        return int(colour.removeprefix("rgb(").split(",")[0]) < 128

    page.goto("index.html")
    assert is_dark("body", "backgroundColor") == is_dark(".od", "backgroundColor") == (scheme == "dark")
    page.goto("guides/commands.html")
    assert is_dark(".cell-output pre code", "color") == (scheme == "light")


def test_the_readme_is_made_from_the_front_page(tmp_path):
    nbdev("nbdev-readme", copy_project(tmp_path))
    fresh, committed = ((folder / "README.md").read_text(encoding="utf-8") for folder in [tmp_path, ROOT])
    assert fresh.split() == committed.split(), "Edit nbs/index.ipynb and run `make readme`."
