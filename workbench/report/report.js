"use strict";
// Without this script, every panel shows and links jump to them. With it, each explorer shows one
// panel. The choices and the filters are kept in the address, as in #part=3&category=1&sort=weight.
document.documentElement.classList.add("scripted");

document.addEventListener("DOMContentLoaded", () => {
  const all = (selector, within = document) => [...within.querySelectorAll(selector)];
  const explorers = new Map(all(".explorer").map((each) => [each.dataset.kind, each]));
  const form = document.getElementById("part-controls");
  const atlas = document.getElementById("atlas");
  const maps = atlas && JSON.parse(atlas.dataset.maps);
  const cards = all(".cards a");
  const shown = new Map();

  /** The kind and the key of a panel's id, such as ["part", "3"], or null for any other id. */
  function panelOf(id) {
    const [, kind, key] = /^(\w+)-([\d-]+)$/.exec(id) || [];
    return explorers.has(kind) && document.getElementById(id) ? [kind, key] : null;
  }

  function address() {
    const panel = panelOf(location.hash.slice(1)); // A link may have been opened in a new tab.
    if (panel) return new URLSearchParams([panel, ["at", panel[0]]]);
    return new URLSearchParams(location.hash.includes("=") ? location.hash.slice(1) : "");
  }

  function change(values, method = "pushState") {
    const state = address();
    for (const [name, value] of Object.entries(values)) {
      value ? state.set(name, value) : state.delete(name);
    }
    history[method](null, "", `#${state}`);
    render();
  }

  function render() {
    const state = address();
    if (form) arrange(state);
    if (atlas) paint(state);
    for (const [kind, explorer] of explorers) {
      const wanted = `${kind}-${state.get(kind)}`;
      const id = panelOf(wanted) ? wanted : `${kind}-${explorer.dataset.first}`;
      if (shown.get(kind) !== id) select(kind, id);
    }
  }

  function select(kind, id) {
    for (const [each, isOn] of [[shown.get(kind), false], [id, true]]) {
      document.getElementById(each)?.classList.toggle("shown", isOn);
      for (const link of all(`a[href="#${each}"]`)) link.setAttribute("aria-current", isOn);
    }
    shown.set(kind, id);
    const picker = explorers.get(kind).querySelector(".picker");
    const link = picker.querySelector(`[href="#${id}"]`);
    if (!link.hidden) {
      makeTabStop(picker, link);
      reveal(picker, link);
    }
    const caption = kind === "part" && document.querySelector(".picked a");
    if (caption) {
      caption.parentNode.hidden = false;
      caption.textContent = `${document.querySelector(`#${id} h3`).textContent} (show it)`;
      caption.setAttribute("href", `#${id}`);
    }
  }

  /** Show the maps of the chosen type, and the difference between the chosen categories. */
  function paint(state) {
    const chosen = { only: "" };
    for (const field of all("select", atlas)) {
      field.value = state.get(field.name) ?? field.dataset.default;
      if (field.selectedIndex < 0) field.value = field.dataset.default;
      chosen[field.name] = field.value;
      for (const name of all(`[data-name=${field.name}]`)) name.textContent = field.selectedOptions[0].text;
    }
    const pair = [chosen.a, chosen.b].map(Number);
    const difference = document.getElementById("difference");
    difference?.classList.toggle("reversed", pair[0] > pair[1]);
    difference?.classList.toggle("same", pair[0] === pair[1]);
    for (const map of all(".map")) {
      const key = map.closest("figure").dataset.category ?? `${Math.min(...pair)}-${Math.max(...pair)}`;
      const [picture, top, outline] = maps[`${map.dataset.view}/${chosen.only}/${key}`] || [];
      if (!picture) continue;
      map.querySelector("image").setAttribute("href", picture);
      map.querySelector(".outline")?.setAttribute("d", outline);
      for (const end of all("data", map)) end.textContent = top;
    }
  }

  /** Sort and filter the cards of the parts. */
  function arrange(state) {
    const fields = all("[name]", form);
    const settings = fields.map((field) => state.get(field.name) || "");
    if (form.dataset.applied === String(settings)) return;
    form.dataset.applied = settings;
    fields.forEach((field, place) => {
      if (field.value !== settings[place]) field.value = settings[place];
    });
    const by = form.elements.sort.value;
    const descending = (a, b) => b.dataset[by] - a.dataset[by] || b.dataset.weight - a.dataset.weight;
    const picker = cards[0].parentNode;
    picker.append(...(by ? [...cards].sort(descending) : cards));
    picker.scrollTop = 0;
    for (const card of cards) {
      const isLight = ["weight", "sharing"].some((x) => Number(card.dataset[x]) < Number(state.get(x)));
      const hasType = [null, ...card.dataset.types.split(" ")].includes(state.get("type"));
      card.hidden = isLight || !hasType || ![null, card.dataset.recurs].includes(state.get("recurs"));
    }
    const visible = linksOf(picker);
    makeTabStop(picker, visible.find((x) => x.hash === `#${shown.get("part")}`) || visible[0]);
    form.querySelector("output").value = `${visible.length} of ${cards.length} parts`;
  }

  const linksOf = (list) => all("a:not([hidden])", list);

  /** Tab enters a list once, and the arrow keys move within it. */
  function makeTabStop(list, link) {
    for (const other of all("a:not([tabindex='-1'])", list)) other.tabIndex = -1;
    if (link) link.tabIndex = 0;
  }

  /** Scroll a picker to one of its links, and leave the page where it is. */
  function reveal(picker, link) {
    const outer = picker.getBoundingClientRect();
    const inner = link.getBoundingClientRect();
    if (inner.top < outer.top) picker.scrollTop += inner.top - outer.top - 4;
    else if (inner.bottom > outer.bottom) picker.scrollTop += inner.bottom - outer.bottom + 4;
  }

  /** Scroll to an explorer, or to the section with this id. */
  function goTo(place) {
    const explorer = explorers.get(place);
    (explorer || document.getElementById(place))?.scrollIntoView({ block: "start" });
    explorer?.querySelector(".picker [tabindex='0']")?.focus({ preventScroll: true });
  }

  function follow(link, method) {
    const id = link.getAttribute("href").slice(1);
    const [kind, key] = panelOf(id) || [];
    change(kind ? { [kind]: key, at: kind } : { at: id }, method);
    // On a narrow screen, the panel lies under its list.
    const isBelow = document.getElementById(id).getBoundingClientRect().top > 0.6 * innerHeight;
    const stays = link.closest("[data-stays]") || (link.closest(".picker") && !isBelow);
    if (!stays) goTo(kind || id);
  }

  document.addEventListener("click", (event) => {
    const link = event.target.closest("a[href^='#']");
    if (!link || event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault(); // Following it would replace the whole address.
    follow(link, "pushState");
  });

  document.addEventListener("keydown", (event) => {
    const list = event.target.closest("[data-list]");
    if (!list || event.altKey || event.ctrlKey || event.metaKey) return;
    const links = linksOf(list);
    const place = links.indexOf(event.target);
    const isGrid = list.matches(".cards");
    const row = isGrid ? links.filter((x) => x.offsetTop === links[0].offsetTop).length : 1;
    const steps = { ArrowRight: 1, ArrowLeft: -1, ArrowDown: row, ArrowUp: -row };
    const step = { ...steps, Home: -place, End: links.length }[event.key];
    if (place < 0 || step === undefined) return;
    event.preventDefault();
    const next = links[Math.max(0, Math.min(place + step, links.length - 1))];
    makeTabStop(list, next);
    next.focus();
    if (!list.matches(".picker, [data-stays]")) return;
    // All the steps through one list make a single entry in the history.
    const [kind] = panelOf(next.hash.slice(1));
    follow(next, address().get("at") === kind ? "replaceState" : "pushState");
  });

  for (const list of all("[data-list]")) makeTabStop(list, list.querySelector("a"));
  for (const controls of all(".controls")) {
    controls.hidden = false;
    controls.addEventListener("submit", (event) => event.preventDefault());
    controls.addEventListener("input", ({ target }) => {
      change({ [target.name]: target.value }, target.matches("input") ? "replaceState" : "pushState");
    });
  }
  addEventListener("popstate", render);
  render();
  // After a reload, the browser itself goes back to where the reader was.
  if (performance.getEntriesByType("navigation")[0]?.type === "navigate") goTo(address().get("at"));
});
