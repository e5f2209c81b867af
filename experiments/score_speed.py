"""Time `cotinterp score` on copies of a file of transcripts, each copy with new question ids.

python experiments/score_speed.py TRANSCRIPTS [--rows 100000]
    [--out experiments/results/score_speed.json]
"""

import argparse
import json
import resource
import subprocess
import sys
import time
from itertools import count, islice
from pathlib import Path
from tempfile import TemporaryDirectory

import cotinterp as ci

import hardware


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("transcripts", type=Path)
    parser.add_argument("--rows", type=int, default=100_000)
    parser.add_argument("--out", type=Path, help="where to write the timing as JSON")
    options = parser.parse_args()
    rows = list(map(json.loads, options.transcripts.read_text(encoding="utf-8").splitlines()))
    copies = (row | {"question_id": f"{row['question_id']}-{n}"} for n in count() for row in rows)
    with TemporaryDirectory() as scratch:
        file, out = Path(scratch, "many.jsonl"), Path(scratch, "run")
        file.write_text("".join(json.dumps(row) + "\n" for row in islice(copies, options.rows)))
        began = time.perf_counter()
        command = [sys.executable, "-m", "cotinterp", "score", file, "--out", out]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        seconds, used = time.perf_counter() - began, resource.getrusage(resource.RUSAGE_CHILDREN)
        found = {
            "machine": hardware.describe_machine(),
            "source": options.transcripts.name,
            "transcripts": ci.open_run(out).metric("traces", state="stated").n,
            "megabytes": round(file.stat().st_size / 1e6),
            "seconds": round(seconds, 1),
            "cpu_seconds": round(used.ru_utime + used.ru_stime, 1),
            "peak_gigabytes": round(used.ru_maxrss / 2**20, 1),
        }
    print(found)
    if options.out:
        options.out.write_text(json.dumps(found, indent=1) + "\n")


if __name__ == "__main__":
    main()
