"""The page of a trace, in headless Chromium."""

import pytest
from browser import PHONE, Page, needs_browser
from selenium.webdriver import ActionChains, Keys
from support import folder, lively, random_ids

import looplm
from looplm import inspect

pytestmark = [needs_browser, pytest.mark.filterwarnings("ignore:loops=")]
MARKUP = "</script><img src=x onerror='document.title=1'><!-- {{ 7*7 }} &amp;\x1b[2J"


@pytest.fixture(scope="module")
def model():
    return looplm.load(folder("trained-ouro"))


@pytest.fixture
def opened(tmp_path):
    def open_page(trace, title="model"):
        (tmp_path / "page.html").write_text(inspect.page(trace, title), "utf-8")
        return Page((tmp_path / "page.html").as_uri())

    return open_page


def test_text_stays_text_and_nothing_is_loaded(model, opened):
    trace = inspect.trace(model, "It was a dark night")
    trace.texts[int(trace.token_ids[1])] = MARKUP  # as one token, which an added token can be
    page = opened(trace, MARKUP)
    assert len(page.all("#grid tbody tr")) == len(page.all("#grid td.settles")) == len(trace.token_ids)
    page.all("#grid tbody th")[1].click()
    assert page.texts("#chosen .token") == [MARKUP.replace(" ", "·").replace("\x1b", r"\u{1b}")]
    assert len(page.all("#path circle")) == 5
    assert len(page.all("#detail tbody tr")) == 4
    assert "Exits were off" in page["#exits"].text
    assert page.driver.title.startswith(MARKUP[:60])
    assert not page.all("img")
    assert not page.complaints()
    assert not page.run("return performance.getEntriesByType('resource')")


def test_a_large_trace_opens_from_its_overview(model, opened):
    trace = inspect.trace(model, random_ids(500).tolist(), 32)
    trace.texts = {token: f"t{token}" for token in trace.texts}
    page = opened(trace)
    overview = page["#map"]
    across = overview.size["width"] * (125.5 / 500 - 0.5)
    down = overview.size["height"] * (20.5 / 32 - 0.5)
    ActionChains(page.driver, duration=0).move_to_element_with_offset(overview, across, down).click().perform()
    token = int(page["#chosen"].text.split()[2].rstrip(",")) - 1
    assert abs(token - 125) <= 1  # a token is about a pixel wide
    assert page.texts("#grid td.chosen") == [f"t{trace.top_ids[token, 20, 0]}"]
    assert {"Loop 21", "Loop 32"} <= set(page.texts("#grid thead th"))

    overview.send_keys(Keys.HOME, Keys.RIGHT, Keys.UP)
    assert page.texts("#grid tr.chosen th") == [f"t{trace.token_ids[1]}"]
    assert page.texts("#detail tr.chosen td")[0] == "20"
    page.resize(PHONE)
    page.wait_for(lambda: len(page.all("#grid thead th")) <= 4)
    assert not page.beyond_the_edge("#map, #grid, select")
    assert not page.complaints()


def test_exits_are_explained_and_the_legend_has_the_cells_colours(model, opened):
    trace = inspect.trace(model, "It was a dark night", exit_threshold=0.5)
    early = int((trace.depth < 4).sum())
    assert early
    trace.kl[:] = 0.5
    trace.kl[0, 0] = 0.125  # the scale is a square root, so this is its middle
    page = opened(trace)
    assert f"At the threshold of 0.5, {early} of {len(trace.depth)} tokens left early" in page["#exits"].text
    legend = {each.text: each.value_of_css_property("background-color") for each in page.all("#legend span")}
    assert page.all("#grid td")[0].value_of_css_property("background-color") == legend["0.13"]
    assert page["#grid td.left"].value_of_css_property("background-color") == legend["has left"]
    assert len(page.all("#grid td.left")) == (4 - trace.depth).sum()


def test_one_token_at_one_loop_without_exits(opened):
    page = opened(inspect.trace(lively("loopie"), [7], 1))
    assert not page["#exits"].is_displayed()
    assert len(page.all("#grid td")) == 1
    assert "Experts" in page.texts("#detail th")
    assert not page.complaints()
