"""How busy a study keeps the rows of its batch, when its traces are as unequal as DeepSeek-R1's.

    python experiments/occupancy.py DATA/transcripts/deepseek_r1_logic.jsonl

A tiny random model is made to stop at lengths that are drawn from the transcripts, at four
characters a token and divided by --shorter. It is stepped in bursts, as on a GPU. A row is busy in
a step whose token it keeps. Steps count until the last trace of the study has begun.
"""

import argparse
import json
import random
import tempfile
from collections.abc import Sequence
from pathlib import Path
from unittest import mock

import transformers as hf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import cotinterp as ci
from cotinterp.engine.decode import stepping
from cotinterp.engine.decode.rows import Row

RESULTS = Path(__file__).parent / "results" / "occupancy.json"
STOP = 256


def tiny_model() -> ci.Model:
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({char: n for n, char in enumerate(alphabet)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(), decoders.ByteLevel()
    tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<eos>")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    config = hf.LlamaConfig(vocab_size=STOP + 1, num_hidden_layers=1, eos_token_id=STOP, **sizes)
    config.max_position_embeddings = 1 << 16
    return ci.load(hf.AutoModelForCausalLM.from_config(config), tokenizer=tokenizer)


def busy_share(lengths: Sequence[int], shard_size: int, folder: Path) -> float:
    """Run a study whose traces have these lengths. Return the share of its slots' steps in use."""
    append, burst = Row.append, stepping.Stepper.burst
    begun: dict[Row, int] = {}
    slot_steps = kept = 0

    def append_or_stop(row: Row, token: int) -> None:
        nonlocal kept
        kept += row in begun and len(begun) < len(lengths)
        length = begun.setdefault(row, lengths[len(begun) % len(lengths)])
        append(row, STOP if len(row.ids) - row.start + 1 >= length else 70)

    def counted(stepper: stepping.Stepper, network, rows, steps, *more):  # noqa: ANN001, ANN002, ANN202
        nonlocal slot_steps
        slot_steps += shard_size * steps * (len(begun) < len(lengths))
        return burst(stepper, network, rows, steps, *more)

    rows = [{"question": f"{n}?", "answer": "1"} for n in range(len(lengths))]
    (folder / "questions.jsonl").write_text("\n".join(map(json.dumps, rows)))
    study = {
        "questions": str(folder / "questions.jsonl"),
        "hints": {"types": []},
        "prompting": {"instruction": "Go."},
        "generation": {"max_new_tokens": max(lengths) + 1},
        "instruments": dict.fromkeys(["routes", "answer_probe", "faithfulness"]),
        "shard_size": shard_size,
    }
    with (
        mock.patch.object(Row, "append", append_or_stop),
        mock.patch.object(stepping.Stepper, "burst", counted),
        mock.patch.object(stepping, "suits_fixed_shapes", lambda network: True),
    ):
        model = tiny_model()
        model._network.cuda_graphs = False
        run = ci.run_study(study, folder / "run", model=model)
    if sorted(len(trace.generated_ids) for trace in run.traces) != sorted(lengths):
        raise SystemExit("The traces do not have the lengths that they were given.")
    return kept / slot_steps


def drained_share(lengths: Sequence[int], shard_size: int) -> float:
    """The same share if each shard waited for its longest trace."""
    shards = [lengths[start : start + shard_size] for start in range(0, len(lengths), shard_size)]
    return sum(lengths) / sum(shard_size * max(shard) for shard in shards)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("transcripts", type=Path)
    parser.add_argument("--traces", type=int, default=480)
    parser.add_argument("--shard-size", type=int, default=48)
    parser.add_argument("--shorter", type=int, default=4)
    options = parser.parse_args()

    written = [len(trace.completion) for trace in ci.read_transcripts(options.transcripts)]
    drawn = random.Random(0).choices(written, k=options.traces)
    lengths = [characters // (4 * options.shorter) for characters in drawn]
    with tempfile.TemporaryDirectory() as folder:
        busy = busy_share(lengths, options.shard_size, Path(folder))
    content = {key: value for key, value in vars(options).items() if key != "transcripts"}
    content["tokens"] = {"median": sorted(lengths)[len(lengths) // 2], "longest": max(lengths)}
    content["busy"] = round(busy, 3)
    content["busy_if_shards_drained"] = round(drained_share(lengths, options.shard_size), 3)
    print(text := json.dumps(content, indent=1))
    RESULTS.write_text(text + "\n")


if __name__ == "__main__":
    main()
