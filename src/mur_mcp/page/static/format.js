// Numbers and names as a person reads them.

/** @param {number} seconds */
export function duration(seconds) {
  const whole = Math.round(Math.max(0, seconds));
  if (seconds < 0.9995) return `${Math.round(Math.max(0, seconds) * 1000)}ms`;
  if (seconds < 9.95) return `${seconds.toFixed(1)}s`;
  if (whole < 60) return `${whole}s`;
  if (whole < 3600) return `${Math.floor(whole / 60)}m ${whole % 60}s`;
  return `${Math.floor(whole / 3600)}h ${Math.floor((whole % 3600) / 60)}m`;
}

/**
 * @param {number} then
 * @param {number} now
 */
export function ago(then, now) {
  const minutes = Math.floor((now - then) / 60);
  if (minutes < 1) return "just now";
  if (minutes < 60) return `${minutes} min ago`;
  if (minutes < 24 * 60) return `${Math.floor(minutes / 60)} h ago`;
  return new Date(then * 1000).toLocaleDateString(undefined, { month: "short", day: "numeric" });
}

/** @param {number} time */
export function clock(time) {
  return new Date(time * 1000).toLocaleTimeString();
}

/** @param {number} count */
export function bytes(count) {
  const power = Math.min(4, Math.floor(Math.log2(Math.max(1, count)) / 10));
  const size = count / 1024 ** power;
  return `${size.toFixed(power && size < 10 ? 1 : 0)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

/** @param {number} usd */
export function dollars(usd) {
  return `$${usd.toFixed(usd > 0 && usd < 0.01 ? 4 : 2)}`;
}

/**
 * @param {number} count
 * @param {string} noun
 */
export function counted(count, noun) {
  return `${count.toLocaleString()} ${noun}${count === 1 ? "" : "s"}`;
}

/** @param {{job: number, name?: string | null}} job */
export function jobName({ job, name }) {
  return name ?? (job < 0 ? `check ${-job}` : `job ${job}`);
}

/** @param {JobRow} job */
export function latest(job) {
  return job.attempts[job.attempts.length - 1];
}

/** @param {{seconds?: number}[]} timed */
export function timeTaken(...timed) {
  const known = timed.flatMap(({ seconds }) => seconds ?? []);
  return known.length ? duration(known.reduce((sum, seconds) => sum + seconds)) : "";
}

/** @param {RunRow} run */
export function isLive(run) {
  return run.liveness === "alive" || run.liveness === "stalled";
}

/** @param {AttemptRow} attempt */
export function isUnfinished(attempt) {
  return ["queued", "running", "ready", "blocked"].includes(attempt.shown_as);
}

/** @param {string} state */
export function stateWord(state) {
  return { blocked: "waiting for you", dead: "server gone" }[state] ?? state;
}
