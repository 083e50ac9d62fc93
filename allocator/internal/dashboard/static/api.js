// Calls the allocator. The token leaves this file only in a header.

const KEY = "paddock-token";
const PATIENCE_MS = 60e3;

export const signedIn = () => sessionStorage.getItem(KEY) !== null;
export const signOut = () => sessionStorage.removeItem(KEY);

export async function signIn(token) {
  if (!/^\w+$/.test(token)) throw new Error("A token is pdk_ and 40 hex digits.");
  await open("activity", undefined, token);
  sessionStorage.setItem(KEY, token);
}

// open returns a reply that is a success. Otherwise it throws an Error, with the reply's status if there was one.
export async function open(path, signal, token = sessionStorage.getItem(KEY)) {
  const late = new AbortController();
  const timer = setTimeout(() => late.abort(), PATIENCE_MS);
  const reply = await fetch(`../v1/${path}`, {
    headers: { Authorization: `Bearer ${token}` },
    signal: AbortSignal.any([late.signal, signal].filter(Boolean)),
    cache: "no-store",
    redirect: "error",
  }).catch(() => null);
  clearTimeout(timer);
  if (!reply) throw new Error("The allocator does not answer.");
  if (reply.ok) return reply;
  const body = await reply.json().catch(() => null);
  throw Object.assign(new Error(body?.error?.message ?? `The allocator answered ${reply.status}.`), { status: reply.status });
}

export const get = async (path, signal) => (await open(path, signal)).json();
export const leasePath = (id) => `leases/${encodeURIComponent(id)}`;

// KEPT_CHARS bounds each string of a record, so that a trajectory in memory is far smaller than on the wire.
const KEPT_CHARS = 8192;

function clip(_, value) {
  if (typeof value !== "string" || value.length <= KEPT_CHARS) return value;
  const left = `\n… ${(value.length - KEPT_CHARS).toLocaleString("en")} characters are only in the download …\n`;
  // A slice would keep the whole string alive.
  return structuredClone(value.slice(0, KEPT_CHARS / 2) + left + value.slice(-KEPT_CHARS / 2));
}

// trajectory reads a lease's records as they arrive, and sums them up.
export async function trajectory(id, signal) {
  const reader = (await open(`${leasePath(id)}/trajectory`, signal)).body.pipeThrough(new TextDecoderStream()).getReader();
  const found = { id, size: 0, records: [], children: [], labels: {} };
  let pending = "";
  let rested = performance.now();
  for (let chunk; !(chunk = await reader.read()).done; ) {
    found.size += chunk.value.length;
    const lines = chunk.value.split("\n");
    lines[0] = pending + lines[0];
    pending = lines.pop();
    for (const line of lines.filter(Boolean)) add(found, JSON.parse(line, line.length > KEPT_CHARS ? clip : undefined));
    if (performance.now() - rested > 50) {
      await new Promise((resolve) => setTimeout(resolve));
      rested = performance.now();
    }
  }
  return found;
}

function add(found, record) {
  if (record.version > 1) throw new Error(`This trajectory has format ${record.version}; upgrade the allocator.`);
  found.records.push(record);
  found.start ??= record.start;
  if (record.start || record.state) found.state = record.state;
  // An annotation is the trainer's last word. Without one, the latest grade counts, even if it has no reward.
  found.annotated = record.annotation?.reward ?? found.annotated;
  found.grade = record.grade ?? found.grade;
  found.reward = found.annotated ?? found.grade?.reward;
  found.children.push(...(record.children ?? []));
  Object.assign(found.labels, record.annotation?.labels);
}
