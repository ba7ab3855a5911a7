"""Try every text architecture of the installed transformers that can be built tiny, and write docs/models.md's table.

Each takes one SGD update in micro-batches of 2, which is compared with stock transformers' on the whole batch.
"""

import argparse
import re
import signal
import sys
import warnings
from collections import defaultdict
from pathlib import Path

import torch
import transformers
from transformers.models.auto import modeling_auto

from truestep.core.errors import InputError, first_line
from truestep.models.loading import refuse_unfit

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import families

PAGE = Path(__file__).parents[1] / "docs" / "models.md"
MOST_WEIGHTS, MOST_SECONDS = 5_000_000, 15
TOLERANCE = 1e-4


def try_one(kind):
    """How it runs, and why."""
    try:
        refuse_unfit(config := transformers.AutoConfig.for_model(kind), "it")
        if getattr(config, "is_encoder_decoder", False):
            return "refused", "It is an encoder-decoder, which trains as [seq2seq](seq2seq.md) alone."
    except InputError as error:
        return "refused", str(error)
    except Exception:
        return "not tried", "Its config cannot be made tiny by the usual names."
    try:
        signal.alarm(MOST_SECONDS)
        with torch.device("meta"):
            assert families.model(kind).num_parameters() < MOST_WEIGHTS
        network, rows = families.model(kind), families.rows()
        assert all(weight.isfinite().all() for weight in families.stock_update(network, rows)[0].values())
    except Exception:
        return "not tried", "Its config cannot be made tiny by the usual names."
    finally:
        signal.alarm(0)
    try:
        execution, error, notes = families.compare(network, rows)
    except Exception as failure:
        return "WRONG", first_line(failure)
    if "depend on the padding" in notes:
        return execution, "The stock model sees its padding, so its update depends on the split. The run warns of that."
    if "randomness cannot be keyed" in notes:
        return execution, "It is random in training even without dropout, so it is not compared. The run says so."
    if not error < TOLERANCE:
        return "WRONG", f"{execution}, off by {error:.1g}"
    if "one length at a time" in notes:
        return execution, "The stock model sees its padding, so it runs one length at a time."
    if execution == "as written":
        return execution, "Its own loss is not the task's. `Trainer` takes its own, and the commands warn."
    reason = re.search(r"Running padded: packed, this \S+ model (.*)\.", notes)
    return execution, "Packed, it " + re.sub(r" by \S+$| \((?!its).*", "", reason[1]) + "." if reason else ""


def give_up(*_):
    raise TimeoutError


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", help="model types to try; without any, all, and the page is written")
    chosen = parser.parse_args().kinds
    transformers.logging.set_verbosity_error()
    warnings.simplefilter("ignore")
    signal.signal(signal.SIGALRM, give_up)
    known = {*modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES}
    groups = defaultdict(list)
    for kind in chosen or sorted(known):
        groups[outcome := try_one(kind)].append(kind)
        print(kind, *outcome, flush=True)
    order = ["WRONG", "packed", "padded", "as written", "refused", "not tried"]
    lines = [
        f"With transformers {transformers.__version__}:",
        "",
        "| runs | why | count | model types |",
        "|---|---|--:|---|",
    ]
    for (how, why), kinds in sorted(groups.items(), key=lambda group: (order.index(group[0][0]), -len(group[1]))):
        lines.append(f"| {how} | {why} | {len(kinds)} | {', '.join(kinds)} |")
    if not chosen:
        before = PAGE.read_text(encoding="utf-8").partition("With transformers ")[0]
        PAGE.write_text(before + "\n".join(lines) + "\n", encoding="utf-8")
    return any(how == "WRONG" for how, _ in groups)


if __name__ == "__main__":
    sys.exit(main())
