// The panels that look inside the chosen head: what it writes, where it attends, and why.

const MAP = { side: 240, margin: 72, mostLabels: 24, letters: 10 }; // In the map's own units.

/** Why a panel is empty at the chosen token, and the option that fills it. */
function leftOut(checkpoint, what) {
  const done = [...new Set(checkpoint.writes.map((row) => row.position))];
  const where = done.join() === `${checkpoint.tokens.length - 1}` ? "the last token" : `position ${done.join(", ")}`;
  const why = done.length ? `To keep the call quick, ${what} only at ${where}.` : "This result was saved without it.";
  return quiet(`${why} For this token, call explore with at=${checkpoint.position}.`);
}

function writtenBy(checkpoint) {
  return checkpoint.writes.filter((row) => row.position === checkpoint.position && row.component === state.writer);
}

function writes(checkpoint) {
  if (!checkpoint.components.includes(state.writer)) return quiet(`This checkpoint has no ${state.writer}.`);
  const rows = writtenBy(checkpoint).map((row) => [quoted(row.token), row.value]);
  const most = largest(checkpoints.flatMap(writtenBy).map((row) => Math.abs(row.value)));
  if (rows.length) return make("div", { class: "beside" }, [rows.slice(0, rows.length / 2), rows.slice(rows.length / 2).reverse()]
    .map((end) => signedBars(end, most)));
  const known = checkpoint.choices().map((choice) => [quoted(choice.name), checkpoint.sharesOf(choice).get(state.writer)]);
  return [
    make("p", {}, "Among the predictions above:"),
    signedBars(known.sort((a, b) => b[1] - a[1]), largest(known.map(([, value]) => Math.abs(value)))),
    leftOut(checkpoint, "the whole vocabulary was read"),
  ];
}

/** The chosen key. Until one is chosen, the first checkpoint's strongest, passing over a sink if another has a tenth. */
function keyOf(checkpoint) {
  const [first] = checkpoints, row = first.row(...state.head, "weight"), rest = largest(row.slice(1));
  const [owner, key] = state.key ?? [first, rest >= 0.1 ? row.indexOf(rest, 1) : row.indexOf(largest(row))];
  return Math.min(checkpoint.nearest(owner, Math.max(key, 0)), checkpoint.position);
}

const hasHead = (checkpoint) => checkpoint.components.includes(headName(...state.head));
const noHead = () => quiet(`This checkpoint has no head ${headName(...state.head)}.`);

function attentionMap(checkpoint, kind, most) {
  const { position, tokens: words } = checkpoint, count = words.length, key = keyOf(checkpoint);
  const canvas = make("canvas", { width: count, height: count }), picture = new ImageData(count, count);
  const paint = (query, at, value) => picture.data.set([...colour(SEQUENTIAL, value / most), 255], 4 * (query * count + at));
  for (const query of range(count)) for (const at of range(query + 1)) paint(query, at, 0);
  checkpoint.eachCell(...state.head, kind, paint);
  canvas.getContext("2d").putImageData(picture, 0, 0);

  const { side, margin, mostLabels, letters } = MAP, cell = side / count, every = Math.ceil(count / mostLabels);
  // A long prompt has room for only some labels. The chosen token's is always one of them.
  const labels = (chosen, place) => range(count).filter((at) => (at - chosen) % every === 0).map((at) => {
    const text = [...shown(words[at])], look = { "text-anchor": "end", "dominant-baseline": "central" };
    const attributes = { ...look, ...place((at + 0.5) * cell), "font-weight": at === chosen ? "bold" : "normal" };
    return make("text", attributes, text.length > letters ? `${text.slice(0, letters - 1).join("")}…` : text.join(""));
  });
  const outline = (x, width, size) =>
    make("rect", { x, y: position * cell, width, height: cell, fill: "none", stroke: "#111", "stroke-width": size, "pointer-events": "none" });
  const image = make("image", { href: canvas.toDataURL(), width: side, height: side });
  const under = (event) => {
    const box = image.getBoundingClientRect(), at = (share) => Math.min(count - 1, Math.max(0, Math.floor(share * count)));
    return [at((event.clientY - box.top) / box.height), at((event.clientX - box.left) / box.width)];
  };
  const map = make(
    "svg", { viewBox: `${-margin} -2 ${margin + side + 2} ${margin + side + 2}`, role: "img", "aria-label": "Attention map" },
    image, outline(0, side, 0.7), outline(key * cell, cell, 1.8),
    labels(position, (y) => ({ x: -3, y })), labels(key, (x) => ({ transform: `translate(${x} ${side + 3}) rotate(-90)` })),
  );
  const holder = make("div", { class: "map", onclick: (event) => choose(checkpoint, ...under(event)) }, map);
  holder.onmousemove = (event) => (holder.title = under(event).map((at) => quoted(words[at])).join(" → "));
  return holder;
}

function attention(checkpoint) {
  if (!hasHead(checkpoint)) return noHead();
  const [layer, head] = state.head, kind = document.getElementById("weighting").value, row = checkpoint.row(layer, head, kind);
  const most = kind === "weight" ? 1 : checkpoint.attention[kind].largest[layer * checkpoint.heads + head] || 1;
  const top = range(row.length).sort((a, b) => row[b] - row[a]).slice(0, 3);
  const keys = tokenRow(checkpoint, row.length, keyOf(checkpoint), (key) => ({
    style: shade(SEQUENTIAL, row[key] / most),
    title: `Position ${key}: ${fixed(row[key], 3)}`,
    onclick: () => choose(checkpoint, checkpoint.position, key),
  }));
  const strongest = top.map((key) => `${quoted(checkpoint.tokens[key])} (${key}) ${fixed(row[key])}`).join(", ");
  return make(
    "div", { class: "beside" }, attentionMap(checkpoint, kind, most),
    make("div", { class: "keys" }, make("div", {}, keys), quiet(`${strongest}. Darkest at ${most.toPrecision(3)}.`)),
  );
}

function termsOf(checkpoint) {
  const [layer, head] = state.head, key = keyOf(checkpoint);
  const own = checkpoint.terms.filter((row) => row.layer === layer && row.head === head && row.query === checkpoint.position);
  return { rows: own.filter((row) => row.key === key), keys: [...new Set(own.map((row) => row.key))] };
}

function terms(checkpoint) {
  if (!hasHead(checkpoint)) return noHead();
  const { rows, keys } = termsOf(checkpoint), named = (found) => found.filter((row) => row.query_sender !== "other");
  if (!keys.length && !checkpoint.writes.some((row) => row.position === checkpoint.position))
    return leftOut(checkpoint, "scores were split");
  if (!keys.length) return quiet("A hook or a module of yours changes this layer's attention, so its scores are not split.");
  if (!rows.length) {
    const listed = keys.map((key) => `${quoted(checkpoint.tokens[key])} (${key})`).join(", ");
    return quiet(`From this token, the score was split only for ${listed}. analyses.attention_scores splits any key that the head sees.`);
  }
  const most = largest(checkpoints.flatMap((other) => named(termsOf(other).rows)).map((row) => Math.abs(row.value)));
  const line = (name, value, kind = "") => make("div", { class: kind }, make("span", {}, name), make("span"), make("span", {}, fixed(value)));
  const weight = checkpoint.row(...state.head, "weight")[keyOf(checkpoint)];
  return [
    signedBars(
      named(rows).map((row) => [`${row.query_sender} × ${row.key_sender}`, row.value]), most,
      line("All other pairs", rows.at(-1).value), line("Score", sum(rows.map((row) => row.value)), "total"),
    ),
    quiet(`Query's sender × key's sender. The key's weight is ${fixed(weight)}. The softmax sees only differences between keys' scores.`),
  ];
}
