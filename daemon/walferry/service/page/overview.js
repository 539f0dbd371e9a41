// All that is above the tables, and the loop that asks the daemon.

const REFRESH_MS = 2000;
const ANSWER_MS = 5000;
const TABLES_FOR_EACH_MS = 0.5; // a longer list costs the daemon more, so it is fetched less often
const ICON_COLOURS = { ok: "#22a556", info: "#3b82f6", warning: "#e59b12", critical: "#e5372f" };

// Behind a proxy the page can be at /prefix or at /prefix/, and the routes are below it in both cases.
const routeUrl = (route) => location.origin + location.pathname.replace(/\/?$/, "/") + route;

const findingBoxes = new Map();
let pipelineName = "walferry";
let answeredAt = null;
let tablesDueAt = 0;
let tablesSummary = "";

async function ask(route) {
  const answer = await fetch(routeUrl(route), { signal: AbortSignal.timeout(ANSWER_MS) });
  if (!answer.ok) throw new Error(`HTTP ${answer.status}`);
  return answer.json();
}

async function refresh() {
  let overview, tables;
  try {
    overview = await ask("page/overview");
    const summary = JSON.stringify([overview.tables_by_state, overview.findings.map((each) => each.headline)]);
    if (summary !== tablesSummary || (Date.now() >= tablesDueAt && !document.hidden)) {
      ({ tables } = await ask("page/tables"));
      [tablesSummary, tablesDueAt] = [summary, Date.now() + tables.length / TABLES_FOR_EACH_MS];
    }
  } catch (error) {
    return drawSilence(error);
  } finally {
    setTimeout(refresh, REFRESH_MS);
  }
  answeredAt = new Date();
  drawOverview(overview);
  if (tables) setTables(tables);
}

function drawSilence(error) {
  const cause = { TimeoutError: "no answer in time", TypeError: "no connection", SyntaxError: "not its answer" };
  const shown = answeredAt ? ` What is below is from ${answeredAt.toLocaleString()}.` : "";
  const detail = `It may have stopped, or the way to it is cut (${cause[error.name] ?? error.message}).`;
  setText(find("#silence-detail"), `${detail}${shown} This page keeps trying.`);
  setText(find("#freshness"), answeredAt ? `Silent for ${duration((Date.now() - answeredAt) / 1000)}` : "Silent");
  setSilent(true);
  setTitle("critical", "Not answering");
}

function setSilent(isSilent) {
  find("#silence").hidden = !isSilent;
  document.body.classList.toggle("is-silent", isSilent);
  // An old "All is well" must not stand beside the news that nobody knows.
  find("#findings").hidden = isSilent && find("#findings").firstChild?.dataset.level === "ok";
}

function setTitle(level, headline) {
  document.title = `${headline} · ${pipelineName}`;
  const dot = `<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 2 2"><circle cx="1" cy="1" r=".8" fill="${ICON_COLOURS[level]}"/></svg>`;
  const icon = `data:image/svg+xml,${encodeURIComponent(dot)}`;
  if (find("#icon").href !== icon) find("#icon").href = icon;
}

function drawOverview(overview) {
  pipelineName = overview.name;
  setSilent(false);
  setTitle(overview.health, sentence(overview.findings[0].headline));
  setText(find("#name"), overview.name);
  setText(find("#state"), overview.state);
  find("#state").dataset.level = overview.health;
  setText(find("#freshness"), `Updated ${answeredAt.toLocaleTimeString()}`);
  find("#known").hidden = find("#state").hidden = false;
  drawFindings(overview.findings);
  drawFigures(overview);
  drawSlot(overview);
}

function drawFindings(findings) {
  arrange(find("#findings"), findingBoxes, [...findings.keys()], () => element("div", { class: "finding" }));
  findings.forEach((finding, at) => {
    const box = findingBoxes.get(at);
    const { seconds, ...lasting } = finding;
    const runbook = { href: `${routeUrl("page/runbook")}#reason-${finding.reason}` };
    const explanation = [finding.cause, finding.why].filter(Boolean).map(fullSentence).join(" ");
    box.dataset.level = finding.level;
    redraw(box, lasting, () => [
      element("h2", {}, sentence(finding.headline)),
      explanation && element("p", {}, explanation),
      finding.fix.length && element("p", { class: "fix" }, element("strong", {}, "Fix: "), ...fixParts(finding.fix)),
      finding.reason && element(
        "p",
        { class: "aside" },
        element("span", { class: "age" }),
        "The runbook has more under ",
        element("a", runbook, finding.reason),
        ".",
      ),
    ]);
    if (finding.reason) setText(find(".age", box), seconds === null ? "" : `This has lasted ${duration(Math.round(seconds))}. `);
  });
}

function drawFigures({ history, history_seconds: longest, lag_seconds, lag_bytes, paused_held_bytes }) {
  const recent = history.slice(-3);
  const rate = recent.reduce((sum, [, , each]) => sum + each, 0) / (recent.length || 1);
  const wal = `${size(lag_bytes)} of WAL${paused_held_bytes ? ", with paused tables" : ""}`;
  setText(find("#lag .value"), lag_seconds === null ? "Unknown" : duration(lag_seconds));
  setText(find("#lag .note"), lag_bytes === null ? "" : wal);
  setText(find("#rate .value"), number(rate));
  drawPlot(find("#lag"), history.map(([age, lag]) => [age, lag]), longest, duration);
  drawPlot(find("#rate"), history.map(([age, , each]) => [age, each]), longest, number);
}

function describeRoom(slot, isMeasured) {
  if (slot === null) return isMeasured ? ["No slot", "on this server"] : ["Unknown", "PostgreSQL cannot be asked"];
  if (slot.safe_bytes === null) return ["No limit", "but the server's disk"];
  const allowance = slot.safe_bytes + slot.retained_bytes;
  return allowance ? [size(slot.safe_bytes), `left of ${size(allowance)}`] : ["None", "the slot is lost"];
}

function drawSlot({ slot, is_measured, paused_held_bytes, confirmed_lsn }) {
  const isLimited = slot !== null && slot.safe_bytes !== null;
  const allowance = isLimited ? slot.safe_bytes + slot.retained_bytes : 0;
  const used = allowance ? slot.retained_bytes / allowance : 1;
  const [value, note] = describeRoom(slot, is_measured);
  setText(find("#slot .value"), value);
  setText(find("#slot .note"), note);
  Object.assign(find("#slot progress"), { hidden: !isLimited, value: used });
  find("#slot").dataset.level = used > 0.75 ? "critical" : used > 0.5 ? "warning" : "ok";
  setText(find("#retained"), slot ? size(slot.retained_bytes) : "–");
  setText(find("#held"), size(paused_held_bytes));
  setText(find("#confirmed"), confirmed_lsn || "–");
  for (const each of document.querySelectorAll("#slot .paused")) each.hidden = !paused_held_bytes;
}

for (const link of document.querySelectorAll("[data-route]")) link.href = routeUrl(link.dataset.route);
find("#silence-fix").append(
  ...fixParts(["nothing is lost while the slot lasts. To see the pipeline without the daemon, run ", { line: "walferry status" }]),
);
refresh();
