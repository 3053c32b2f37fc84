"""The time until `make report`'s page can be opened, from a new process and with no twin in the cache.

python benchmarks/first_report.py out/first-report

The command is then interrupted, as Ctrl-C would. GPT-2 should already be downloaded.
"""

import os
import signal
import subprocess
import sys
import tempfile
import time

if __name__ == "__main__":
    arguments = ["report", "gpt2", "gpt2:ln-free", "--max-tokens", "128", "--out", sys.argv[1]]
    with tempfile.TemporaryDirectory() as cache:
        start, environment = time.perf_counter(), os.environ | {"NORMSCOPE_CACHE": cache}
        command = [sys.executable, "-m", "analyses.cli", *arguments]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as report:
            said = next(line for line in report.stderr if "can be opened now" in line)
            print(f"After {time.perf_counter() - start:.0f} s: {said.strip()}")
            report.send_signal(signal.SIGINT)
            report.communicate()
        print(f"Interrupted, with status {report.returncode}.")
