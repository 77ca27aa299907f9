// Jobs as rows of bars on one axis of time.

import { addressOf } from "./address.js";
import { h } from "./dom.js";
import { bytes, counted, dollars, duration, jobName, latest, timeTaken } from "./format.js";
import { icon } from "./parts.js";

// A pause longer than this and than all the work, as before a rerun, is drawn short.
const LONG_PAUSE_SECS = 5;
const SHORTENED_SHARE = 0.04;

/** Places a time on the axis. */
class Axis {
  /** @type {{from: number, to: number}[]} */
  pauses = [];

  /**
   * @param {JobRow[]} jobs
   * @param {number} now
   */
  constructor(jobs, now) {
    const spans = jobs
      .flatMap((job) => job.attempts)
      .flatMap(({ started_at, ended_at }) => (started_at ? [{ from: started_at, to: ended_at ?? now }] : []))
      .sort((one, other) => one.from - other.from);
    this.start = spans[0]?.from ?? now;
    this.end = this.start;
    for (const { from, to } of spans) {
      if (from > this.end) this.pauses.push({ from: this.end, to: from });
      this.end = Math.max(this.end, to);
    }
    const work = this.pauses.reduce((rest, { from, to }) => rest - (to - from), this.end - this.start);
    this.pauses = this.pauses.filter(({ from, to }) => to - from > Math.max(LONG_PAUSE_SECS, work));
    this.shortened = work * SHORTENED_SHARE;
  }

  /**
   * @param {number} from
   * @param {number} to
   */
  box(from, to) {
    const percent = (/** @type {number} */ length) => `${(100 * length) / (this.#along(this.end) || 1)}%`;
    return { left: percent(this.#along(from)), width: percent(this.#along(to) - this.#along(from)) };
  }

  /** @param {number} time */
  #along(time) {
    const passed = this.pauses.filter(({ to }) => to <= time);
    return passed.reduce((length, { from, to }) => length - (to - from) + this.shortened, time - this.start);
  }
}

/**
 * @param {JobRow} job
 * @param {Axis} axis
 * @param {number} now
 */
function track(job, axis, now) {
  const bars = job.attempts.map((attempt) => {
    const { started_at, ready_at, shown_as: state } = attempt;
    const end = attempt.ended_at ?? now;
    const title = `Attempt ${attempt.attempt}: ${state}, ${timeTaken(attempt)}`;
    if (!started_at) return null;
    return [
      h("span.bar", { "data-state": state, title, style: axis.box(started_at, ready_at ?? end) }),
      ready_at
        ? h("span.bar.serving", { "data-state": state, title: "Serving", style: axis.box(ready_at, end) })
        : null,
    ];
  });
  const pauses = axis.pauses.map(({ from, to }) =>
    h("span.pause", { title: `Nothing ran for ${duration(to - from)}`, style: axis.box(from, to) }),
  );
  return h("span.track", { "aria-hidden": "true" }, pauses, bars);
}

/**
 * A fleet's jobs are named "2.step" or "2:purpose", after their round.
 * @param {RunRow} run
 * @param {JobRow} job
 */
function inRound(run, job) {
  const [, round, purpose] = (run.fleet && /^(\d+)[.:](.*)/.exec(job.name ?? "")) || [];
  return round
    ? { round, name: job.job < 0 ? purpose : `${latest(job).agent} · ${purpose}` }
    : { round: "", name: job.name };
}

/**
 * @param {RunRow} run
 * @param {JobRow} job
 * @param {Axis} axis
 * @param {number} now
 */
function row(run, job, axis, now) {
  const attempt = latest(job);
  const { name } = inRound(run, job);
  const leaders = job.after.map((leader) => (run.fleet ? leader.replace(/^\d+\./, "") : leader));
  const tags = [
    job.service && (attempt.shown_as === "ready" ? "service, ready" : "service"),
    leaders.length > 0 && `after ${leaders.join(", ")}`,
    job.attempts.length > 1 && counted(job.attempts.length, "attempt"),
    !run.fleet && attempt.changes,
    attempt.flaky && "flaky",
  ];
  const cost = job.attempts.reduce((sum, { cost_usd }) => sum + (cost_usd ?? 0), 0);
  const memory = attempt.peak_memory_bytes;
  return h(
    "a.row.job",
    { href: addressOf(run.run_id, job.job), "data-row": true },
    icon(attempt.shown_as),
    h(
      "span.what",
      {},
      h(
        "span.line",
        {},
        h("span.name", {}, name ?? job.summary),
        tags.map((tag) => tag && h("span.tag", { title: tag }, tag)),
      ),
      h(
        "span.sub",
        { class: attempt.shown_as === "failed" && "trouble" },
        !name && `${jobName(job)} · `,
        job.remark || (!run.fleet && attempt.diffstat) || (name ? job.summary : attempt.agent),
      ),
    ),
    track(job, axis, now),
    h("span.figure.time", {}, timeTaken(...job.attempts)),
    h("span.figure.memory", {}, memory ? bytes(memory) : ""),
    h("span.figure.cost", {}, cost ? dollars(cost) : ""),
  );
}

/**
 * @param {RunRow} run
 * @param {JobRow[]} jobs
 * @param {number} now
 */
export function timeline(run, jobs, now) {
  const axis = new Axis(jobs, now);
  const since = (/** @type {number} */ time) =>
    time - run.started_at < 1 && time === axis.start ? "0s" : duration(time - run.started_at);
  const head = h(
    "li.row.job.head",
    { "aria-hidden": "true" },
    h("span", {}),
    h("span.what", {}, "Job"),
    h("span.track", {}, axis.end > axis.start && [h("span", {}, since(axis.start)), h("span", {}, since(axis.end))]),
    h("span.figure.time", {}, "Time"),
    h("span.figure.memory", {}, "Memory"),
    h("span.figure.cost", {}, "Cost"),
  );
  const rows = jobs.flatMap((job, index) => {
    const { round } = inRound(run, job);
    const opensRound = round && (index === 0 || inRound(run, jobs[index - 1]).round !== round);
    return [
      opensRound ? h("li.round", { key: `round before ${job.job}` }, h("h2", {}, `Round ${round}`)) : null,
      h("li", { key: job.job }, row(run, job, axis, now)),
    ];
  });
  return h("ul.rows.timeline", { class: run.cost_usd !== undefined && "billed", "aria-label": "Jobs" }, head, rows);
}
