"""What `normscope confidence --max-docs 4` costs on a large file, beyond what it costs on a small one.

python benchmarks/streaming.py [--mib 1024] [FORMAT ...]

Each large file is written to a temporary folder and deleted before the next. The model is tiny and random, so that
reading is most of the work. The target is at most 2 s and 100 MB more.
"""

import argparse
import contextlib
import csv
import io
import json
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import transformers

import analyses.questions.confidence.question  # noqa: F401  (Imported once, before the runs are forked.)
import interp
from analyses.cli import main
from interp.data.texts import SAMPLE

FORMATS = ["txt", "csv", "jsonl", "json", "parquet"]
ROW_GROUP_BYTES = 2**27


def write(path, size):
    """The sample's documents, repeated until they fill `size` bytes."""
    texts = [" ".join(text.split()) for text in interp.read_texts(SAMPLE)]
    rows, table = [json.dumps({"text": text}) for text in texts], io.StringIO()
    csv.writer(table).writerows(enumerate(texts))
    if path.suffix == ".parquet":
        group = pa.table({"text": texts * -(-min(size, ROW_GROUP_BYTES) // sum(map(len, texts)))})
        with pq.ParquetWriter(path, group.schema, compression="none", use_dictionary=False) as file:
            for _ in range(-(-size // ROW_GROUP_BYTES)):
                file.write_table(group)
        return
    start, block, end = {
        ".txt": ("", "\n".join(texts) + "\n", ""),
        ".csv": ("id,text\n", table.getvalue(), ""),
        ".jsonl": ("", "\n".join(rows) + "\n", ""),
        ".json": ("[", ",".join(rows) + ",", rows[0] + "]"),
    }[path.suffix]
    data = block.encode()
    with path.open("wb") as file:
        file.writelines([start.encode(), *[data] * -(-size // len(data)), end.encode()])


def save_model(folder):
    transformers.AutoTokenizer.from_pretrained("gpt2").save_pretrained(folder)
    transformers.GPT2LMHeadModel(transformers.GPT2Config(n_embd=16, n_layer=1, n_head=2)).save_pretrained(folder)


def run(model, path):
    """The command's seconds, peak MB and printed result."""
    started = time.perf_counter()
    with contextlib.redirect_stdout(io.StringIO()) as out:
        assert not main(["confidence", str(model), "--text", str(path), "--max-docs", "4", "--max-tokens", "32"])
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return time.perf_counter() - started, peak / 1e6, out.getvalue()


def forked(function, *arguments):
    """Call a function in a process of its own, so that its memory is not counted in another's peak."""
    with ProcessPoolExecutor(1, mp_context=get_context("fork")) as pool:
        return pool.submit(function, *arguments).result()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("formats", nargs="*", default=FORMATS)
    parser.add_argument("--mib", type=int, default=1024)
    options = parser.parse_args()
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as scratch:
        forked(save_model, model := Path(scratch, "model"))
        for kind in options.formats:
            path, costs = Path(scratch, f"text.{kind}"), []
            for size in (1, options.mib << 20):
                forked(write, path, size)
                costs.append(forked(run, model, path))
                path.unlink()
            (seconds, memory, small), (more_seconds, more_memory, large) = costs
            assert small == large, "The two files gave different results."
            print(f"{kind}: {more_seconds - seconds:+.2f} s and {more_memory - memory:+.0f} MB, on {seconds:.1f} s.")
