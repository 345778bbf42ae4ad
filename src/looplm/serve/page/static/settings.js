// The settings: their controls, how they are stored, and what they add to a request.

import { byId, counted } from "./dom.js";
import { changed, state } from "./state.js";

const ITEM = "looplm.settings.v1";
const dialog = byId("settings");
const form = dialog.querySelector("form");
const samplingInputs = [...byId("sampling").elements];

// Depths and thresholds suit only the model that they were chosen for, and another may be served here tomorrow.
const MODEL_CONTROLS = [byId("loops"), byId("otherLoops"), form.elements.exit_threshold];
const CONTROLS = [byId("shade"), byId("compare"), byId("thinking"), form.elements.system, form.elements.theme, ...samplingInputs];

const nameOf = (control) => control.name || control.id;
const valueProperty = (control) => (control.type === "checkbox" ? "checked" : "value");
const modelItem = () => `${ITEM}.${state.model.id}`;
const read = (item) => JSON.parse(localStorage.getItem(item));
const numberIn = (input) => (input.value === "" ? undefined : Number(input.value));

function fill(controls, values) {
  for (const control of controls) control[valueProperty(control)] = values[nameOf(control)] ?? "";
}

function store(item, controls) {
  const values = read(item) ?? {};
  for (const control of controls) {
    if (control.validity.valid) values[nameOf(control)] = control[valueProperty(control)];
  }
  localStorage.setItem(item, JSON.stringify(values));
}

function restore() {
  fill(CONTROLS, { thinking: true, ...read(ITEM) });
  if (state.model) {
    const { loops, max_loops: most } = state.model;
    const defaults = { loops, otherLoops: loops > 1 ? Math.floor(loops / 2) : Math.min(2, most) };
    fill(MODEL_CONTROLS, { ...defaults, ...read(modelItem()) });
    for (const [name, value] of Object.entries(defaults)) byId(name).value ||= value; // the limit may be lower now
  }
  apply();
}

function apply() {
  document.documentElement.dataset.theme = form.elements.theme.value;
  byId("otherLoops").hidden = !byId("compare").checked;
  changed();
}

function remember() {
  apply();
  store(ITEM, CONTROLS);
  if (state.model) store(modelItem(), MODEL_CONTROLS);
}

function depthOptions({ max_loops: most, trained_loops: [fewestTrained, mostTrained] }) {
  return Array.from({ length: most }, (_, index) => {
    const loops = index + 1;
    const isTrained = fewestTrained <= loops && loops <= mostTrained;
    return new Option(counted(loops, "loop") + (isTrained ? "" : " (untrained)"), loops);
  });
}

/** Offers what this model can do. */
export function fitSettings(model) {
  byId("loops").replaceChildren(...depthOptions(model));
  byId("otherLoops").replaceChildren(...depthOptions(model));
  byId("depths").hidden = false;
  byId("thinking-row").hidden = !model.thinking_switch;
  byId("threshold-row").hidden = model.halting === "fixed";
  form.elements.exit_threshold.placeholder = model.exit_threshold;
  restore();
}

export const isShaded = () => byId("shade").checked;

export const systemPrompt = () => form.elements.system.value;

/** One for each reply. */
export function chosenDepths() {
  if (!state.model) return [null];
  const selects = byId("compare").checked ? [byId("loops"), byId("otherLoops")] : [byId("loops")];
  return selects.map(numberIn);
}

/** A field that is left empty is undefined, and so is not sent. */
export function requestOptions() {
  const options = Object.fromEntries(samplingInputs.map((input) => [input.name, numberIn(input)]));
  if (state.model?.halting !== "fixed") options.exit_threshold = numberIn(form.elements.exit_threshold);
  if (state.model?.thinking_switch) options.enable_thinking = byId("thinking").checked;
  return options;
}

export function startSettings() {
  for (const control of [...CONTROLS, ...MODEL_CONTROLS]) control.addEventListener("change", remember);
  byId("open-settings").onclick = () => dialog.showModal();
  byId("reset").onclick = () => {
    form.reset();
    remember();
  };
  dialog.onclose = () => {
    remember();
    restore(); // Escape may have left a value that is out of range
  };
  restore();
}
