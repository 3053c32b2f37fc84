// The explorer's state, its other panels, and the drawing of them all.

const checkpoints = JSON.parse(document.getElementById("data").textContent).map((saved) => new Checkpoint(saved));
// One choice of each serves every column. `key` is a checkpoint and a position in its tokens, or null.
const state = { logit: null, head: null, writer: null, key: null, hasChosenHead: false };
const MOST_LOSS = 12; // nats, at the dark end of the tokens' shading

/** The logit of most interest that every checkpoint can explain at the chosen token. */
function usualLogit() {
  const choices = checkpoints[0].choices();
  const ordered = [...["difference", "answer", "next"].flatMap((role) => choices.filter((choice) => choice.role === role)), ...choices];
  return (ordered.find(({ name }) => checkpoints.every((other) => other.choice(name))) ?? ordered[0]).name;
}

function currentShares(checkpoint) {
  const choice = checkpoint.choice(state.logit);
  return choice ? checkpoint.sharesOf(choice) : new Map();
}

function setHead(name) {
  [state.head, state.writer, state.key] = [name.match(/\d+/g).map(Number), name, null];
}

/** Until the user chooses a head, the page shows the one that adds most to the logit in the first column that has it. */
function explain(name) {
  state.logit = name;
  const heads = [...checkpoints.map(currentShares).find((shares) => shares.size)].filter(([component]) => isHead(component));
  if (!state.hasChosenHead) setHead(heads.reduce((best, head) => (head[1] > best[1] ? head : best))[0]);
}

function chooseComponent(name) {
  if (isHead(name)) setHead(name);
  [state.writer, state.hasChosenHead] = [name, true];
  draw();
}

/** Choose a token. With a key, the head stays as it is, since the click was on its attention. */
function choose(checkpoint, position, key = null) {
  const before = checkpoint.position;
  checkpoint.position = Math.min(Math.max(position, 0), checkpoint.tokens.length - 1);
  for (const other of checkpoints) other.position = other.nearest(checkpoint, checkpoint.position);
  state.hasChosenHead ||= key !== null;
  if (checkpoint.position !== before) explain(usualLogit());
  state.key = key === null ? null : [checkpoint, key];
  draw();
}

function tokenRow(checkpoint, count, selected, attributes) {
  return range(count).map((position) => make(
    "button", { class: position === selected ? "token selected" : "token", ...attributes(position) }, shown(checkpoint.tokens[position]),
  ));
}

function tokens(checkpoint) {
  const { loss, position } = checkpoint;
  const words = (at) => `Position ${at}: ${at ? `loss ${fixed(loss[at])} nats` : "the first token has no loss"}`;
  const row = tokenRow(checkpoint, loss.length, position, (at) => ({
    style: shade(GREYS, loss[at] / MOST_LOSS), title: words(at), onclick: () => choose(checkpoint, at),
  }));
  return [make("div", {}, row), quiet(`${words(position)}.`)];
}

function predictions(checkpoint) {
  const chosen = checkpoint.choice(state.logit);
  return checkpoint.choices().map((choice) => {
    const isToken = choice.role !== "difference", role = make("small", {}, isToken ? choice.role : "logits");
    const bar = `width: ${isToken ? 100 * choice.probability : 0}%; background: ${checkpoint.colour}`;
    const onclick = () => (explain(choice.name), draw());
    return make(
      "button", { class: choice.rows.join() === chosen?.rows.join() ? "candidate selected" : "candidate", onclick },
      make("span", {}, make("span", { class: "token" }, shown(choice.name)), role),
      make("span", { class: "bar", style: bar }),
      make("span", {}, isToken ? percent(choice.probability) : fixed(sum([...checkpoint.sharesOf(choice).values()]))),
    );
  });
}

function sums(checkpoint, shares) {
  const total = (test) => sum([...shares].filter(([name]) => test(name)).map(([, value]) => value));
  const line = (name, value, kind = "") => make("tr", { class: kind }, make("td", {}, name), make("td", {}, fixed(value)));
  const others = ["your hooks", "bias"].filter((name) => shares.has(name));
  const parts = [...shares].filter(([name]) => isHead(name) || isMlp(name) || isAdded(name));
  const isDifference = checkpoint.choice(state.logit).role === "difference";
  const whole = isDifference ? "Difference" : checkpoint.components.includes("vocabulary mean") ? "Centred logit" : "Soft-capped logit";
  return make(
    "table", { class: "sum" },
    line("Embedding", shares.get("embedding")), line("Heads", total(isHead)), line("MLPs", total(isMlp)),
    checkpoint.components.some(isAdded) ? [line("Added neurons †", total(isAdded))] : [],
    others.map((name) => line(name[0].toUpperCase() + name.slice(1), shares.get(name))),
    line(whole, total(() => true), "total"),
    make("tr", { class: "gap" }, make("td", { colspan: 2 }, "The largest")),
    parts.sort((a, b) => Math.abs(b[1]) - Math.abs(a[1])).slice(0, 5).map(([name, value]) => line(marked(name), value)),
  );
}

const marked = (name) => (isAdded(name) ? `${name} †` : name);

function shares(checkpoint) {
  const own = currentShares(checkpoint), kind = document.getElementById("colouring").value;
  const name = make("span", { class: "chosen" }, shown(state.logit));
  if (!own.size) return quiet(name, " is not among this checkpoint's predictions. To explain it here too, give it to explore as answer=.");
  // One scale serves every checkpoint. It is set by the heads, because an MLP is often far larger than any of them.
  const sizes = checkpoints.flatMap((other) => [...currentShares(other)].filter(([component]) => isHead(component)));
  const most = largest(sizes.map(([, value]) => Math.abs(value))) || 1;
  const scores = kind === "share" ? null : checkpoint.behaviour(kind), hasAdded = checkpoint.components.some(isAdded);
  const cell = (component, score) => make("td", {
    title: `${marked(component)}: ${fixed(own.get(component), 3)} logits` + (score === undefined ? "" : `, mean attention ${fixed(score)}`),
    style: !scores ? shade(DIVERGING, 0.5 + own.get(component) / most / 2) : shade(SEQUENTIAL, score ?? NaN),
    class: `${isMlp(component) ? "mlp" : ""} ${[headName(...state.head), state.writer].includes(component) ? "selected" : ""}`,
    onclick: () => chooseComponent(component),
  });
  const rows = range(checkpoint.layers).map((layer) => make(
    "tr", {}, make("th", {}, `L${layer}`),
    range(checkpoint.heads).map((head) => cell(headName(layer, head), scores?.[layer * checkpoint.heads + head])),
    cell(`m${layer}`), hasAdded ? [cell(`m${layer}.added`)] : [],
  ));
  const header = make("tr", {}, ["", ...range(checkpoint.heads), "MLP", ...(hasAdded ? ["†"] : [])].map((text) => make("th", {}, `${text}`)));
  const key = !scores ? `Red raises it and blue lowers it, fully at ±${fixed(most)}.`
    : Number.isNaN(scores[0]) ? "No token of this prompt has such a key." : "The mean over this prompt, from 0 (pale) to 1 (dark).";
  return [
    make("p", {}, "Logit of ", name, make("small", {}, key)),
    make("div", { class: "beside" }, make("div", { class: "scroll" }, make("table", { class: "heads" }, header, rows)), sums(checkpoint, own)),
  ];
}

const depthName = (depth) => (depth ? `after L${depth - 1}` : "embedding");

function lens(checkpoint) {
  const { depths, prediction, probability, next_loss } = checkpoint.lens, count = checkpoint.tokens.length;
  // A long prompt shows the 41 tokens round the chosen one.
  const first = Math.max(0, Math.min(checkpoint.position - 20, count - 41));
  const columns = range(Math.min(count, 41)).map((index) => first + index);
  const inColumn = (position) => ({ class: position === checkpoint.position ? "column" : "", onclick: () => choose(checkpoint, position) });
  const rows = depths.map((depth, index) => make("tr", {}, make("th", {}, depthName(depth)), columns.map((position) => {
    const cell = index * count + position, target = position < count - 1 ? "next token" : "answer";
    const next = Number.isNaN(next_loss[cell]) ? "" : `; the ${target} has ${percent(Math.exp(-next_loss[cell]))}`;
    const title = `${depthName(depth)}: ${quoted(prediction[cell])} has ${percent(probability[cell])}${next}`;
    return make("td", { title, style: shade(SEQUENTIAL, probability[cell]), ...inColumn(position) }, shown(prediction[cell]));
  })));
  const input = make("tr", {}, make("th", {}, "token"), columns.map((at) => make("th", inColumn(at), shown(checkpoint.tokens[at]))));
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
    quiet(`From ${ends[0]} at the embedding to ${ends[1]} after the last layer.`),
  ];
}

function column(checkpoint, id, panel) {
  const footnotes = checkpoint.footnotes[id] ?? [], marks = new Set(footnotes.map((text) => text.match(/^[†≡]?/)[0]));
  const heading = make("h3", { style: `border-color: ${checkpoint.colour}` }, [checkpoint.label, ...marks].join(" ").trim());
  if (id === "tokens") heading.append(make("small", {}, checkpoint.about));
  return make("div", {}, heading, panel(checkpoint), footnotes.map((text) => make("p", { class: "quiet footnote" }, text)));
}

function drawMenus() {
  const [first] = checkpoints, components = [...new Set(checkpoints.flatMap((checkpoint) => checkpoint.components))];
  const entries = (test) => components.filter(test).map((name) => [name, marked(name)]);
  fillMenu("head", entries(isHead), headName(...state.head));
  fillMenu("writer", entries((name) => isHead(name) || isMlp(name) || isAdded(name)), state.writer);
  fillMenu("key", range(first.position + 1).map((key) => [key, `${key}: ${shown(first.tokens[key])}`]), keyOf(first));
  const names = { chosen: shown(first.tokens[first.position]), key: shown(first.tokens[keyOf(first)]) };
  for (const [kind, text] of Object.entries({ ...names, head: headName(...state.head), writer: marked(state.writer) }))
    for (const mark of document.querySelectorAll(`h2 .${kind}`)) mark.textContent = text;
}

function draw() {
  for (const [id, panel] of Object.entries({ tokens, predictions, shares, writes, attention, terms, lens, norms })) {
    const section = document.getElementById(id), before = section.querySelector(".row");
    const focused = [...section.querySelectorAll("button")].indexOf(document.activeElement);
    const row = make("div", { class: "row" }, checkpoints.map((checkpoint) => column(checkpoint, id, panel)));
    before ? before.replaceWith(row) : section.append(row);
    section.querySelectorAll("button")[focused]?.focus({ preventScroll: true }); // Or the keyboard would start again from the top.
  }
  drawMenus();
  for (const box of document.querySelectorAll("#lens .scroll")) {
    const chosen = box.querySelector(".column");
    box.scrollLeft = chosen.offsetLeft + chosen.offsetWidth / 2 - box.clientWidth / 2;
  }
}

const chooseKey = (key) => choose(checkpoints[0], checkpoints[0].position, Number(key));
const menus = { head: chooseComponent, writer: chooseComponent, key: chooseKey, colouring: draw, weighting: draw };
for (const [id, change] of Object.entries(menus)) {
  const menu = document.getElementById(id);
  menu.onchange = () => change(menu.value);
}
document.onkeydown = (event) => {
  const step = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
  if (!step || event.target.tagName === "SELECT" || event.altKey || event.metaKey) return;
  event.preventDefault();
  choose(checkpoints[0], checkpoints[0].position + step);
};
explain(usualLogit());
draw();
// In a notebook or a report, the frame takes the page's height, so that there is one scroll bar and not two.
const main = document.querySelector("main");
const fit = () => (window.frameElement.style.height = `${main.offsetHeight + 2}px`);
// Resizing inside the observer would take the scroll bar away, and so trigger the observer again.
if (window.frameElement) new ResizeObserver(() => setTimeout(fit)).observe(main);
else document.body.className = "own-page";
