// The prompt as running text, each token shaded by the loop at which its prediction settles.

const settleColour = (settles) => shadeColour((settles - 1) / Math.max(1, trace.loops - 1));

function promptToken(token) {
  const shown = (character) => (character === "\n" ? "↵\n" : visible(character));
  const text = trace.texts[trace.token_ids[token]].replace(/\p{C}/gu, shown);
  const span = html("span", { title: `settles at loop ${trace.settles[token]}` }, text);
  span.onclick = () => choose(token, trace.settles[token] - 1);
  return painted(span, settleColour(trace.settles[token]));
}

function startPrompt() {
  const box = byId("prompt");
  box.append(...tokens.map(promptToken));
  const samples = new Set(LEGEND_SHARES.map((share) => 1 + Math.round(share * (trace.loops - 1))));
  const swatches = [...samples].map((settles) => painted(html("span", {}, settles), settleColour(settles)));
  byId("prompt-legend").append("The prediction after it settles at loop\u00a0", ...swatches);
  steerByKeys(box, ACROSS, []);
  views.push(() => {
    box.querySelector(".chosen")?.classList.remove("chosen");
    box.children[chosen.token].classList.add("chosen");
    reveal(box.children[chosen.token], box);
  });
}
