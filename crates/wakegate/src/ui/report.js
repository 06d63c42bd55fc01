/** @typedef {{name: string, requests: number, wakes: number, hours_awake: number, awake: Span[]}} FunctionReport */
/** @typedef {{user_agent: string, path: string, count: number}} Cause */
/** @typedef {{limits: string, clients: number, never_refused: number, idle_timeouts: {idle_timeout: string, wakes: number, hours_awake: number}[], wake_policies: {wake_on: string, wakes: number, prevented_wakes: number, hours_awake: number, is_estimate: boolean}[]}} Suggestion */
/** @typedef {{requests: number, skipped: number, admitted: number, refused: number, wakes: number, prevented_wakes: number, hours_awake: number, is_estimate: boolean, from: string, to: string, step_seconds: number, traffic: Bar[], functions: FunctionReport[], wake_causes: Cause[], refusals: Refusals[], most_refused: RefusedClient[], notes: string[], suggestion?: Suggestion}} Report */

/** @type {Report} */
const report = JSON.parse(document.getElementById("data")?.textContent ?? "");
const from = report.traffic[0]?.time ?? 0;
const to = (report.traffic.at(-1)?.time ?? 0) + report.step_seconds;

/** @type {(suggestion: Suggestion) => HTMLElement[]} */
function suggestionCards({ limits, clients, never_refused, idle_timeouts, wake_policies }) {
  const longest = Math.max(...idle_timeouts.map((it) => it.hours_awake), 1e-9);
  const rows = idle_timeouts.map((it) => [it.idle_timeout, it.wakes, it.hours_awake, timeline([[0, it.hours_awake]], 0, longest)]);
  const policyRows = wake_policies.map((trial) => [trial.wake_on + (trial.is_estimate ? " (estimate)" : ""), trial.wakes, trial.prevented_wakes, trial.hours_awake]);
  return [
    card("Wake policies", "", table(["wake_on", "Wakes", "Prevented", "Hours awake"], policyRows, "The log supports no estimate.")),
    card("Suggested limits", "half", el("pre", "", limits), el("p", "faint", `${count(never_refused)} of ${count(clients)} clients are never refused by these.`)),
    card("Idle timeouts", "half", table(["idle_timeout", "Wakes", "Hours awake", ""], rows, "")),
  ];
}

main.replaceChildren(
  el("header", "", el("h1", "", "wakegate replay"),
    el("span", "faint", [report.from, report.to].map((time) => clock(Date.parse(time) / 1000, true)).join(" to "))),
  tiles([
    ["Requests", report.requests, ""],
    ["Admitted", report.admitted, "admitted"],
    ["Refused", report.refused, "refused"],
    ["Wakes", report.wakes, ""],
    ["Prevented wakes", report.prevented_wakes, ""],
    [report.is_estimate ? "Hours awake (estimate)" : "Hours awake", report.hours_awake, "awake"],
  ]),
  traffic(report.traffic, from, to, report.step_seconds, `in each ${duration(report.step_seconds)}`),
  card("Functions", "", table(["Name", "Requests", "Wakes", "Hours awake", "When"],
    report.functions.map((it) => [it.name, it.requests, it.wakes, it.hours_awake, timeline(it.awake, from, to)]), "There are none.")),
  card("What caused the wakes", "", table(["User agent", "For example", "Wakes"],
    report.wake_causes.map((it) => [it.user_agent, it.path, it.count]), "Nothing woke.")),
  ...refusalCards(report.refusals, report.most_refused),
  ...(report.suggestion ? suggestionCards(report.suggestion) : []),
  ...report.notes.map((note) => el("section", "warning", note)),
);
