// The timing of refreshes, and the judgement of when one is overdue.

const MIN_PAUSE_MS = 2000;
const MAX_PAUSE_MS = 10_000;
// A refresh is overdue if it has not finished this long after it was due to begin.
const PATIENCE_MS = 3000;

export class Refresher {
  #load;
  #onTick;
  #timer;
  #latest = 0; // Increasing this makes a refresh that is in progress obsolete.
  #dueAt = null; // When the unfinished refresh was due, or null if refreshing has stopped.
  #previousDurationMs = 0;

  // `load(isCurrent)` does one refresh. `onTick` is called after each, and once a second.
  constructor(load, onTick) {
    this.#load = load;
    this.#onTick = onTick;
    setInterval(onTick, 1000);
    // A hidden tab is not refreshed, so it catches up when it is shown again.
    document.addEventListener("visibilitychange", () => {
      if (document.hidden || this.#dueAt === null) return;
      this.restart();
      onTick();
    });
  }

  get isOverdue() {
    // A computer that was asleep has stale data too, which only the wall clock shows.
    return this.#dueAt !== null && Date.now() > this.#dueAt + PATIENCE_MS;
  }

  // Abandons any refresh that is in progress, and begins a new one after the delay.
  restart(delayMs = 0) {
    const dueAt = Math.min(this.#dueAt ?? Infinity, Date.now() + delayMs);
    this.stop();
    this.#dueAt = dueAt;
    this.#timer = setTimeout(() => this.#refresh(), delayMs);
  }

  stop() {
    clearTimeout(this.#timer);
    this.#latest += 1;
    this.#dueAt = null;
  }

  async #refresh() {
    const own = this.#latest;
    const isCurrent = () => own === this.#latest;
    const startedAt = performance.now();
    await this.#load(isCurrent);
    if (!isCurrent()) return;
    // A server that is slow twice in a row is busy, so the next refresh waits longer.
    const durationMs = performance.now() - startedAt;
    const usualMs = Math.min(durationMs, this.#previousDurationMs);
    this.#previousDurationMs = durationMs;
    const pauseMs = Math.max(MIN_PAUSE_MS, Math.min(MAX_PAUSE_MS, 4 * usualMs));
    this.#dueAt = Date.now() + pauseMs;
    if (!document.hidden) this.#timer = setTimeout(() => this.#refresh(), pauseMs);
    this.#onTick();
  }
}
