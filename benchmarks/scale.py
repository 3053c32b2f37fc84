"""Processor time and peak memory of the five text analyses together, on some documents and on ten times as many.

python benchmarks/scale.py [MODEL ...]
"""

import sys
import time

from measure import measure

DOCUMENTS, LENGTH = 32, 128  # The input of `make report`.


def analyse(models, count):
    import interp
    from analyses.cli.report import questions
    from interp.data.texts import SAMPLE
    from interp.runner import answer_all

    sample = interp.read_texts(SAMPLE)
    texts = [f"{number}. {sample[number % len(sample)]}" for number in range(count)]
    bridges = [interp.load(model, device="cpu") for model in models]

    def work():
        started = time.process_time()
        answer_all(questions(models=bridges, texts=texts, max_tokens=LENGTH, norms="live")[0])
        return time.process_time() - started

    return work


if __name__ == "__main__":
    models = sys.argv[1:] or ["gpt2"]
    usual, tenfold = (measure(analyse, models, count) for count in (DOCUMENTS, 10 * DOCUMENTS))
    for count, (_, peak, seconds) in ((DOCUMENTS, usual), (10 * DOCUMENTS, tenfold)):
        print(f"{count} documents of {LENGTH} tokens: {seconds:.1f} s of processor time, {peak:.2f} GB.")
    print(f"Ratios: {tenfold[2] / usual[2]:.1f} in time, {tenfold[1] / usual[1]:.2f} in memory.")
