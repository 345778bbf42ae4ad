// Says, for a model whose tokens can leave the loop, what decides that and what happened here.

const GATE_RULE =
  "After each loop a learned gate gives a token its exit probability: the chance that this loop is its last. " +
  "The token leaves once these add up to the threshold, and its last loop takes all that is left of 100%.";
const EXIT_RULES = {
  gate: GATE_RULE,
  ponder: GATE_RULE,
  act:
    "After each loop a learned unit gives a token a weight, shown as its exit probability. The token leaves once " +
    "these add up to the threshold, and its output is the mean of its states under those weights.",
  "expert-choice": "After each loop a router scores a token, which leaves once its chance of stopping reaches the threshold.",
  "token-choice": "Before the first loop a router picks how many loops each token gets.",
  latent: "A token leaves once a loop changes its state by less than the threshold, as a share of the state's length.",
  entropy: "A token leaves once a loop changes the entropy of its prediction by less than the threshold, in nats.",
  kl: "A token leaves once the KL divergence between two successive predictions is below the threshold, in nats.",
  "minp-kl": "A token leaves once the KL divergence between two successive predictions, with unlikely tokens levelled, is below the threshold.",
  argmax: "A token leaves once its likeliest next token has stood for as many more loops as the threshold.",
};

function exitOutcome() {
  if (trace.exit_threshold === null) {
    return ["Exits were off, so every token ran every loop. To let tokens leave, set ", html("code", {}, "--exit-threshold"), "."];
  }
  const opening = `At the threshold of ${trace.exit_threshold},`;
  if (!earlyLeavers) return [`${opening} no token left before the last loop.`];
  const depth = mean(trace.depth);
  return [
    `${opening} ${earlyLeavers} of ${counted(tokens.length, "token")} left early. `,
    `The mean depth is ${number(depth)} of ${trace.loops}, which skips ${percent(1 - depth / trace.loops)} of the loops. `,
    "A token that has left keeps its state and its prediction, and is grey below.",
  ];
}

function showExits() {
  if (trace.halting === "fixed") return;
  const rule = EXIT_RULES[trace.halting] ?? `The rule “${trace.halting}” decides when a token leaves the loop.`;
  byId("exits").hidden = false;
  byId("exit-story").append(html("p", {}, rule), html("p", {}, ...exitOutcome()));
  const leaving = loops.map((loop) => trace.depth.filter((depth) => depth === loop + 1).length / tokens.length);
  const probabilities = trace.summary.exit_probability;
  if (probabilities) byId("exit-charts").append(chart(probabilities, "Mean exit probability", percent, barMarks));
  byId("exit-charts").append(chart(leaving, "Tokens whose last loop it is", percent, barMarks));
}
