
"use strict";
const $ = (id) => document.getElementById(id);
let card = null, messages = [], running = null;

// Everything reaches the page as textContent, so that no text is ever read as markup.
function add(parent, tag, className = "", text = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { className, textContent: text }));
}

function addToken(parent, text, loops, most) {
  const token = add(parent, "span", "token", text);
  token.style.setProperty("--share", most > 1 ? (loops - 1) / (most - 1) : 0);
  token.title = `${loops} of ${most} loops`;
}

async function call(path, options = {}) {
  const headers = { "Content-Type": "application/json", Authorization: `Bearer ${$("key").value.trim()}` };
  const response = await fetch(path, { ...options, headers });
  if (response.status === 401) $("key-row").hidden = false;
  if (!response.ok) throw new Error((await response.json()).error.message);
  return response;
}

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ; ) {
    const { value, done } = await reader.read();
    if (done) throw new Error("The server went away.");
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const event = JSON.parse(line.slice(6));
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
}

function showDepth() {
  const loops = $("loops").valueAsNumber, [fewest, most] = card.trained_loops;
  $("depth").value = loops + (loops < fewest || loops > most ? " (not a trained depth)" : "");
  $("legend").textContent = "Loops taken: ";
  for (const each of new Set([0, 1, 2, 3].map((step) => 1 + Math.round((step * (loops - 1)) / 3))))
    addToken($("legend"), each, each, loops);
}

async function connect() {
  try {
    card = (await (await call("v1/models")).json()).data[0];
  } catch (error) {
    $("error").textContent = error.message;
    return;
  }
  $("error").textContent = "";
  $("model").textContent = card.id;
  $("loops").max = card.max_loops;
  $("loops").value = card.loops;
  $("threshold").value = card.exit_threshold;
  $("threshold-row").hidden = card.halting === "fixed";
  $("thinking-row").hidden = !card.thinking_switch;
  $("send").disabled = false;
  showDepth();
}

async function answer(asked, reply, article, signal) {
  const number = (id) => ($(id).value === "" ? null : $(id).valueAsNumber), loops = number("loops");
  const body = JSON.stringify({
    model: card.id, messages: asked, stream: true, stream_options: { include_usage: true }, loops,
    exit_threshold: number("threshold"), temperature: number("temperature"), max_tokens: number("max-tokens"),
    enable_thinking: card.thinking_switch ? $("thinking").checked : null,
  });
  const thought = add(article, "details"), summary = add(thought, "summary"), text = add(article, "div", "answer");
  thought.hidden = true;
  let thoughtTokens = 0, began = 0, reason = null;
  for await (const { choices: [choice], usage } of events(await call("v1/chat/completions", { method: "POST", body, signal }))) {
    const follows = $("chat").scrollHeight - $("chat").scrollTop - $("chat").clientHeight < 60;
    const { content, reasoning_content } = choice?.delta ?? {};
    if (choice?.loops.length) began ||= performance.now();
    reason = choice?.finish_reason ?? reason;
    if (reasoning_content) {
      reply.reasoning_content = (reply.reasoning_content ?? "") + reasoning_content;
      thought.hidden = false;
      summary.textContent = `Reasoning (${++thoughtTokens} tokens)`;
      addToken(thought, reasoning_content, choice.loops[0], loops);
    }
    if (content) {
      reply.content += content;
      addToken(text, content, choice.loops[0], loops);
    }
    if (usage) {
      const rate = (1000 * (usage.completion_tokens - 1)) / Math.max(1, performance.now() - began);
      add(article, "footer", "", `${usage.completion_tokens} tokens${reason === "length" ? " (the limit)" : ""}, ` +
        `mean depth ${usage.mean_depth.toFixed(2)}, ${rate.toFixed(1)} tokens per second`);
    }
    if (follows) $("chat").scrollTop = $("chat").scrollHeight;
  }
}

async function send() {
  const content = $("prompt").value, history = messages;
  if (running || !card || !content.trim()) return;
  const question = { role: "user", content }, reply = { role: "assistant", content: "" };
  const shown = [add($("chat"), "article", "user", content), add($("chat"), "article", "assistant")];
  $("chat").scrollTop = $("chat").scrollHeight;
  $("prompt").value = $("error").textContent = "";
  $("send").textContent = "Stop";
  running = new AbortController();
  try {
    await answer([...history, question], reply, shown[1], running.signal);
    history.push(question, reply);
  } catch (error) {
    if (error.name !== "AbortError") $("error").textContent = error.message;
    if (reply.content || reply.reasoning_content) {
      history.push(question, reply);
    } else {  // nothing came, so the message goes back to be sent again
      shown.forEach((article) => article.remove());
      $("prompt").value ||= content;
    }
  }
  running = null;
  $("send").textContent = "Send";
}

$("form").onsubmit = (event) => {
  event.preventDefault();
  running ? running.abort() : send();
};
$("prompt").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  send();
};
$("clear").onclick = () => {
  running?.abort();
  messages = [];
  $("chat").replaceChildren();
  $("error").textContent = "";
};
$("loops").oninput = () => card && showDepth();
$("key").onchange = connect;
connect();
