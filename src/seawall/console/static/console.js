// Keeps a page up to date, and puts the search box on the "/" key. Every page also works without this script.
"use strict";

const REFRESH_EVERY = 5000;
const toggle = document.getElementById("live");
const content = () => document.getElementById("content");
const isOn = () => sessionStorage.getItem("seawall-live") !== "off";

// A refresh must not take away what the user is typing or copying, or move a button from under the pointer.
function isInUse() {
  const busy = ":focus, details[open], button:hover, .button:hover";
  const typed = [...content().querySelectorAll("[type=search]")].some((box) => box.value !== box.defaultValue);
  return typed || content().querySelector(busy) || !getSelection().isCollapsed;
}

async function refresh() {
  const stale = document.getElementById("stale");
  try {
    const response = await fetch(location.href, { redirect: "error", signal: AbortSignal.timeout(2 * REFRESH_EVERY) });
    if (!response.ok) throw new Error(response.statusText);
    const page = new DOMParser().parseFromString(await response.text(), "text/html");
    if (!isInUse()) {
      content().replaceWith(page.getElementById("content"));
      document.title = page.title;
    }
    stale.hidden = true;
  } catch {
    stale.hidden = false;
  }
}

async function tick() {
  toggle.hidden = !content().hasAttribute("data-live");
  if (toggle.hidden) return;
  if (isOn() && !document.hidden) await refresh();
  setTimeout(tick, REFRESH_EVERY);
}

if (toggle && content().hasAttribute("data-live")) {
  toggle.hidden = false;
  toggle.setAttribute("aria-pressed", isOn());
  toggle.addEventListener("click", () => {
    sessionStorage.setItem("seawall-live", isOn() ? "off" : "on");
    toggle.setAttribute("aria-pressed", isOn());
  });
  setTimeout(tick, REFRESH_EVERY);
}

document.addEventListener("keydown", (event) => {
  const box = document.querySelector("[type=search]");
  if (box && event.key === "/" && !event.target.matches("input")) {
    event.preventDefault();
    box.focus();
  }
});
