// Draws the page, and again when its width or its shading changes.

function repaint() {
  paintMap();
  redraw();
}

byId("measure").append(...MEASURES.map((measure) => html("option", {}, measure.name)));
showSummary();
showExits();
startMap();
startPrompt();
startGrid();
startToken();
repaint();
byId("measure").onchange = repaint;
addEventListener("resize", repaint);
