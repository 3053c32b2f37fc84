"use strict";
// Draws a report's figures as they come into view, and all of them before it is printed.

const PAPER = { width: 690, height: 930 }; // Pixels that fit within the margins of both A4 and US letter.
const LEAST_SCALE = 0.7; // A figure that would have to shrink more than this scrolls sideways instead.
const figures = [...document.querySelectorAll("figure")];
const drawn = new Map(); // For each figure that has been drawn, whether it was for a narrow screen.
const plotOf = (figure) => figure.querySelector(".frame > div");

function fit(figure) {
  const plot = plotOf(figure), frame = plot.parentElement, { width, height } = plot.layout;
  const scale = Math.max(LEAST_SCALE, Math.min(1, frame.clientWidth / width || 1));
  plot.style.transform = scale < 1 ? `scale(${scale})` : "";
  plot.style.marginRight = scale < 1 ? `${(scale - 1) * width}px` : "";
  plot.style.setProperty("--print-zoom", Math.min(1, PAPER.width / width, PAPER.height / height));
  frame.style.height = `${Math.ceil(scale * height)}px`;
  frame.style.overflowX = scale > LEAST_SCALE ? "hidden" : "";
}

/** plotly's menus need a mouse, so each becomes a <select>. Its choice outlasts a change of layout. */
function connectMenus(figure, menus) {
  const holder = figure.querySelector(".menus");
  menus.forEach(({ buttons, active, name }, index) => {
    let select = holder.children[index];
    if (!select) {
      select = holder.appendChild(document.createElement("select"));
      select.ariaLabel = name;
      const plain = (label) => new DOMParser().parseFromString(label, "text/html").body.textContent;
      select.append(...buttons.map(({ label }) => new Option(plain(label))));
      select.selectedIndex = active;
    }
    select.onchange = () => Plotly.update(plotOf(figure), ...structuredClone(buttons[select.selectedIndex].args));
    if (select.selectedIndex !== active) select.onchange();
  });
}

/** A figure has its layout for a wide screen, and perhaps one for a narrow screen. */
function draw(figure, narrow = document.querySelector("main").clientWidth < 560) {
  if (drawn.get(figure) !== narrow) {
    drawn.set(figure, narrow);
    const { data, layout } = JSON.parse(figure.querySelector("script").textContent).at(narrow ? -1 : 0);
    // On a touch screen, dragging a figure must scroll the page.
    const still = matchMedia("(pointer: coarse)").matches ? { dragmode: false } : {};
    Plotly.newPlot(plotOf(figure), data, { ...layout, ...still, updatemenus: [] }, { displayModeBar: false });
    connectMenus(figure, layout.updatemenus ?? []);
  }
  fit(figure);
}

/** The edges of `count` cells with these centres. */
function cellEdges(centres, count) {
  const at = centres ?? [...Array(count).keys()];
  const outer = count > 1 ? [2 * at[0] - at[1], ...at, 2 * at.at(-1) - at.at(-2)] : [at[0] - 1, at[0], at[0] + 1];
  return outer.slice(1).map((next, index) => (outer[index] + next) / 2);
}

/** plotly saves a heat map as a bitmap, even in an SVG. The same cells as bars stay vector, as in `vector_maps.py`. */
function asBars({ x, y, z, xaxis, yaxis, coloraxis, visible }) {
  const across = cellEdges(x, z[0].length), up = cellEdges(y, z.length);
  const cells = z.flatMap((row, r) => row.flatMap((value, c) => (value === null ? [] : [{ r, c, value }])));
  const colour = { color: cells.map(({ value }) => value), coloraxis };
  return {
    type: "bar", xaxis, yaxis, visible, showlegend: false,
    x: cells.map(({ c }) => (across[c] + across[c + 1]) / 2),
    width: cells.map(({ c }) => across[c + 1] - across[c]),
    base: cells.map(({ r }) => up[r]),
    y: cells.map(({ r }) => up[r + 1] - up[r]),
    marker: { ...colour, line: { ...colour, width: 0.4 } },
  };
}

/** The figure as it now stands, with the layer that was chosen. */
function forDownload(figure, format) {
  draw(figure);
  const { data, layout } = plotOf(figure);
  return { data: data.map((trace) => (format === "svg" && trace.type === "heatmap" ? asBars(trace) : trace)), layout };
}

const nearby = new IntersectionObserver(
  (entries) => entries.filter((entry) => entry.isIntersecting).forEach((entry) => draw(entry.target)),
  { rootMargin: "400px" },
);
for (const figure of figures) {
  nearby.observe(figure);
  for (const button of figure.querySelectorAll("button"))
    button.onclick = () => {
      const { format } = button.dataset, still = forDownload(figure, format), { width, height } = still.layout;
      Plotly.downloadImage(still, { format, width, height, scale: format === "png" ? 3 : 1, filename: figure.dataset.file });
    };
}
addEventListener("resize", () => matchMedia("print").matches || [...drawn.keys()].forEach((figure) => draw(figure)));

let folded = [];
addEventListener("beforeprint", () => {
  folded = [...document.querySelectorAll("details.figures:not([open])")];
  for (const details of folded) details.open = true; // First, because plotly cannot measure hidden text.
  for (const figure of figures) draw(figure, false);
});
addEventListener("afterprint", () => {
  for (const figure of figures) draw(figure);
  for (const details of folded) details.open = false;
});

const nav = document.querySelector("nav");
function markCurrentSection() {
  const links = [...nav.children];
  const passed = links.filter((link) => document.getElementById(link.hash.slice(1)).getBoundingClientRect().top < 120);
  const current = passed.at(-1) ?? links[0];
  if (current.hasAttribute("aria-current")) return;
  for (const link of links) link.ariaCurrent = link === current ? "true" : null;
  nav.scrollLeft = current.offsetLeft - (nav.clientWidth - current.offsetWidth) / 2;
}
addEventListener("scroll", markCurrentSection, { passive: true });
markCurrentSection();
