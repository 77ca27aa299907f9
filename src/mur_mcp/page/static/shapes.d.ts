// The server's answers to the requests in ../requests.py. Times are seconds, on the server's clock.

export interface Question {
  id: string;
  job: number;
  name: string | null;
  kind: "approval" | "input";
  text: string;
}

export interface RunRow {
  id: string;
  title: string;
  state: string;
  liveness: "alive" | "stalled" | "dead" | "n/a";
  counts: Record<string, number>;
  startedAt: number;
  endedAt: number | null;
  cwd: string | null;
  fleet: string | null;
  round: number | null;
  cost: number | null;
  isolation: string;
  pid: number;
  questions: Question[];
}

export interface Run extends RunRow {
  settlement: string | null;
  activity: string | null;
  result: string | null;
  warnings: string[];
  costCap: number | null;
  endsAt: number | null;
  branch: string | null;
  diffstat: string | null;
  hasDiff: boolean;
}

export interface Facts {
  cpu_seconds?: number;
  peak_memory_bytes?: number;
  killed_leftovers?: number;
  denied_hosts?: string[];
  url?: string;
  activity?: string;
  refused_calls?: string[];
  note?: string;
  first_errors?: { offset: number; line: string }[];
  flaky?: boolean;
  ignored?: string;
}

export interface Attempt {
  attempt: number;
  state: string;
  startedAt: number | null;
  readyAt: number | null;
  endedAt: number | null;
  exitCode: number | null;
  settlement: string | null;
  facts: Facts;
}

export interface JobRow {
  job: number;
  name: string | null;
  agent: string;
  summary: string;
  after: string[];
  service: string | null;
  cost: number;
  diffstat: string | null;
  remark: string;
  attempts: Attempt[];
}

export interface Job extends JobRow {
  task: string;
  cwd: string | null;
  error: string | null;
  advice: string | null;
  branch: string | null;
  terminal: boolean;
  turns: number;
  leaders: { name: string; job: number }[];
  question: Question | null;
  hasDiff: boolean;
  isAgent: boolean;
  endsAt: number | null;
}

export interface Context {
  now: number;
  mayApprove: boolean;
  storeProblem: string | null;
}

export interface LogLine {
  offset: number;
  number: number;
  spans: { text: string; colour?: string; ground?: string; effects?: string }[];
}

export interface LogWindow {
  lines: LogLine[];
  start: number;
  end: number;
  size: number;
  dropped: number;
  stamp: string;
}

export interface Patch {
  path: string;
  start: number;
  end: number;
  added: number;
  removed: number;
  digest: string;
}

export interface Step {
  index: number;
  kind: "told" | "turn" | "call";
  title: string;
  gist?: string;
  text?: string;
  arguments?: Record<string, string>;
  state?: string | null;
}

export interface Answers {
  runs: Context & { runs: RunRow[]; older: number | null };
  run: Context & { run: Run; jobs: JobRow[]; paging: { page: number; pages: number; size: number; total: number } };
  job: Context & { run: Run; job: Job };
  channel: { events: { at: number; kind: string; sender: string; text: string }[]; more: boolean };
  turns: { steps: Step[]; size: number; stamp: string } | { unchanged: true };
  compare: Context & {
    run: Run;
    jobs: JobRow[];
    choices: { job: number; name: string | null }[];
    most: number;
    changes: Answers["changes"][];
  };
  log: LogWindow | { unchanged: true };
  search: { offsets: number[]; total: number };
  changes: { files: Patch[]; more: boolean };
  answer: Outcome;
  cancel: Outcome;
  resume: Outcome;
  apply: Outcome;
}

export interface Outcome {
  said: string;
  warnings: string[];
}

export type Verb = "answer" | "cancel" | "resume" | "apply";

export interface LogName {
  run: string;
  job?: number;
  what: "output" | "trace" | "diff";
  attempt?: number;
}

/** Where the page is shown: a browser's tab, or a host's frame. */
export interface Surroundings {
  /** Rejects with a Failure. */
  send(request: { op: string }, patient: boolean): Promise<unknown>;
  remember(address: string, replace: boolean): void;
  /** Between two looks, in milliseconds. */
  pause: { live: number; idle: number };
}
