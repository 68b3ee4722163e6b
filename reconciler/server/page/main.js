// Polls the daemon, and connects the controls.
const POLL_MILLISECONDS = 1000;
let version = "";
let timer;

async function refresh() {
  const started = performance.now();
  try {
    if (!document.hidden || !fleet) await load();
    showLink("R", "Live");
  } catch {
    showLink("E", "The daemon does not answer; this is the last state seen");
  }
  clearTimeout(timer);
  // A large or busy fleet is asked less often.
  timer = setTimeout(refresh, Math.min(15000, Math.max(POLL_MILLISECONDS, 10 * (performance.now() - started))));
}

async function load() {
  const response = await request("matrix", { headers: version && { "If-None-Match": version } });
  if (response.status === 200) {
    const first = !fleet;
    [fleet, version] = [await response.json(), response.headers.get("ETag") ?? ""];
    drawPanels();
    drawMatrix();
    if (first) return followAddress();
  }
  if ($("detail").open && tab !== "Diff") await drawDetail(); // A diff costs the cluster requests.
}

function showLink(letter, text) {
  draw($("link"), text, () => badge(letter, text));
  document.body.classList.toggle("stale", letter === "E");
}

$("matrix").onclick = openCell;
$("matrix").onkeydown = moveInMatrix;
$("matrix").addEventListener("focusin", followFocus);
$("bundle-filter").oninput = $("cluster-filter").oninput = () => narrow({});
$("sign-out").onclick = signOut;
$("close-detail").onclick = () => $("detail").close();
$("detail").onclick = (event) => event.target === $("detail") && event.offsetX < 0 && $("detail").close();
$("detail").onclose = () => {
  if ($("detail").open) return;
  history.replaceState(null, "", location.pathname);
  $("matrix").querySelector('[tabindex="0"]')?.focus();
};
addEventListener("resize", () => fleet && drawMatrix());
addEventListener("hashchange", () => fleet && followAddress());
document.addEventListener("visibilitychange", refresh);
document.addEventListener("keydown", (event) => {
  if (event.key === "/" && !event.target.matches("input")) {
    event.preventDefault();
    $("bundle-filter").focus();
  }
});
refresh();
