// Signing out, and signing in again without leaving the page, so that nothing typed or attached is lost.
import { $, whileBusy } from "./dom.js";
import { call } from "./http.js";
import { announceFailure } from "./notices.js";
import { refresh } from "./poll.js";

const dialog = $("#sign-in");
const form = $("form", dialog);
const signOut = $("#sign-out");

export function startAccount() {
  addEventListener("signed-out", () => {
    if (!dialog.open) dialog.showModal();
  });
  form.onsubmit = (event) => {
    event.preventDefault();
    whileBusy($("button", form), signIn);
  };
  signOut.onclick = () => whileBusy(signOut, leave);
  offerSignOut();
}

async function offerSignOut() {
  const me = await call("v1/me").catch(() => ({ signed_in: true }));
  signOut.hidden = !me.signed_in;
  signOut.title = me.name ? `Signed in as ${me.name}` : "";
}

async function signIn() {
  try {
    await call("login", { method: "POST", body: new URLSearchParams(new FormData(form)) });
  } catch (problem) {
    $(".problem", form).textContent = problem.status === 401 ? "That key is not valid." : problem.message;
    return;
  }
  $(".problem", form).textContent = "";
  form.reset();
  dialog.close();
  offerSignOut();
  refresh();
}

async function leave() {
  try {
    await call("logout", { method: "POST" });
  } catch (problem) {
    return announceFailure("Not signed out", problem);
  }
  dispatchEvent(new Event("leaving"));
  location.reload();
}
