// The explorer's panels. Users' text reaches the page only as text nodes and attributes, never as markup.

const checkpoints = JSON.parse(document.getElementById("data").textContent).map((saved) => new Checkpoint(saved));
const state = { logit: null, head: null };
const SEQUENTIAL = [[255, 255, 240], [199, 233, 180], [65, 182, 196], [34, 94, 168], [8, 29, 88]];
const DIVERGING = [[33, 102, 172], [146, 197, 222], [247, 247, 247], [244, 165, 130], [178, 24, 43]];
const GREYS = [[250, 250, 250], [190, 190, 190], [40, 40, 40]];
const MOST_LOSS = 12; // nats, at the dark end of the tokens' shading

function make(tag, attributes = {}, ...children) {
  const drawn = ["svg", "polyline", "line", "text"].includes(tag);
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

function choose(checkpoint, position) {
  checkpoint.position = Math.min(Math.max(position, 0), checkpoint.tokens.length - 1);
  for (const other of checkpoints) if (other !== checkpoint) other.follow(checkpoint);
  state.logit = null;
  draw();
}

function tokenRow(checkpoint, count, style, title) {
  return range(count).map((position) => {
    const attributes = { style: style(position), title: `Position ${position}: ${title(position)}` };
    attributes.class = position === checkpoint.position ? "token selected" : "token";
    return make("button", { ...attributes, onclick: () => choose(checkpoint, position) }, shown(checkpoint.tokens[position]));
  });
}

function tokens(checkpoint) {
  const { loss, position } = checkpoint;
  const words = (at) => (at ? `loss ${fixed(loss[at])} nats` : "the first token has no loss");
  const row = tokenRow(checkpoint, loss.length, (at) => shade(GREYS, loss[at] / MOST_LOSS), words);
  return [make("div", {}, row), make("p", { class: "quiet" }, `Position ${position}: ${words(position)}.`)];
}

function predictions(checkpoint) {
  const chosen = checkpoint.choice(state.logit);
  return checkpoint.choices().map((choice) => {
    const isToken = choice.role !== "difference", role = make("small", {}, isToken ? choice.role : "logits");
    const bar = `width: ${isToken ? 100 * choice.probability : 0}%; background: ${checkpoint.colour}`;
    const onclick = () => ((state.logit = choice.name), draw());
    return make(
      "button", { class: choice.rows.join() === chosen.rows.join() ? "candidate selected" : "candidate", onclick },
      make("span", {}, make("span", { class: "token" }, shown(choice.name)), role),
      make("span", { class: "bar", style: bar }),
      make("span", {}, isToken ? percent(choice.probability) : fixed(sum([...checkpoint.sharesOf(choice).values()]))),
    );
  });
}

const isHead = (name) => /^L\d+H\d+$/.test(name);
const currentShares = (checkpoint) => checkpoint.sharesOf(checkpoint.choice(state.logit));

/** The chosen head if this checkpoint has it. Until one is chosen, the head with the largest share in the first. */
function headOf(checkpoint) {
  const heads = [...currentShares(checkpoints[0])].filter(([name]) => isHead(name));
  const strongest = heads.reduce((best, head) => (Math.abs(head[1]) > Math.abs(best[1]) ? head : best));
  const [layer, head] = state.head ?? strongest[0].match(/\d+/g).map(Number);
  return [Math.min(layer, checkpoint.layers - 1), Math.min(head, checkpoint.heads - 1)];
}

function sums(shares) {
  const total = (test) => sum([...shares].filter(([name]) => test(name)).map(([, value]) => value));
  const line = (name, value, kind = "") => make("tr", { class: kind }, make("td", {}, name), make("td", {}, fixed(value)));
  const isPart = (name) => isHead(name) || name.startsWith("MLP"), mean = shares.get("vocabulary mean");
  const others = ["your hooks", "bias"].filter((name) => shares.has(name));
  const top = [...shares].filter(([name]) => isPart(name)).sort((a, b) => Math.abs(b[1]) - Math.abs(a[1])).slice(0, 5);
  return make(
    "table", { class: "sum" },
    line("Embedding", shares.get("embedding")), line("Heads", total(isHead)), line("MLPs", total((name) => name.startsWith("MLP"))),
    others.map((name) => line(name[0].toUpperCase() + name.slice(1), shares.get(name))),
    mean === undefined ? [] : [line("Above the mean logit", total(() => true) - mean, "total"), line("Mean logit", mean)],
    line("Logit", total(() => true), "total"),
    make("tr", { class: "gap" }, make("td", { colspan: 2 }, "The largest")),
    top.map(([name, value], index) => line(name, value)),
  );
}

function shares(checkpoint) {
  const own = currentShares(checkpoint), kind = document.getElementById("colouring").value, chosen = headOf(checkpoint);
  // One scale serves every checkpoint. It is set by the heads, because an MLP is often far larger than any of them.
  const sizes = checkpoints.flatMap((other) => [...currentShares(other)].filter(([name]) => isHead(name)));
  const most = largest(sizes.map(([, value]) => Math.abs(value))) || 1;
  const scores = kind === "share" ? null : checkpoint.behaviour(kind);
  const cell = (name, score, attributes) => make("td", {
    title: `${name}: ${fixed(own.get(name), 3)} logits` + (score === undefined ? "" : `, mean attention ${fixed(score)}`),
    style: !scores ? shade(DIVERGING, 0.5 + own.get(name) / most / 2) : shade(SEQUENTIAL, score ?? NaN),
    ...attributes,
  });
  const rows = range(checkpoint.layers).map((layer) => make(
    "tr", {}, make("th", {}, `L${layer}`),
    range(checkpoint.heads).map((head) => cell(`L${layer}H${head}`, scores?.[layer * checkpoint.heads + head], {
      class: chosen.join() === [layer, head].join() ? "selected" : "",
      onclick: () => ((state.head = [layer, head]), draw()),
    })),
    cell(`MLP ${layer}`, undefined, { class: "mlp" }),
  ));
  const header = make("tr", {}, ["", ...range(checkpoint.heads), "MLP"].map((text) => make("th", {}, `${text}`)));
  const key = !scores ? `Red raises it and blue lowers it, fully at ±${fixed(most)}.`
    : Number.isNaN(scores[0]) ? "No token of this prompt has such a key." : "The mean over this prompt, from 0 (pale) to 1 (dark).";
  return [
    make("p", {}, "Logit of ", make("span", { class: "chosen" }, shown(checkpoint.choice(state.logit).name)), make("small", {}, key)),
    make("div", { class: "beside" }, make("div", { class: "scroll" }, make("table", { class: "heads" }, header, rows)), sums(own)),
  ];
}

function attention(checkpoint) {
  const [layer, head] = headOf(checkpoint), kind = document.getElementById("weighting").value;
  const { position, tokens: words } = checkpoint, count = words.length, row = new Array(count).fill(0);
  const most = kind === "weight" ? 1 : checkpoint.attention[kind].largest[layer * checkpoint.heads + head] || 1;
  const canvas = make("canvas", { width: count, height: count }), picture = new ImageData(count, count);
  const paint = (query, key, value) => picture.data.set([...colour(SEQUENTIAL, value / most), 255], 4 * (query * count + key));
  for (const query of range(count)) for (const key of range(query + 1)) paint(query, key, 0);
  checkpoint.eachCell(layer, head, kind, (query, key, value) => {
    paint(query, key, value);
    if (query === position) row[key] = value;
  });
  canvas.getContext("2d").putImageData(picture, 0, 0);
  const at = (offset, length) => Math.min(count - 1, Math.max(0, Math.floor((offset / length) * count)));
  canvas.onclick = (event) => choose(checkpoint, at(event.offsetY, canvas.clientHeight));
  canvas.onmousemove = (event) =>
    (canvas.title = `${quoted(words[at(event.offsetY, canvas.clientHeight)])} → ${quoted(words[at(event.offsetX, canvas.clientWidth)])}`);
  const mark = `position: absolute; left: 0; right: 0; top: ${(190 * position) / count}px; height: ${190 / count}px`;
  const top = range(position + 1).sort((a, b) => row[b] - row[a]).slice(0, 3);
  const keys = tokenRow(checkpoint, position + 1, (key) => shade(SEQUENTIAL, row[key] / most), (key) => fixed(row[key], 3));
  return [
    make("p", {}, make("b", {}, `L${layer}H${head}`), make("small", {}, `Darkest at ${most.toPrecision(3)}.`)),
    make("div", { class: "beside" },
      make("div", { style: "position: relative" }, canvas, make("div", { style: `${mark}; outline: 1px solid #111; pointer-events: none` })),
      make("div", { class: "keys" }, make("div", {}, keys),
        make("p", { class: "quiet" }, top.map((key) => `${quoted(words[key])} (${key}) ${fixed(row[key])}`).join(", ")))),
  ];
}

function lens(checkpoint) {
  const { depths, prediction, probability, next_loss } = checkpoint.lens, count = checkpoint.tokens.length;
  // A long prompt shows the 41 tokens round the chosen one.
  const first = Math.max(0, Math.min(checkpoint.position - 20, count - 41));
  const columns = range(Math.min(count, 41)).map((index) => first + index);
  const inColumn = (position) => ({ class: position === checkpoint.position ? "column" : "", onclick: () => choose(checkpoint, position) });
  const rows = depths.map((depth, index) => make("tr", {}, make("th", {}, `${depth}`), columns.map((position) => {
    const cell = index * count + position, target = position < count - 1 ? "next token" : "answer";
    const next = Number.isNaN(next_loss[cell]) ? "" : `; the ${target} has ${percent(Math.exp(-next_loss[cell]))}`;
    const title = `Depth ${depth}: ${quoted(prediction[cell])} has ${percent(probability[cell])}${next}`;
    return make("td", { title, style: shade(SEQUENTIAL, probability[cell]), ...inColumn(position) }, shown(prediction[cell]));
  })));
  const input = make("tr", {}, make("th", {}, "after"), columns.map((at) => make("th", inColumn(at), shown(checkpoint.tokens[at]))));
  return make("div", { class: "scroll" }, make("table", { class: "lens" }, rows.reverse(), input));
}

function norms(checkpoint) {
  const logs = checkpoints.flatMap((other) => [...other.norms].filter((norm) => norm > 0 && norm < Infinity).map(Math.log10));
  const low = Math.floor(logs.reduce((a, b) => Math.min(a, b), Infinity));
  const high = Math.max(low + 1, Math.ceil(logs.reduce((a, b) => Math.max(a, b), -Infinity)));
  if (!logs.length) return "No residual is finite.";
  const { layers, position, tokens: { length: count } } = checkpoint;
  const x = (depth) => 48 + (380 * depth) / layers, y = (norm) => 140 - (130 * (Math.log10(norm) - low)) / (high - low);
  const curve = (at, look) => {
    const points = range(layers + 1).map((depth) => [x(depth), y(checkpoint.norms[depth * count + at])]);
    return make("polyline", { points: points.filter(([, up]) => Number.isFinite(up)).join(" "), fill: "none", ...look });
  };
  const label = (left, top, text, anchor) => make("text", { x: left, y: top, "text-anchor": anchor, fill: "#555" }, text);
  const powers = range(high - low + 1).map((step) => 10 ** (low + step)).filter((_, step) => step % Math.ceil((high - low) / 6) === 0);
  const ends = [0, layers].map((depth) => checkpoint.norms[depth * count + position].toPrecision(4));
  return [
    make("svg", { viewBox: "0 0 440 172" },
      powers.flatMap((norm) => [
        make("line", { x1: 48, x2: 428, y1: y(norm), y2: y(norm), stroke: "#eee" }),
        label(43, y(norm) + 4, norm < 1e5 && norm > 1e-4 ? `${+norm.toPrecision(1)}` : norm.toExponential(0), "end"),
      ]),
      range(layers + 1).filter((depth) => depth % Math.ceil(layers / 16) === 0).map((depth) => label(x(depth), 154, `${depth}`, "middle")),
      label(238, 169, "Depth (layers completed)", "middle"),
      range(count).slice(1).map((at) => curve(at, { stroke: "#d0d0d0" })),
      curve(0, { stroke: "#444", "stroke-dasharray": "4 3" }), curve(position, { stroke: checkpoint.colour, "stroke-width": 2.5 })),
    make("p", { class: "quiet" }, `From ${ends[0]} at the embedding to ${ends[1]} after the last layer.`),
  ];
}

function draw() {
  for (const [id, panel] of Object.entries({ tokens, predictions, shares, attention, lens, norms })) {
    const section = document.getElementById(id);
    const row = make("div", { class: "row" }, checkpoints.map((checkpoint) =>
      make("div", {}, make("h3", { style: `border-color: ${checkpoint.colour}` }, checkpoint.label), panel(checkpoint))));
    const before = section.querySelector(".row");
    before ? before.replaceWith(row) : section.append(row);
  }
  const [{ tokens: words, position }] = checkpoints;
  for (const mark of document.querySelectorAll("h2 .chosen")) mark.textContent = shown(words[position]);
  for (const box of document.querySelectorAll("#lens .scroll")) {
    const column = box.querySelector(".column");
    box.scrollLeft = column.offsetLeft + column.offsetWidth / 2 - box.clientWidth / 2;
  }
}

for (const menu of document.querySelectorAll("select")) menu.onchange = draw;
document.onkeydown = (event) => {
  const step = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
  if (!step || event.target.tagName === "SELECT" || event.altKey || event.metaKey) return;
  event.preventDefault();
  choose(checkpoints[0], checkpoints[0].position + step);
};
draw();
// In a notebook or a report, the frame takes the page's height, so that there is one scroll bar and not two.
const main = document.querySelector("main");
const fit = () => (window.frameElement.style.height = `${main.offsetHeight + 2}px`);
// Resizing inside the observer would take the scroll bar away, and so trigger the observer again.
if (window.frameElement) new ResizeObserver(() => setTimeout(fit)).observe(main);
else document.body.className = "own-page";
