"""The chat page, in headless Chromium."""

import socket
import threading
from contextlib import contextmanager

import pytest
import uvicorn
from browser import PHONE, Page, needs_browser
from selenium.webdriver import Keys

import looplm
from looplm.serve.app import create_app
from looplm.serve.settings import Settings

pytestmark = needs_browser
MARKUP = '<img src="data:," onerror="document.title=1"><b>bold</b>'
SHORT = {"seed": 0, "max_tokens": 12, "ignore_eos": True}
LONG = {"ignore_eos": True}  # until the context is full
# Adds to the page's chat requests what it has no control for, and keeps them for the test to read.
# With `text`, that is the answer: the test model cannot write Markdown.
STEER = """
const [fields, text] = arguments;
window.plainFetch ??= window.fetch.bind(window);
window.sent = [];
window.fetch = async (path, options) => {
  if (!path.endsWith("completions")) return plainFetch(path, options);
  sent.push({ ...fields, ...JSON.parse(options.body) });
  if (text === null) return plainFetch(path, { ...options, body: JSON.stringify(sent.at(-1)) });
  const event = { choices: [{ delta: { content: text }, loops: [4], finish_reason: "stop" }] };
  return new Response(`data: ${JSON.stringify(event)}\\n\\ndata: [DONE]\\n\\n`);
};
"""


class Chat(Page):
    def __init__(self, url):
        super().__init__("about:blank")
        self.driver.execute_cdp_cmd("Storage.clearDataForOrigin", {"origin": url, "storageTypes": "all"})
        self.driver.get(url)

    def wait_for_model(self):
        self.wait_for(lambda: self["#model"].text)

    def reload(self):
        self.driver.refresh()
        self.wait_for_model()

    def steer(self, fields=SHORT, text=None):
        self.run(STEER, fields, text)

    def set(self, **values):
        script = "const control = document.querySelector(`#${arguments[0]}, [name=${arguments[0]}]`);"
        script += "control.value = arguments[1]; control.dispatchEvent(new Event('change'));"
        for name, value in values.items():
            self.run(script, name, value)

    def finish(self):
        """Waits for the answer, and gives the last request."""
        self.wait_for(self["#send"].is_displayed)
        return self.run("return window.sent.at(-1)")

    def ask(self, text):
        self["#prompt"].send_keys(text, Keys.ENTER)
        return self.finish()

    def press(self, selector):
        self[selector].click()
        return self.finish()

    def shaded_texts(self, selector):
        """What the model wrote, to the character."""
        self["#shade"].click()
        self.wait_for(lambda: self.all(f"{selector}.shaded"))
        return self.texts(selector)


@pytest.fixture
def page(server):
    page = Chat(server.url)
    page.wait_for_model()
    page["#thinking"].click()  # off
    page.steer()
    return page


def answer_to(server, sent):
    return server.call("/v1/chat/completions", sent | {"stream": False})[1]["choices"][0]


def contents(sent):
    return [message["content"] for message in sent["messages"]]


def test_two_depths_side_by_side_shaded_as_their_legends_say(page, server):
    page["#compare"].click()
    page.set(loops=4, otherLoops=2, exit_threshold=0.5, max_tokens=200)
    page.ask("Tom has 3 apples.")
    requests = page.run("return window.sent")
    assert [(each["loops"], each["exit_threshold"]) for each in requests] == [(4, 0.5), (2, 0.5)]
    assert requests[0]["seed"] == requests[1]["seed"]
    expected = [answer_to(server, each) for each in requests]
    assert page.shaded_texts(".answer") == [each["message"]["content"] for each in expected]
    left, right = page.all(".reply")
    assert left.rect["y"] == right.rect["y"]
    assert left.rect["x"] < right.rect["x"]

    page.set(loops=16)  # which must not change what is already there
    shades = (
        "return [...arguments[0].querySelectorAll(arguments[1])].map(t => [t.title, getComputedStyle(t).background])"
    )
    legends = set()
    for reply, choice in zip((left, right), expected, strict=True):
        legend = set(map(tuple, page.run(shades, reply, ".legend .token")))
        assert set(map(tuple, page.run(shades, reply, ".answer .token"))) == legend
        assert {int(title.split()[0]) for title, _ in legend} <= set(choice["loops"])
        legends |= legend
    assert len(dict(legends)) == len({colour for _, colour in legends}) == len(legends) > 1

    page[".choose"].click()
    page.steer(text="Yes.")
    assert contents(page.ask("And now?"))[1] == expected[1]["message"]["content"]
    assert not page.complaints()  # nothing failed, or was blocked for coming from elsewhere


def test_markdown_is_formatted_and_text_stays_text(page):
    code = "print('<b>')\n\nprint(2)"
    answer = f"{MARKUP} ![x](http://localhost/x.png)\n\n- one\n- $x^2$\n\n|a|\n|-:|\n|1|\n\n```python\n{code}\n```"
    page.steer(text=answer)
    page.ask(MARKUP)
    page.run("navigator.clipboard.writeText = async (text) => { window.copied = text; }")
    page[".code .copy"].click()
    assert page.run("return window.copied") == code
    page[".reply footer .copy"].click()
    assert page.run("return window.copied") == answer
    assert len(page.all(".answer :is(li, msup, td)")) == 4
    assert page[".question"].text == MARKUP
    assert MARKUP in page[".answer"].text
    assert not page.all("#thread :is(img, b), #conversations :is(img, b)")
    assert not page.complaints()

    page["#compare"].click()
    page.resize(PHONE)
    page.ask("x" * 80)
    assert not page.beyond_the_edge("main > header > *, #composer :is(select, label, button), .reply, .question")
    assert page["main > header"].size["height"] < 60
    assert not page["#sidebar"].is_displayed()
    page["#menu"].click()
    assert page["#conversations a"].is_displayed()


def test_conversations_versions_and_settings_outlast_a_reload(page):
    page["#open-settings"].click()
    page["[name=system]"].send_keys("Be brief.")
    page["[name=temperature]"].send_keys("0.5", Keys.ENTER)
    page.steer(text="First answer")
    page.ask("First")
    page.ask("Second")
    page.all(".edit")[0].click()
    page.all(".editor textarea")[0].send_keys(" edited", Keys.ENTER)
    assert contents(page.finish()) == ["Be brief.", "First edited"]
    page["#new-chat"].click()
    page.ask("Another")
    page["#prompt"].send_keys("A draft")

    page.reload()
    assert page.texts("#conversations a") == ["Another", "First"]
    assert page.texts(".question") == ["Another"]
    page["#conversations a"].click()
    page.wait_for(lambda: page.texts(".question") == ["First edited"])
    page[".earlier"].click()
    assert page.texts(".question") == ["First", "Second"]
    page.steer(text="Again")
    sent = page.press(".retry")
    assert contents(sent) == ["Be brief.", "First", "First answer", "Second"]
    assert sent["temperature"] == 0.5
    assert page["#prompt"].get_property("value") == "A draft"

    page.run("window.confirm = () => true")
    page["[aria-current=true]"].send_keys(Keys.TAB, Keys.TAB, Keys.ENTER)  # past Rename, to Delete
    page.wait_for(lambda: not page.all(".turn"))
    page.reload()
    assert page.texts("#conversations a") == ["Another"]


@pytest.mark.parametrize("thinks", [False, True])
def test_an_answer_at_its_limit_is_marked_and_continued(page, server, thinks):
    if thinks:
        page["#thinking"].click()
    first = page.ask("Tom has 3 apples.")
    assert "limit" in page[".notice"].text
    second = page.press(".resume")
    field = "reasoning_content" if thinks else "content"
    before, after = (answer_to(server, each)["message"][field] for each in (first, second))
    assert second["messages"][-1][field] == before
    assert page[".figures"].text.startswith("24 tokens")
    assert not page[".reasoning .text"].is_displayed()
    if thinks:
        page["summary"].click()
    assert page.shaded_texts(".reasoning .text" if thinks else ".answer") == [before + after]


def test_typing_does_not_stop_an_answer_and_stop_frees_the_server(page, server):
    page.set(loops=16)
    page.steer(LONG)
    cancelled = server.metrics().get("answers_total:cancelled", 0)
    page["#prompt"].send_keys("Go on")
    page["#send"].click()
    # The second half of a double click. The driver's own comes too late to count on a busy machine.
    page.run("arguments[0].dispatchEvent(new MouseEvent('click', { detail: 2 }))", page["#stop"])
    page.driver.switch_to.active_element.send_keys("a b", Keys.ENTER)
    page.wait_for(lambda: "tokens/s" in page[".figures"].text)
    assert page["#prompt"].get_property("value") == "a b"
    page.press("#stop")
    assert page[".notice"].text.split() == ["Stopped.", "Continue"]
    page.wait_for(lambda: server.metrics().get("answers_total:cancelled") == cancelled + 1)

    page[".resume"].click()
    page.wait_for(page["#stop"].is_displayed)
    page.reload()  # in the middle of the answer
    assert page[".notice"].text.split() == ["Stopped.", "Continue"]


def test_a_text_file_goes_into_the_message(page, tmp_path):
    (tmp_path / "notes.md").write_bytes("```\r\né\r\n```\r\n".encode("utf-8-sig"))
    (tmp_path / "wide.txt").write_text("é", "utf-16")
    page["#files"].send_keys(f"{tmp_path / 'notes.md'}\n{tmp_path / 'wide.txt'}")
    page.wait_for(lambda: page["#file-problem"].text == "wide.txt was not added: it is not text in UTF-8.")
    assert page["#prompt"].get_property("value") == "notes.md:\n``````\n```\né\n```\n``````\n\n"


def test_a_full_context_is_explained_and_can_be_made_room_in(page):
    page.steer(text="word 1 " * 3000)
    page.ask("First")
    page.steer()
    page.ask("Second")
    assert "more than the model can hold" in page[".notice"].text
    assert page[".question"].text == "Second"
    assert contents(page.press(".shorten")) == ["Second"]
    assert "oldest 1 exchange" in page[".left-out"].text
    assert page[".figures"].text.startswith("12 tokens")


@contextmanager
def serving_here(app, port):
    with socket.create_server(("127.0.0.1", port)) as listener:
        server = uvicorn.Server(uvicorn.Config(app, log_level="error", ws="none"))
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield listener.getsockname()[1]
        finally:
            server.should_exit = True
            thread.join()


def test_a_wrong_key_and_a_server_that_is_down(model):
    def new_app():
        return create_app(looplm.LLM(model, threads=1), Settings("tiny", api_key="sesame"))

    with serving_here(new_app(), 0) as port:
        page = Chat(f"http://127.0.0.1:{port}")
        page.wait_for(lambda: "needs an API key" in page["#connection"].text)
        page["#key"].send_keys("wrong", Keys.ENTER)
        page.wait_for(lambda: "refused that API key" in page["#connection"].text)
        page["#key"].send_keys(Keys.BACKSPACE * 5, "sesame", Keys.ENTER)
        page.wait_for_model()
    page.steer()
    page.ask("Hello")
    assert "cannot be reached" in page[".notice"].text
    with serving_here(new_app(), port):
        page.reload()
        page.steer()
        assert contents(page.press(".resume")) == ["Hello"]
        assert page[".figures"].text.startswith("12 tokens")
