"""Differences from the original that may be due to the missing norms, in two twins and in the control.

python benchmarks/twin_claims.py TEXT gpt2 gpt2:ln-free SECOND_TWIN gpt2:control [--documents 48]

Such a difference shows in both twins, and not in the control.
"""

import argparse

import analyses
import interp

ORDER = {"variants": ["reverse", "random", "repeat"], "starts": [3], "permutations": 1}
SHOWN = ".*_loss_increase|mixing_ATBLNFF|change_ff_with_norm"

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text")
    parser.add_argument("names", nargs="+")
    parser.add_argument("--documents", type=int, default=40)
    given = parser.parse_args()
    reading = {"texts": interp.read_texts(given.text), "max_docs": given.documents, "max_tokens": 48}
    for analysis, options in ((analyses.layer_order, ORDER), (analyses.ff_maps, {"keep_maps": 0})):
        result = analysis(given.names, **options, **reading)
        for table in (result.summary, result.differences):
            print(table[table["metric"].str.fullmatch(SHOWN)].to_string(index=False), flush=True)
