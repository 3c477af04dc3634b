// The images that have been pasted, dropped or chosen for the next message.
import { byId, element } from "./dom.js";

const [tray, chooser, composer] = ["attachments", "chooser", "composer"].map(byId);

export function picture(url) {
  return Object.assign(element("img", "picture"), { src: url, alt: "An attached image" });
}

export function attach(url) {
  const remover = element("button", "", picture(url));
  Object.assign(remover, { type: "button", title: "Remove this image", onclick: () => remover.remove() });
  tray.append(remover);
}

// Empties the tray, and returns the images as `data:` URLs.
export function takeAttachments() {
  const urls = [...tray.querySelectorAll("img")].map((image) => image.src);
  tray.replaceChildren();
  return urls;
}

async function attachFiles(files) {
  for (const file of [...files].filter((file) => file.type.startsWith("image/"))) {
    const reader = new FileReader();
    await new Promise((resolve) => Object.assign(reader, { onloadend: resolve }).readAsDataURL(file));
    if (reader.result) attach(reader.result);
  }
}

composer.addEventListener("paste", (event) => {
  // Spreadsheets copy a picture of the cells beside their text.
  if (!event.clipboardData.getData("text/plain")) attachFiles(event.clipboardData.files);
});
composer.addEventListener("dragover", (event) => event.preventDefault());
composer.addEventListener("drop", (event) => {
  if (event.dataTransfer.files.length) event.preventDefault();
  attachFiles(event.dataTransfer.files);
});
byId("attach").addEventListener("click", () => chooser.click());
chooser.addEventListener("change", () => attachFiles(chooser.files).then(() => (chooser.value = "")));
