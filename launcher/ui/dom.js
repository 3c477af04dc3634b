export const byId = (id) => document.getElementById(id);

// Strings become text nodes, so nothing that a model or a user wrote is ever read as markup.
export function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children);
  return made;
}

// Screen readers repeat a live region whenever it is written to.
export function setText(target, text) {
  if (target.textContent !== text) target.textContent = text;
}
