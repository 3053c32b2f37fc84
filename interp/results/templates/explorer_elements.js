// What the explorer's panels are made of. Users' text reaches the page only as text nodes and attributes, never as markup.

const SEQUENTIAL = [[255, 255, 240], [199, 233, 180], [65, 182, 196], [34, 94, 168], [8, 29, 88]];
const DIVERGING = [[33, 102, 172], [146, 197, 222], [247, 247, 247], [244, 165, 130], [178, 24, 43]];
const GREYS = [[250, 250, 250], [190, 190, 190], [40, 40, 40]];

function make(tag, attributes = {}, ...children) {
  const drawn = ["svg", "polyline", "line", "text", "rect", "image"].includes(tag);
  const element = drawn ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes))
    if (typeof value === "function") element[name] = value;
    else element.setAttribute(name, value);
  element.append(...children.flat());
  return element;
}

function colour(ramp, share) {
  if (Number.isNaN(share)) return [255, 255, 255];
  const at = Math.min(Math.max(share, 0), 1) * (ramp.length - 1), low = Math.min(Math.floor(at), ramp.length - 2);
  return ramp[low].map((channel, index) => Math.round(channel + (at - low) * (ramp[low + 1][index] - channel)));
}

function shade(ramp, share) {
  const [red, green, blue] = colour(ramp, share);
  return `background: rgb(${red},${green},${blue}); color: ${0.3 * red + 0.6 * green + 0.1 * blue < 135 ? "#fff" : "#222"}`;
}

const fixed = (value, digits = 2) => value.toFixed(digits).replace("-", "−");
const percent = (share) => (share >= 0.001 ? `${(100 * share).toFixed(1)}%` : share.toExponential(0).replace("-", "−"));
const shown = (token) => token.replace(/^ +$/, (spaces) => "␣".repeat(spaces.length)) || "∅";
const quoted = (token) => `“${token}”`;

const quiet = (...children) => make("p", { class: "quiet" }, ...children);

/** Named values as bars from zero, on a scale that ends at `most`. */
function signedBars(entries, most, ...below) {
  return make("div", { class: "signed" }, entries.map(([name, value]) => {
    const length = (50 * Math.abs(value)) / (most || 1), [red, green, blue] = colour(DIVERGING, value < 0 ? 0.05 : 0.95);
    const style = `margin-left: ${value < 0 ? 50 - length : 50}%; width: ${length}%; background: rgb(${red},${green},${blue})`;
    const bar = make("span", {}, make("span", { class: "bar", style: `display: block; ${style}` }));
    return make("div", {}, make("span", { title: name }, name), bar, make("span", {}, fixed(value)));
  }), below);
}

/** Give a menu these [value, text] entries, and choose one. An open menu is left alone if they have not changed. */
function fillMenu(id, entries, chosen) {
  const menu = document.getElementById(id), signature = JSON.stringify(entries);
  if (menu.dataset.entries !== signature) menu.replaceChildren(...entries.map(([value, text]) => make("option", { value }, text)));
  [menu.dataset.entries, menu.value] = [signature, chosen];
}
