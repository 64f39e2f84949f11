"use strict";

const doc = JSON.parse(document.getElementById("document").textContent);

// Makes control and direction characters visible, so that a name can neither hide nor reorder text.
function visible(text) {
  return String(text).replace(/[\p{Cc}\p{Zl}\p{Zp}\p{Bidi_Control}]/gu, (c) =>
    ({ "\n": "\\n", "\r": "\\r", "\t": "\\t" })[c] ?? "\\u" + c.codePointAt(0).toString(16).padStart(4, "0"));
}

// Builds an element from "tag.class.class". Strings among the children become
// text nodes, which is the only way that the document's strings reach the page.
function el(spec, ...children) {
  const [tag, ...classes] = spec.split(".");
  const e = document.createElement(tag);
  e.classList.add(...classes.filter(Boolean));
  for (const child of children.flat()) if (child) e.append(child);
  return e;
}

function shape(tag, attributes) {
  const e = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) e.setAttribute(name, value);
  return e;
}

function button(classes, action, ...children) {
  const b = el("button." + classes, ...children);
  b.addEventListener("click", action);
  return b;
}

// Lets the keyboard reach and press an element that is no button.
function pressable(e, action) {
  e.setAttribute("role", "button");
  e.setAttribute("tabindex", 0);
  e.addEventListener("click", action);
  e.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" && event.key !== " ") return;
    event.preventDefault();
    action();
  });
  return e;
}

function searchBox(hint, action) {
  const box = Object.assign(el("input"), { type: "search", placeholder: hint, ariaLabel: hint });
  box.addEventListener("input", () => action(box.value.toLowerCase()));
  return box;
}

const mentions = (query, ...texts) => texts.flat().some((text) => text && visible(text).toLowerCase().includes(query));
const chips = (names = []) => names.map((name) => el("code.name", visible(name)));
const isGenerated = (name) => /#\d+$/.test(name);
// The user's own names come first, and within each kind those nearest the result.
const byRelevance = (names = []) => [false, true].flatMap((kind) => names.filter((name) => isGenerated(name) === kind).reverse());
const count = (n) => n.toLocaleString("en");
const percent = (x) => (100 * x).toFixed(x < 0.1 ? 1 : 0) + "%";

function scaled(x, base, units) {
  let i = 0;
  for (; x >= base && i < units.length - 1; i++) x /= base;
  return `${x.toFixed(x >= 100 || Number.isInteger(x) ? 0 : x >= 10 ? 1 : 2)} ${units[i]}`;
}
const bytes = (n) => scaled(n, 1024, ["B", "KiB", "MiB", "GiB", "TiB"]);
const duration = (micros) => scaled(micros, 1000, ["µs", "ms", "s"]);
const rate = (x, unit) => scaled(x, 1000, ["", "k", "M", "G", "T"].map((prefix) => prefix + unit + "/s"));

function bar(share, text) {
  const fill = el("span.fill");
  fill.style.width = 100 * Math.min(share, 1) + "%";
  return el("span.meter", el("span.track", fill), text);
}

// Shows items a page at a time, so that no list makes the page slow.
function paged(holder, items, render) {
  const size = 200;
  const more = el("div.more");
  let shown = 0;
  function extend() {
    for (const item of items.slice(shown, (shown += size))) holder.append(render(item));
    const left = items.length - shown;
    more.replaceChildren(left > 0 ? button("link", extend, `Show more (${count(left)} left)`) : "");
  }
  extend();
  return more;
}

// A heading that ends in # stands over numbers.
function table(headings, items, cells) {
  const align = (i) => (headings[i].endsWith("#") ? ".number" : "");
  const body = el("tbody");
  const more = paged(body, items, (item) => el("tr", cells(item).map((cell, i) => el("td" + align(i), cell))));
  const head = el("tr", headings.map((text, i) => el("th" + align(i), text.replace(/#$/, ""))));
  return el("div", el("table", el("thead", head), body), more);
}

function groupBy(items, key) {
  const groups = new Map();
  for (const item of items) {
    if (!groups.has(key(item))) groups.set(key(item), []);
    groups.get(key(item)).push(item);
  }
  return [...groups.values()];
}

const sum = (items, of) => items.reduce((total, item) => total + of(item), 0);

for (const list of [doc.remarks, doc.before, doc.after, doc.steps, doc.kernels, doc.buffers]) {
  list.forEach((item, id) => (item.id = id));
}

// A buffer goes by the user's names for the step that first writes it, unless it has one of its own.
for (const step of doc.steps) for (const i of step.writes ?? []) doc.buffers[i].writer ??= step;
for (const b of doc.buffers) {
  const given = isGenerated(b.name) ? byRelevance(b.writer?.names).filter((name) => !isGenerated(name)) : [];
  b.names = [...given.slice(0, 2), b.name].filter(Boolean);
}
