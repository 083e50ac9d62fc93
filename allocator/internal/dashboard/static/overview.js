// Pools, nodes, and the charts of calls.

import { get } from "./api.js";
import { badge, bytes, clock, count, duration, empty, figure, h, patch, section, table } from "./dom.js";

const OPERATIONS = ["lease", "exec", "process", "reset", "snapshot", "fork"];
const MAX_NODES = 200;

export function overview(element, signal) {
  return async () => {
    const [{ pools }, { nodes }, activity] = await Promise.all(["pools", "nodes", "activity"].map((path) => get(path, signal)));
    patch(element,
      section("Pools", legend("leased", "warm", "cold"),
        pools.length ? poolTable(pools) : empty("This tenant has no pool with slots. Run a pool's job with Nomad.")),
      section("Calls", "yours at this allocator, in the last 10 minutes", charts(activity)),
      section("Nodes", nodes.length > MAX_NODES ? `${MAX_NODES} of ${count(nodes.length)}, any unreachable ones first` : "with your slots",
        nodes.length ? nodeTable(nodes) : empty("No node has a slot of this tenant.")));
  };
}

const legend = (...names) => names.map((name) => h("span.key", { class: name }, name));

function occupancy({ slots, leased, warm }) {
  return h("svg.occupancy", { viewBox: `0 0 ${slots || 1} 1`, preserveAspectRatio: "none", "aria-hidden": true },
    h("rect.leased", { width: leased, height: 1 }), h("rect.warm", { x: leased, width: warm, height: 1 }));
}

function poolTable(pools) {
  return table(["Pool", "Use", "#Leased", "#Warm", "#Slots", "#Waiting", "Sandbox", "Template", "Size"], pools.map((pool) => {
    const { shape, scaling } = pool;
    const sandbox = [pool.runtime, shape && `${shape.vcpus} vCPU`, shape && bytes(shape.memory_mb * 2 ** 20), pool.gpus && `${pool.gpus} GPU`];
    return [
      pool.name, h("b", pool.name), occupancy(pool), count(pool.leased), count(pool.warm), count(pool.slots),
      pool.waiting ? badge("warn", count(pool.waiting)) : 0, sandbox.filter(Boolean).join(" · "), pool.template,
      scaling ? [`${scaling.min} to ${scaling.max}, wants ${scaling.desired} `, scaling.blocked && h("div.bad", scaling.blocked)] : "fixed",
    ];
  }));
}

function nodeTable(nodes) {
  const shown = nodes.toSorted((a, b) => a.up - b.up).slice(0, MAX_NODES);
  return table(["Node", "Use", "#Leased", "#Warm", "#Slots", "State", "Class", "Pools"], shown.map((node) => {
    const [slots, leased, warm] = ["slots", "leased", "warm"].map((field) => node.pools.reduce((sum, pool) => sum + pool[field], 0));
    return [
      node.name, h("b", node.name), occupancy({ slots, leased, warm }), count(leased), count(warm), count(slots),
      node.up ? badge("good", "up") : badge("bad", "unreachable"), node.node_class, node.pools.map((pool) => pool.name).join(", "),
    ];
  }));
}

function charts(activity) {
  const operations = activity.operations.toSorted((a, b) => OPERATIONS.indexOf(a.name) - OPERATIONS.indexOf(b.name));
  if (!operations.length) return empty("No lease or command yet. Try ", h("code", "paddock run -- echo hello"), ".");
  return h("div.cards", operations.map((operation) => card(activity, operation)));
}

// ceiling returns the least of 1, 2, 5, 10, 20 and so on that is no less than n.
function ceiling(n) {
  const unit = 10 ** Math.floor(Math.log10(n || 1));
  return unit * [1, 2, 5, 10].find((factor) => unit * factor >= n);
}

function card(activity, { name, total, steps }) {
  const seconds = activity.step_seconds;
  const x = (at) => (Date.parse(at) - Date.parse(activity.since)) / 1000 / seconds;
  const width = x(activity.until);
  const plot = (kind, top, keys, ...marks) => h("div.plot", { class: kind },
    h("div.scale", h("span", top), h("span", keys)),
    h("svg", { viewBox: `0 0 ${width} 1`, preserveAspectRatio: "none", role: "img", "aria-label": `${name} ${kind}, up to ${top}` },
      h("path.grid", { d: `M0 0H${width}M0 .5H${width}M0 1H${width}` }), marks,
      steps.map((step) => h("rect.hover", { x: x(step.at), width: 1, height: 1 }, h("title", `${clock(step.at)}: ${summary(step)}`)))));

  const timed = steps.filter((step) => step.calls > step.errors);
  const slowest = ceiling(Math.max(0, ...timed.map((step) => step.p95_ms)));
  // A step with no call breaks the line, so each step also has a dot.
  const lines = ["p95", "p50"].map((kind) => {
    const point = (step) => `${x(step.at) + 0.5} ${1 - step[`${kind}_ms`] / slowest}`;
    const joined = (step, i) => (i && x(timed[i - 1].at) === x(step.at) - 1 ? "L" : "M") + point(step);
    return h("g", { class: kind },
      h("path.line", { d: timed.map(joined).join("") }), h("path.line.dots", { d: timed.map((step) => `M${point(step)}h.01`).join("") }));
  });

  const most = ceiling(Math.max(...steps.map((step) => step.calls)) / seconds);
  const bars = (field) => steps.map((step) => `M${x(step.at) + 0.1} 1v${-step[field] / seconds / most}h.8V1z`).join("");

  return h("figure.card", { "data-key": name },
    h("figcaption", h("b", name), h("span.dim", summary(total))),
    plot("latency", duration(slowest), legend("p50", "p95"), lines),
    plot("throughput", `${figure(most)} /s`, legend("calls", "errors"), h("path.calls", { d: bars("calls") }), h("path.errors", { d: bars("errors") })),
    h("div.scale", h("span", clock(activity.since)), h("span", "now")));
}

function summary({ calls, errors, p50_ms, p95_ms }) {
  const parts = [`${count(calls)} ${calls === 1 ? "call" : "calls"}`, errors && `${count(errors)} failed`];
  if (calls > errors) parts.push(`p50 ${duration(p50_ms)}`, `p95 ${duration(p95_ms)}`);
  return parts.filter(Boolean).join(" · ");
}
