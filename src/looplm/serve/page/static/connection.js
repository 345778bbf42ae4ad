// Asks the server for its model. If that fails, it says why above the message box, and takes a key.

import { fetchModel, setKey } from "./api.js";
import { byId, counted } from "./dom.js";
import { fitSettings } from "./settings.js";
import { changed, state } from "./state.js";

export function showConnectionFailure(failure) {
  byId("connection-problem").textContent = failure.message;
  byId("connection").hidden = false;
  byId("key").hidden = failure.kind !== "key";
  if (failure.kind === "key") byId("key").select();
}

function describe(model) {
  const [fewest, most] = model.trained_loops;
  const depths = (fewest < most ? `${fewest} to ` : "") + counted(most, "loop");
  byId("model").textContent = model.id.split("/").findLast(Boolean);
  byId("model").title = model.id;
  byId("facts").textContent = `Trained at ${depths}. Its context holds ${counted(model.max_model_len, "token")}.`;
}

export async function connect() {
  try {
    state.model = await fetchModel();
  } catch (failure) {
    showConnectionFailure(failure);
    return;
  }
  if (byId("connection").contains(document.activeElement)) byId("prompt").focus();
  byId("connection").hidden = true;
  describe(state.model);
  fitSettings(state.model);
  changed();
}

export function startConnection() {
  byId("connection").onsubmit = (event) => {
    event.preventDefault();
    if (!byId("key").hidden) setKey(byId("key").value);
    connect();
  };
  connect();
}
