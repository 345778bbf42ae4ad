"""The web page, in headless Chromium."""

import os
import shutil

import pytest
from selenium import webdriver
from selenium.webdriver.common.keys import Keys

CHROMIUM, DRIVER = shutil.which("chromium"), shutil.which("chromedriver")
pytestmark = pytest.mark.skipif(not (CHROMIUM and DRIVER), reason="needs chromium and chromedriver on PATH")
MARKUP = '<img src="data:," onerror="document.title=1"><b>bold</b>'
# Adds to the page's requests what it has no control for, and keeps them for the test to read.
STEER = """
const [fields] = arguments, plain = (window.plainFetch ??= window.fetch);
window.fetch = (path, options) => {
  window.sent = { ...JSON.parse(options.body), ...fields };
  return plain(path, { ...options, body: JSON.stringify(window.sent) });
};
"""


@pytest.fixture(scope="module")
def browser():
    options = webdriver.ChromeOptions()
    options.binary_location = CHROMIUM
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
    for flag in [*flags.split(), "disable-sync", *["no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)]:
        options.add_argument(f"--{flag}")
    with webdriver.Chrome(options, webdriver.ChromeService(DRIVER)) as driver:
        yield driver


class Page:
    def __init__(self, driver, wait_for):
        self.driver, self.wait_for = driver, wait_for

    def all(self, selector):
        return self.driver.find_elements("css selector", selector)

    def __getitem__(self, selector):
        return self.all(selector)[-1]

    def type(self, selector, *keys):
        self[selector].clear()
        self[selector].send_keys(*keys)

    def ask(self, text, **fields):
        self.driver.execute_script(STEER, {"seed": 0, "max_tokens": 30} | fields)
        self.type("#prompt", text, Keys.ENTER)
        self.wait_for(lambda: self["#send"].text == "Send")
        return self.driver.execute_script("return window.sent")


@pytest.fixture
def page(browser, server, wait_for):
    browser.get(server.url)
    page = Page(browser, wait_for)
    wait_for(page["#send"].is_enabled)
    return page


def test_a_chat_with_each_token_shaded_by_its_loops(page, server):
    page["#thinking"].click()
    page["#loops"].send_keys(Keys.LEFT)
    page.type("#threshold", "0.5")
    sent = page.ask("Tom has 3 apples.", ignore_eos=True)
    assert (sent["loops"], sent["exit_threshold"], sent["enable_thinking"]) == (3, 0.5, False)
    (expected,) = server.call("/v1/chat/completions", sent | {"stream": False})[1]["choices"]
    assert page[".answer"].get_property("textContent") == expected["message"]["content"]
    script = (
        "return [...document.querySelectorAll('.answer .token')].map(t => [t.title, getComputedStyle(t).background])"
    )
    shades = set(map(tuple, page.driver.execute_script(script)))
    assert {title for title, _ in shades} == {f"{loops} of 3 loops" for loops in expected["loops"]}
    assert len({shade for _, shade in shades}) == len(shades) > 1
    assert page.ask("And now?")["messages"][1]["content"] == expected["message"]["content"]
    page["#clear"].click()
    assert len(page.ask("Again.")["messages"]) == 1
    assert page.driver.get_log("browser") == []  # nothing failed, or was blocked for coming from elsewhere


def test_reasoning_is_folded_and_text_stays_text(page):
    wanted = {"type": "json_schema", "json_schema": {"schema": {"const": MARKUP.replace('"', "'")}}}
    page.ask(MARKUP, response_format=wanted, max_tokens=600, logit_bias={"4": 4})
    assert page[".user"].text == MARKUP and "<b>bold</b>" in page[".answer"].text
    assert not page.all("main img, main b") and page.driver.title == "looplm"
    assert not page["details .token"].is_displayed()
    page["summary"].click()
    assert page["details"].text.strip() != page["summary"].text


def test_an_error_is_shown_and_the_message_kept(page):
    page.ask("Hello", max_tokens=9999)
    assert "context" in page["#error"].text and page["#prompt"].get_property("value") == "Hello"
    page.driver.get_log("browser")  # which now holds that refusal


def test_stop_frees_the_server(page, server):
    page.driver.execute_script(STEER, {"ignore_eos": True, "max_tokens": 4000, "loops": 16})
    before = server.metrics().get("answers_total:cancelled", 0)
    page.type("#prompt", "Go on", Keys.ENTER)
    page.wait_for(lambda: page.all("main .token"))
    page["#send"].click()
    page.wait_for(lambda: server.metrics().get("answers_total:cancelled") == before + 1)
