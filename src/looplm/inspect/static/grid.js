// The window's cells, with their predictions spelled out. The last loop is always there to compare with.

function gridCell(token, loop, isApart) {
  const marks = classes({
    settles: loop + 1 === trace.settles[token],
    left: hasLeft(token, loop),
    chosen: token === chosen.token && loop === chosen.loop,
    apart: isApart,
  });
  const text = spell(predicted(token, loop));
  const cell = html("td", { class: marks, title: text }, text);
  cell.onclick = () => choose(token, loop);
  return painted(cell, chosenMeasure().colourAt(token, loop));
}

function gridRow(token, shownLoops) {
  const text = spell(trace.token_ids[token]);
  const name = html("th", { scope: "row", title: `${token + 1}: ${text}` }, text);
  name.onclick = () => choose(token, chosen.loop);
  const cells = shownLoops.map((loop, column) => gridCell(token, loop, loop > shownLoops[column - 1] + 1));
  return html("tr", { class: classes({ chosen: token === chosen.token }) }, name, ...cells);
}

function startGrid() {
  steerByKeys(byId("grid"), DOWN, ACROSS);
  views.push(() => {
    const shownLoops = [...new Set([...range(corner.loop, windowLoops()), trace.loops - 1])];
    const rows = range(corner.token, WINDOW_TOKENS).map((token) => gridRow(token, shownLoops));
    const head = tableHead(["Token", ...shownLoops.map((loop) => `Loop ${loop + 1}`)]);
    byId("grid").replaceChildren(head, html("tbody", {}, ...rows));
  });
}
