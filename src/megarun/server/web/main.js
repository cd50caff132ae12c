// Starts the page, and switches between its views.

import { setUpChat } from "./chat.js";
import { element } from "./dom.js";
import { showModel } from "./model.js";
import { setUpPlayground } from "./playground.js";
import { describeModel, refreshModel, watchModel } from "./served.js";
import { setUpSettings } from "./settings.js";
import { state } from "./state.js";
import { show, watchTokens } from "./tooltip.js";

const byId = (id) => document.getElementById(id);
const POLL_SECONDS = 10; // how soon an idle page notices a new save
const VIEWS = ["playground", "chat", "model"];

function openView(name) {
  for (const view of VIEWS) {
    byId(view).hidden = view !== name;
    Object.assign(byId(`${view}-tab`), { ariaSelected: view === name, tabIndex: view === name ? 0 : -1 });
  }
  document.body.dataset.view = name;
  byId("settings-toggle").ariaExpanded = false;
  show(null);
  const messages = document.querySelector(".messages");
  messages.scrollTop = messages.scrollHeight;
}

function lookAtServer() {
  refreshModel().catch(() => {}); // the next request says what is wrong
}

function setUpTabs() {
  VIEWS.forEach((view, index) => {
    const choose = (name) => {
      openView(name);
      lookAtServer();
      history.replaceState(null, "", `#${name}`);
      byId(`${name}-tab`).focus();
    };
    byId(`${view}-tab`).addEventListener("click", () => choose(view));
    byId(`${view}-tab`).addEventListener("keydown", ({ key }) => {
      const step = { ArrowLeft: -1, ArrowRight: 1 }[key];
      if (step) choose(VIEWS.at((index + step) % VIEWS.length));
    });
  });
  byId("settings-toggle").addEventListener("click", ({ currentTarget: button }) => {
    button.ariaExpanded = button.ariaExpanded !== "true";
  });
}

function setUpTheme() {
  const root = document.documentElement;
  const prefersDark = matchMedia("(prefers-color-scheme: dark)");
  root.dataset.theme = localStorage.getItem("theme") ?? "";
  byId("theme").addEventListener("click", () => {
    const isDark = root.dataset.theme ? root.dataset.theme === "dark" : prefersDark.matches;
    root.dataset.theme = isDark ? "light" : "dark";
    localStorage.setItem("theme", root.dataset.theme);
  });
}

async function start() {
  setUpTheme();
  await refreshModel().catch((error) => {
    if (!state.info) throw error;
  });
  watchModel((info) => {
    // A long name is cut short, and never the save's.
    const save = describeModel().slice(info.name.length);
    byId("model-name").replaceChildren(element("span", {}, info.name), save);
    document.title = `${info.name} · megarun`;
    showModel(byId("model"), info);
  });
  setUpSettings();
  setUpPlayground(byId("playground"));
  setUpChat(byId("chat"));
  addEventListener("focus", lookAtServer);
  setInterval(() => document.hidden || lookAtServer(), 1000 * POLL_SECONDS);
  setUpTabs();
  watchTokens();
  const asked = location.hash.slice(1);
  openView(VIEWS.includes(asked) ? asked : state.info.page.chat ? "chat" : "playground");
}

start().catch((error) => {
  byId("page-error").textContent = error.message;
});
