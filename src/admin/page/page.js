// Draws /status, /history and /callers. Whatever a client or a backend wrote goes in as a text node, never as markup.
"use strict";

const MAX_SPAN = 600;
const COLOURS = 6;
const CALLERS = 15;
const MARGIN = { left: 44, right: 6, top: 8, bottom: 18 };
const FAILOVERS = [["moves", "watches moved"], ["replays", "replays"], ["goaways", "GOAWAYs"]];

/** The cluster that the page is about. Without one, a gateway with named clusters shows a line for each. */
const CLUSTER = new URLSearchParams(location.search).get("cluster");

const byId = (id) => document.getElementById(id);
const clock = (time) => new Date(time * 1000).toLocaleTimeString([], { hourCycle: "h23" });
const figure = (value, scale, digits, unit) => (value === null ? "–" : `${(value * scale).toFixed(digits)} ${unit}`);
const short = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3, maximumFractionDigits: 2, roundingPriority: "lessPrecision" }).format;
const sum = (numbers) => numbers.reduce((a, b) => a + b, 0);

let samples = [];
let changes = [];
let current = null;
let report = null;
/** The user whose details are shown. */
let expanded = null;

function build(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}
const html = (tag, name, ...children) => build(document.createElement(tag), { class: name }, children);
const svg = (tag, attributes, ...children) =>
  build(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

/** Each cell is given as a CSS class and its contents. */
function fillTable(id, rows, otherwise) {
  const body = byId(id);
  const fresh = rows.map((cells) => html("tr", "", ...cells.map((cell) => html("td", ...cell))));
  if (!fresh.length) fresh.push(html("tr", "", html("td", "", otherwise)));
  // A cell that has not changed is kept, so that selected text stays selected and a button keeps its focus.
  fresh.forEach((row, index) => {
    const old = body.children[index];
    if (!old) body.append(row);
    else if (old.children.length !== row.children.length) old.replaceWith(row);
    else [...row.children].forEach((cell, column) => old.children[column].isEqualNode(cell) || old.children[column].replaceWith(cell));
  });
  while (body.children.length > fresh.length) body.lastChild.remove();
}

/** Clears a chart and draws its time axis. */
function frame(id, shown) {
  const chart = byId(id);
  const { width, height } = chart.getBoundingClientRect();
  const [first, last] = [shown[0].time, shown.at(-1).time + 1];
  const span = Math.max(last - first, 30);
  const x = (time) => MARGIN.left + (1 - (last - time) / span) * (width - MARGIN.left - MARGIN.right);
  const floor = height - MARGIN.bottom;
  const step = [10, 15, 30, 60, 120, 300].find((seconds) => x(seconds) - x(0) > 70) ?? 600;
  chart.replaceChildren();
  for (let time = Math.ceil((last - span) / step) * step; x(time) < width - 26; time += step) {
    chart.append(svg("text", { x: x(time), y: height - 4, "text-anchor": "middle" }, clock(time)));
  }
  // Each sample is drawn up to the next one, so a skipped second leaves no gap.
  const box = (index, top, bottom) =>
    `M${x(shown[index].time)} ${top}H${x(shown[index + 1]?.time ?? last)}V${bottom}H${x(shown[index].time)}Z`;
  return { chart, box, floor, right: width - MARGIN.right };
}

/** Each series is a colour and a function from a sample to its value. */
function drawStack(id, shown, series, leastPeak = 2) {
  const { chart, box, floor, right } = frame(id, shown);
  const peak = Math.max(leastPeak, ...shown.map((sample) => sum(series.map(([, value]) => value(sample)))));
  const unit = Math.max(leastPeak / 2, 10 ** Math.floor(Math.log10(peak / 5)));
  const top = 2 * Math.ceil(peak / 2 / unit) * unit;
  const y = (value) => floor - (value / top) * (floor - MARGIN.top);
  for (const value of [0, top / 2, top]) {
    chart.append(
      svg("line", { x1: MARGIN.left, x2: right, y1: y(value), y2: y(value) }),
      svg("text", { x: MARGIN.left - 6, y: y(value) + 4, "text-anchor": "end" }, short(value)),
    );
  }
  const below = shown.map(() => 0);
  for (const [colour, value] of series) {
    const boxes = shown.map((sample, index) => box(index, y(below[index]), y((below[index] += value(sample)))));
    chart.append(svg("path", { class: colour, d: boxes.join("") }));
  }
}

function drawHealth(shown, backends) {
  const { chart, box, floor } = frame("health", shown);
  const pitch = (floor - MARGIN.top) / backends.length;
  backends.forEach(({ name, colour, at }, row) => {
    const [top, bottom] = [MARGIN.top + row * pitch, MARGIN.top + (row + 0.8) * pitch];
    const swatch = `M${MARGIN.left - 18} ${(top + bottom) / 2 - 5}h10v10h-10Z`;
    chart.append(svg("path", { class: colour, d: swatch }, svg("title", {}, name)));
    for (const state of ["ready", "degraded", "drained", "out"]) {
      const boxes = shown.map((sample, index) => (at(sample)?.state === state ? box(index, top, bottom) : ""));
      chart.append(svg("path", { class: state, d: boxes.join("") }, svg("title", {}, `${name}: ${state}`)));
    }
  });
}

function drawCallers(shown) {
  const colours = new Map(report.callers.slice(0, COLOURS).map(({ user }) => user).sort().map((user, index) => [user, `series${index}`]));
  const rate = (count) => ["number", short(count / report.seconds)];
  const figures = (usage) => [
    ["number", `${((100 * usage.cost) / (report.total.cost || 1)).toFixed(1)} %`],
    rate(usage.requests), rate(usage.bytes), rate(usage.apiserverSeconds), ["number", usage.watches], rate(usage.events),
    ["number", usage.errors], ["number", usage.throttled], ["number", usage.held],
  ];
  const details = (caller) => [["operations", "request"], ["sources", "source"], ["userAgents", "user agent"]].flatMap(
    ([field, kind]) => (caller[field] ?? []).map((part) => [["text part", part.name], ["faint", kind], ...figures(part)]));
  fillTable("callers", report.callers.flatMap((caller) => {
    const button = html("button", "", caller.user);
    button.setAttribute("aria-expanded", caller.user === expanded);
    const name = ["text", html("i", colours.get(caller.user) ?? "others"), button];
    return [[name, ["text", caller.userAgents?.[0]?.name ?? ""], ...figures(caller)], ...(caller.user === expanded ? details(caller) : [])];
  }), "None lately");
  fillTable("deprecated", report.deprecated.map((used) => [
    ["text", build(html("span", "", used.api), { title: used.warning }, [])], ["text", used.user], ["number", used.requests],
    ["", new Date(used.lastCalled * 1000).toLocaleString([], { hourCycle: "h23" })],
  ]), "None called");
  if (!shown.length) return;

  const series = [...colours].map(([user, colour]) => [colour, (sample) => new Map(Object.entries(sample.callers)).get(user) ?? 0]);
  const others = (sample) => Math.max(0, sample.cost - sum(series.map(([, value]) => value(sample))));
  drawStack("cost", shown, [...series, ["others", others]], 0.02);
}

function drawPolicy() {
  const { enabled, episode, slowdown, waiting } = current.guard;
  const whom = episode?.users.join(", ") || "everyone";
  const now = enabled ? `The guard is holding the lists of ${whom}, with ${waiting} waiting.` : `With --guard, the lists of ${whom} would be held now.`;
  const past = enabled ? `The guard held the lists of ${whom}` : `With --guard, the lists of ${whom} would have been held`;
  byId("guard").className = episode && !episode.ended ? "text degraded" : "text faint";
  if (!episode) byId("guard").textContent = enabled ? "The guard is on, and has held nobody." : "The guard is off, and would have held nobody.";
  else if (episode.ended) byId("guard").textContent = `${past} until ${clock(episode.ended)}.`;
  else byId("guard").textContent = `${now} Cheap requests take ${slowdown.toFixed(1)} times as long as usual.`;

  byId("sharing").hidden = !current.sharedLists;
  if (current.sharedLists) {
    const { savedFetches, heldBytes, budgetBytes } = current.sharedLists;
    const [held, budget] = [heldBytes, budgetBytes].map((bytes) => bytes / 2 ** 20);
    byId("sharing").textContent = `Shared lists have saved ${savedFetches} fetches, and hold ${held.toFixed(1)} of ${Math.round(budget)} MiB.`;
  }

  const left = (seconds) => (seconds < 120 ? `${seconds} s` : `${Math.round(seconds / 60)} min`);
  fillTable("blocks", [
    ...current.blocks.map((block) => [
      ["text", `block ${block.id}`],
      ["text", `${block.rate ? `allows ${block.rate}/s to` : "stops"} ${block.matching}${block.reason && `: ${block.reason}`}`],
      ["number", block.hits], ["number", left(block.secondsLeft)],
    ]),
    ...current.rules.map((rule) => [
      ["text", `rule ${rule.name}`], ["text", `has matched ${rule.hits} requests${rule.dryRun ? ", as a dry run" : ""}`],
      ["number", rule.refusals], ["number", "–"],
    ]),
  ], "None");
}

function drawClusters() {
  const link = (name) => build(html("a", "", name), { href: `?${new URLSearchParams({ cluster: name })}` }, []);
  fillTable("clusters", current.clusters.map((cluster) => [
    ["", cluster.state === "broken" ? cluster.name : link(cluster.name)],
    [cluster.state, cluster.state],
    ["", cluster.state === "broken" ? "–" : cluster.identity],
    ["number", `${cluster.readyBackends}/${cluster.backends}`],
    ["number", cluster.clients],
    ["number", cluster.requestsPerSecond.toFixed(1)],
    ["number", cluster.watches],
    ["number", cluster.blocks],
    ["text", [cluster.trouble, ...cluster.unapplied.map((problem) => `Not taken up: ${problem}`)].filter(Boolean).join(". ")],
  ]), "None yet");
  drawCallers([]);
}

function draw() {
  if (!current) return;
  byId("summary").textContent = [current.cluster, current.version, `${current.clients} client connections`].filter(Boolean).join(" · ");
  document.querySelector("main").classList.toggle("all", Boolean(current.clusters));
  if (current.clusters) return drawClusters();

  const shown = samples.filter((sample) => sample.time > samples.at(-1).time - byId("span").value);
  const names = [...new Set([current, ...shown].flatMap(({ backends }) => backends.map(({ name }) => name)))].sort();
  const colourOf = (name) => `series${names.indexOf(name) % COLOURS}`;
  const state = (health) => [health.state, health.state];

  byId("identity").hidden = current.identity === "front-proxy" && !current.leftOut.length;
  byId("identity").textContent = [`The identity mode is ${current.identity}.`, ...current.leftOut].join(" ");
  const listed = [...current.backends].sort((a, b) => names.indexOf(a.name) - names.indexOf(b.name));
  fillTable("backends", listed.map((backend) => [
    ["", html("i", colourOf(backend.name)), backend.name],
    state(backend),
    ["number", `${Math.round(backend.share * 100)} %`],
    ["number", backend.requestsPerSecond.toFixed(1)],
    ["number", backend.watches],
    ["number", figure(backend.errorRate, 100, 1, "%")],
    ["number", figure(backend.latencySeconds, 1000, 0, "ms")],
    ["number", figure(backend.lagSeconds, 1000, 0, "ms")],
    ["text", backend.reason],
  ]), "None yet");
  fillTable("changes", [...changes].reverse().map((change) => [
    ["", clock(change.time)], ["", change.backend], state(change), ["text", change.reason],
  ]), "None yet");
  drawCallers(shown);
  drawPolicy();
  if (!shown.length) return;

  const backends = names.map((name) => ({
    name, colour: colourOf(name), at: (sample) => sample.backends.find((backend) => backend.name === name),
  }));
  for (const field of ["requests", "watches"]) {
    drawStack(field, shown, backends.map(({ colour, at }) => [colour, (sample) => at(sample)?.[field] ?? 0]));
  }
  drawHealth(shown, backends);
  const failovers = FAILOVERS.map(([field], index) => [`series${3 + index}`, (sample) => sample[field]]);
  drawStack("failovers", shown, failovers);
  byId("totals").replaceChildren(...failovers.flatMap(([colour, value], index) =>
    [html("i", colour), `${FAILOVERS[index][1]}: ${sum(shown.map(value))} `]));
}

async function get(path, parameters = {}) {
  const query = new URLSearchParams(CLUSTER === null ? parameters : { ...parameters, cluster: CLUSTER });
  const response = await fetch(`${path}?${query}`, { signal: AbortSignal.timeout(5000) }).catch(() => null);
  if (!response) throw new Error("The gateway does not answer.");
  if (!response.ok) throw new Error(`The gateway says: ${await response.text()}`);
  return response.json();
}

async function refresh() {
  let trouble;
  try {
    const callers = { seconds: byId("span").value, foldNodes: byId("fold").checked, limit: CALLERS };
    const [status, top] = await Promise.all([get("status"), get("callers", callers)]);
    const history = status.clusters ? { changes: [], samples: [] } : await get("history", { after: samples.at(-1)?.time ?? 0 });
    report = top;
    [current, changes, samples] = [status, history.changes, [...samples, ...history.samples].slice(-MAX_SPAN)];
    const unapplied = status.unapplied.length ? `Not taken up: ${status.unapplied.join(" ")}` : null;
    trouble = status.trouble ? `The gateway is not ready: ${status.trouble}` : unapplied;
    document.body.className = "";
    draw();
  } catch (error) {
    trouble = error.message;
    document.body.className = "stale";
  }
  byId("trouble").textContent = trouble ?? "";
  byId("trouble").hidden = !trouble;
  setTimeout(refresh, 1000);
}

byId("span").addEventListener("change", draw);
byId("callers").addEventListener("click", ({ target }) => {
  if (target.tagName !== "BUTTON") return;
  expanded = target.textContent === expanded ? null : target.textContent;
  draw();
});
addEventListener("resize", draw);
byId("overview").hidden = CLUSTER === null;
refresh();
