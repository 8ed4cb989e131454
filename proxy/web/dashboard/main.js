// Keeps the page live, and handles signing in and the buttons.

const REFRESH_MS = 2000;
const PATIENCE_MS = 10000;
const KEY_ITEM = "tidegate-key";
const THEME_ITEM = "tidegate-theme";
const ROOT = location.origin + location.pathname.replace(/dashboard\/*$/, ""); // there may be a prefix

let latest = null;
let timer = 0;
let round = 0; // a slow answer must not overwrite a newer one, or outlive a sign-out

function ask(path, method = "GET") {
  const key = sessionStorage.getItem(KEY_ITEM);
  const headers = key ? { "x-tidegate-key": key } : {};
  return fetch(ROOT + path, { method, headers, cache: "no-store", signal: AbortSignal.timeout(PATIENCE_MS) });
}

function draw() {
  for (const [id, panel] of Object.entries(PANELS)) patch(byId(id), latest ? present(panel(latest)) : []);
  byId("board").hidden = !latest;
  byId("filter").hidden = !latest || !(view.filter || isCrowded(latest));
  byId("sign-out").hidden = !latest || !sessionStorage.getItem(KEY_ITEM);
  document.title = latest?.holds.length ? `(${latest.holds.length} held) Tidegate` : "Tidegate";
}

function setPulse(text, tone) {
  patch(byId("pulse"), present(text && h(`span.key.${tone}`, text)));
  byId("board").classList.toggle("stale", tone === "bad");
}

function complain(text) {
  byId("trouble").textContent = text;
  byId("trouble").hidden = !text;
}

function showSignIn(refusal) {
  round += 1;
  clearTimeout(timer);
  sessionStorage.removeItem(KEY_ITEM);
  latest = null;
  draw();
  setPulse("", "quiet");
  byId("refusal").textContent = refusal;
  byId("sign-in").hidden = false;
  byId("key").focus();
}

async function refresh() {
  clearTimeout(timer);
  const mine = (round += 1);
  let reply, status;
  try {
    reply = await ask("status");
    status = reply.ok ? await reply.json() : null;
  } catch {
    status = null;
  }
  if (mine !== round) return;
  if (reply?.status === 401 || reply?.status === 403) {
    return showSignIn(sessionStorage.getItem(KEY_ITEM) ? "That is not an admin's key." : "");
  }
  if (!document.hidden) timer = setTimeout(refresh, REFRESH_MS);
  if (!status) return setPulse(latest ? `No answer since ${clock(latest.now, latest.now)}` : "No answer", "bad");
  latest = status;
  byId("sign-in").hidden = true;
  setPulse("Live", "good");
  draw();
}

async function release(target) {
  try {
    const reply = await ask(`release?${new URLSearchParams({ target })}`, "POST");
    const { error } = await reply.json();
    if (error) throw new Error(error.message);
    complain("");
  } catch (error) {
    complain(`${target} was not released: ${error.message}`);
  }
  await refresh();
}

byId("board").addEventListener("click", ({ target }) => {
  const { release: held, expand } = target.closest("button")?.dataset ?? {};
  if (held) release(held);
  if (expand) {
    view.expanded.add(expand);
    draw();
  }
});

byId("filter").addEventListener("input", ({ target }) => {
  view.filter = target.value.trim().toLowerCase();
  draw();
});

byId("sign-in").addEventListener("submit", (event) => {
  event.preventDefault();
  const key = byId("key").value.trim();
  byId("key").value = "";
  if (!/^[ -~]+$/.test(key)) return showSignIn("A key holds only plain ASCII characters.");
  sessionStorage.setItem(KEY_ITEM, key);
  refresh();
});

byId("sign-out").addEventListener("click", () => showSignIn(""));

byId("theme").addEventListener("click", () => {
  const root = document.documentElement;
  root.dataset.theme = getComputedStyle(root).colorScheme === "dark" ? "light" : "dark";
  localStorage.setItem(THEME_ITEM, root.dataset.theme);
});

document.addEventListener("visibilitychange", () => {
  if (!document.hidden && byId("sign-in").hidden) refresh();
});

document.documentElement.dataset.theme = localStorage.getItem(THEME_ITEM) ?? "system";
refresh();
