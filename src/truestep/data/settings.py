"""Which rows to train on, and which to score."""

import math
from typing import Literal

from truestep.core.errors import InputError
from truestep.core.messages import plural
from truestep.core.settings import Settings, Source, flag, setting, sources_in
from truestep.readers.formats.parallel import in_pairs
from truestep.readers.settings import ColumnSettings, LabelSettings

GlueName = Literal["cola", "sst2", "mrpc", "stsb", "qqp", "mnli", "qnli", "rte", "wnli"]


class MixSettings(Settings, title="data"):
    mix: tuple[float, ...] = setting((), "Draw rows from the sources of --train in these shares.", metavar="WEIGHT")

    def check(self) -> None:
        train = getattr(self, "train", None)
        count = 0 if train is None or not self.mix else len(in_pairs(sources_in(train)))
        if self.mix and (len(self.mix) != count or count < 2):
            given = f"{plural(len(self.mix), 'weight')} for {plural(count, 'source')}"
            raise InputError(f"--mix takes a weight for each of two or more sources after --train; got {given}.")
        if not all(0 < weight < math.inf for weight in self.mix):
            raise InputError("each weight of --mix must be above 0. To go without a source, take it out of --train.")


class SplitSettings(MixSettings, title="data"):
    train: Source = setting(
        None, "The files, folders or patterns to train on, as one, or hf://OWNER/NAME.", metavar="FILE", several=True
    )
    eval: tuple[Source, ...] = setting((), "Files to evaluate on. The first decides the best model.", metavar="FILE")
    test: Source = setting(None, "A file that is scored once, at the end.", metavar="FILE")
    glue: GlueName | None = setting(None, "A GLUE task to train on, in place of --train.")
    data: str | None = setting(None, "The folder with that GLUE task's files.", metavar="DIR", needs=("glue",))
    holdout: float | None = setting(
        None,
        "Without --eval, the share of rows to evaluate on; 0 for none. If not given, 0.1 but at most 2,000 rows.",
        at_least=0,
        below=1,
    )
    group: str | None = setting(
        None,
        "The column whose rows stay on one side of the hold-out and the folds. If not given, any recurring identifier, "
        "and near-copies; none for exact copies alone.",
        metavar="COL",
    )
    max_length: int | None = setting(
        None, "Tokens kept of each text: the model's own limit if not given, or 8,192 where it has none.", at_least=2
    )
    max_target_length: int | None = setting(None, "The same for an encoder-decoder's targets.", at_least=2)
    chat_template: str | None = setting(
        None, "A Jinja file, or a model whose template to take. It is saved with the model.", metavar="FILE"
    )
    windows: bool = setting(False, "Read all of a long text, in windows of --max-length, and average their logits.")

    def check(self) -> None:
        if self.glue is None and self.train is None:
            raise InputError("there is nothing to train on. Give --train FILE, or --glue TASK --data DIR.")
        if self.glue is not None and self.data is None:
            raise InputError("--glue needs --data, the folder with that task's train.tsv and dev.tsv.")
        if self.glue is not None and (self.train is not None or self.eval):
            clash = "train" if self.train is not None else "eval"
            raise InputError(f"--glue brings its own training and evaluation files; leave out {flag(clash)}.")
        if self.holdout and (self.eval or self.glue):
            raise InputError("--holdout has no effect when there is an evaluation file; leave it out.")
        if self.group and self.group.lower() != "none" and not self.splits_rows:
            raise InputError("--group has no effect without a hold-out or --folds; leave it out.")

    @property
    def splits_rows(self) -> bool:
        return bool(getattr(self, "folds", None) or not (self.eval or self.glue or self.holdout == 0))


class DataSettings(LabelSettings, ColumnSettings, SplitSettings):
    """A labelled data set, as `finetune` and `compress` take it."""


_OWN_SCORES = "the folds are what is evaluated on"
_NO_CHOICE = "a fold that chose its model's checkpoint would flatter it"
_AGAINST_FOLDS = {
    "eval": f"{_OWN_SCORES}, and --test scores the final model on a file",
    "glue": "a GLUE task brings its own evaluation file",
    "holdout": f"{_OWN_SCORES}, and the final model trains on all rows",
    "eval_every": "each fold is scored once, at its end",
    "mix": "a fold's score would be that of the rows as they come, and not of the mixture",
    "patience": _NO_CHOICE,
    "metric": f"every metric is reported, and {_NO_CHOICE}",
}


class FoldSettings(Settings, title="data"):
    folds: int | None = setting(None, "Cross-validate over K folds, then train on all rows.", at_least=2, metavar="K")

    def check(self) -> None:
        if self.folds is None:
            return
        for name, reason in _AGAINST_FOLDS.items():
            if getattr(self, name, None):
                raise InputError(f"--folds does not combine with {flag(name)}: {reason}. Leave one of them out.")
        if getattr(self, "select", None) == "best":
            raise InputError(f"--folds does not combine with --select best: {_NO_CHOICE}. Leave one of them out.")
