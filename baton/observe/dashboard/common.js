"use strict";
// What the page's other scripts share. Whatever comes from the cluster enters the page as text, never as markup.
const PATIENCE_MS = 5000;
const byId = (id) => document.getElementById(id);
let key = sessionStorage.getItem("baton-key") || "";
let model = new URLSearchParams(location.search).get("model");  // null unless the port has several

class NeedsKey extends Error {}

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children);
  return made;
}

function button(className, onClick, ...children) {
  return Object.assign(element("button", className, ...children), { type: "button", onclick: onClick });
}

const shownFacts = new WeakMap();

// Leaves a part alone while its facts stay the same, so that it keeps its focus and its selected text.
function fill(parent, facts, makeChildren) {
  const text = JSON.stringify(facts);
  if (shownFacts.get(parent) !== text) parent.replaceChildren(...makeChildren());
  shownFacts.set(parent, text);
}

const say = (id, text) => fill(byId(id), text, () => [text]);

// Keeps one child for each key, so that a row under a finger or the keyboard's focus outlives an update.
function keepRows(parent, items, keyOf, makeRow, fillRow) {
  const rows = new Map([...parent.children].map((row) => [row.dataset.key, row])), keys = new Set(items.map(keyOf));
  const focused = document.activeElement;
  for (const [own, row] of rows) if (!keys.has(own)) row.remove();
  items.forEach((item, index) => {
    const row = rows.get(keyOf(item)) ?? makeRow(item);
    row.dataset.key = keyOf(item);
    fillRow(row, item);
    if (parent.children[index] !== row) parent.insertBefore(row, parent.children[index] ?? null);
  });
  if (parent.contains(focused)) focused.focus({ preventScroll: true });
}

function duration(seconds) {
  return seconds < 0.9995 ? `${+(1000 * seconds).toPrecision(3)} ms` : `${+seconds.toPrecision(3)} s`;
}

function clock(time) {
  const moment = new Date(1000 * time);
  return moment.toDateString() === new Date().toDateString() ? moment.toLocaleTimeString() : moment.toLocaleString();
}

const percent = (part, whole) => `${Math.round((100 * part) / Math.max(1, whole))}%`;

// Paths are relative, so the page also works behind a proxy's prefix.
function ask(path, options = { signal: AbortSignal.timeout(PATIENCE_MS) }) {
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  return fetch(path, { ...options, headers });
}

async function call(path, options) {
  const response = await ask(path, options);
  if (response.status === 401) throw new NeedsKey("The API key is missing or wrong.");
  if (!response.ok) {
    const answer = await response.json().catch(() => null);
    throw new Error(answer?.error?.message || `HTTP ${response.status}`);
  }
  return response;
}

async function read(path, query = {}) {
  return (await call(`${path}?${new URLSearchParams({ ...(model && { model }), ...query })}`)).json();
}
