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

/** A figure has its layout for a wide screen, and perhaps one for a narrow screen. */
function draw(figure, narrow = document.querySelector("main").clientWidth < 560) {
  if (drawn.get(figure) !== narrow) {
    drawn.set(figure, narrow);
    const { data, layout } = JSON.parse(figure.querySelector("script").textContent).at(narrow ? -1 : 0);
    // On a touch screen, dragging a figure must scroll the page.
    const still = matchMedia("(pointer: coarse)").matches ? { dragmode: false } : {};
    Plotly.newPlot(plotOf(figure), data, { ...layout, ...still }, { displayModeBar: false });
  }
  fit(figure);
}

/** The figure as it now stands, with the layer that was chosen, and without the menu that chose it. */
function withoutMenus(figure) {
  draw(figure);
  const { data, layout } = plotOf(figure);
  return { data, layout: { ...layout, updatemenus: [] } };
}

const nearby = new IntersectionObserver(
  (entries) => entries.filter((entry) => entry.isIntersecting).forEach((entry) => draw(entry.target)),
  { rootMargin: "400px" },
);
for (const figure of figures) {
  nearby.observe(figure);
  for (const button of figure.querySelectorAll("button"))
    button.onclick = () => {
      const still = withoutMenus(figure), { width, height } = still.layout, { format } = button.dataset;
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
