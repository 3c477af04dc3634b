import { byId } from "./dom.js";

// Without the server's key, replies leave out the model's name, process ids and the causes of restarts.
export function keyHeaders() {
  const key = byId("composer").elements.key.value;
  // A header with other characters would make `fetch` throw.
  return /^[ -~]+$/.test(key) ? { Authorization: `Bearer ${key}` } : {};
}

export function get(path, signal = AbortSignal.timeout(10_000)) {
  return fetch(path, { headers: keyHeaders(), signal });
}

// It is empty where there is no choice.
export const chosenModel = () => byId("picker").value;

// The path of a route that describes a model, for the chosen one.
export const ofChosenModel = (path) => (chosenModel() ? `${path}?model=${encodeURIComponent(chosenModel())}` : path);
