import { byId, element, setText } from "./dom.js";
import { chosenModel, get, ofChosenModel } from "./server.js";

const POLL_MS = 500;
const PLOT_MS = 60_000;
const MAX_EVENTS = 6;
// Each is { at, tokens, rate }, oldest first.
let samples = [];
let [listed, isListStale] = [[], false];
let last = { state: "connecting", restarts: null };

const size = (bytes) => (bytes >= 1e9 ? `${(bytes / 1e9).toFixed(2)}\xa0GB` : `${(bytes / 1e6).toFixed(0)}\xa0MB`);
const counted = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;

// Under `--models`, a model's own series have its name as their label.
function parseMetrics(text, model) {
  const pairs = text.split("\n").map((line) => [line.slice(0, line.lastIndexOf(" ")), line.split(" ").at(-1)]);
  const values = new Map(pairs.map(([name, value]) => [name, Number(value)]));
  return (name) => values.get(`${name}{model=${JSON.stringify(model)}}`) ?? values.get(name) ?? 0;
}

function logEvent(text) {
  const events = byId("events");
  events.prepend(element("li", "", element("time", "", new Date().toLocaleTimeString()), text));
  events.children[MAX_EVENTS]?.remove();
}

function showState(state, restarts, reason, lastFailure) {
  // A restart can be over between two polls, so the count tells of it.
  if (state !== last.state) logEvent(state === "ready" ? "ready" : reason);
  else if (state === "ready" && restarts > last.restarts) logEvent(`ready again, after a restart: ${lastFailure}`);
  setText(byId("last-failure"), `The last failure: ${lastFailure}`);
  byId("last-failure").hidden = !lastFailure || reason.includes(lastFailure);
  last = { state, restarts };
  byId("state").dataset.state = state;
  setText(byId("state"), state);
  setText(byId("restarts"), restarts === null ? "" : counted(restarts, "restart"));
  setText(byId("reason"), reason);
  byId("reason").hidden = !reason;
}

function shardRow({ rank, pid, device, phase, weight_bytes }) {
  const facts = [device, pid && `pid ${pid}`, weight_bytes && size(weight_bytes)].filter(Boolean).join(" · ");
  const badge = element("span", "badge", phase.replace("_", " "));
  badge.dataset.state = phase === "serving" ? "ready" : "starting";
  return element("li", "", element("b", "", `Rank ${rank}`), element("span", "facts", facts), badge);
}

function showLoading(state, done, total) {
  const [text, bar] = byId("loading").children;
  byId("loading").hidden = !["starting", "recovering", "waking"].includes(state) || !total;
  setText(text, `Weights: ${size(done)} of ${size(total)}`);
  bar.value = done / (total || 1);
}

function showCache({ total, in_use }, metric) {
  const share = in_use / (total || 1);
  byId("cache").value = share;
  setText(byId("cache-share"), `${(100 * share).toFixed(1)}%`);
  setText(byId("blocks"), `${in_use} of ${total} blocks`);
  setText(byId("requests"), `${metric("tgi_batch_current_size")} running, ${metric("tgi_queue_size")} waiting`);
}

function plot(tokens) {
  const at = performance.now();
  const before = samples.at(-2) ?? samples.at(-1);
  const rate = before ? Math.max(0, (1000 * (tokens - before.tokens)) / (at - before.at)) : 0;
  samples = [...samples.filter((sample) => at - sample.at < PLOT_MS), { at, tokens, rate }];
  const peak = Math.max(...samples.map((sample) => sample.rate));
  const { width, height } = byId("plot").viewBox.baseVal;
  const x = (sample) => width * (1 - (at - sample.at) / PLOT_MS);
  const y = (sample) => height - 1 - ((height - 6) * sample.rate) / (peak || 1);
  const points = samples.map((sample) => `${x(sample)},${y(sample)}`).join(" ");
  byId("plot-line").setAttribute("points", points);
  byId("plot-area").setAttribute("points", `${x(samples[0])},${height} ${points} ${width},${height}`);
  setText(byId("rate"), rate.toFixed(0));
  setText(byId("peak"), `peak ${peak.toFixed(0)}`);
}

// A choice is shown only where there is one. Embedding models and rerankers cannot chat, and are left out.
async function listModels() {
  // Each refusal would be a line in the server's log, and only a caller who has the key is told the model's name.
  const { model, models } = await (await get("status")).json();
  if (!(model ?? models?.[0].model)) return;
  const { data } = await (await get("v1/models")).json();
  const names = data.map((model) => model.id);
  if (String(names) === String(listed)) return;
  const infos = await Promise.all(names.map((name) => get(`info?model=${encodeURIComponent(name)}`)));
  const tasks = await Promise.all(infos.map(async (info) => (await info.json()).task ?? "generate"));
  const offered = names.length > 1 ? names.filter((_, index) => tasks[index] === "generate") : [];
  const chosen = chosenModel();
  byId("picker").replaceChildren(...offered.map((name) => new Option(name, name, false, name === chosen)));
  byId("picker").hidden = !offered.length;
  listed = names;
  if (chosenModel() !== chosen) setText(byId("model"), "");
}

async function refresh() {
  // A server that is starting cannot say yet what each model does.
  const isOpen = !["connecting", "offline", "starting"].includes(last.state);
  if (isOpen && (!listed.length || isListStale)) await listModels();
  isListStale = false;
  const paths = [ofChosenModel("status"), "metrics", ofChosenModel("health")];
  const [status, metrics, health] = await Promise.all(paths.map((path) => get(path)));
  const { model, state, restarts, last_failure, shards, kv_blocks } = await status.json();
  const metric = parseMetrics(await metrics.text(), model);
  const reason = health.ok ? "" : (await health.json()).error;
  showState(state === "ready" && reason ? "stalled" : state, restarts, reason || (state === "ready" ? "" : state), last_failure);
  byId("shards").replaceChildren(...shards.map(shardRow));
  showLoading(state, metric("shardline_loading_done_bytes"), metric("shardline_loading_total_bytes"));
  showCache(kv_blocks, metric);
  plot(metric("shardline_generated_tokens_total"));
  if (!byId("model").textContent) {
    const info = await (await get(ofChosenModel("info"))).json();
    setText(byId("model"), [info.model_id, info.model_id && info.quantization].filter(Boolean).join(" · "));
    byId("attach").hidden = !info.takes_images;
  }
}

async function poll() {
  await refresh().catch(() => {
    showState("offline", null, "the server does not answer");
    byId("shards").replaceChildren();
    byId("picker").replaceChildren();
    listed = [];
    setText(byId("model"), "");
  });
  setTimeout(poll, POLL_MS);
}

byId("picker").addEventListener("focus", () => (isListStale = true));
byId("picker").addEventListener("change", () => {
  setText(byId("model"), "");
  samples = [];
  last = { state: "connecting", restarts: null };
});
poll();
