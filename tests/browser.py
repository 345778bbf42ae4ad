"""Headless Chromium, for the tests of the two pages. One process has one browser."""

import atexit
import functools
import os
import shutil

import pytest
from selenium import webdriver
from selenium.common.exceptions import StaleElementReferenceException
from selenium.webdriver.support.wait import WebDriverWait

CHROMIUM = shutil.which("chromium")
DRIVER = shutil.which("chromedriver")
FLAGS = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
DESKTOP = (1200, 800)
PHONE = (360, 700)

needs_browser = pytest.mark.skipif(not (CHROMIUM and DRIVER), reason="needs chromium and chromedriver on PATH")


@functools.cache
def _driver():
    options = webdriver.ChromeOptions()
    options.binary_location = CHROMIUM
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    for flag in [*FLAGS.split(), "disable-sync"]:
        options.add_argument(f"--{flag}")
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        options.add_argument("--no-sandbox")
    driver = webdriver.Chrome(options, webdriver.ChromeService(DRIVER))
    atexit.register(driver.quit)
    return driver


class Page:
    """`page[selector]` is the last element that matches."""

    def __init__(self, url, size=DESKTOP):
        self.driver = _driver()
        self.driver.get("about:blank")
        self.complaints()  # those about the page before
        self.resize(size)
        self.driver.get(url)

    def __getitem__(self, selector):
        return self.wait_for(lambda: self.all(selector))[-1]

    def all(self, selector):
        return self.driver.find_elements("css selector", selector)

    def texts(self, selector):
        return self.run("return [...document.querySelectorAll(arguments[0])].map((each) => each.textContent)", selector)

    def run(self, script, *arguments):
        return self.driver.execute_script(script, *arguments)

    def wait_for(self, condition):
        return WebDriverWait(self.driver, 30, 0.05, [StaleElementReferenceException]).until(lambda _: condition())

    def resize(self, size):
        metrics = {"width": size[0], "height": size[1], "deviceScaleFactor": 1, "mobile": False}
        self.driver.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)

    def complaints(self):
        """What has failed since the last call, or was blocked by the page's policy."""
        return [entry["message"] for entry in self.driver.get_log("browser")]

    def beyond_the_edge(self, selector):
        """Of the page itself and the elements that match, those that reach past the window's width."""
        script = """
        const isOut = ({ left, right }) => left < 0 || right > innerWidth;
        const matches = [...document.querySelectorAll(arguments[0])];
        const found = matches.filter((each) => isOut(each.getBoundingClientRect())).map((each) => each.outerHTML);
        return document.documentElement.scrollWidth > innerWidth ? ["the page", ...found] : found;
        """
        return self.run(script, selector)
