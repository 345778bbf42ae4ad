// Small charts of one value for each loop.

const PLOT = { left: 40, right: 174, top: 8, bottom: 62 };
const MOST_DOTS = 16;

const SUMMARY_CHARTS = {
  agreement: ["Agrees with the last loop", percent],
  kl: ["KL to the last loop, nats", number],
  loss: ["Loss on the prompt, nats", number],
  change: ["Change of the state", number],
  size: ["Size of the state, RMS", number],
};

/** Each mark is given its value's share of the chart's height, and a tooltip. */
function lineMarks(shares, tips) {
  const step = (PLOT.right - PLOT.left) / Math.max(1, trace.loops - 1);
  const points = shares.map((share, loop) => [PLOT.left + step * loop, PLOT.bottom - share * (PLOT.bottom - PLOT.top)]);
  const opacity = trace.loops > MOST_DOTS ? 0 : 1;
  return [svg("polyline", { points }), ...points.map(([cx, cy], loop) => svg("circle", { cx, cy, r: 2.5, opacity }, tips[loop]))];
}

function barMarks(shares, tips) {
  const step = (PLOT.right - PLOT.left) / trace.loops;
  return shares.map((share, loop) => {
    const height = share * (PLOT.bottom - PLOT.top);
    return svg("rect", { x: PLOT.left + step * (loop + 0.1), y: PLOT.bottom - height, width: 0.8 * step, height }, tips[loop]);
  });
}

function chart(values, title, format, marks = lineMarks) {
  const top = format === percent ? 1 : Math.max(...values) || 1;
  const tips = values.map((value, loop) => svg("title", {}, `loop ${loop + 1}: ${format(value)}`));
  const level = (y, value) => [
    svg("line", { x1: PLOT.left, x2: PLOT.right, y1: y, y2: y }),
    svg("text", { x: PLOT.left - 5, y: y + 4, "text-anchor": "end" }, format(value)),
  ];
  const picture = svg(
    "svg",
    { viewBox: "0 0 180 80", role: "img", "aria-label": `${title}: ${values.map(format).join(", ")}` },
    ...level(PLOT.top, top),
    ...level(PLOT.bottom, 0),
    svg("text", { x: PLOT.left, y: 77 }, "loop 1"),
    svg("text", { x: PLOT.right, y: 77, "text-anchor": "end" }, trace.loops > 1 ? trace.loops : ""),
    ...marks(values.map((value) => value / top), tips),
  );
  return html("figure", { class: "chart" }, html("figcaption", {}, title), picture);
}

function showSummary() {
  byId("summary").textContent =
    `${counted(tokens.length, "token")}, ${counted(trace.loops, "loop")}. On average a token's prediction settles ` +
    `at loop ${number(mean(trace.settles))}. The charts show means over the tokens.`;
  for (const [name, [title, format]] of Object.entries(SUMMARY_CHARTS)) {
    if (trace.summary[name]) byId("charts").append(chart(trace.summary[name], title, format));
  }
}
