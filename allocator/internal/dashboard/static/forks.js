// The tree of forks around a lease. Each lease in it costs a read of its trajectory, so it grows only so far unasked.

import { trajectory } from "./api.js";
import { badge, empty, figure, h, leaseLink, section } from "./dom.js";

const BATCH = 48;
const BATCH_CHARS = 32 << 20;
const AT_ONCE = 4;
const STALE_MS = 15e3;

export class Forks {
  // known maps an id to what its trajectory says of the tree.
  #known = new Map();
  #limit = BATCH;
  #busy = false;

  constructor(id, signal, changed) {
    Object.assign(this, { id, signal, changed });
  }

  // refresh takes the lease's own trajectory, and reads those of its kin in the background.
  refresh(own) {
    this.#keep(own);
    this.#grow();
  }

  #keep({ id, start, children = [], reward, state, size = 0, missing }) {
    this.#known.set(id, { parent: start?.parent, children, reward, state, size, missing, read: Date.now() });
  }

  // line is the lease and its ancestors, as far as their ids are known.
  #line() {
    const line = new Set([this.id]);
    for (const id of line) if (this.#known.get(id)?.parent) line.add(this.#known.get(id).parent);
    return [...line];
  }

  // A lease that began from a plain snapshot knows its parent, but its parent does not know it.
  #childrenOf(id, line) {
    return [...new Set([...(this.#known.get(id)?.children ?? []), line[line.indexOf(id) - 1]])].filter(Boolean);
  }

  // wanted lists the ancestors, and then the others from the nearest on.
  #wanted() {
    const line = this.#line();
    const ids = new Set(line);
    for (const id of ids) for (const child of this.#childrenOf(id, line)) ids.add(child);
    return [...ids];
  }

  async #grow() {
    if (this.#busy) return;
    this.#busy = true;
    const tried = new Set([this.id]);
    const due = (id) => {
      const known = this.#known.get(id);
      return !tried.has(id) && (!known || Date.now() - known.read > STALE_MS + known.size / 20);
    };
    while (!this.signal.aborted) {
      const size = [...this.#known].reduce((sum, [id, known]) => sum + (id === this.id ? 0 : known.size), 0);
      const room = size < (BATCH_CHARS * this.#limit) / BATCH;
      const batch = this.#wanted().slice(0, this.#limit).filter((id) => due(id) && (room || this.#known.has(id))).slice(0, AT_ONCE);
      if (!batch.length) break;
      await Promise.all(batch.map(async (id) => {
        tried.add(id);
        const found = await trajectory(id, this.signal).catch((error) => ({ id, missing: error.message }));
        if (!found.missing || !this.#known.has(id)) this.#keep(found);
      }));
      this.changed();
    }
    this.#busy = false;
  }

  render() {
    const line = this.#line();
    const wanted = this.#wanted();
    if (wanted.length === 1) return section("Forks", "", empty("No parent and no children."));
    const unshown = new Set(wanted.slice(0, this.#limit));
    const item = (id) => {
      if (!unshown.delete(id)) return null;
      const { reward, state, missing } = this.#known.get(id) ?? {};
      const children = this.#childrenOf(id, line).map(item).filter(Boolean);
      return h("li", { "data-key": id },
        h("div", { "aria-current": id === this.id }, leaseLink(id),
          missing && h("span.dim", { title: missing }, "no record"),
          state?.fault && badge("bad", `${state.fault} fault`),
          reward != null && h("b.push", { title: `reward ${reward}` }, figure(reward))),
        children.length > 0 && h("ul", children));
    };
    const more = () => {
      this.#limit += BATCH;
      this.#grow();
      this.changed();
    };
    const whole = wanted.length <= this.#limit && wanted.every((id) => this.#known.has(id));
    return section("Forks", "with rewards", h("ul.tree", item(line.findLast((id) => unshown.has(id)))),
      !whole && h("button", { type: "button", onclick: more }, "Load more"));
  }
}
