// Draws the charts and runs the tables. Users' text only ever goes in as textContent.
"use strict";

const CHARTS_AT_ONCE = 6, LINES_AT_ONCE = 40, PRINT_WIDTH = 660, NARROW_WIDTH = 440, LETTER_WIDTH = 6.5, LINE_HEIGHT = 14;
// Orange and blue stay apart for all eyes. The middle fifth, where sound devices lie, is plain.
const scale = (slow, plain, fast) => [[0, slow], [0.4, plain], [0.6, plain], [1, fast]];
const HEAT = { light: scale("#c24e00", "#e9ebee", "#0b62a0"), dark: scale("#ff9a4d", "#333a44", "#74bdf0") };
const dark = matchMedia("(prefers-color-scheme: dark)");
let printing = false;

function element(tag, className, text) {
  return Object.assign(document.createElement(tag), { className, textContent: text ?? "" });
}

// A filter box, a count and a button for more, around a list of which only a part is shown.
function paged(host, items, step, noun, wordsOf, show) {
  const box = Object.assign(element("input", ""), { type: "search", placeholder: `Filter ${noun}` });
  box.setAttribute("aria-label", `Filter ${noun}`);
  const count = element("span", "note"), tools = element("div", "tools");
  const more = element("button", "more", "Show more");
  tools.append(box, count);
  if (items.length > 4) host.prepend(tools);
  host.append(more);
  let most = step;
  function update() {
    const words = box.value.toLowerCase().split(/\s+/).filter(Boolean);
    const matches = (text) => words.every((word) => text.includes(word));
    const found = words.length ? items.filter((item) => matches(wordsOf(item).toLowerCase())) : items;
    const shown = found.slice(0, most), total = found.length.toLocaleString("en");
    show(shown);
    count.textContent = shown.length < found.length ? `${shown.length} of ${total} ${noun}` : `${total} ${noun}`;
    more.hidden = shown.length === found.length;
  }
  box.addEventListener("input", () => { most = step; update(); });
  more.addEventListener("click", () => { most += Math.max(step, most); update(); });
  update();
  return update;
}

// Use the first layout in which the table is no wider than the page.
function fit(host) {
  const box = host.querySelector(".scroll");
  for (const layout of ["", "tight", "stacked"]) {
    for (const name of ["tight", "stacked"]) host.classList.toggle(name, name === layout);
    if (box.scrollWidth <= box.clientWidth) return;
  }
}

function listing(host) {
  const { cells, columns, numeric } = JSON.parse(host.querySelector("script").textContent);
  const body = host.querySelector("tbody"), headings = [...host.querySelectorAll("th")];
  // Beside its settings, a target's name is for filtering, and paper has no room for it.
  const spare = columns.at(-1) === "target" ? columns.length - 1 : -1;
  headings[spare]?.classList.add("target");
  for (const { firstChild: button } of headings) {
    button.replaceChildren(...button.textContent.split(/(?<=_)/).flatMap((part) => [part, element("wbr", "")]));
  }
  function cell(text, column) {
    if (!numeric[column]) return element("td", column === spare ? "target" : text.length < 16 ? "brief" : "", text);
    const [, value, interval] = text.match(/^(.*?)( [±(].*)?$/s), td = element("td", "number", value);
    if (interval) td.append(element("small", "", interval));
    return td;
  }
  const update = paged(host, cells, LINES_AT_ONCE, "rows", (line) => line.join(" "), (lines) => {
    body.replaceChildren(...lines.map((line) => {
      const row = element("tr", "");
      row.append(...line.map(cell));
      columns.forEach((title, column) => { row.cells[column].dataset.title = title; });
      return row;
    }));
    fit(host);
  });
  const collator = new Intl.Collator("en", { numeric: true });
  const number = (text) => parseFloat(text.replaceAll(",", ""));
  headings.forEach((heading, column) => heading.addEventListener("click", () => {
    const sign = heading.getAttribute("aria-sort") === "ascending" ? -1 : 1;
    headings.forEach((other) => other.removeAttribute("aria-sort"));
    heading.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
    const order = numeric[column] ? (a, b) => number(a) - number(b) : collator.compare;
    cells.sort((a, b) => !a[column] - !b[column] || sign * order(a[column], b[column]));
    update();
  }));
}

const charts = new Map(), waiting = new Set();

// The names of bars take at most two fifths of a narrow chart, on as many lines as they need.
function wrapLabels(layout, width) {
  const part = `(?:&\\w+;|[^&]){1,${Math.max(8, Math.floor(width * 0.4 / LETTER_WIDTH))}}`;
  const line = new RegExp(`${part}(?: |$)|${part}`, "gu");
  const labels = layout.yaxis.ticktext.map((label) => label.match(line) ?? []);
  layout.yaxis.ticktext = labels.map((lines) => lines.map((text) => text.trim()).join("<br>"));
  layout.height += labels.length * LINE_HEIGHT * (Math.max(1, ...labels.map((lines) => lines.length)) - 1);
}

function draw(plot) {
  waiting.delete(plot);
  const style = getComputedStyle(document.documentElement);
  const colour = (name, onPaper) => (printing ? onPaper : style.getPropertyValue(name).trim());
  const ink = colour("--ink", "#1c2128"), soft = colour("--soft", "#59616c"), rule = colour("--rule", "#dde1e6");
  const { data, layout } = structuredClone(charts.get(plot));
  const narrow = !printing && plot.clientWidth < NARROW_WIDTH;
  if (narrow && layout.barmode === "overlay") layout.xaxis.range[1] *= 1.35;  // The values stand right of the bars.
  if (narrow && layout.barmode === "stack") layout.height += data.length * LINE_HEIGHT;  // For its legend.
  for (const trace of data) {
    if (narrow && trace.type === "heatmap") [trace.showscale, layout.xaxis.tickangle] = [false, -45];
    trace.hoverinfo ??= "text";
    for (const part of [trace.marker, trace.error_x, trace.error_y]) if (part?.color === "ink") part.color = ink;
    if (trace.type === "heatmap") trace.colorscale = HEAT[!printing && dark.matches ? "dark" : "light"];
  }
  if (!printing && layout.yaxis.ticktext && layout.yaxis.type !== "log") wrapLabels(layout, plot.clientWidth);
  const axis = (own) => ({
    gridcolor: rule, zeroline: false, ticks: "", exponentformat: "none", automargin: true, ticklabelstandoff: 4, separatethousands: true, ...own,
    title: { standoff: 8, font: { size: 12, color: soft }, ...own.title },
  });
  Plotly.react(plot, data, {
    height: 340,
    width: printing ? PRINT_WIDTH : plot.clientWidth,
    margin: { l: 10, r: 16, t: 10, b: layout.xaxis.title ? 44 : 10 },
    minreducedheight: 16,
    paper_bgcolor: "rgba(0,0,0,0)",
    plot_bgcolor: "rgba(0,0,0,0)",
    font: { color: ink, size: 12, family: getComputedStyle(document.body).fontFamily },
    hovermode: "closest",
    hoverlabel: { bgcolor: colour("--panel", "#fff"), bordercolor: rule, font: { color: ink } },
    ...layout,
    legend: { orientation: "h", x: 0, y: 1.02, yanchor: "bottom", font: { size: 11 }, ...layout.legend },
    xaxis: axis(layout.xaxis),
    yaxis: axis(layout.yaxis),
  }, { displayModeBar: false });
}

// One chart at a time, the nearest first, so that a long report answers while it fills.
function drawSoon(plots) {
  const idle = waiting.size === 0;
  plots.forEach((plot) => waiting.add(plot));
  function next() {
    const distance = (plot) => Math.abs(plot.getBoundingClientRect().top - innerHeight / 4);
    const [plot] = [...waiting].sort((a, b) => distance(a) - distance(b));
    try {
      if (plot) draw(plot);
    } finally {
      if (waiting.size) setTimeout(next);
      else document.body.dataset.drawn = "yes";
    }
  }
  delete document.body.dataset.drawn;
  if (idle) next();
}

function gallery(host) {
  const all = JSON.parse(host.querySelector("script").textContent), grid = host.querySelector(".charts");
  const figures = new Map();
  function figure(chart) {
    const made = element("figure", chart.wide ? "wide" : ""), caption = element("figcaption", "");
    const plot = element("div", "chart");
    plot.style.minHeight = `${chart.layout.height ?? 340}px`;
    caption.append(element("b", "", chart.title), " ", element("span", "note", chart.note));
    made.append(caption, plot);
    charts.set(plot, chart);
    return made;
  }
  paged(host, all, all.length <= 2 * CHARTS_AT_ONCE ? all.length : CHARTS_AT_ONCE, "charts", (chart) => `${chart.title} ${chart.note}`, (shown) => {
    const fresh = shown.filter((chart) => !figures.has(chart)), kept = new Set(shown);
    for (const [chart, old] of figures) {
      if (kept.has(chart)) continue;
      Plotly.purge(old.lastChild);
      charts.delete(old.lastChild);
      waiting.delete(old.lastChild);
      figures.delete(chart);
    }
    fresh.forEach((chart) => figures.set(chart, figure(chart)));
    grid.replaceChildren(...shown.map((chart) => figures.get(chart)));
    drawSoon(fresh.map((chart) => figures.get(chart).lastChild));
  });
}

document.querySelectorAll(".listing").forEach(listing);
document.querySelectorAll(".gallery").forEach(gallery);
drawSoon([]);

const redraw = () => drawSoon([...charts.keys()]);
let width = document.body.clientWidth;
new ResizeObserver(() => {
  if (!printing && width !== document.body.clientWidth) {
    document.querySelectorAll(".listing").forEach(fit);
    redraw();
  }
  width = printing ? width : document.body.clientWidth;
}).observe(document.body);
dark.addEventListener("change", () => printing || redraw());
addEventListener("beforeprint", () => {
  printing = true;
  document.querySelectorAll("details").forEach((details) => { details.open = true; });
  [...charts.keys()].forEach(draw);
});
addEventListener("afterprint", () => { printing = false; redraw(); });
