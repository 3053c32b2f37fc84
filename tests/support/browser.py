"""Headless Chromium with no network."""

import html
import json
import re
import subprocess

import pytest
from choreographer.browsers import Chromium
from plotly.io.json import to_json_plotly
from plotly.offline import get_plotlyjs

BROWSER = Chromium.find_browser(skip_local=False)  # The one that exports use.
needs_browser = pytest.mark.skipif(BROWSER is None, reason="needs Chrome or Chromium: run `make browser`")

_FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-background-networking",
    "--disable-component-update",
    "--no-first-run",
    "--host-resolver-rules=MAP * ~NOTFOUND",
    "--enable-logging=stderr",
    "--no-sandbox",  # As in kaleido. The sandbox cannot start as root or in most containers, and the pages are our own.
]
#: A box holds a line's ascent and descent, so two may overlap by a little without their letters touching.
_MEASURE = """
const faults = {};
for (const [name, { data, layout }] of Object.entries(FIGURES)) {
  const plot = document.body.appendChild(document.createElement("div"));
  Plotly.newPlot(plot, data, layout, { staticPlot: true });
  const page = plot.querySelector("svg").getBoundingClientRect(), found = [];
  const boxes = (query) => [...plot.querySelectorAll(query)].map((e) => [e, e.getBoundingClientRect()]);
  const meet = (a, b) => Math.min(
    Math.min(a.right, b.right) - Math.max(a.left, b.left), Math.min(a.bottom, b.bottom) - Math.max(a.top, b.top)) > 2;
  const texts = boxes("text").filter(([e, box]) => box.width && !e.closest(".textpoint") && e.textContent.trim());
  const areas = Object.values(plot._fullLayout._plots).map(({ xaxis: x, yaxis: y }) => new DOMRect(
    page.left + x._offset, page.top + y._offset, x._length, y._length));
  texts.forEach(([e, box], index) => {
    const text = e.textContent;
    if (Math.min(box.left - page.left, page.right - box.right, box.top - page.top, page.bottom - box.bottom) < -1)
      found.push(`${text} is cut off`);
    if (parseFloat(getComputedStyle(e).fontSize) < 10) found.push(`${text} is too small`);
    if (areas.some((area) => meet(box, area))) found.push(`${text} is on a panel`);
    for (const [other, its] of texts.slice(0, index))
      if (meet(box, its)) found.push(`${text} hits ${other.textContent}`);
  });
  for (const [id, { xaxis, yaxis }] of Object.entries(plot._fullLayout._plots))
    for (const axis of [xaxis, yaxis])
      if (axis.visible && axis.showticklabels && axis.tickmode !== "array" && axis._vals.length < 2)
        found.push(`${id} has an axis with no scale`);
  if (!texts.length) found.push("nothing was drawn");
  if (found.length) faults[name] = found;
  plot.remove();
}
document.documentElement.innerHTML = "<pre></pre>";
document.querySelector("pre").textContent = JSON.stringify(faults);
"""


def opened(page, *flags):
    """The page once its scripts have run, and what they wrote to the console."""
    profile = f"--user-data-dir={page.parent / 'profile'}"
    run = subprocess.run(
        [BROWSER, *_FLAGS, *flags, profile, "--dump-dom", page.as_uri()], capture_output=True, check=True
    )
    return run.stdout.decode(), [line for line in run.stderr.decode().splitlines() if "CONSOLE" in line]


def faults(figures, folder):
    """For each named figure, the text that is cut off, too small, or on top of other text or of a panel.

    An axis with fewer than two ticks is a fault too.
    """
    scripts = [get_plotlyjs(), f"const FIGURES = {to_json_plotly(figures)};", _MEASURE]
    page = folder / "layouts.html"
    page.write_text("<meta charset=utf-8><body>" + "".join(f"<script>{s}</script>" for s in scripts), encoding="utf-8")
    dom, console = opened(page)
    assert not console
    return json.loads(html.unescape(re.search("<pre>(.*)</pre>", dom)[1]))


def evaluated(folder, body, script, *flags):
    """What an async `script` returns once a page that holds `body` has loaded. The console must stay empty."""
    finish = "document.body.appendChild(document.createElement('samp')).textContent = found"
    page = folder / "evaluated.html"
    run = f"onload = async () => {{ const found = JSON.stringify(await (async () => {{ {script} }})()); {finish} }}"
    page.write_text(f"<!doctype html><meta charset=utf-8>{body}<script>{run}</script>", encoding="utf-8")
    dom, console = opened(page, "--virtual-time-budget=60000", *flags)
    assert not console, console
    return json.loads(html.unescape(dom.rpartition("<samp>")[2].partition("</samp>")[0]))
