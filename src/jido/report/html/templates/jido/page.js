"use strict";
// Filtering, sorting and quick tips. A page reads without this, and nothing here writes markup.

const LEAST_TO_SORT = 3;
const LEAST_TO_FILTER = 16;
const NEAR_PX = 20;
const MOST_TIPS = 6;

// What a unit measures, and its size. Figures in any other unit are compared only with their like.
const UNITS = new Map([
  ...["ns", "µs", "ms", "s"].map((unit, power) => [unit, ["time", 1000 ** power]]),
  ...["KiB", "MiB", "GiB", "TiB"].map((unit, power) => [unit, ["size", 1024 ** power]]),
  ...["", "B", "FLOPS"].flatMap((kind) =>
    ["", "k", "M", "G", "T"].map((prefix, power) => [prefix + kind, [kind, 1000 ** power]]),
  ),
]);
const FIGURE = /^([~<>]?)([-+−]?\d[\d,]*(?:\.\d+)?(?:e[-+]?\d+)?)(?: ([\p{L}/]+))?/u;
const alphabet = new Intl.Collator("en", { numeric: true });

function element(tag, properties) {
  return Object.assign(document.createElement(tag), properties);
}

// Null for a cell that has nothing to sort by. Those come last in either direction.
function sortKey(cell, isFigure) {
  if (!cell || cell.hasAttribute("colspan")) return null;
  const text = cell.textContent.trim();
  if (!isFigure) return text && text !== "-" ? { kind: "", text } : null;
  const [found, bound, digits, unit] = cell.firstChild?.textContent.trim().match(FIGURE) ?? [];
  if (!found) return null;
  const [kind, size] = UNITS.get(unit === "to" ? "" : (unit ?? "")) ?? [unit, 1];
  const nudge = { "<": 0.999, ">": 1.001 }[bound] ?? 1;
  return { kind, text, value: Number(digits.replaceAll(",", "").replace("−", "-")) * size * nudge };
}

function compare(a, b, direction) {
  if (!a || !b) return !a - !b;
  const order = a.value - b.value || alphabet.compare(a.text, b.text);
  return alphabet.compare(a.kind, b.kind) || direction * order;
}

// A click sorts upwards, a second downwards, and a third restores the order.
function addSorting(table, rows) {
  const body = table.tBodies[0];
  const original = [...body.rows];
  const headers = [...table.tHead.rows[0].cells];
  table.classList.add("sortable");
  headers.forEach((header, column) => {
    if (!header.textContent.trim()) return;
    const button = element("button", { type: "button", title: "Sort" });
    button.append(...header.childNodes);
    header.append(button);
    button.addEventListener("click", () => {
      const order = { null: "ascending", ascending: "descending" }[header.getAttribute("aria-sort")];
      headers.forEach((each) => each.removeAttribute("aria-sort"));
      table.classList.toggle("sorted", Boolean(order));
      for (const { row, heading } of rows) {
        if (heading && order) row.cells[0].dataset.heading = heading.textContent;
        else delete row.cells[0].dataset.heading;
      }
      if (!order) return body.append(...original);
      header.setAttribute("aria-sort", order);
      const isFigure = header.classList.contains("number");
      const keyed = rows.map(({ row }) => ({ row, key: sortKey(row.cells[column], isFigure) }));
      keyed.sort((a, b) => compare(a.key, b.key, order === "ascending" ? 1 : -1));
      body.append(...keyed.map(({ row }) => row));
    });
  });
}

// A row stays if it, or its heading, has every word.
function addFilter(frame, rows) {
  const input = element("input", { type: "search", placeholder: "Find rows by any words in them" });
  const count = element("output", { className: "dim" });
  const bar = element("div", { className: "filter" });
  input.setAttribute("aria-label", "Find rows");
  bar.append(input, count);
  frame.prepend(bar);
  let texts;
  const textOf = ({ row, heading }) =>
    [heading, ...row.cells].map((each) => each?.textContent).join(" ").toLowerCase();
  input.addEventListener("input", () => {
    texts ??= rows.map(textOf);
    const words = input.value.toLowerCase().split(/[\s,]+/).filter(Boolean);
    const kept = rows.filter((_, at) => words.every((word) => texts[at].includes(word)));
    const shown = new Set(kept.flatMap(({ row, heading }) => [row, heading]));
    for (const row of frame.querySelectorAll("tbody tr")) {
      row.classList.toggle("unmatched", words.length > 0 && !shown.has(row));
    }
    count.value = words.length ? `${kept.length} of ${rows.length} rows` : "";
  });
  // The table may stand in a form.
  input.addEventListener("keydown", (event) => event.key === "Enter" && event.preventDefault());
}

for (const frame of document.querySelectorAll(".table")) {
  const table = frame.querySelector("table");
  const rows = [];
  let heading = null;
  for (const row of table.tBodies[0].rows) {
    if (row.classList.contains("heading")) heading = row;
    else if (row.cells.length) rows.push({ row, heading });
  }
  if (rows.length >= LEAST_TO_SORT) addSorting(table, rows);
  if (rows.length >= LEAST_TO_FILTER) addFilter(frame, rows);
}

// Enter would press a form's first button. A field can name another.
document.addEventListener("keydown", (event) => {
  const button = event.key === "Enter" && document.getElementById(event.target.dataset?.enter);
  if (!button) return;
  event.preventDefault();
  button.click();
});

// The titles of the marks nearest to a place in a picture. Dots that overlap are all named.
function titlesNear(picture, event) {
  const scale = picture.getScreenCTM();
  const [x, y] = [(event.clientX - scale.e) / scale.a, (event.clientY - scale.f) / scale.d];
  const outside = (at, start, length) => Math.max(start - at, at - start - length, 0);
  const marks = [...picture.querySelectorAll(".points > *")].map((mark) => {
    const read = (name) => Number(mark.getAttribute(name));
    const across = outside(x, read("cx") + read("x"), read("width")) * scale.a;
    const down = outside(y, read("cy") + read("y"), read("height")) * scale.d;
    return { mark, distance: Math.hypot(across, down), reach: mark.tagName === "circle" ? 2 : 0 };
  });
  const near = marks.filter(({ distance }) => distance < NEAR_PX);
  near.sort((a, b) => a.distance - b.distance);
  const nearest = near.filter(({ distance, reach }) => distance <= near[0].distance + reach);
  return [...new Set(nearest.map(({ mark }) => mark.textContent))];
}

const tip = element("div", { className: "tip", hidden: true });
tip.setAttribute("role", "tooltip");
document.body.append(tip);

function showTip(event) {
  const picture = event.target.closest(".pointed");
  const titles = picture ? titlesNear(picture, event) : [];
  tip.hidden = titles.length === 0;
  if (tip.hidden) return;
  const more = titles.length > MOST_TIPS ? [`and ${titles.length - MOST_TIPS} more`] : [];
  tip.textContent = [...titles.slice(0, MOST_TIPS), ...more].join("\n");
  const room = document.documentElement.clientWidth - tip.offsetWidth - 4;
  const above = event.clientY - tip.offsetHeight - 12;
  tip.style.left = `${Math.max(Math.min(event.clientX + 12, room), 0)}px`;
  tip.style.top = `${above < 0 ? event.clientY + 20 : above}px`;
}

for (const points of document.querySelectorAll(".points")) {
  points.closest("svg").classList.add("pointed");
}
document.body.addEventListener("pointermove", showTip);
document.body.addEventListener("pointerdown", showTip);
addEventListener("scroll", () => (tip.hidden = true));

// The style sheet prints folded sections only in browsers of 2025 and later.
addEventListener("beforeprint", () => {
  const folded = [...document.querySelectorAll("details:not([open])")];
  folded.forEach((each) => (each.open = true));
  addEventListener("afterprint", () => folded.forEach((each) => (each.open = false)), { once: true });
});
