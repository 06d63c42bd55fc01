/** @typedef {{name: string, in_use: number, limit: number}} Usage */
/** @typedef {{name: string, state: string, sleeps: boolean, requests: number, wakes: number, awake_seconds: number, awake: Span[]}} FunctionStatus */
/** @typedef {{time: string, function: string, client: string, method: string, path: string, user_agent: string, asleep_seconds: number, ready_seconds: number, error: string | null}} Wake */
/** @typedef {{version: string, started: string, now: string, limits: string[], admitted: number, refused: number, slots: Usage[], buckets: Usage[], store: {address: string, healthy: boolean} | null, functions: FunctionStatus[], wakes: Wake[], refusals: Refusals[], most_refused: RefusedClient[], warnings: string[], history: Bar[]}} Status */

const FUNCTIONS_SHOWN = 50;
/** @type {Status | undefined} */
let latest;
let range = 300;
let trouble = "";

/** @type {(time: string) => number} */
const seconds = (time) => Date.parse(time) / 1000;

/** From running totals to requests a second. @type {(history: Bar[], from: number, step: number) => Bar[]} */
function rates(history, from, step) {
  /** @type {Map<number, Bar>} */
  const bars = new Map();
  history.forEach((sample, index) => {
    const [before, time] = [history[index - 1], Math.floor((sample.time - 1) / step) * step];
    if (!before || time < from) return;
    const bar = bars.get(time) ?? { time, admitted: 0, refused: 0 };
    bar.admitted += (sample.admitted - before.admitted) / step;
    bar.refused += (sample.refused - before.refused) / step;
    bars.set(time, bar);
  });
  return [...bars.values()];
}

/** @type {() => HTMLElement} */
function rangePicker() {
  return el("nav", "", ...[60, 300, 900, 3600].map((choice) => {
    const button = el("button", "", `${choice / 60} min`);
    button.setAttribute("aria-pressed", String(choice === range));
    button.onclick = () => { range = choice; draw(); };
    return button;
  }));
}

/** @type {() => void} */
function draw() {
  if (!latest) return main.replaceChildren(el("section", "warning", trouble));
  const status = latest;
  const [to, started, step] = [seconds(status.now), seconds(status.started), Math.ceil(range / 150)];
  const from = to - range;
  const awake = status.functions.filter((it) => it.state === "awake").length;
  const functions = [...status.functions]
    .sort((a, b) => Number(a.state === "asleep") - Number(b.state === "asleep") || b.wakes - a.wakes)
    .slice(0, FUNCTIONS_SHOWN)
    .map((it) => [
      it.name, el("span", it.state, `● ${it.sleeps ? it.state : "always awake"}${it.busy ? ` (${it.busy})` : ""}`), it.requests, it.wakes,
      it.sleeps ? duration(it.awake_seconds) : "", timeline(it.sleeps ? it.awake : [[started, null]], from, to),
    ]);
  const hidden = status.functions.length - functions.length;
  const wakes = status.wakes.slice(0, 12).map((it) => [
    clock(seconds(it.time), to - seconds(it.time) > 43200), it.function, it.client, `${it.method} ${it.path}`, it.user_agent,
    duration(it.asleep_seconds), it.error ? el("span", "refused", `failed: ${it.error}`) : duration(it.ready_seconds),
  ]);
  /** @type {(kind: string, usages: Usage[]) => Content[][]} */
  const usage = (kind, usages) => usages.map((it) => [`${kind}: ${it.name}`, it.in_use, it.limit || "none"]);
  const store = status.store ? [`store: ${status.store.address}, ${status.store.healthy ? "healthy" : "down"}`] : [];

  main.replaceChildren(
    el("header", "", el("h1", "", "wakegate"), el("span", "faint", `${status.version}, up ${duration(to - started)}`), rangePicker()),
    ...[trouble, ...status.warnings].filter(Boolean).map((text) => el("section", "warning", text)),
    tiles([
      ["Admitted", status.admitted, "admitted"],
      ["Refused", status.refused, "refused"],
      ["Awake", `${awake} of ${status.functions.length}`, "awake"],
      ["Wakes", status.functions.reduce((sum, it) => sum + it.wakes, 0), ""],
      ["In flight", status.slots.reduce((sum, it) => sum + it.in_use, 0), ""],
    ]),
    traffic(rates(status.history, from, step), from, to, step, "a second"),
    card("Functions", "", table(["Name", "State", "Requests", "Wakes", "Time awake", `Last ${range / 60} min`], functions, "There are none."),
      hidden ? el("p", "faint", `and ${hidden} more`) : ""),
    card("Last wakes", "", table(["Time", "Function", "Client", "Request", "User agent", "Had slept", "Ready in"], wakes, "Nothing has woken yet.")),
    ...refusalCards(status.refusals, status.most_refused),
    card("Capacity", "half", table(["", "In use", "Limit"], [...usage("slots", status.slots), ...usage("buckets", status.buckets)], "")),
    card("Limits", "half", ...[...status.limits, ...store].map((line) => el("p", "", line))),
  );
}

/** @type {() => Promise<void>} */
async function refresh() {
  if (!document.hidden || !latest) {
    try {
      // A page opened as user:token@host may not fetch a URL that still holds them.
      const url = new URL("status.json", location.origin + location.pathname);
      const response = await fetch(url, { signal: AbortSignal.timeout(5000) });
      if (!response.ok) throw new Error(`status ${response.status}`);
      [latest, trouble] = [await response.json(), ""];
    } catch (error) {
      trouble = `The gateway does not answer (${error}). What is shown is not current.`;
    }
    // Drawing would take away text that is being copied.
    if (getSelection()?.isCollapsed !== false) draw();
  }
  setTimeout(refresh, 2000);
}

refresh();
