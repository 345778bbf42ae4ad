// The overview: tokens across and loops down, always at the page's width.

const map = byId("map");

/** One pixel for a cell, which the browser stretches. With more tokens than pixels, a column is their mean. */
function paintMap() {
  const measure = chosenMeasure();
  const canvas = map.querySelector("canvas");
  canvas.width = clamp(Math.floor(map.clientWidth * devicePixelRatio), 1, tokens.length);
  canvas.height = trace.loops;
  const context = canvas.getContext("2d");
  const firstTokenOf = (column) => Math.floor((column * tokens.length) / canvas.width);
  for (const column of range(0, canvas.width)) {
    const pooled = tokens.slice(firstTokenOf(column), firstTokenOf(column + 1));
    for (const loop of loops) {
      const values = pooled.filter((token) => !hasLeft(token, loop)).map((token) => measure.values[token][loop]);
      context.fillStyle = 2 * values.length >= pooled.length ? measure.colourOf(mean(values)) : LEFT_COLOUR;
      context.fillRect(column, loop, 1, 1);
    }
  }
  byId("legend").replaceChildren(...measure.legend());
  byId("meaning").textContent = `${measure.meaning} Click, drag or use the arrow keys to open a part below.`;
}

function placeFrame(frame, { token, loop }, width, height) {
  frame.style.left = `${(100 * token) / tokens.length}%`;
  frame.style.top = `${(100 * loop) / trace.loops}%`;
  frame.style.width = `${(100 * width) / tokens.length}%`;
  frame.style.height = `${(100 * height) / trace.loops}%`;
}

function describeCell({ token, loop }) {
  const measure = chosenMeasure();
  const value = `${measure.name} is ${measure.format(measure.values[token][loop])}`;
  byId("readout").replaceChildren(
    `After token ${token + 1}, `,
    chip(trace.token_ids[token]),
    `, loop ${loop + 1} predicts `,
    chip(predicted(token, loop)),
    hasLeft(token, loop) ? `: it left after loop ${trace.depth[token]}.` : `, and its ${value}.`,
  );
}

function cellUnder(event) {
  const box = map.getBoundingClientRect();
  const index = (share, count) => clamp(Math.floor(share * count), 0, count - 1);
  return {
    token: index((event.clientX - box.left) / box.width, tokens.length),
    loop: index((event.clientY - box.top) / box.height, trace.loops),
  };
}

function followPointer(event) {
  const cell = cellUnder(event);
  if (event.buttons === 1) choose(cell.token, cell.loop);
  else describeCell(cell);
}

function startMap() {
  const ends = (noun, count) => [...new Set([1, count])].map((end) => html("span", {}, `${noun} ${end}`));
  byId("loop-axis").append(...ends("loop", trace.loops));
  byId("token-axis").append(...ends("token", tokens.length));
  map.style.setProperty("--loops", trace.loops);
  map.onpointerdown = followPointer;
  map.onpointermove = followPointer;
  map.onpointerleave = () => describeCell(chosen);
  steerByKeys(map, ACROSS, DOWN);
  views.push(() => {
    placeFrame(byId("window"), corner, WINDOW_TOKENS, windowLoops());
    placeFrame(byId("cursor"), chosen, 1, 1);
    describeCell(chosen);
  });
}
