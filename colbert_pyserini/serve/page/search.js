const $ = (selector) => document.querySelector(selector);
let modes = null;
let searchController = new AbortController();

// Strings are appended as text nodes: nothing from a query or a passage is ever parsed as HTML.
function createElement(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

// Returns the response's text. Every failure is thrown as an error whose message is shown to the user.
async function fetchText(path, parameters, signal) {
  const token = $("#token").value.trim();
  const headers = { "Content-Type": "application/json" };
  if (/^[!-~]+$/.test(token)) headers.Authorization = `Bearer ${token}`;
  let response, text;
  try {
    response = await fetch(path, { headers, signal, ...(parameters && { method: "POST", body: JSON.stringify(parameters) }) });
    text = await response.text();
  } catch {
    throw new Error("The service does not respond. Check that it is running, and search again.");
  }
  if (response.status === 401) {
    $("#token").hidden = false;
    $("#token").focus();
    throw new Error(token ? "That is not this service's token." : "This service needs its token.");
  }
  if (response.ok) return text;
  const message = response.headers.get("Content-Type") === "application/json" && JSON.parse(text).error;
  throw new Error(message || `The service is not available: the status is ${response.status}. Try again later.`);
}

function showError(error) {
  $("#error").textContent = error?.message ?? "";
  $("#error").hidden = !error;
}

function renderExcerpt({ excerpt, marks }) {
  const characters = Array.from(excerpt.text); // Marks count characters, and a JavaScript string counts UTF-16 units.
  const slice = (start, end) => characters.slice(start - excerpt.start, end - excerpt.start).join("");
  const paragraph = createElement("p", { className: "excerpt" }, excerpt.start ? "… " : "");
  let position = excerpt.start;
  for (const { start, end, query_tokens: tokens } of marks) {
    const properties = { title: tokens.join(", "), className: tokens.length ? "" : "added" };
    paragraph.append(slice(position, start), createElement("mark", properties, slice(start, end)));
    position = end;
  }
  paragraph.append(slice(position, excerpt.end));
  return paragraph;
}

function renderNotes({ metadata, too_long: tooLong }) {
  const formatValue = (value) => (typeof value === "string" ? value : JSON.stringify(value));
  const fields = Object.entries(metadata).map(([name, value]) => `${name}: ${formatValue(value)}`);
  const warning = tooLong ? "The passage is too long to examine, so this is its beginning." : "";
  return [warning, fields.join(" · ")].filter(Boolean).map((text) => createElement("p", { className: "quiet" }, text));
}

// The dialog opens at once and shows progress and errors itself, since the top of the page may be out of view.
async function explain(parameters, docid, button) {
  const controller = new AbortController();
  const status = Object.assign($("#why-status"), { hidden: false, textContent: "Loading the heat map…" });
  $("iframe").hidden = true;
  $("dialog").onclose = () => (controller.abort(), button.focus());
  $("dialog").showModal();
  try {
    showHeatMap(await fetchText("explain", { ...parameters, docid, format: "html" }, controller.signal));
    status.hidden = true;
  } catch (error) {
    if (!controller.signal.aborted) status.textContent = error.message;
  }
}

function showHeatMap(srcdoc) {
  // A frame that is loaded again adds to the history, and a new one does not. It runs no scripts.
  const frame = createElement("iframe", { sandbox: "allow-same-origin", title: "Heat map", srcdoc });
  // Keys that are pressed inside a frame never reach the dialog.
  frame.onload = () => frame.contentWindow.addEventListener("keydown", ({ key }) => key === "Escape" && $("dialog").close());
  $("iframe").replaceWith(frame);
}

// Returns the fewest decimals, from 2 to 6, with which unequal scores read differently.
function countDecimals(scores) {
  const countDistinct = (decimals) => new Set(scores.map((score) => score.toFixed(decimals))).size;
  return [2, 3, 4, 5].find((decimals) => countDistinct(decimals) === countDistinct(6)) ?? 6;
}

function showHits(column, parameters, hits, otherName, otherHits) {
  const decimals = countDecimals(hits.map((hit) => hit.score));
  const items = hits.map((hit, index) => {
    const otherRank = otherHits?.findIndex((other) => other.docid === hit.docid) + 1;
    const heading = createElement(
      "div",
      {},
      createElement("span", { className: "rank" }, `${index + 1}`),
      createElement("span", { className: "docid" }, hit.docid),
      createElement("span", { className: "score" }, hit.score.toFixed(decimals)),
    );
    if (column === "#colbert") {
      const onclick = ({ target }) => explain(parameters, hit.docid, target);
      heading.append(createElement("button", { onclick }, "Why?"));
    }
    if (otherHits) {
      const label = `${otherName}: ${otherRank ? `rank ${otherRank}` : "not in top 10"}`;
      heading.append(createElement("span", { className: "elsewhere" }, label));
    }
    return createElement("li", {}, heading, renderExcerpt(hit), ...renderNotes(hit));
  });
  $(`${column} ol`).replaceChildren(...items);
}

async function loadModes() {
  modes ??= JSON.parse(await fetchText("health")).modes;
  for (const option of [...$("#mode").options]) if (!modes.includes(option.value)) option.remove();
}

// The URL contains the search, so that Back, a reload and a link all show it again.
async function runSearch() {
  searchController.abort(); // The service then drops the search that this one replaces.
  const { signal } = (searchController = new AbortController());
  const urlParameters = new URLSearchParams(location.search);
  const [query, where] = [urlParameters.get("query")?.trim() ?? "", urlParameters.get("where") ?? ""];
  $("dialog").close();
  $("#results").ariaBusy = true;
  try {
    await loadModes();
    if (signal.aborted) return;
    const mode = modes.find((name) => name !== "bm25" && name === urlParameters.get("mode")) ?? modes[0];
    const parameters = { query, mode, ...(where && { where }) };
    $("#mode").value = mode;
    const fetchHits = async (mode) =>
      JSON.parse(await fetchText("search", { ...parameters, mode, marks: true, excerpts: true }, signal)).hits;
    const [bm25, colbert] = query ? await Promise.all([modes.includes("bm25") ? fetchHits("bm25") : null, fetchHits(mode)]) : [];
    if (signal.aborted) return;
    $("#bm25").hidden = !bm25;
    showHits("#bm25", parameters, bm25 ?? [], "ColBERT", colbert);
    showHits("#colbert", parameters, colbert ?? [], "BM25", bm25);
    finishSearch(null, Boolean(query));
  } catch (error) {
    if (!signal.aborted) finishSearch(error, false);
  }
}

function finishSearch(error, hasResults) {
  showError(error);
  Object.assign($("#results"), { ariaBusy: false, hidden: !hasResults });
}

function submitSearch() {
  const [query, mode, where] = [$("#query").value.trim(), $("#mode").value, $("#where").value.trim()];
  const queryString = `?${new URLSearchParams({ ...(query && { query }), mode, ...(where && { where }) })}`;
  if (queryString !== location.search) history.pushState(null, "", queryString);
  runSearch();
}

function restoreSearch() {
  const urlParameters = new URLSearchParams(location.search);
  for (const name of ["query", "where"]) $(`#${name}`).value = urlParameters.get(name) ?? "";
  runSearch();
}

$("form").onsubmit = (event) => (event.preventDefault(), submitSearch());
$("#mode").onchange = submitSearch;
$("dialog button").onclick = () => $("dialog").close();
window.onpopstate = restoreSearch;
(location.search ? restoreSearch : runSearch)();
