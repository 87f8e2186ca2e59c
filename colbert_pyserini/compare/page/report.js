// The page's plots and rankings. Run 0 is the baseline.

const data = JSON.parse(document.getElementById("data").textContent);
const { runs, queries, measures } = data;
const passages = new Map(data.passages);
const absent = new Set(data.absent);
const find = (selector) => document.querySelector(selector);
const getSelected = (id) => Number(find(`#${id}`).value);
const COLORS = ["#8a94a6", "#2a7de1", "#e8702a", "#1fa371", "#b05fd3", "#d1a400", "#e0508a", "#22b2c9"];
const getColor = (run) => COLORS[run] ?? `hsl(${run * 137.5} 60% 50%)`;
const formatSigned = (value) => (value < 0 ? "−" : "+") + Math.abs(value).toFixed(4);
const getQueryLabel = (query) => [queries[query].id, queries[query].text].filter(Boolean).join(": ");
const score = (run, query) => runs[run].scores[getSelected("measure")][query];
const mean = (values) => values.reduce((sum, value) => sum + value) / values.length;
const canDiffer = runs.length > 1 && measures.length > 0;

function drawLegend(section, shown) {
  const entry = (run) => {
    const dot = createElement("i", { style: `background: ${getColor(run)}` });
    return createElement("span", {}, dot, runs[run].name);
  };
  find(`${section} .legend`).replaceChildren(...shown.map(entry));
}

function drawRecall() {
  const svg = find("#recall svg");
  const ends = runs.map((run) => run.recall.at(-1));
  const { x, y } = drawAxes(
    svg,
    createLogAxis("Depth", 1, Math.max(...ends.map(([depth]) => depth))),
    createLinearAxis(`Recall (grade ≥ ${data.level})`, 0, Math.min(1, Math.max(...ends.map(([, recall]) => recall)))),
  );
  runs.forEach(({ name, recall }, run) => {
    const [depth, last] = ends[run];
    const points = recall.map(([at, value]) => `${x(at)},${y(value)}`).join(" ");
    const title = () => createShape("title", {}, `${name}: ${last.toFixed(4)} at depth ${depth}`);
    svg.append(
      createShape("polyline", { class: "curve", points, stroke: getColor(run) }, title()),
      createShape("circle", { cx: x(depth), cy: y(last), r: 3, fill: getColor(run) }, title()),
    );
  });
  drawLegend("#recall", [...runs.keys()]);
}

function drawLatency() {
  const svg = find("#latency svg");
  const timed = [...runs.keys()].filter((run) => runs[run].latency);
  const measure = measures[getSelected("measure")];
  const times = timed.map((run) => runs[run].latency);
  const means = timed.map((run) => mean(runs[run].scores[getSelected("measure")]));
  const { x, y } = drawAxes(
    svg,
    createLogAxis("Milliseconds per query", Math.min(...times) / 2, Math.max(...times) * 2),
    createLinearAxis(measure, Math.max(0, Math.min(...means) - 0.02), Math.max(...means) + 0.02),
  );
  timed.forEach((run, i) => {
    const title = createShape("title", {}, `${runs[run].name}: ${means[i].toFixed(4)} in ${times[i].toFixed(1)} ms`);
    svg.append(createShape("circle", { cx: x(times[i]), cy: y(means[i]), r: 6, fill: getColor(run) }, title));
  });
  drawLegend("#latency", timed);
  const untimed = runs.filter((run) => !run.latency).map((run) => run.name);
  find("#latency .quiet").textContent = untimed.length ? `No recorded latency: ${untimed.join(", ")}` : "";
}

// Each query with its difference from the baseline, from the largest gain to the largest loss.
function computeChanges() {
  const [before, after] = [0, getSelected("run")].map((run) => runs[run].scores[getSelected("measure")]);
  const change = (query) => (Math.abs(after[query] - before[query]) < 1e-12 ? 0 : after[query] - before[query]);
  return queries.map((_, query) => ({ query, change: change(query) })).sort((a, b) => b.change - a.change);
}

function drawDifferences() {
  const sorted = computeChanges();
  const [gains, losses] = [1, -1].map((sign) => sorted.filter(({ change }) => change * sign > 0));
  const ties = sorted.length - gains.length - losses.length;
  find("#differences h2").textContent = `${runs[getSelected("run")].name} minus ${runs[0].name}, query by query`;
  find("#differences > .quiet").textContent = `Wins: ${gains.length}. Ties: ${ties}. Losses: ${losses.length}.`;

  const svg = find("#differences svg");
  const { x, y } = drawAxes(
    svg,
    { title: "Queries, from the largest gain to the largest loss", ticks: [], toFraction: (i) => i / sorted.length },
    createLinearAxis(
      `Difference in ${measures[getSelected("measure")]}`,
      Math.min(0, sorted.at(-1).change),
      Math.max(0, sorted[0].change),
    ),
  );
  const gap = sorted.length > 150 ? 0 : 0.1;
  const bar = (i) => `M${x(i + gap)} ${y(0)}V${y(sorted[i].change)}H${x(i + 1 - gap)}V${y(0)}Z`;
  const bars = (first, count) => Array.from({ length: count }, (_, i) => bar(first + i)).join("");
  svg.append(
    createShape("path", { class: "gain", d: bars(0, gains.length) }),
    createShape("path", { class: "loss", d: bars(gains.length + ties, losses.length) }),
    createShape("path", { class: "chosen", d: bar(sorted.findIndex(({ query }) => query === getSelected("query"))) }),
  );

  const getPointedChange = (event) => {
    const i = Math.floor((event.clientX - svg.getBoundingClientRect().left - x(0)) / (x(1) - x(0)));
    return sorted[Math.max(0, Math.min(sorted.length - 1, i))];
  };
  const describe = ({ query, change }) => `${formatSigned(change)} on ${getQueryLabel(query)}`;
  svg.onpointermove = (event) => (find("#pointed").textContent = describe(getPointedChange(event)));
  svg.onpointerleave = () => (find("#pointed").textContent = "Click a bar to see its rankings.");
  svg.onpointerleave();
  svg.onclick = (event) => chooseQuery(getPointedChange(event).query);
  find("#gains").replaceChildren(...createChangeButtons(gains, "gain"));
  find("#losses").replaceChildren(...createChangeButtons(losses.reverse(), "loss"));
}

function createChangeButtons(largestFirst, className) {
  if (!largestFirst.length) return [createElement("p", { class: "quiet" }, "None.")];
  return largestFirst.slice(0, 5).map(({ query, change }) => {
    const amount = createElement("b", { class: className }, formatSigned(change));
    const parts = [amount, createElement("span", {}, getQueryLabel(query))];
    const button = createElement("button", { "aria-pressed": query === getSelected("query") }, ...parts);
    button.onclick = () => chooseQuery(query);
    return button;
  });
}

function createHitItem([docid, grade, ranks], position, other) {
  const line = createElement("div", {}, createElement("span", { class: "rank" }, position + 1));
  line.append(createElement("span", { class: "docid" }, docid));
  const gradeLabel = grade === null ? "unjudged" : `grade ${grade}`;
  if (measures.length) line.append(createElement("span", { class: "grade" }, gradeLabel));
  if (runs.length > 1) {
    const rankLabel = ranks[other] ? `rank ${ranks[other]}` : `not in top ${data.depth}`;
    line.append(createElement("span", { class: "elsewhere" }, `${other ? "run" : "baseline"}: ${rankLabel}`));
  }
  const item = createElement("li", { class: grade >= data.level ? "relevant" : "", "data-docid": docid }, line);
  if (passages.has(docid)) item.append(createElement("p", {}, passages.get(docid)));
  if (absent.has(docid)) item.append(createElement("p", { class: "quiet" }, "The collection has no such id."));
  const highlightSameDocid = (on) => {
    for (const hit of document.querySelectorAll("#rankings li")) {
      hit.classList.toggle("twin", on && hit.dataset.docid === docid);
    }
  };
  item.onpointerenter = () => highlightSameDocid(true);
  item.onpointerleave = () => highlightSameDocid(false);
  return item;
}

function drawRankings() {
  const query = getSelected("query");
  const shown = runs.length > 1 ? [0, getSelected("run")] : [0];
  const column = (run) => {
    const heading = createElement("h3", {}, createElement("span", {}, runs[run].name));
    if (measures.length) heading.append(`${measures[getSelected("measure")]} ${score(run, query).toFixed(4)}`);
    const items = queries[query].rankings[run].map((hit, i) => createHitItem(hit, i, run ? 0 : getSelected("run")));
    const emptyNote = createElement("p", { class: "quiet" }, "This run has no hits for the query.");
    return createElement("div", {}, heading, items.length ? createElement("ol", {}, ...items) : emptyNote);
  };
  const isOmitted = ([docid]) => !passages.has(docid) && !absent.has(docid);
  const textless = shown.some((run) => queries[query].rankings[run].some(isOmitted));
  find("#rankings h2").textContent = `Query ${getQueryLabel(query)}`;
  find("#rankings > .quiet").textContent =
    passages.size && textless ? "The page contains passages only for the queries that changed most." : "";
  find("#rankings .pair").replaceChildren(...shown.map(column));
}

function chooseQuery(query) {
  find("#query").value = query;
  recordChoice();
}

// The choice is kept in the address, by name, so that it survives a reload, Back, and a page that is written again.
const choices = { run: runs.map((run) => run.name), measure: measures, query: queries.map((query) => query.id) };

function recordChoice() {
  const menus = Object.keys(choices).filter((id) => find(`#${id}`).value);
  const address = `#${new URLSearchParams(menus.map((id) => [id, choices[id][getSelected(id)]]))}`;
  if (address !== location.hash) history.pushState(null, "", address);
  draw();
}

function restoreChoice() {
  const parameters = new URLSearchParams(location.hash.slice(1));
  const restore = (id, defaultIndex, first = 0) => {
    const index = choices[id].indexOf(parameters.get(id));
    find(`#${id}`).value = index >= first ? index : defaultIndex;
  };
  restore("run", 1, 1);
  restore("measure", 0);
  restore("query", canDiffer ? computeChanges()[0].query : 0);
  draw();
}

function draw() {
  if (!find("#recall").hidden) drawRecall();
  if (!find("#latency").hidden) drawLatency();
  if (canDiffer) drawDifferences();
  drawRankings();
}

function fillMenu(id, names, first = 0) {
  const menu = find(`#${id}`);
  for (let i = first; i < names.length; i++) menu.append(createElement("option", { value: i }, names[i].slice(0, 200)));
  menu.parentElement.hidden = names.length <= first;
  menu.onchange = recordChoice;
}

fillMenu("run", choices.run, 1);
fillMenu("measure", measures);
fillMenu("query", queries.map((_, query) => getQueryLabel(query)));
find("#recall").hidden = !measures.length;
find("#latency").hidden = !measures.length || !runs.some((run) => run.latency);
find("#differences").hidden = !canDiffer;
window.addEventListener("resize", draw);
window.addEventListener("popstate", restoreChoice);
restoreChoice();
