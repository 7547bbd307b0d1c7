// Keeps the page up to date, one look at the server at a time.
import { $, pause, setText } from "./dom.js";
import { Problem } from "./http.js";
import { clearFailure } from "./notices.js";
import { capitalised } from "./words.js";

const INTERVAL_MS = 1000;
const watchers = [];
let wake = () => {};
let changed = true;

// Watchers run in the order of their adding. `changed` tells them that this page has just changed something.
export function watch(watcher) {
  watchers.push(watcher);
}

export function refresh() {
  changed = true;
  wake();
}

export async function startPolling() {
  document.addEventListener("visibilitychange", refresh);
  while (true) {
    const woken = new Promise((resolve) => (wake = resolve));
    if (!document.hidden) await look();
    await Promise.race([woken, pause(INTERVAL_MS)]);
  }
}

async function look() {
  const hasChanged = changed;
  changed = false;
  try {
    for (const watcher of watchers) await watcher(hasChanged);
    if ($("#offline").textContent) clearFailure();
    setText($("#offline"), "");
  } catch (problem) {
    changed = true;
    if (!(problem instanceof Problem)) return reportError(problem);
    if (problem.status === 401) return setText($("#offline"), ""); // the sign-in form is up
    const message = capitalised(problem.message).replace(/\.?$/, ".");
    setText($("#offline"), `${message} What you see may be out of date.`);
    setText($("#status"), "");
  }
}
