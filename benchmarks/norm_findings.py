"""Do attention sinks and DLA error appear in a model trained with DyT? Trains it and a LayerNorm control, and asks.

python benchmarks/norm_findings.py TRAINING_TEXT EVALUATION_TEXT OUT
"""

import sys
from pathlib import Path

import analyses

TRAINING = {"architecture": {"context": 64, "vocab_size": 512}, "batch_size": 8, "steps": 2500, "learning_rates": 0.004}

if __name__ == "__main__":
    training, evaluation, out = map(Path, sys.argv[1:])
    trained = analyses.norm_training(
        "replacements", training, out=out, arms=["LayerNorm", "DyT"], bos=True, seeds=2, **TRAINING
    )
    print(trained, end="\n\n")
    models = {f"{run.checkpoint} {run.seed}": run.folder for run in trained.tables["runs"].itertuples()}
    for name in ("attention_sinks", "first_token_norms", "direct_effect"):
        result = getattr(analyses, name)(models, evaluation, bos=True)
        result.save(out / name)
        print(result.summary.to_string(index=False, float_format="{:.3f}".format), end="\n\n")
