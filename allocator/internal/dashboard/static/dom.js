// Builds and updates the page. A string only ever becomes a text node or the value of an attribute.

const SVG = new Set(["svg", "rect", "path", "g", "title"]);
const UNSEEN = /[^\P{C}\n\t]|[\u2028\u2029]/gu;

// visible spells out the characters that would hide or reorder text.
function visible(text) {
  return text.replace(UNSEEN, (c) => {
    const hex = c.codePointAt(0).toString(16);
    return hex.length > 4 ? `\\u{${hex}}` : hex.length > 2 ? `\\u${hex.padStart(4, "0")}` : `\\x${hex.padStart(2, "0")}`;
  });
}

// h makes an element from "tag.class.class", optional attributes, and children. It leaves out those that are false or empty.
export function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = SVG.has(tag) ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  const attributes = children[0]?.constructor === Object ? children.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (name === "onclick") element.onclick = value;
    else if (value !== false && value != null) element.setAttribute(name, visible(String(value)));
  }
  element.classList.add(...classes);
  for (const child of children.flat(Infinity)) {
    if (child instanceof Node) element.append(child);
    else if (child || child === 0) element.append(visible(String(child)));
  }
  return element;
}

const keyOf = (node) => node.dataset?.key;

// patch gives parent these children, and keeps the nodes that it can, so that focus, selection and scrolling survive.
export function patch(parent, ...children) {
  const fresh = children.flat().filter(Boolean);
  const wanted = new Set(fresh.map(keyOf));
  const keyed = new Map();
  for (const old of [...parent.childNodes].filter(keyOf)) {
    if (wanted.has(keyOf(old))) keyed.set(keyOf(old), old);
    else old.remove();
  }
  let next = parent.firstChild;
  for (const node of fresh) {
    const old = keyOf(node) ? keyed.get(keyOf(node)) : next && !keyOf(next) && next.nodeName === node.nodeName && next;
    keyed.delete(keyOf(node));
    if (old) update(old, node);
    if (old && old === next) next = next.nextSibling;
    else parent.insertBefore(old || node, next);
  }
  while (next) {
    const extra = next;
    next = next.nextSibling;
    extra.remove();
  }
}

function update(old, node) {
  if (node.nodeType === Node.TEXT_NODE) {
    if (old.data !== node.data) old.data = node.data;
    return;
  }
  // Whether a <details> is open is the user's to say.
  for (const name of new Set([...old.getAttributeNames(), ...node.getAttributeNames()])) {
    const value = node.getAttribute(name);
    if (name === "open" || value === old.getAttribute(name)) continue;
    if (value === null) old.removeAttribute(name);
    else old.setAttribute(name, value);
  }
  old.onclick = node.onclick;
  patch(old, [...node.childNodes]);
}

// table takes headings, of which those that begin with # are over numbers, and rows of a key and then cells.
export function table(headings, rows) {
  const kind = (i) => (headings[i].startsWith("#") ? ".number" : "");
  return h("div.scroll", h("table",
    h("thead", h("tr", headings.map((text, i) => h(`th${kind(i)}`, { scope: "col" }, text.replace("#", ""))))),
    h("tbody", rows.map(([key, ...cells]) => h("tr", { "data-key": key }, cells.map((cell, i) => h(`td${kind(i)}`, cell)))))));
}

export const section = (title, note, ...body) =>
  h("section", { "aria-label": title }, h("div.heading", h("h2", title), h("span.dim", note)), body);
export const empty = (...text) => h("p.empty", text);
export const badge = (tone, text) => h("span.badge", { class: tone }, text);
export const leaseLink = (id) => h("a.id", { href: `#/leases/${encodeURIComponent(id)}` }, id);
export const labelLink = (label, query = new URLSearchParams({ label })) =>
  h("a.chip", { href: `#/leases?${query}`, title: label }, label);
export const labelsOf = (labels) => Object.entries(labels ?? {}).map(([key, value]) => `${key}=${value}`);

export function stateBadge({ state, reason, fault }) {
  const tone = fault || state === "failed" ? "bad" : { running: "good", paused: "warn", ended: "dim" }[state];
  return badge(tone, [state, reason, fault && `${fault} fault`].filter(Boolean).join(" · "));
}

export const count = (n) => n.toLocaleString("en");
export const figure = (n) => String(Number(n.toPrecision(3)));
export const clock = (at) => new Date(at).toLocaleTimeString("en-GB");

export function duration(ms) {
  if (ms < 999.5) return `${figure(ms)} ms`;
  if (ms < 120e3) return `${figure(ms / 1e3)} s`;
  if (ms < 7200e3) return `${Math.floor(ms / 60e3)} min`;
  return ms < 172800e3 ? `${Math.floor(ms / 3600e3)} h` : `${Math.floor(ms / 86400e3)} d`;
}

export function bytes(n) {
  const power = Math.min(3, Math.floor(Math.log2(n || 1) / 10));
  return `${power ? figure(n / 1024 ** power) : n} ${["B", "KiB", "MiB", "GiB"][power]}`;
}
