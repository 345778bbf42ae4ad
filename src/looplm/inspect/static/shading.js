// What the cells can be shaded by. The map, the grid and the legend all take their colours from here.

const LEFT_COLOUR = "rgb(128 132 140 / 0.3)";
const LEGEND_SHARES = [0, 0.25, 0.5, 0.75, 1];

/** Translucent, so that it suits a light page and a dark one. `share` is from 0 to 1. */
const shadeColour = (share) => `rgb(240 120 0 / ${(0.62 * share).toFixed(3)})`;

class Measure {
  /** `values` is [token][loop]. */
  constructor(name, meaning, values, format) {
    this.name = name;
    this.meaning = meaning;
    this.values = values;
    this.format = format;
    // Other than probabilities, a few huge values would leave the rest pale: the scale is a square root, and clipped.
    const sorted = Float64Array.from(values.flat()).sort();
    this.top = format === percent ? 1 : sorted[Math.ceil(0.98 * (sorted.length - 1))] || sorted.at(-1) || 1;
    this.power = format === percent ? 1 : 2;
    this.isClipped = sorted.at(-1) > this.top;
  }

  colourOf(value) {
    return shadeColour(Math.min(1, value / this.top) ** (1 / this.power));
  }

  colourAt(token, loop) {
    return hasLeft(token, loop) ? LEFT_COLOUR : this.colourOf(this.values[token][loop]);
  }

  legend() {
    const swatches = LEGEND_SHARES.map((share) => {
      const value = this.top * share ** this.power;
      const label = (share === 1 && this.isClipped ? "≥ " : "") + this.format(value);
      return painted(html("span", {}, label), this.colourOf(value));
    });
    return earlyLeavers ? [...swatches, painted(html("span", {}, "has left"), LEFT_COLOUR)] : swatches;
  }
}

const bestProbabilities = trace.top_probabilities.map((row) => row.map((top) => top[0]));
const MEASURES = [
  ["KL to the last loop", "How far each loop's prediction is from the last loop's, in nats.", trace.kl, number],
  ["probability", "How sure each loop is of its likeliest next token.", bestProbabilities, percent],
  ["change of the state", "The length of each loop's step, over the length of the new state.", trace.change, number],
  ["size of the state", "The root mean square of the state after each loop.", trace.size, number],
  ["exit probability", "The weight that the model puts on ending at each loop.", trace.exit_probabilities, percent],
]
  .filter(([, , values]) => values)
  .map((fields) => new Measure(...fields));

const chosenMeasure = () => MEASURES[byId("measure").selectedIndex];
