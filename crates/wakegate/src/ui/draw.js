/** @typedef {string | number | Node} Content */
/** @typedef {{time: number, admitted: number, refused: number}} Bar */
/** @typedef {[number, number | null]} Span */

const main = /** @type {HTMLElement} */ (document.querySelector("main"));

/** @type {(value: number) => string} */
const count = (value) => value.toLocaleString("en", { maximumFractionDigits: 1 });

/** Strings become text nodes, never markup.
 * @type {(tag: string, className: string, ...children: Content[]) => HTMLElement} */
function el(tag, className, ...children) {
  const element = Object.assign(document.createElement(tag), { className });
  element.append(...children.map((child) => (typeof child === "number" ? count(child) : child)));
  return element;
}

/** @type {(tag: string, attributes: Record<string, string | number>, ...children: (string | Node)[]) => SVGElement} */
function shape(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, String(value));
  element.append(...children);
  return element;
}

/** @type {(seconds: number) => string} */
function duration(seconds) {
  if (seconds < 1) return `${Math.round(seconds * 1000)} ms`;
  if (seconds < 120) return `${count(seconds)} s`;
  if (seconds < 7200) return `${count(seconds / 60)} min`;
  return seconds < 172800 ? `${count(seconds / 3600)} h` : `${count(seconds / 86400)} days`;
}

/** In the reader's time zone. @type {(seconds: number, withDate: boolean) => string} */
function clock(seconds, withDate) {
  const date = new Date(seconds * 1000);
  return withDate ? date.toLocaleString("sv") : date.toLocaleTimeString("sv");
}

/** @type {(title: string, className: string, ...children: Content[]) => HTMLElement} */
const card = (title, className, ...children) => el("section", className, el("h2", "", title), ...children);

/** @type {(items: [string, Content, string][]) => HTMLElement} */
const tiles = (items) =>
  el("div", "tiles", ...items.map(([label, value, tone]) => el("div", "tile", el("span", "faint", label), el("b", tone, value))));

/** @type {(headings: string[], rows: Content[][], empty: string) => HTMLElement} */
function table(headings, rows, empty) {
  if (!rows.length) return el("p", "faint", empty);
  /** @type {(tag: string, cells: Content[]) => HTMLElement} */
  const row = (tag, cells) =>
    el("tr", "", ...cells.map((cell, column) => {
      const element = el(tag, typeof rows[0][column] === "number" ? "number" : "", cell);
      if (typeof cell === "string" && cell.length > 40) element.title = cell;
      return element;
    }));
  return el("table", "", row("th", headings), ...rows.map((cells) => row("td", cells)));
}

/** Refused on top of admitted. Each bar covers `step` seconds from its time.
 * @type {(bars: Bar[], from: number, to: number, step: number, unit: string) => HTMLElement} */
function traffic(bars, from, to, step, unit) {
  const [width, height, left, bottom] = [Math.max(320, main.clientWidth - 74), 190, 52, 20];
  const peak = Math.max(1, ...bars.map((bar) => bar.admitted + bar.refused));
  const magnitude = 10 ** Math.floor(Math.log10(peak));
  const top = magnitude * ([1, 2, 4, 6, 8].find((round) => round * magnitude >= peak) ?? 10);
  /** @type {(time: number) => number} */
  const x = (time) => left + ((time - from) / (to - from)) * (width - left);
  /** @type {(value: number) => number} */
  const y = (value) => 8 + (1 - value / top) * (height - bottom - 8);
  const plot = shape("svg", { viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": `Admitted and refused, ${unit}` });
  for (const value of [0, top / 2, top]) {
    plot.append(shape("line", { x1: left, x2: width, y1: y(value), y2: y(value) }));
    plot.append(shape("text", { x: left - 6, y: y(value) + 4, "text-anchor": "end" }, count(value)));
  }
  const withDate = to - from > 43200;
  for (const [share, anchor] of /** @type {[number, string][]} */ ([[0, "start"], [0.5, "middle"], [1, "end"]])) {
    const time = from + share * (to - from);
    plot.append(shape("text", { x: x(time), y: height - 4, "text-anchor": anchor }, clock(time, withDate)));
  }
  for (const { time, admitted, refused } of bars) {
    const column = { x: x(time), width: Math.max(1, (x(time + step) - x(time)) * 0.85) };
    plot.append(shape("g", {},
      shape("title", {}, `${clock(time, withDate)}: ${count(admitted)} admitted, ${count(refused)} refused`),
      shape("rect", { ...column, class: "admitted", y: y(admitted), height: y(0) - y(admitted) }),
      shape("rect", { ...column, class: "refused", y: y(admitted + refused), height: y(0) - y(refused) })));
  }
  const legend = el("p", "faint", el("span", "admitted", "■"), " admitted  ", el("span", "refused", "■"), ` refused, ${unit}`);
  return card("Traffic", "", legend, plot);
}

/** When a function was awake. @type {(spans: Span[], from: number, to: number) => SVGElement} */
function timeline(spans, from, to) {
  const strip = shape("svg", { viewBox: "0 0 1000 14", height: 14, preserveAspectRatio: "none" });
  strip.append(shape("rect", { class: "track", y: 6, width: 1000, height: 2 }));
  for (const [start, end] of spans.filter(([, end]) => (end ?? to) > from)) {
    const [left, right] = [Math.max(start, from), end ?? to].map((time) => ((time - from) / (to - from)) * 1000);
    const title = shape("title", {}, `${clock(start, true)}, for ${duration((end ?? to) - start)}`);
    strip.append(shape("rect", { class: "awake", x: left, width: Math.max(2, right - left), height: 14 }, title));
  }
  return strip;
}

/** @typedef {{reason: string, rule: string | null, dry_run: boolean, count: number}} Refusals */
/** @typedef {{client: string, reason: string, count: number}} RefusedClient */
/** @type {(refusals: Refusals[], clients: RefusedClient[]) => HTMLElement[]} */
function refusalCards(refusals, clients) {
  const byReason = [...refusals].sort((a, b) => b.count - a.count)
    .map((it) => [it.reason + (it.dry_run ? " (dry run)" : ""), it.rule ?? "", it.count]);
  const byClient = clients.slice(0, 10).map((it) => [it.client, it.reason, it.count]);
  return [
    card("Refusals", "half", table(["Reason", "Rule", "Count"], byReason, "Nothing has been refused.")),
    card("Most refused clients", "half", table(["Client", "Reason", "Count"], byClient, "Nobody has been refused.")),
  ];
}
