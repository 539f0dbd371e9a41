// The list of tables. All are searched, but only a part is drawn, so thousands cost no more than a hundred.

const ROWS_AT_ONCE = 100;
const TABLE_LEVELS = {
  paused: "warning", stale: "warning", incomplete: "warning", waiting: "warning",
  copying: "info", sweeping: "info", moving: "info", streaming: "ok",
};

const list = { tables: [], state: "all", byRate: false, limit: ROWS_AT_ONCE, rows: new Map(), chips: new Map() };

const levelOf = (table) => (table.reason ? "critical" : TABLE_LEVELS[table.state]);
const needsAttention = (table) => ["critical", "warning"].includes(levelOf(table));
const rateOf = (table) => table.records_per_second ?? 0;

function setTables(tables) {
  // A dropped table that is still paused can share its name with the one that replaced it.
  const seen = new Map();
  for (const table of tables) {
    seen.set(table.table, (seen.get(table.table) ?? 0) + 1);
    table.key = `${seen.get(table.table)} ${table.table}`;
    table.words = `${table.table} ${table.topic ?? ""} ${table.state} ${table.reason ?? ""}`.toLowerCase();
  }
  list.tables = tables;
  drawTables();
}

function drawTables() {
  drawChips();
  const words = find("#search").value.toLowerCase().split(/\s+/);
  const matches = list.tables.filter(
    (table) => ["all", table.state].includes(list.state) && words.every((word) => table.words.includes(word)),
  );
  if (list.byRate) matches.sort((a, b) => needsAttention(b) - needsAttention(a) || rateOf(b) - rateOf(a));
  const shown = matches.slice(0, list.limit);
  arrange(find("table"), list.rows, shown.map((table) => table.key), makeRow);
  for (const table of shown) fillRow(list.rows.get(table.key), table);
  setText(find("#count"), countOf(shown.length, matches.length, list.tables.length));
  find("#more").hidden = shown.length === matches.length;
}

function countOf(shown, matching, all) {
  if (!all) return "This daemon is carrying no tables.";
  if (!matching) return "No table matches.";
  const found = `${number(matching)}${matching < all ? " matching" : ""} ${matching === 1 ? "table" : "tables"}`;
  return shown < matching ? `Showing ${number(shown)} of ${found}` : found;
}

function drawChips() {
  const counts = { all: list.tables.length };
  for (const { state } of list.tables) counts[state] = (counts[state] ?? 0) + 1;
  const states = ["all", ...Object.keys(TABLE_LEVELS).filter((state) => counts[state] || state === list.state)];
  arrange(find("#states"), list.chips, states, (state) => {
    const chip = element("button", { type: "button" });
    chip.addEventListener("click", () => choose({ state }));
    return chip;
  });
  for (const [state, chip] of list.chips) {
    setText(chip, `${capital(state)} ${number(counts[state] ?? 0)}`);
    chip.setAttribute("aria-pressed", state === list.state);
  }
}

// The roles are spelled out because a phone's layout would take them away.
function makeRow() {
  const cell = (name, ...children) => element("td", { class: name, role: "cell" }, ...children);
  const name = element("th", { scope: "row", role: "rowheader" });
  const about = cell("", element("p", { class: "detail" }), element("p", { class: "fix" }));
  about.colSpan = 5;
  return element(
    "tbody",
    { role: "rowgroup" },
    element("tr", { role: "row" }, name, cell("state"), cell("topic"), cell("equal"), cell("rate")),
    element("tr", { role: "row", class: "about" }, about),
  );
}

function fillRow(row, table) {
  row.dataset.level = levelOf(table);
  setText(find("th", row), table.table);
  setText(find(".topic", row), table.topic ?? (table.is_outbox ? "(outbox)" : "(none)"));
  setText(find(".equal", row), lastEqual(table));
  setText(find(".rate", row), number(rateOf(table)));
  const progress = table.state === "copying" ? (table.progress ?? 0) : null;
  redraw(find(".state", row), [table.state, progress], () => [
    element("span", { class: "badge" }, table.state),
    progress !== null && element("progress", { value: progress, "aria-label": "Copied" }),
    progress !== null && element("span", { class: "share" }, `${Math.floor(progress * 100)}%`),
  ]);
  const held = table.held_bytes && `It holds ${size(table.held_bytes)} of WAL.`;
  const detail = table.detail && fullSentence(table.detail);
  setText(find(".detail", row), [detail, held].filter(Boolean).join(" "));
  redraw(find(".fix", row), table.fix ?? [], () => fixParts(table.fix ?? []));
  find(".about", row).hidden = !(detail || held || table.fix);
}

function lastEqual({ last_equal_at: at }) {
  if (!at) return at === 0 ? "never" : "";
  return new Date(at * 1000).toLocaleString("en-GB", { day: "numeric", month: "short", hour: "2-digit", minute: "2-digit" });
}

function choose(changes) {
  Object.assign(list, { limit: ROWS_AT_ONCE }, changes);
  find("#by-rate").setAttribute("aria-pressed", list.byRate);
  drawTables();
}

find("#search").addEventListener("input", () => choose({}));
find("#to-search").addEventListener("click", () => find("#search").focus());
find("#by-rate").addEventListener("click", () => choose({ byRate: !list.byRate }));
find("#more").addEventListener("click", () => choose({ limit: list.limit + 4 * ROWS_AT_ONCE }));
addEventListener("keydown", (event) => {
  if (event.key === "/" && event.target !== find("#search") && !event.ctrlKey && !event.metaKey) {
    event.preventDefault();
    find("#search").select();
    find("#search").focus();
  }
});
