// What stands above the matrix: repositories, problems, pauses, held changes and rollouts.
const FIRST_SHOWN = 5;
const expanded = new Set();

function drawPanels() {
  const { repos, configError, pauses, held, heldCount, approvals, rollouts, readOnly } = fleet;
  draw($("repos"), repos, () => [
    repos.slice(0, FIRST_SHOWN).map((repo) => h("span", { title: repo.url }, repo.name, " ", commit(repo.commit))),
    repos.length > FIRST_SHOWN && `and ${repos.length - FIRST_SHOWN} more`,
  ]);
  draw($("actions"), readOnly, () => (readOnly ? h("span", { className: "quiet" }, "Read-only") : operation("pause", {}, { label: "Pause all" })));
  draw($("problems"), [configError, repos], () => [
    configError && problem(h("b", {}, "The configuration is refused, so the last good one stays: "), configError),
    repos.map((repo) => repo.error && problem(h("b", {}, `Repository ${repo.name}: `), repo.error)),
  ]);
  draw($("pauses"), [pauses, [...expanded]], () =>
    firstFew("pauses", pauses, (shown) =>
      shown.map((pause) => h("p", { className: "notice O" }, sign("O"), h("span", {}, `Paused: ${scopeName(pause)}`), operation("resume", pause))),
    ),
  );
  $("held").hidden = !(held.length || approvals.length);
  draw($("held"), [held, heldCount, approvals, [...expanded]], heldPanel);
  $("rollouts").hidden = !rollouts.length;
  draw($("rollouts"), [rollouts, [...expanded]], () => [
    h("h2", {}, "Rollouts"),
    firstFew("rollouts", rollouts, (shown) => shown.map(rolloutLine)),
  ]);
}

function firstFew(name, entries, build) {
  const all = expanded.has(name);
  const toggle = () => (expanded[all ? "delete" : "add"](name), drawPanels());
  return [
    build(all ? entries : entries.slice(0, FIRST_SHOWN)),
    entries.length > FIRST_SHOWN && button(all ? "Show fewer" : `Show ${entries.length - FIRST_SHOWN} more`, toggle, { key: name, className: "more" }),
  ];
}

function heldPanel() {
  const { held, heldCount, approvals } = fleet;
  const waiting = [...approvals.map(partitionRow), ...held.map(heldRow)];
  const ids = held.map((each) => each.id);
  const together = "Every deletion and takeover in this list goes ahead. What is deleted cannot be brought back.";
  return [
    h("h2", {}, "Waiting for approval"),
    firstFew("held", waiting, (shown) => [
      table(["Change", "Bundle", "Cluster", "Why", ""], shown),
      ids.length > 1 && shown.length === waiting.length &&
        approval(ids, `these ${many(ids.length, "object")}`, together, { className: "more", label: `Approve all ${ids.length} objects` }),
    ]),
    heldCount > held.length && quiet(`${number(heldCount - held.length)} more are not listed; see reconciler approve.`),
  ];
}

function heldRow(held) {
  const change = `${held.action} ${nameOf(held)}`;
  const consequence = held.action === "delete" ? "It is deleted, and cannot be brought back." : held.message;
  return [h("b", {}, change), held.bundle, held.cluster, held.message, approval([held.id], `${change} on ${held.cluster}`, consequence)];
}

function partitionRow({ id, bundle, partition, clusters, leaving, commit: at }) {
  const taking = clusters.length - leaving.length;
  const consequence = [
    taking && `Commit ${at.slice(0, 8)} is released to ${many(taking, "cluster")}.`,
    leaving.length && `The bundle is removed from ${many(leaving.length, "cluster")}.`,
  ].filter(Boolean).join(" ");
  const approve = approval([id], `${bundle} for partition ${partition}`, consequence);
  return [[h("b", {}, taking ? "release " : "remove "), commit(at)], bundle, some(clusters), `partition ${partition} needs approval`, approve];
}

function rolloutLine({ id, bundle, message, partitions }) {
  return h(
    "div",
    { className: "rollout" },
    h("div", {}, h("b", {}, bundle), message && quiet(message)),
    h("ol", {}, partitions.map(partitionBar)),
    h("div", { className: "buttons" }, operation("pause", { id, bundle }), operation("rollback", { id, bundle })),
  );
}

function partitionBar({ name, count, upToDate, unavailable, reached }) {
  const letter = upToDate === count ? "R" : !reached ? "O" : unavailable ? "N" : "W";
  return h(
    "li",
    { className: letter },
    h("div", {}, sign(letter), h("span", { title: name }, name), h("span", { className: "quiet" }, `${number(upToDate)}/${number(count)}`)),
    h("progress", { max: count || 1, value: upToDate, ariaLabel: `Clusters of ${name} that are up to date` }),
  );
}
