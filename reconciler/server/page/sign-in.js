// Fetches the page with the token, and becomes it. The token stays in this tab's storage, never in a cookie.
const form = document.getElementById("sign-in");
const rules = { createHTML: (text) => text, createScript: (text) => text };
const ours = window.trustedTypes?.createPolicy("sign-in", rules) ?? rules;

async function signIn(token) {
  const response = await fetch(location.pathname, { headers: { Authorization: `Bearer ${token}` } }).catch(() => null);
  if (!response?.ok) {
    if (response) sessionStorage.removeItem("token");
    const answered = response || /[^ -~]/.test(token);
    return ask(answered ? "The daemon refused that token." : "The daemon does not answer.");
  }
  sessionStorage.setItem("token", token);
  const page = new DOMParser().parseFromString(ours.createHTML(await response.text()), "text/html");
  const inert = page.querySelector("script");
  const script = Object.assign(document.createElement("script"), { type: "module" });
  script.text = ours.createScript(inert.text);
  inert.remove();
  document.body.replaceChildren(...page.body.childNodes, script);
}

function ask(problem) {
  form.hidden = false;
  document.getElementById("refusal").textContent = problem;
  form.token.focus();
}

function takeTokenFromAddress() {
  if (!location.hash.startsWith("#token=")) return null;
  const token = decodeURIComponent(location.hash.slice("#token=".length));
  history.replaceState(null, "", location.pathname);
  return token;
}

form.addEventListener("submit", (event) => {
  event.preventDefault();
  signIn(form.token.value.trim());
});
addEventListener("hashchange", () => location.hash.startsWith("#token=") && location.reload());

const known = takeTokenFromAddress() ?? sessionStorage.getItem("token");
if (known) signIn(known);
else ask("");
