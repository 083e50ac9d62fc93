// Turns a trajectory's records into rows.

import { badge, bytes, count, duration, h, labelsOf, leaseLink, stateBadge } from "./dom.js";

const COLOURS = /\x1b\[[0-9;]*m/g;

// events puts each result with its command, and annotations and forks' children where they belong in time.
// A grade's result is its verifier's, or that of the first case that failed.
export function events(records) {
  const fromNodes = [];
  const notes = [];
  const commands = new Map();
  for (const record of records) {
    const key = record.epoch ? `${record.epoch}.${record.seq}` : `${record.kind}.${record.at}`;
    const command = record.kind === "result" && !record.dropped && commands.get(record.id);
    if (command) {
      Object.assign(command, { result: record.result, error: record.error });
      continue;
    }
    const event = { ...record, key };
    if (record.grade) event.result = record.grade.verify ?? record.grade.cases?.find((each) => !each.passed);
    if (record.kind === "command") commands.set(record.id, event);
    (record.epoch ? fromNodes : notes).push(event);
  }
  // The clocks of nodes differ, so their records keep their own order.
  notes.sort((a, b) => Date.parse(b.at) - Date.parse(a.at));
  const merged = [];
  for (const event of fromNodes) {
    while (merged.length && notes.length && Date.parse(notes.at(-1).at) < Date.parse(event.at)) merged.push(notes.pop());
    merged.push(event);
  }
  return merged.concat(notes.reverse());
}

export const isTrouble = ({ error, result, connection, state, dropped, grade }) =>
  Boolean(error || dropped || state?.fault || (connection && connection.verdict !== "allowed") ||
    (grade && (grade.status !== "ok" || grade.reward <= 0 || grade.set_aside?.length)) ||
    (result && (result.exit_code || result.timed_out || result.oom_killed || result.disturbed?.length)));

function decoded(text, encoding) {
  if (encoding !== "base64") return text;
  // A long text has lost its middle, and a line says so.
  return text.split("\n").map((part, i) => {
    try {
      return new TextDecoder().decode(Uint8Array.from(atob(part), (c) => c.charCodeAt(0)));
    } catch {
      return i ? `\n${part}\n` : part;
    }
  }).join("");
}

function stream(name, text, encoding) {
  return text && h("pre", { class: name, "aria-label": name, tabindex: 0 },
    decoded(text, encoding).replace(COLOURS, "").replaceAll("\r\n", "\n"));
}

const program = ({ command, argv }) =>
  h("code", command ?? argv?.map((word) => (/^[\w./=:-]+$/.test(word) ? word : JSON.stringify(word))).join(" "));

function outcome(result) {
  return [
    result.timed_out && badge("bad", "timed out"),
    result.oom_killed && badge("bad", "out of memory"),
    result.truncated && badge("warn", "truncated"),
    result.disturbed?.map((code) => badge("warn", code)),
    result.duration_ms > 0 && h("span.dim", duration(result.duration_ms)),
    result.exit_code != null && badge(result.exit_code ? "bad" : "good", `exit ${result.exit_code}`),
  ];
}

// describe returns what a row says, and what stands at its right.
function describe(event) {
  const { start, call, connection: link, annotation, grade } = event;
  const allowed = (egress) => egress?.allow?.join(", ") || "no network";
  switch (event.kind) {
    case "start":
      if (event.epoch > 1) return [`resumed on ${start.node} at step ${start.step}`];
      return [[start.parent ? ["from ", leaseLink(start.parent)] : `from ${start.snapshot ?? start.request.template}`, ` on ${start.node}`]];
    case "command":
      return [program(event.command), !event.result && !event.error && badge("warn", "no result yet")];
    case "process":
      return [program(event.process), h("span.dim", event.id)];
    case "write":
    case "read":
      return [h("code", call.path ?? call.route), h("span.dim", bytes(call.bytes), call.omitted && ", not kept")];
    case "call":
      return [h("code", `${call.method} ${call.route}`)];
    case "children":
      return [event.children.map((id) => [leaseLink(id), " "])];
    case "egress":
      return [allowed(event.egress)];
    case "connection":
      return [
        [h("code", link.port ? `${link.host}:${link.port}` : link.host), " ", h("span.dim", link.reason, link.omitted > 0 && ` (and ${link.omitted} more)`)],
        [link.bytes_sent + link.bytes_received > 0 && h("span.dim", `↑ ${bytes(link.bytes_sent)} ↓ ${bytes(link.bytes_received)}`),
          badge(link.verdict === "allowed" ? "good" : "bad", link.verdict)],
      ];
    case "state":
      return [event.state.detail, stateBadge(event.state)];
    case "grade":
      return [event.command && program(event.command), [
        event.id === "in-place" && h("span.dim", "in place"),
        grade.cases && h("span.dim", `${count(grade.cases.filter((each) => each.passed).length)} of ${count(grade.cases.length)} cases`),
        grade.status !== "ok" && badge("bad", grade.status),
        grade.reward != null && h("b", `reward ${grade.reward}`),
      ]];
    case "annotation":
      return [[annotation.reward != null && h("b", `reward ${annotation.reward} `), labelsOf(annotation.labels).map((label) => h("span.chip", label))]];
    default:
      return [h("span.dim", event.snapshot && "snapshot ", h("span.id", event.snapshot ?? event.id))];
  }
}

export function row(event, began) {
  const { result, call, command, error, grade } = event;
  const [what, status] = describe(event);
  const elapsed = Math.max(0, Date.parse(event.at) - began);
  const encoding = result?.encoding ?? command?.encoding;
  const input = command?.stdin ? stream("stdin", command.stdin, command.encoding) : stream("content", call?.content, call?.encoding);
  return h("li", { "data-key": event.key, class: isTrouble(event) && "trouble" },
    h("time.dim", { title: event.at }, elapsed < 1e6 ? `${(elapsed / 1000).toFixed(2)} s` : duration(elapsed)),
    h("span.dim", event.kind === "command" && result?.step ? `step ${result.step}` : event.kind),
    h("div.what", what),
    h("div.status", status, result && outcome(result), error && badge("bad", error.code)),
    h("div.body",
      event.dropped > 0 && h("p.bad", `${count(event.dropped)} records before this one were dropped.`),
      input && h("details", h("summary", command ? "stdin" : "content"), input),
      error && h("p.bad", error.message, error.fault && ` (${error.fault} fault)`),
      grade?.error && h("p.bad", grade.error),
      grade?.set_aside?.length > 0 && h("details", h("summary", `set aside: ${count(grade.set_aside.length)}`), stream("content", grade.set_aside.join("\n"))),
      result && [stream("stdout", result.stdout, encoding), stream("stderr", result.stderr, encoding)]));
}
