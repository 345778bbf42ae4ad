// All about the chosen token: its state's path, and a row for each loop.

const LABEL_DISTANCE = 22; // a point nearer than this to a labelled one gets no label

function pathPoints(token) {
  const states = trace.path[token].slice(0, trace.depth[token] + 1);
  const extent = (axis) => {
    const values = states.map((state) => state[axis]);
    const least = Math.min(...values);
    const most = Math.max(...values);
    return { middle: (least + most) / 2, length: most - least || 1e-30 };
  };
  const across = extent(0);
  const up = extent(1);
  const scale = Math.min(310 / across.length, 135 / up.length); // one scale, so that angles are true
  return states.map(([x, y]) => [205 + scale * (x - across.middle), 92 - scale * (y - up.middle)]);
}

function pathFigure(token) {
  const points = pathPoints(token);
  const labelled = [];
  const mark = ([cx, cy], step) => {
    const isCrowded = labelled.some(([x, y]) => Math.hypot(x - cx, y - cy) < LABEL_DISTANCE);
    if (!isCrowded) labelled.push([cx, cy]);
    const label = step ? String(step) : "start";
    const place = step ? { x: cx + 6, y: cy - 6 } : { x: cx - 6, y: cy + 4, "text-anchor": "end" };
    const dot = svg("circle", { cx, cy, r: 2.5, class: classes({ chosen: step === chosen.loop + 1 }) }, svg("title", {}, label));
    return [dot, svg("text", place, isCrowded ? "" : label)];
  };
  const caption = `The state's path, in the plane that holds ${percent(trace.path_variance[token])} of its variance`;
  const attributes = { viewBox: "0 0 400 170", role: "img", "aria-label": caption };
  return [html("figcaption", {}, caption), svg("svg", attributes, svg("polyline", { points }), ...points.flatMap(mark))];
}

function loopTable(token) {
  const likeliest = (loop) => {
    const probabilities = trace.top_probabilities[token][loop];
    return html("span", {}, ...trace.top_ids[token][loop].flatMap((id, rank) => [chip(id), ` ${percent(probabilities[rank])}  `]));
  };
  const columns = Object.entries({
    Loop: (loop) => loop + 1,
    KL: (loop) => number(trace.kl[token][loop]),
    Change: (loop) => number(trace.change[token][loop]),
    Size: (loop) => number(trace.size[token][loop]),
    Exit: trace.exit_probabilities && ((loop) => percent(trace.exit_probabilities[token][loop])),
    Experts: trace.experts && ((loop) => trace.experts[token][loop].join(" ")),
    Likeliest: likeliest,
  }).filter(([, value]) => value);
  const row = (loop) => {
    const marks = classes({ chosen: loop === chosen.loop, left: hasLeft(token, loop) });
    return html("tr", { class: marks }, ...columns.map(([, value]) => html("td", {}, value(loop))));
  };
  return [tableHead(columns.map(([name]) => name)), html("tbody", {}, ...loops.map(row))];
}

function tokenStory(token) {
  const depth = trace.depth[token];
  const story = ["The prediction settles on ", chip(predicted(token, trace.loops - 1)), ` at loop ${trace.settles[token]}.`];
  if (token + 1 < tokens.length) story.push(" The prompt goes on with ", chip(trace.token_ids[token + 1]), ".");
  if (depth < trace.loops) story.push(` The token leaves after loop ${depth} of ${trace.loops}.`);
  return story;
}

function startToken() {
  views.push(() => {
    const { token } = chosen;
    byId("chosen").replaceChildren(`After token ${token + 1}, `, chip(trace.token_ids[token]));
    byId("story").replaceChildren(...tokenStory(token));
    byId("path").replaceChildren(...pathFigure(token));
    byId("detail").replaceChildren(...loopTable(token));
    reveal(byId("detail").querySelector("tr.chosen"), byId("loops"));
  });
}
