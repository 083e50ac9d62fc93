// One page of leases, newest first. The filter is in the address, so it can be shared.

import { get } from "./api.js";
import { badge, clock, count, empty, h, labelLink, labelsOf, leaseLink, patch, section, stateBadge, table } from "./dom.js";

const STATES = ["running", "paused", "failed", "ended"];
const PAGE = 100;
const MAX_LABELS = 6;

export function leases(element, signal, query) {
  const labels = query.getAll("label");
  const state = query.get("state");
  const filter = (labels, state, next) =>
    new URLSearchParams([...[...new Set(labels)].map((label) => ["label", label]), ...Object.entries({ state, next }).filter(([, value]) => value)]);
  const address = (...parts) => `#/leases?${filter(...parts)}`;
  const narrow = (label) => labelLink(label, filter([...labels, label], state));

  const input = h("input", {
    "aria-label": "Filter by label", placeholder: "Filter by label: key=value", title: "key=value", pattern: "[^=]+=.*",
    required: true, spellcheck: "false", autocomplete: "off",
  });
  const form = h("form.filter", input,
    labels.map((label) => h("a.chip.chosen",
      { href: address(labels.filter((other) => other !== label), state), "aria-label": `Remove ${label}` }, label, " ×")),
    h("span.choice", [null, ...STATES].map((each) => h("a", { href: address(labels, each), "aria-current": each === state }, each ?? "all"))));
  form.onsubmit = (event) => {
    event.preventDefault();
    location.hash = address([...labels, input.value.trim()], state);
  };
  const results = h("div", empty("Loading…"));
  element.replaceChildren(form, results);

  const request = filter(labels, state, query.get("next"));
  if (!state) for (const each of STATES) request.append("state", each);
  return async () => {
    const page = await get(`leases?order=newest&limit=${PAGE}&${request}`, signal);
    const rows = page.leases.map((lease) => {
      const own = labelsOf(lease.labels);
      return [
        lease.id, leaseLink(lease.id), [stateBadge(lease), lease.disturbed?.length > 0 && badge("warn", "disturbed")],
        [own.slice(0, MAX_LABELS).map(narrow), own.length > MAX_LABELS && h("span.dim", `+${own.length - MAX_LABELS}`)],
        lease.step, lease.pool, lease.template, lease.node, h("time", { title: lease.created_at }, clock(lease.created_at)),
      ];
    });
    patch(results,
      section("Leases", `${count(rows.length)}${page.next ? " and more" : ""}, newest first`,
        rows.length
          ? table(["Lease", "State", "Labels", "#Steps", "Pool", "Template", "Node", "Began"], rows)
          : empty(query.size ? "No lease matches. " : "No leases. ", "One that has ended is listed for some minutes; after that, open it by its id.")),
      h("p.pages",
        query.has("next") && h("a", { href: address(labels, state) }, "Newest"),
        page.next && h("a", { href: address(labels, state, page.next) }, "Older")));
  };
}
