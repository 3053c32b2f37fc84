"""Time and peak memory of the five text analyses together, on some documents and on ten times as many.

python benchmarks/memory.py [MODEL ...]
"""

import sys

from measure import measure

DOCUMENTS, LENGTH = 32, 128  # The input of `make report`.


def analyse(models, count):
    import interp
    from analyses.cli.report import text_questions
    from interp.data.texts import SAMPLE
    from interp.runner import Settings, answer_all

    sample = interp.read_texts(SAMPLE)
    texts = [f"{number}. {sample[number % len(sample)]}" for number in range(count)]
    settings, bridges = Settings(max_tokens=LENGTH), [interp.load(model, device="cpu") for model in models]
    return lambda: len(answer_all(text_questions(), bridges, settings.text(texts), settings)[0])


if __name__ == "__main__":
    models = sys.argv[1:] or ["gpt2"]
    usual, tenfold = (measure(analyse, models, count) for count in (DOCUMENTS, 10 * DOCUMENTS))
    for count, (seconds, peak, _) in ((DOCUMENTS, usual), (10 * DOCUMENTS, tenfold)):
        print(f"{count} documents of {LENGTH} tokens: {seconds:.1f} s, {peak:.2f} GB.")
    print(
        f"Ten times the input takes {tenfold[0] / usual[0]:.1f} times the time, {tenfold[1] / usual[1]:.2f} the memory."
    )
