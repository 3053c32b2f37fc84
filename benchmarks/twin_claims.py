"""Differences from the original that may be due to the missing norms, in two twins and in the control.

python benchmarks/twin_claims.py TEXT gpt2 gpt2:ln-free SECOND_TWIN gpt2:control [--documents 48]

Such a difference shows in both twins, and not in the control.
"""

import argparse

import pandas as pd

import analyses
import interp

ORDER = ["reverse", "random", "repeat"]

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text")
    parser.add_argument("names", nargs="+")
    parser.add_argument("--documents", type=int, default=48)
    given = parser.parse_args()
    reading = {"texts": interp.read_texts(given.text), "max_docs": given.documents, "max_tokens": 48}
    order = analyses.layer_order(given.names, variants=ORDER, starts=[4], permutations=1, **reading)
    maps = analyses.ff_maps(given.names, keep_maps=0, **reading)
    with pd.option_context("display.max_rows", None, "display.width", 200):
        for result in (order, maps):
            print(result.summary.to_string(), result.tables["differences"].to_string(), sep="\n", flush=True)
