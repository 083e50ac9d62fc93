// Signs in, picks the view for the address, and keeps it fresh.

import { get, signIn, signOut, signedIn } from "./api.js";
import { empty, h, patch } from "./dom.js";
import { lease } from "./lease.js";
import { leases } from "./leases.js";
import { overview } from "./overview.js";

const EVERY_MS = 2000;
const $ = (selector) => document.querySelector(selector);

let visit = new AbortController();
let paused = false;

function complain(text) {
  $("#problem").hidden = !text;
  patch($("#problem"), h("span", text));
}

// A view fills its element, and returns the function that loads it again. That may return how long to wait at least.
function viewOf(path, query, element, signal) {
  const [, name, id] = path.split("/");
  if (name !== "leases") return ["Overview", overview(element, signal)];
  return id ? [id, lease(element, signal, id)] : ["Leases", leases(element, signal, query)];
}

async function show() {
  visit.abort();
  const { signal } = (visit = new AbortController());
  complain("");
  $("#login").hidden = signedIn();
  $("nav").hidden = !signedIn();
  $("main").replaceChildren();
  if (!signedIn()) {
    document.title = "Paddock";
    patch($("#tenant"));
    $("#token").focus();
    return;
  }
  const [path, query] = location.hash.slice(1).split(/\?(.*)/s);
  const element = $("main").appendChild(h("div", empty("Loading…")));
  const [title, refresh] = viewOf(path, new URLSearchParams(query), element, signal);
  document.title = `${title} · Paddock`;
  for (const link of document.querySelectorAll("nav a")) {
    link.ariaCurrent = (link.hash === "#/") === (title === "Overview") ? "page" : null;
  }
  if (!element.contains(document.activeElement)) $("main").focus({ preventScroll: true });
  for (let first = true; !signal.aborted; first = false) {
    const began = performance.now();
    const wait = first || !(paused || document.hidden) ? await attempt(refresh, signal) : 0;
    // A load that is slow is repeated seldom, so that an open tab never keeps an allocator busy.
    await new Promise((resolve) => setTimeout(resolve, Math.max(EVERY_MS, wait ?? 0, Math.min(60e3, 4 * (performance.now() - began)))));
  }
}

async function attempt(refresh, signal) {
  try {
    if (!$("#tenant").firstChild) patch($("#tenant"), h("span", "tenant ", h("b", (await get("activity", signal)).tenant)));
    const wait = await refresh();
    if (!signal.aborted) complain("");
    return wait;
  } catch (error) {
    if (signal.aborted) return;
    if (error.status === 401) leave();
    complain(error.status < 500 ? error.message : `${error.message} What is shown may be old; trying again.`);
  }
}

function leave() {
  signOut();
  show();
}

$("#login").onsubmit = async (event) => {
  event.preventDefault();
  try {
    await signIn($("#token").value.trim());
  } catch (error) {
    complain(error.status === 401 ? `That token was refused: ${error.message}` : error.message);
    $("#token").select();
    return;
  }
  $("#token").value = "";
  show();
};
$("#open").onsubmit = (event) => {
  event.preventDefault();
  const id = $("#open input").value.trim();
  if (/^[a-z0-9]+$/.test(id)) location.hash = `/leases/${id}`;
  else complain("A lease's id has only small letters and digits.");
  event.target.reset();
};
$("#pause").onclick = () => {
  $("#pause").ariaPressed = paused = !paused;
};
$("#leave").onclick = leave;
addEventListener("hashchange", () => {
  scrollTo(0, 0);
  show();
});
show();
