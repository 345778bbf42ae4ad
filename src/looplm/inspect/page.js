"use strict";
const byId = (id) => document.getElementById(id);
const trace = JSON.parse(byId("trace").textContent);
const loops = Array.from({ length: trace.loops }, (_, loop) => loop);

// Children are nodes or plain text, so nothing in a token is ever read as markup.
function element(namespace, tag, attributes, children) {
  const node = document.createElementNS(`http://www.w3.org/${namespace}`, tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}
const html = (tag, attributes, ...children) => element("1999/xhtml", tag, attributes, children);
const svg = (tag, attributes, ...children) => element("2000/svg", tag, attributes, children);
const head = (names) => html("thead", {}, html("tr", {}, ...names.map((name) => html("th", { scope: "col" }, name))));

const number = (value) => String(Number(value.toPrecision(Math.abs(value) < 1 ? 2 : 3)));
const percent = (value) => `${Math.round(100 * value)}%`;
const MARKS = { " ": "·", "\n": "↵", "\t": "⇥" };
const spell = (id) => trace.texts[id].replace(/[ \p{C}]/gu, (c) => MARKS[c] ?? `\\u{${c.codePointAt(0).toString(16)}}`);
const chip = (id) => html("span", { class: "token" }, spell(id));

const CHARTS = {
  agreement: ["Agrees with the last loop", percent],
  kl: ["KL to the last loop, nats", number],
  loss: ["Loss on the prompt, nats", number],
  change: ["Change of the state", number],
  size: ["Size of the state, RMS", number],
  exit_probability: ["Exit probability", percent],
  running: ["Tokens still running", percent],
};

function chart(values, [title, format]) {
  const top = format === percent ? 1 : Math.max(...values) || 1;
  const points = values.map((value, loop) => [42 + (130 * loop) / Math.max(1, trace.loops - 1), 66 - (58 * value) / top]);
  const dot = ([cx, cy], loop) => svg("circle", { cx, cy, r: 2.5 }, svg("title", {}, `loop ${loop + 1}: ${format(values[loop])}`));
  const level = (y, value) => [
    svg("line", { x1: 42, x2: 172, y1: y, y2: y }),
    svg("text", { x: 36, y: y + 4, "text-anchor": "end" }, format(value)),
  ];
  const picture = svg(
    "svg",
    { viewBox: "0 0 180 84", role: "img", "aria-label": `${title}: ${values.map(format).join(", ")}` },
    ...level(8, top),
    ...level(66, 0),
    svg("text", { x: 42, y: 81 }, "loop 1"),
    svg("text", { x: 172, y: 81, "text-anchor": "end" }, trace.loops > 1 ? trace.loops : ""),
    svg("polyline", { points }),
    ...points.map(dot),
  );
  return html("figure", {}, html("figcaption", {}, title), picture);
}

const SHADES = Object.fromEntries(
  Object.entries({
    probability: trace.top_probabilities.map((row) => row.map((top) => top[0])),
    "KL to the last loop": trace.kl,
    "change of the state": trace.change,
    "size of the state": trace.size,
    "exit probability": trace.exit_probabilities,
  }).filter(([, values]) => values),
);

const rows = trace.token_ids.map((id, token) => {
  const cell = (loop) => {
    const marks = [loop + 1 === trace.settles[token] ? "settles" : "", loop < trace.depth[token] ? "" : "left"];
    return html("td", { class: marks.join(" ") }, spell(trace.top_ids[token][loop][0]));
  };
  const row = html("tr", { tabindex: 0 }, html("th", { scope: "row" }, spell(id)), ...loops.map(cell));
  row.addEventListener("focus", () => choose(token));
  row.addEventListener("keydown", (event) => {
    const next = rows[token + { ArrowUp: -1, ArrowDown: 1 }[event.key]];
    if (next) event.preventDefault(), next.focus();
  });
  return row;
});

function shade() {
  const values = SHADES[byId("shade").value];
  const top = Math.max(...values.map((row) => Math.max(...row))) || 1;
  rows.forEach((row, token) => {
    for (const loop of loops) {
      row.cells[loop + 1].style.background = `rgb(var(--hue) / ${0.55 * Math.sqrt(values[token][loop] / top)})`;
    }
  });
}

function path(token) {
  const raw = trace.path[token].slice(0, trace.depth[token] + 1);
  const [[left, right], [low, high]] = [0, 1].map((axis) => [Math.min, Math.max].map((end) => end(...raw.map((p) => p[axis]))));
  const scale = Math.min(320 / (right - left || 1e-30), 170 / (high - low || 1e-30)); // one scale, so that angles are true
  const points = raw.map(([x, y]) => [200 + scale * (x - (left + right) / 2), 105 - scale * (y - (low + high) / 2)]);
  const labelled = [];
  const mark = ([cx, cy], step) => {
    const crowded = labelled.some(([x, y]) => Math.hypot(x - cx, y - cy) < 14);
    if (!crowded) labelled.push([cx, cy]);
    const label = step ? String(step) : "start";
    const place = step ? { x: cx + 6, y: cy - 6 } : { x: cx - 6, y: cy + 4, "text-anchor": "end" };
    return [svg("circle", { cx, cy, r: 3 }, svg("title", {}, label)), svg("text", place, crowded ? "" : label)];
  };
  const caption = `The state's path, in the plane that holds ${percent(trace.path_variance[token])} of its variance`;
  const picture = svg("svg", { viewBox: "0 0 400 200", role: "img", "aria-label": caption }, svg("polyline", { points }), ...points.flatMap(mark));
  return [html("figcaption", {}, caption), picture];
}

function choose(token) {
  rows.forEach((row, index) => row.classList.toggle("chosen", index === token));
  const story = `: settles at loop ${trace.settles[token]}, and runs ${trace.depth[token]} of ${trace.loops}`;
  byId("chosen").replaceChildren("After ", chip(trace.token_ids[token]), story);
  byId("path").replaceChildren(...path(token));
  const likeliest = (loop) =>
    trace.top_ids[token][loop].flatMap((id, rank) => [chip(id), `${percent(trace.top_probabilities[token][loop][rank])} `]);
  const columns = Object.entries({
    Loop: (loop) => loop + 1,
    KL: (loop) => number(trace.kl[token][loop]),
    Change: (loop) => number(trace.change[token][loop]),
    Size: (loop) => number(trace.size[token][loop]),
    Exit: trace.exit_probabilities && ((loop) => percent(trace.exit_probabilities[token][loop])),
    Experts: trace.experts && ((loop) => trace.experts[token][loop].join(" ")),
    Likeliest: (loop) => html("span", {}, ...likeliest(loop)),
  }).filter(([, value]) => value);
  const line = (loop) => html("tr", {}, ...columns.map(([, value]) => html("td", {}, value(loop))));
  byId("detail").replaceChildren(head(columns.map(([name]) => name)), html("tbody", {}, ...loops.map(line)));
}

const mean = (values) => number(values.reduce((sum, value) => sum + value) / values.length);
byId("overview").textContent =
  `Tokens: ${rows.length}. Loops: ${trace.loops}. On average a token runs ${mean(trace.depth)}, ` +
  `and its prediction settles at loop ${mean(trace.settles)}. The charts show means over the tokens.`;
for (const [name, how] of Object.entries(CHARTS)) {
  if (trace.summary[name]) byId("charts").append(chart(trace.summary[name], how));
}
byId("grid").append(head(["Token", ...loops.map((loop) => `Loop ${loop + 1}`)]), html("tbody", {}, ...rows));
byId("shade").append(...Object.keys(SHADES).map((name) => html("option", {}, name)));
byId("shade").addEventListener("change", shade);
shade();
choose(rows.length - 1);
