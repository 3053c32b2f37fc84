"""The error of splitting attention scores by sender with σ held, over every head, beside DLA's on the same texts.

python benchmarks/attention_findings.py TEXTS [MODEL] [NORMS]

TEXTS is a file of independent documents. The first 64 are read, to 32 tokens each.
"""

import sys

import analyses
import interp

SIZE = {"max_docs": 64, "max_tokens": 32}
KEYS = {"every key": {}, "the previous token minus the first": {"key": -2, "against": 0}}


def error(result):
    row = result.summary.set_index("metric").loc["nmae"]
    return f"{row['value']:.1f}% [{row['low']:.1f}, {row['high']:.1f}], n = {row['n']}"


def main(texts, name="gpt2", norms="live"):
    model = interp.load(name)
    print("DLA:", error(analyses.direct_effect(model, texts, norms=norms, **SIZE)), flush=True)
    for words, keys in KEYS.items():
        result = analyses.attention_scores(model, texts, norms=norms, **keys, **SIZE)
        heads = result.tables["heads"].set_index(["layer", "head"])["nmae"]
        print(f"Scores from the last token to {words}:", error(result))
        print("  by layer:", result.tables["layers"]["nmae"].round(1).tolist())
        print("  quartiles of the heads:", heads.quantile([0.25, 0.5, 0.75]).round(1).tolist())
        print("  worst heads:", heads.nlargest(3).round(1).to_dict(), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
