// Bundles by clusters. Only one page of each is in the document, so the size of the fleet hardly matters.
// Columns fit the window, so that no trouble hides beyond its edge.
const pageSize = (axis) => (axis === "rows" ? 50 : Math.max(10, Math.floor(($("matrix").clientWidth - 200) / 24)));
const MOST_WORDED_COLUMNS = 8;
const view = { state: "", rows: 0, columns: 0, cursor: "" };
const RANKS = Object.fromEntries([...Object.keys(STATES), "."].map((letter, rank) => [letter, rank]));

const words = (input) => input.value.toLowerCase().split(/\s+/).filter(Boolean);

function fitsCluster(cluster, word) {
  if (!word.includes("=")) return cluster.name.toLowerCase().includes(word);
  return Object.entries(cluster.labels).some(([key, value]) => `${key}=${value}`.toLowerCase().startsWith(word));
}

// What the filters leave, each with the rank of its worst state, and the count of each state.
function sift() {
  const [bundleWords, clusterWords] = [words($("bundle-filter")), words($("cluster-filter"))];
  const bundles = fleet.bundles
    .map((bundle, index) => ({ bundle, index, name: bundle.name, rank: RANKS["."] }))
    .filter(({ bundle }) => bundleWords.every((word) => `${bundle.repo} ${bundle.name}`.toLowerCase().includes(word)));
  const clusters = fleet.clusters
    .filter((cluster) => clusterWords.every((word) => fitsCluster(cluster, word)))
    .map((cluster) => ({ cluster, name: cluster.name, rank: RANKS["."] }));
  const counts = {};
  for (const line of clusters) {
    for (const column of bundles) {
      const letter = line.cluster.cells[column.index];
      counts[letter] = (counts[letter] ?? 0) + 1;
      if (view.state && letter !== view.state) continue;
      line.rank = Math.min(line.rank, RANKS[letter]);
      column.rank = Math.min(column.rank, RANKS[letter]);
    }
    if (!view.state && (line.cluster.offline || line.cluster.error)) line.rank = RANKS.E;
  }
  const narrowed = view.state || bundleWords.length || clusterWords.length;
  const kept = (entries) => entries.filter((entry) => !narrowed || entry.rank < RANKS["."]);
  return { bundles: kept(bundles), clusters: kept(clusters), counts };
}

const byName = new Intl.Collator("en", { numeric: true }).compare;

// Trouble comes first when there are several pages. On one page, nothing moves under the pointer.
function pageOf(entries, axis) {
  const size = pageSize(axis);
  entries.sort((a, b) => (entries.length > size && a.rank - b.rank) || byName(a.name, b.name));
  view[axis] = Math.max(0, Math.min(view[axis], Math.ceil(entries.length / size) - 1));
  return entries.slice(view[axis] * size, (view[axis] + 1) * size);
}

function drawMatrix() {
  const { bundles, clusters, counts } = sift();
  const [down, across] = fleet.clusters.length > MOST_WORDED_COLUMNS ? [clusters, bundles] : [bundles, clusters];
  const [rows, columns] = [pageOf(down, "rows"), pageOf(across, "columns")];
  draw($("states"), [counts, view.state], () => stateFilters(counts));
  draw($("matrix"), [rows, columns], () =>
    rows.length && columns.length ? grid(rows, columns) : quiet(fleet.bundles.length ? "Nothing matches." : "No bundle is placed on a cluster yet."),
  );
  draw($("pagers"), [down.length, across.length, view.rows, view.columns, columns.length], () => [
    pager(down, "rows"),
    pager(across, "columns"),
    h("span", { className: "quiet hint" }, "Arrow keys move, Enter opens"),
  ]);
}

function stateFilters(counts) {
  return Object.entries(STATES).reverse().map(([letter, { name, meaning }]) => {
    const choose = () => narrow({ state: view.state === letter ? "" : letter });
    const properties = { className: `chip ${letter}`, title: meaning, ariaPressed: view.state === letter, onclick: choose };
    const count = h("b", {}, number(counts[letter] ?? 0));
    return (counts[letter] || view.state === letter) && h("button", { ...properties, data: { key: letter } }, sign(letter), count, ` ${name}`);
  });
}

function narrow(change) {
  Object.assign(view, { rows: 0, columns: 0 }, change);
  if (fleet) drawMatrix();
}

function pager(entries, axis) {
  const [size, noun] = [pageSize(axis), entries[0]?.cluster ? "cluster" : "bundle"];
  if (entries.length <= size) return entries.length && h("span", { className: "quiet" }, many(entries.length, noun));
  const [first, last] = [view[axis] * size, Math.min(entries.length, (view[axis] + 1) * size)];
  const turn = (label, name, step, ended) =>
    button(label, () => ((view[axis] += step), drawMatrix()), { key: name + axis, ariaLabel: `${name} ${noun}s`, ariaDisabled: ended });
  return h(
    "span",
    { className: "pager" },
    turn("‹", "Previous", -1, first === 0),
    turn("›", "Next", 1, last === entries.length),
    `${number(first + 1)}–${number(last)} of ${many(entries.length, noun)}, worst first`,
  );
}

const refOf = (cluster) => `${cluster.workspace}/${cluster.name}`;
const placeOf = ({ bundle, cluster }) => ({
  ...(bundle && { id: bundle.id, repo: bundle.repo, bundle: bundle.name }),
  ...(cluster && { cluster: refOf(cluster) }),
});

function grid(rows, columns) {
  const worded = columns.length <= MOST_WORDED_COLUMNS;
  const head = h("tr", {}, h("td"), columns.map((column) => heading(column, "col")));
  const body = rows.map((row) => h("tr", {}, heading(row, "row"), columns.map((column) => cell({ ...row, ...column }, worded))));
  const element = h("table", { role: "grid", className: worded ? "worded" : "dense" }, h("thead", {}, head), h("tbody", {}, body));
  const remembered = element.querySelector(`[data-key="${CSS.escape(view.cursor)}"]`);
  (remembered ?? element.querySelector("tbody td")).tabIndex = 0;
  return element;
}

const stop = (place) => ({ tabIndex: -1, data: { key: new URLSearchParams(placeOf(place)) } });

function heading(entry, scope) {
  const { bundle, cluster, name } = entry;
  const trouble = cluster && (cluster.offline ? "offline" : cluster.error && "failing");
  const title = cluster ? cluster.error || refOf(cluster) : `${bundle.repo}: ${name}`;
  return h("th", { scope, title, ...stop(entry) }, h("span", {}, name, trouble && h("em", {}, ` ${trouble}`)));
}

function cell(place, worded) {
  const { bundle, cluster, index } = place;
  const letter = cluster.cells[index];
  const state = STATES[letter];
  const label = `${bundle.name} on ${cluster.name}: ${state?.name ?? "not placed"}${cluster.offline ? ", offline" : ""}`;
  const className = `${state ? letter : "absent"}${cluster.offline ? " offline" : ""}`;
  const text = !state ? "·" : worded ? `${state.sign} ${state.name}` : state.sign;
  return h("td", { className, title: label, ariaLabel: label, ...stop(place) }, text);
}

function openCell(event) {
  const key = event.target.closest("[data-key]")?.dataset.key;
  if (key) location.hash = key;
}

function moveInMatrix(event) {
  const from = event.target.closest("[data-key]");
  if (!from || event.altKey || event.metaKey) return;
  const { rows } = from.closest("table");
  const [y, x] = [from.parentElement.rowIndex, from.cellIndex];
  const [bottom, right] = [rows.length - 1, rows[0].cells.length - 1];
  const to = {
    ArrowUp: [y - 1, x],
    ArrowDown: [y + 1, x],
    ArrowLeft: [y, x - 1],
    ArrowRight: [y, x + 1],
    Home: [y, y ? 0 : 1],
    End: [y, right],
    PageUp: [Math.max(1, y - 10), x],
    PageDown: [Math.min(bottom, y + 10), x],
  }[event.key];
  if (to) rows[to[0]]?.cells[to[1]]?.focus();
  else if (event.key === "Enter" || event.key === " ") openCell(event);
  else return;
  event.preventDefault();
}

// The whole matrix is one stop of the Tab key.
function followFocus({ target }) {
  if (!target.dataset.key) return;
  $("matrix").querySelector('[tabindex="0"]').tabIndex = -1;
  target.tabIndex = 0;
  view.cursor = target.dataset.key;
}
