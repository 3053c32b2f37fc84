"use strict";
// The explorer's data: one Checkpoint for each column of the page. interp/results/explorer.py writes it.

const unpack = (Kind, text) => new Kind(Uint8Array.from(atob(text), (letter) => letter.charCodeAt(0)).buffer);
const floats = (text) => unpack(Float32Array, text);
const range = (count) => Array.from({ length: count }, (_, index) => index);
const sum = (values) => values.reduce((total, value) => total + value, 0);
const largest = (values) => values.reduce((most, value) => (Number.isFinite(value) ? Math.max(most, value) : most), 0);

const headName = (layer, head) => `a${layer}.h${head}`;
const isHead = (name) => /^a\d+\.h\d+$/.test(name);
const isMlp = (name) => /^m\d+$/.test(name);
const isAdded = (name) => name.endsWith(".added");

/** A saved table as a list of rows. A column is of small whole numbers, of coded texts, or the `value`. */
function rowsOf(table) {
  const columns = Object.entries(table).map(([name, saved]) => {
    if (saved.names) return [name, Array.from(unpack(Uint32Array, saved.codes), (code) => saved.names[code])];
    return [name, name === "value" ? floats(saved) : unpack(Uint16Array, saved)];
  });
  return range(columns[0][1].length).map((row) => Object.fromEntries(columns.map(([name, values]) => [name, values[row]])));
}

class Checkpoint {
  constructor(saved) {
    Object.assign(this, saved);
    [this.loss, this.shares, this.norms] = [saved.loss, saved.shares, saved.norms].map(floats);
    this.lens = { ...saved.lens, probability: floats(saved.lens.probability), next_loss: floats(saved.lens.next_loss) };
    const { query, key, weight, weighted_norm } = saved.attention;
    [this.queries, this.keys] = [query, key].map((text) => unpack(Uint16Array, text));
    this.steps = { weight: unpack(Uint16Array, weight.steps), weighted_norm: unpack(Uint16Array, weighted_norm.steps) };
    this.probabilities = floats(saved.candidates.probability);
    [this.writes, this.terms] = [saved.writes, saved.terms].map(rowsOf);
    this.position = this.tokens.length - 1;
    this.scores = {};
  }

  /** The logits that can be explained at the chosen token. Each has its `rows` of shares: one, or two to subtract. */
  choices() {
    const { position, token, role } = this.candidates;
    const found = range(position.length)
      .filter((row) => position[row] === this.position)
      .map((row) => ({ name: token[row], role: role[row], probability: this.probabilities[row], rows: [row] }));
    const [answer, wrong] = ["answer", "wrong"].map((wanted) => found.find((choice) => choice.role === wanted));
    if (wrong) found.push({ name: `${answer.name} −${wrong.name}`, role: "difference", rows: [...answer.rows, ...wrong.rows] });
    return found;
  }

  /** The choice of that name, if this checkpoint has it. */
  choice(name) {
    return this.choices().find((choice) => choice.name === name);
  }

  /** A map from each component's name to its share of a choice's centred logit. */
  sharesOf({ rows: [first, second] }) {
    const at = (row, part) => (row === undefined ? 0 : this.shares[row * this.components.length + part]);
    const shares = new Map(this.components.map((name, part) => [name, at(first, part) - at(second, part)]));
    shares.delete("vocabulary mean");
    return shares;
  }

  /** Call visit(query, key, value) for each cell of one head. `kind` is "weight" or "weighted_norm". */
  eachCell(layer, head, kind, visit) {
    const index = layer * this.heads + head, { starts } = this.attention, most = this.attention[kind].largest[index];
    for (let cell = starts[index]; cell < starts[index + 1]; cell++)
      visit(this.queries[cell], this.keys[cell], most * (this.steps[kind][cell] / 65535) ** 2);
  }

  /** One head's attention from the chosen token to each key. */
  row(layer, head, kind) {
    const row = new Array(this.position + 1).fill(0);
    this.eachCell(layer, head, kind, (query, key, value) => query === this.position && (row[key] = value));
    return row;
  }

  /** For each head, its mean attention to one kind of key, over the queries of this prompt that have such a key. */
  behaviour(kind) {
    const { tokens } = this;
    const matches = {
      previous: (query, key) => key === query - 1 && key > 0,
      duplicate: (query, key) => key < query && tokens[key] === tokens[query],
      induction: (query, key) => key > 0 && key < query && tokens[key - 1] === tokens[query],
      sink: (query, key) => key === 0 && query > 0,
    }[kind];
    const count = range(tokens.length).filter((query) => range(query).some((key) => matches(query, key))).length;
    return (this.scores[kind] ??= range(this.layers * this.heads).map((index) => {
      let total = 0;
      this.eachCell(Math.floor(index / this.heads), index % this.heads, "weight", (query, key, value) => {
        if (matches(query, key)) total += value;
      });
      return total / count;
    }));
  }

  /** The token that ends nearest to where one of another checkpoint's does. Tokenizers may differ. */
  nearest(other, theirs) {
    if (this.tokens.join("\0") === other.tokens.join("\0")) return theirs;
    const after = ({ tokens }, position) => tokens.slice(position + 1).join("").length;
    const distances = this.tokens.map((_, position) => Math.abs(after(this, position) - after(other, theirs)));
    return distances.lastIndexOf(Math.min(...distances));
  }
}
