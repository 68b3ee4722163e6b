// The drawer for one target, bundle or cluster. The address says which, so it can be shared.
const HEALTH_LETTERS = { Healthy: "R", Progressing: "W", Degraded: "E", Suspended: "O", Missing: "N", Unknown: "P" };
const DIFF_TITLES = { next: "The waiting release would change", live: "The cluster differs from its release", last: "Its last release changed" };
const MOST_EVENTS = 100;
let place = {};
let tab = "";
let asked = 0; // Counts requests, so that a slow answer cannot replace a later one.

const isPlaced = () => {
  const index = fleet.bundles.findIndex(({ id, name }) => id === place.id && name === place.bundle);
  return (placedCluster()?.cells[index] ?? ".") !== ".";
};
const placedCluster = () => fleet.clusters.find((cluster) => refOf(cluster) === place.cluster);
const about = () => ({ repo: literal(place.repo ?? ""), bundle: literal(place.bundle ?? ""), cluster: clusterName(place.cluster ?? "") });

const TABS = {
  Objects: { offered: isPlaced, load: (target) => target, show: objectsView },
  Diff: { offered: isPlaced, load: () => get("diff", place), show: diffView },
  Explanation: { offered: () => place.bundle, load: () => get("explain", { bundle: place.bundle, cluster: about().cluster }), show: explanationView },
  History: { offered: () => true, load: () => get("history", about()), show: historyView },
};

function followAddress() {
  place = Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
  if (!(place.bundle || place.cluster)) return $("detail").close();
  $("detail-title").textContent = place.bundle ? scopeName(place) : clusterName(place.cluster);
  draw($("detail-summary"), null, () => null);
  if (!$("detail").open) $("detail").showModal();
  chooseTab("");
}

function chooseTab(name) {
  tab = name;
  draw($("detail-body"), null, () => quiet("Loading…"));
  return drawDetail();
}

async function drawDetail() {
  const turn = ++asked;
  const names = Object.keys(TABS).filter((name) => TABS[name].offered());
  tab = names.includes(tab) ? tab : names[0];
  draw($("tabs"), [names, tab], () => names.map((name) => button(name, () => chooseTab(name), { ariaPressed: name === tab })));
  try {
    const target = isPlaced() ? await get("target", place) : null;
    if (turn !== asked) return;
    draw($("detail-summary"), [place, target, placedCluster()], () => summaryView(target, placedCluster()));
    const answer = await TABS[tab].load(target);
    if (turn === asked) draw($("detail-body"), [tab, answer], () => TABS[tab].show(answer));
  } catch (error) {
    if (turn === asked) draw($("detail-body"), error.message, () => problem(error.message));
  }
}

function summaryView(target, cluster) {
  const labels = Object.entries(cluster?.labels ?? {}).map(([key, value]) => h("code", {}, `${key}=${value}`));
  const message = target ? target.message : cluster?.error;
  return [
    h("div", { className: "toolbar" }, target && [badge(letterOf(target.state)), target.commit && h("span", {}, "at ", commit(target.commit))], labels),
    message && h("p", { className: "message" }, message),
    h("div", { className: "buttons" }, operation("pause", place), operation("resume", place), place.bundle && operation("rollback", place)),
  ];
}

function objectsView(target) {
  const { objects, held, bundle, cluster } = target;
  const rows = (objects ?? []).map((object) => [nameOf(object), badge(HEALTH_LETTERS[object.health], object.health), object.message]);
  const troubled = [...target.modified, ...target.nonReady].map((object) => [nameOf(object), object.message]);
  const waiting = held.map((each) => heldRow({ ...each, bundle, cluster })).map(([change, , , why, approve]) => [change, why, approve]);
  return [
    waiting.length && table(["Held", "Why", ""], waiting),
    objects && (rows.length ? table(["Object", "Health", "Detail"], rows) : quiet("It has no objects on this cluster.")),
    !objects && [troubled.length && table(["Object", "Detail"], troubled), quiet("Another process looks after this cluster, and only it lists every object.")],
  ];
}

function diffView(diffs) {
  const sections = Object.entries(DIFF_TITLES).filter(([key]) => diffs[key]?.length);
  return [
    !diffs.live?.length && quiet(diffs.live ? "The cluster equals its release." : "The cluster is offline, so it cannot be compared."),
    sections.map(([key, title]) => [h("h3", {}, title), diffs[key].map(changeView)]),
  ];
}

function changeView(change) {
  const line = (text) => h({ "+": "ins", "-": "del" }[text[0]] ?? "span", {}, `${text}\n`);
  const title = h("summary", {}, h("b", {}, `${change.action} ${nameOf(change)}`), change.note && `: ${change.note}`);
  return h("details", { open: true }, title, change.diff && h("pre", {}, change.diff.split("\n").map(line)));
}

function explanationView({ explanations }) {
  return explanations
    .filter((each) => !place.repo || each.repo === place.repo)
    .map(({ clusters, more }) => [clusters.map(clusterExplanation), more && quiet(`And ${many(more, "more cluster")}; open a cell to see one.`)]);
}

function clusterExplanation({ cluster, chosen, reasons, waitingFor, values, drift }) {
  const list = (lines) => h("ul", {}, lines.map((line) => h("li", {}, line)));
  const shown = (value) => value !== undefined && h("code", {}, JSON.stringify(value));
  return [
    h("h3", {}, `${cluster} is ${chosen ? "chosen" : "not chosen"}`),
    list(reasons),
    waitingFor?.length && [h("h4", {}, "Waiting for"), list(waitingFor)],
    values?.length && table(["Option", "Value", "Set by"], values.map((each) => [each.path, shown(each.value), each.setBy])),
    drift?.length && table(["Drift", "Object", "Cause", "Fields"], drift.map((each) => [when(each.time), each.object, each.cause, each.fields.join(", ")])),
  ];
}

function historyView({ events }) {
  const rows = events.slice(-MOST_EVENTS).reverse().map((event) => [
    when(event.time),
    h("b", {}, event.event),
    commit(event.commit),
    present([!place.bundle && event.bundle, some(event.clusters, event.count), event.message]).join(": "),
  ]);
  return rows.length ? table(["Time", "Event", "Commit", "Detail"], rows) : quiet("Nothing has been recorded.");
}
