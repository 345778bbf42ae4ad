// The trace, and how its numbers and tokens are written. A token or a loop is an index from 0, and is shown from 1.

const trace = JSON.parse(byId("trace").textContent);

const range = (start, count) => Array.from({ length: count }, (_, index) => start + index);
const clamp = (value, least, most) => Math.max(least, Math.min(value, most));
const mean = (values) => values.reduce((sum, value) => sum + value) / values.length;

const tokens = range(0, trace.token_ids.length);
const loops = range(0, trace.loops);
const predicted = (token, loop) => trace.top_ids[token][loop][0];
const hasLeft = (token, loop) => loop >= trace.depth[token];
const earlyLeavers = trace.depth.filter((depth) => depth < trace.loops).length;

const number = (value) => String(Number(value.toPrecision(Math.abs(value) < 1 ? 2 : 3)));
const percent = (value) => `${Math.round(100 * value)}%`;
const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

const MARKS = { " ": "·", "\n": "↵", "\t": "⇥" };
const visible = (character) => MARKS[character] ?? `\\u{${character.codePointAt(0).toString(16)}}`;
const spell = (id) => trace.texts[id].replace(/[ \p{C}]/gu, visible);
const chip = (id) => html("span", { class: "token" }, spell(id));
