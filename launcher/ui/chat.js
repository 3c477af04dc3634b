import { attach, picture, takeAttachments } from "./attachments.js";
import { byId, element } from "./dom.js";
import { markdown } from "./markdown.js";
import { chosenModel, get, keyHeaders, ofChosenModel } from "./server.js";

const [form, prompt, messages, greeting] = ["composer", "prompt", "messages", "greeting"].map(byId);
const history = [];
// Present while an answer is being written.
let answering = null;

function show(role, ...children) {
  const content = element("div", "content", ...children);
  content.dir = "auto";
  const note = element("p", "note");
  greeting.remove();
  messages.append(element("article", role, element("h3", "", role === "user" ? "You" : chosenModel() || "Model"), content, note));
  messages.scrollTop = messages.scrollHeight;
  return { content, note };
}

// Follows the answer, unless the reader has scrolled away from it.
function following(change) {
  const atEnd = messages.scrollHeight - messages.scrollTop - messages.clientHeight < 40;
  change();
  if (atEnd) messages.scrollTop = messages.scrollHeight;
}

async function refusal(response) {
  const { error } = await response.json().catch(() => ({}));
  if (response.status === 401) byId("settings").open = true;
  return new Error(error?.message ?? error ?? `The server answered ${response.status}`);
}

async function request(signal) {
  const { system } = form.elements;
  const body = { stream: true, stream_options: { include_usage: true } };
  for (const input of form.querySelectorAll("input[type=number]")) {
    if (input.value) body[input.name] = input.valueAsNumber;
  }
  if (chosenModel()) body.model = chosenModel();
  const info = await get(ofChosenModel("info"), signal);
  if (!info.ok) throw await refusal(info);
  // A model without a chat template continues the last message.
  // Only the chat route can say why it takes no image.
  const chats = (await info.json()).has_chat_template || Array.isArray(history.at(-1).content);
  if (!chats) body.prompt = history.at(-1).content;
  else body.messages = system.value ? [{ role: "system", content: system.value }, ...history] : history;

  const headers = { "Content-Type": "application/json", ...keyHeaders() };
  const route = chats ? "v1/chat/completions" : "v1/completions";
  const response = await fetch(route, { method: "POST", headers, body: JSON.stringify(body), signal });
  if (!response.ok) throw await refusal(response);
  return response;
}

async function* chunks(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    const lines = (unfinished + read.value).split("\n");
    unfinished = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
  throw new Error("The connection closed before the answer was complete");
}

// Shows a text that grows. It is rendered again once a frame at most, since a mark can change what came before it.
function growingMarkdown(content) {
  const answer = { text: "", add, render };
  let frame = null;
  function render() {
    cancelAnimationFrame(frame);
    frame = null;
    following(() => content.replaceChildren(...markdown(answer.text)));
  }
  function add(text) {
    answer.text += text;
    frame ??= requestAnimationFrame(render);
  }
  content.classList.add("markdown");
  return answer;
}

// Returns what to say below the answer.
async function writeAnswer(content, answer, signal) {
  const thought = element("div", "content");
  thought.dir = "auto";
  const thinking = element("details", "thinking", element("summary", "", "Thinking"), thought);
  thinking.open = true;
  const began = performance.now();
  let [tokens, finish] = [0, null];
  for await (const { choices, usage } of chunks(await request(signal))) {
    for (const choice of choices) {
      following(() => {
        if (choice.delta?.reasoning) {
          if (!thinking.isConnected) content.before(thinking);
          thought.append(choice.delta.reasoning);
        }
      });
      answer.add(choice.delta?.content ?? choice.text ?? "");
      finish = choice.finish_reason;
    }
    tokens = usage?.completion_tokens ?? tokens;
  }
  const seconds = ((performance.now() - began) / 1000).toFixed(1);
  return `${tokens} tokens in ${seconds} s${finish === "length" ? ", cut at the length limit" : ""}`;
}

function setAnswering(controller) {
  answering = controller;
  byId("send").disabled = byId("clear").disabled = Boolean(controller);
  byId("stop").disabled = !controller;
  messages.ariaBusy = String(Boolean(controller));
}

form.addEventListener("submit", async (event) => {
  event.preventDefault();
  if (answering) return;
  const [asked, images] = [prompt.value, takeAttachments()];
  if (!asked.trim() && !images.length) return;
  prompt.value = "";
  prompt.focus();
  const parts = [...images.map((url) => ({ type: "image_url", image_url: { url } })), { type: "text", text: asked }];
  history.push({ role: "user", content: images.length ? parts : asked });
  show("user", ...images.map(picture), asked);
  const { content, note } = show("assistant", "");
  setAnswering(new AbortController());
  const answer = growingMarkdown(content);
  const said = await writeAnswer(content, answer, answering.signal).catch((error) => {
    if (answering.signal.aborted) return "Stopped";
    note.classList.add("error");
    return error.message;
  });
  answer.render();
  following(() => note.append(said));
  if (answer.text) {
    history.push({ role: "assistant", content: answer.text });
  } else {
    // The turn never happened, so the message goes back to be sent again.
    history.pop();
    prompt.value ||= asked;
    images.forEach(attach);
  }
  setAnswering(null);
});

// A browser cannot point at a bad value in a closed section.
form.addEventListener("invalid", () => (byId("settings").open = true), true);

prompt.addEventListener("keydown", (event) => {
  if (event.key === "Enter" && !event.shiftKey && !event.isComposing) {
    event.preventDefault();
    form.requestSubmit();
  }
});
document.addEventListener("keydown", (event) => {
  if (event.key === "Escape") answering?.abort();
});
byId("stop").addEventListener("click", () => {
  answering?.abort();
  prompt.focus();
});
byId("clear").addEventListener("click", () => {
  history.length = 0;
  messages.replaceChildren(greeting);
  prompt.focus();
});
