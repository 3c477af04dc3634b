// Renders the Markdown that chat models write. It builds elements and never parses HTML, so a tag in an answer stays
// text. It loads no image, and links only to the web and to mail.

import { element } from "./dom.js";

const MAX_DEPTH = 12;
const FENCE = /^\s*(`{3,}(?=[^`]*$)|~{3,})/;
const HEADING = /^ {0,3}(#{1,6})\s+(.*)/;
const RULE = /^ {0,3}([-*_])( *\1){2,} *$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^ {0,3}(?:[-*+]|(\d{1,9})[.)]) +/;
const TABLE_RULE = /^(?=.*-)(?=.*\|)[\s|:-]+$/;
// The bounds keep a long line of unclosed marks from taking quadratic time.
const INLINE = new RegExp(
  [
    /\\(?<escaped>[!-/:-@[-`{-~])/,
    /(?<ticks>`{1,4})(?<code>[^`].{0,1000}?)\k<ticks>(?!`)/,
    /!?\[(?<label>[^\]\n]{1,500})\]\((?<url>(?:https?:\/\/|mailto:)[^\s)]{1,2000})\)/,
    /\*\*(?<strong>[^\s*].{0,1000}?)(?<=\S)\*\*(?!\*)/,
    /~~(?<del>\S.{0,1000}?)~~/,
    /(?<![\w*])(?<mark>[*_])(?<em>[^\s*_].{0,1000}?)(?<=\S)\k<mark>(?![\w*])/,
  ]
    .map((pattern) => pattern.source)
    .join("|"),
  "g",
);

function inline(text, depth = 0) {
  const nodes = [];
  let end = 0;
  for (const found of depth < MAX_DEPTH ? text.matchAll(INLINE) : []) {
    const { escaped, code, label, url } = found.groups;
    nodes.push(text.slice(end, found.index));
    end = found.index + found[0].length;
    if (escaped) nodes.push(escaped);
    else if (code) nodes.push(element("code", "", code));
    else if (url) {
      const link = { href: url, title: url, target: "_blank", rel: "noopener noreferrer" };
      nodes.push(Object.assign(element("a", "", label), link));
    } else {
      const tag = ["strong", "del", "em"].find((name) => found.groups[name]);
      nodes.push(element(tag, "", ...inline(found.groups[tag], depth + 1)));
    }
  }
  return [...nodes, text.slice(end)];
}

// Removes and gives the leading lines for which `holds` is true.
function takeWhile(lines, holds) {
  const count = lines.findIndex((line, index) => !holds(line, index));
  return lines.splice(0, count < 0 ? lines.length : count);
}

function codeBlock(lines) {
  const [opening, fence] = lines.shift().match(FENCE);
  const indent = new RegExp(`^ {0,${opening.length - fence.length}}`);
  const code = takeWhile(lines, (line) => !(line.trim().startsWith(fence) && /^[`~]+$/.test(line.trim())));
  lines.shift();
  return element("pre", "", element("code", "", code.map((line) => line.replace(indent, "")).join("\n")));
}

function list(lines, depth) {
  const start = lines[0].match(ITEM)[1];
  const made = element(start ? "ol" : "ul", "");
  if (start) made.start = Number(start);
  let item;
  while ((item = lines[0]?.match(ITEM)) && Boolean(item[1]) === Boolean(start)) {
    const indent = new RegExp(`^ {0,${item[0].length}}`);
    const first = lines.shift().slice(item[0].length);
    const rest = takeWhile(lines, (line) => !line.trim() || /^\s{2}/.test(line));
    made.append(element("li", "", ...blocks([first, ...rest.map((line) => line.replace(indent, ""))], depth + 1)));
  }
  return made;
}

function table(lines) {
  const [head, , ...body] = takeWhile(lines, (line) => line.includes("|"));
  const row = (tag) => (line) => {
    const cells = line.trim().replace(/^\||\|$/g, "").split(/(?<!\\)\|/);
    return element("tr", "", ...cells.map((cell) => element(tag, "", ...inline(cell.trim()))));
  };
  return element("table", "", row("th")(head), ...body.map(row("td")));
}

const beginsTable = (lines, at) => lines[at].includes("|") && TABLE_RULE.test(lines[at + 1] ?? "");

function blocks(lines, depth) {
  if (depth > MAX_DEPTH) return [lines.join("\n")];
  const nodes = [];
  while (lines.length) {
    const [line] = lines;
    if (!line.trim()) lines.shift();
    else if (FENCE.test(line)) nodes.push(codeBlock(lines));
    else if (RULE.test(line)) nodes.push(lines.shift() && element("hr", ""));
    else if (ITEM.test(line)) nodes.push(list(lines, depth));
    else if (beginsTable(lines, 0)) nodes.push(table(lines));
    else if (HEADING.test(line)) {
      // The page's own headings take the first three levels.
      const [, marks, text] = lines.shift().match(HEADING);
      nodes.push(element(`h${Math.min(6, 3 + marks.length)}`, "", ...inline(text)));
    } else if (QUOTE.test(line)) {
      const quoted = takeWhile(lines, (each) => QUOTE.test(each)).map((each) => each.replace(QUOTE, ""));
      nodes.push(element("blockquote", "", ...blocks(quoted, depth + 1)));
    } else {
      const begins = (each, at) => [FENCE, RULE, ITEM, HEADING, QUOTE].some((mark) => mark.test(each)) || beginsTable(lines, at);
      const paragraph = takeWhile(lines, (each, at) => each.trim() && !begins(each, at));
      nodes.push(element("p", "", ...inline(paragraph.join("\n"))));
    }
  }
  return nodes;
}

export const markdown = (text) => blocks(text.split(/\r?\n/), 0);
