// Requests to the daemon, and the decisions that an operator can send.
let fleet = null; // The last answer of /api/matrix.

async function request(path, { headers, ...options } = {}) {
  const token = sessionStorage.getItem("token"); // Absent behind a proxy that adds it.
  const response = await fetch(`api/${path}`, {
    headers: { ...headers, ...(token && { Authorization: `Bearer ${token}` }) },
    signal: AbortSignal.timeout(30000),
    ...options,
  });
  if (response.status === 401) signOut();
  if (response.status >= 400) throw new Error((await response.text()).trim());
  return response;
}

const get = async (path, query) => (await request(`${path}?${new URLSearchParams(query)}`)).json();

function signOut() {
  sessionStorage.removeItem("token");
  location.reload();
}

function confirmed(question, consequence, verb) {
  const dialog = $("confirm");
  const answers = h(
    "form",
    { method: "dialog", className: "toolbar" },
    h("button", { autofocus: true }, "Cancel"),
    h("button", { value: "yes", className: "primary" }, verb),
  );
  dialog.replaceChildren(h("h2", { id: "question" }, question), h("p", {}, consequence), answers);
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => (dialog.onclose = () => resolve(dialog.returnValue === "yes")));
}

let toastTimer;

function toast(text, failed) {
  // Only the open dialog is above its backdrop, and heard by a screen reader.
  ($("detail").open ? $("detail") : document.body).append($("toast"));
  Object.assign($("toast"), { textContent: text, className: failed ? "failed" : "" });
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => ($("toast").textContent = ""), failed ? 15000 : 5000);
}

function decision(verb, path, body, { subject, consequence, done, label = verb, ...more }) {
  async function decide() {
    if (!(await confirmed(`${verb} ${subject}?`, consequence, verb))) return;
    try {
      toast(done(await (await request(path, { method: "POST", body: JSON.stringify(body) })).json()));
    } catch (error) {
      toast(error.message, true);
    }
    refresh();
  }
  return !fleet.readOnly && button(label, decide, { key: verb + JSON.stringify(body), ariaLabel: `${verb} ${subject}`, ...more });
}

// The daemon reads names as patterns.
const literal = (name) => name.replace(/[*?[]/g, "[$&]");
const clusterName = (ref) => ref.slice(ref.indexOf("/") + 1);

function scopeName({ repo, bundle, cluster }) {
  return (bundle || repo || "everything") + (cluster ? ` on ${clusterName(cluster)}` : "");
}

const OPERATIONS = {
  pause: ["Pause", "Paused", "New commits are held back until you resume. Drift is still repaired."],
  resume: ["Resume", "Resumed", "Commits that the pause held back go ahead."],
  rollback: ["Roll back", "Rolling back", "The last healthy release comes back, and stays until a newer commit."],
};

function operation(name, scope, more) {
  const [verb, past, consequence] = OPERATIONS[name];
  const body = { bundle: literal(scope.bundle ?? ""), repos: present([scope.id]), clusters: present([scope.cluster]) };
  const done = (answer) => `${past} ${answer.done.join(", ")}.`;
  return decision(verb, name, body, { subject: scopeName(scope), consequence, done, ...more });
}

function approval(ids, subject, consequence, more) {
  const done = ({ approved }) =>
    approved.length ? `Approved ${approved.length} of ${ids.length}.` : "That has changed meanwhile, so nothing was approved.";
  return decision("Approve", "approve", { ids }, { subject, consequence, done, className: "primary", ...more });
}
