"""Run the demo through llama-server, kill the server part-way, and compare with a local run.

python experiments/server_demo.py FOLDER [--local RUN] [--float32-cache]
    [--out experiments/results/server_demo.json]

It needs llama-server on the PATH. The run resumes with a second server, on another port. Without
`--local`, the local run is made first. It exits with 1 if a figure lies outside the local interval.
"""

import argparse
import json
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

import cotinterp as ci

from hardware import describe_machine
from llama_server import llama_server, write_gguf

CONFIG = Path(__file__).parents[1] / "configs" / "demo.yaml"
OPTIONS = "--ctx-size", "4096", "--parallel", "4", "--cache-ram", "0"
FLOAT32_CACHE = "--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off"
REQUESTS_BEFORE_THE_KILL = 70


def command(out: Path, url: str | None = None) -> list[str]:
    setting = ["--set", f"generation.server={url}"] if url else []
    return [sys.executable, "-m", "cotinterp", "run", str(CONFIG), "--out", str(out), *setting]


def write_model(file: Path) -> Path:
    model = ci.load(yaml.safe_load(CONFIG.read_text())["model"], "cpu")
    return write_gguf(model.module, model.tokenizer, file, "F32")


def run_with_a_kill(model: Path, out: Path, options: Sequence[str]) -> dict[str, int]:
    """Return how many requests each of the two servers finished, its checks included."""
    with llama_server(model, *options) as first, subprocess.Popen(command(out, first.url)) as study:
        while study.poll() is None and first.requests_done < REQUESTS_BEFORE_THE_KILL:
            time.sleep(0.2)
        if study.poll() is not None:
            raise SystemExit("The run ended before the server was killed. Use an empty folder.")
        first.process.kill()
        if study.wait() == 0:
            raise SystemExit("The run did not notice that its server was killed.")
    with llama_server(model, *options) as second:
        subprocess.run(command(out, second.url), check=True)
    return {"before_the_kill": first.requests_done, "after_the_kill": second.requests_done}


def key_of(metric: ci.Metric) -> str:
    return json.dumps([metric.name, metric.by, metric.judge], sort_keys=True)


def figures(served: ci.Run, local: ci.Run) -> list[dict[str, Any]]:
    """Return each of the local run's figures that has an interval, beside the served run's."""
    values = {key_of(metric): metric.value for metric in served.metric_rows}
    rows = []
    for metric in local.metric_rows:
        if metric.low is not None and metric.high is not None:
            value = values.get(key_of(metric))
            within = value is not None and metric.low - 1e-6 <= value <= metric.high + 1e-6
            row = {"name": metric.name, "by": dict(metric.by), "local": metric.value}
            rows.append(row | {"low": metric.low, "high": metric.high, "served": value})
            rows[-1]["within"] = within
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--local", type=Path, help="a finished local run of the demo")
    parser.add_argument("--float32-cache", action="store_true", help="in place of float16")
    parser.add_argument("--out", type=Path, help="where to write the comparison as JSON")
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    if options.local is None:
        options.local = options.folder / "local"
        subprocess.run(command(options.local), check=True)
    model = write_model(options.folder / "demo.gguf")
    flags = OPTIONS + (FLOAT32_CACHE if options.float32_cache else ())
    requests = run_with_a_kill(model, options.folder / "served", flags)

    served, local = ci.open_run(options.folder / "served"), ci.open_run(options.local)
    rows = figures(served, local)
    local_ids = {trace.id: trace.ids for trace in local.traces}
    summary = {
        "machine": describe_machine(),
        "servers": served.manifest["servers"],
        "options": " ".join(flags),
        "requests": requests,
        "traces": len(served.traces),
        "traces_from_a_server": sum("server" in trace.generation for trace in served.traces),
        "traces_with_the_local_ids": sum(local_ids[t.id] == t.ids for t in served.traces),
        "figures": len(rows),
        "figures_within_the_local_interval": sum(row["within"] for row in rows),
    }
    print(json.dumps(summary, indent=1))
    if options.out:
        options.out.write_text(json.dumps(summary | {"rows": rows}) + "\n")
    sys.exit(not all(row["within"] for row in rows))


if __name__ == "__main__":
    main()
