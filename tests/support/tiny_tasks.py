"""Model-written items in the formats of the five benchmarks, and a learnable task in GLUE's."""

import itertools

_NAMES = ["Mary", "John", "the town", "the river"]
BENCHMARKS = {
    "lambada": [{"text": f"When {name} woke, we gave a drink to {name}"} for name in _NAMES],
    "hellaswag": [
        {
            "activity_label": "Home",
            "ctx": f"We met {name}. It",
            "endings": ["ran.", "sat down.", "a", "rose"],
            "label": k,
        }
        for k, name in enumerate(_NAMES)
    ],
    "arc_challenge": [
        {"question": f"Is it {name}?", "choices": {"text": _NAMES, "label": list("ABCD")}, "answerKey": key}
        for name, key in zip(_NAMES, "ABCD", strict=True)
    ],
    "winogrande": [
        {"sentence": f"We met {name}, and _ waved.", "option1": name, "option2": "it", "answer": "12"[k % 2]}
        for k, name in enumerate(_NAMES)
    ],
    "gsm8k": [{"question": f"{k}+1?", "answer": f"#### {k + 1}"} for k in range(4)],
}


def who_waved(places):
    """The label says whether it was Mary."""
    cells = itertools.product(places, ["the", "a", "one", "that"], enumerate(["John", "Mary"]))
    return [{"sentence": f"In {word} {place} {name} waved", "label": label} for place, word, (label, name) in cells]


TRAIN, VALIDATION = who_waved(["town", "river", "store", "night"]), who_waved(["house", "water"])
