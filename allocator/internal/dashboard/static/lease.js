// One lease: what it is, its timeline and its forks. It needs only the trajectory, which outlives the lease's record.

import { get, leasePath, open, trajectory } from "./api.js";
import { badge, bytes, count, empty, figure, h, labelLink, labelsOf, leaseLink, patch, section, stateBadge } from "./dom.js";
import { Forks } from "./forks.js";
import { events, isTrouble, row } from "./timeline.js";

const PAGE = 200;

export function lease(element, signal, id) {
  const forks = new Forks(id, signal, render);
  let live, recorded, unrecorded, downloadFailed;
  let all = [];
  let page = 0;
  let onlyTrouble = false;
  let forgotten = false;

  const button = (text, act, attributes) => h("button", { type: "button", onclick: async () => { await act(); render(); }, ...attributes }, text);

  async function download() {
    try {
      const blob = await (await open(`${leasePath(id)}/trajectory`, signal)).blob();
      const href = URL.createObjectURL(new Blob([blob], { type: "application/octet-stream" }));
      h("a", { href, download: `${id}.jsonl` }).click();
      setTimeout(() => URL.revokeObjectURL(href), 60e3);
      downloadFailed = null;
    } catch (error) {
      downloadFailed = error.message;
    }
  }

  function timeline() {
    const chosen = onlyTrouble ? all.filter(isTrouble) : all;
    const last = Math.max(0, Math.ceil(chosen.length / PAGE) - 1);
    page = Math.min(page, last);
    const from = page * PAGE;
    const turn = (text, to) => button(text, () => { page = to; }, { disabled: to < 0 || to > last || to === page });
    const tools = h("div.tools",
      button("Only failures", () => { onlyTrouble = !onlyTrouble; page = 0; }, { "aria-pressed": String(onlyTrouble) }),
      button(`Download ${bytes(recorded.size)}`, download), h("span.bad", downloadFailed),
      last > 0 && [h("span.dim", `${count(from + 1)} to ${count(Math.min(from + PAGE, chosen.length))}`),
        turn("First", 0), turn("Earlier", page - 1), turn("Later", page + 1), turn("Last", last)]);
    const began = Date.parse(recorded.records[0].at);
    return section("Timeline", `${count(all.length)} events`, tools,
      chosen.length ? h("ol.timeline", chosen.slice(from, from + PAGE).map((event) => row(event, began))) : empty("Nothing failed."));
  }

  function facts() {
    const start = recorded?.start;
    const began = live?.created_at ?? recorded?.records[0].at;
    const labels = labelsOf(live?.labels ?? start?.request.labels);
    const said = labelsOf(recorded?.labels);
    const known = {
      Pool: live?.pool ?? start?.request.pool,
      Template: live?.template ?? start?.request.template,
      Digest: h("span.id", (live?.template_digest ?? start?.template_digest)?.slice(0, 19)),
      Node: live?.node || start?.node,
      Began: new Date(began).toLocaleString("sv"),
      Parent: start?.parent && leaseLink(start.parent),
      Egress: (live?.egress ?? start?.egress)?.allow?.join(", ") || "none",
      Labels: labels.length && labels.map((label) => labelLink(label)),
      Annotated: said.length && said.map((label) => h("span.chip", { title: label }, label)),
      Detail: (live ?? recorded?.state)?.detail,
    };
    return section("Lease", "", h("dl", Object.entries(known).map(([name, value]) => (value ? [h("dt", name), h("dd", value)] : null))));
  }

  function render() {
    if (!live && !recorded) return patch(element, h("div.title", h("h1.id", id)), empty(unrecorded));
    const state = live ?? recorded.state;
    patch(element,
      h("div.title", h("h1.id", id), state ? stateBadge(state) : badge("warn", "its end was not recorded"),
        state?.disturbed?.map((code) => badge("warn", code)),
        recorded?.reward != null && h("span.reward", { title: recorded.reward }, "reward ", h("b", figure(recorded.reward)))),
      h("div.columns", recorded ? timeline() : section("Timeline", "", empty(unrecorded)), h("aside", facts(), recorded && forks.render())));
  }

  // absent turns the errors that mean "there is none" into their message.
  const absent = (error) => {
    if (error.status !== 404 && error.status !== 422) throw error;
    return error.message;
  };

  return async () => {
    const found = await Promise.all([forgotten ? "" : get(leasePath(id), signal).catch(absent), trajectory(id, signal).catch(absent)]);
    [live, recorded] = found.map((each) => (each.id ? each : null));
    forgotten = !live;
    unrecorded = recorded ? null : found[1];
    all = events(recorded?.records ?? []);
    if (recorded) forks.refresh(recorded);
    render();
    // A tab reads 200 KB a second at most, and less of a lease to which only an annotation can still come.
    return Math.max((recorded?.size ?? 0) / 200, live && live.state !== "ended" ? 0 : 5000);
  };
}
