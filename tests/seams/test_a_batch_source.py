"""A batch source may ask the model, and keep a state. This one takes the rows that it is least sure of."""

from dataclasses import replace

import numpy as np
import plain
import torch

from truestep.data.sources import BatchSource, share_of
from truestep.jobs.finetune import plan_finetune
from truestep.jobs.settings import FinetuneSettings
from truestep.training.run import run


class LeastSure(BatchSource):
    needs_current_weights, steps_per_epoch = True, 6

    def __init__(self, examples):
        self.examples, self.used = list(examples), []

    def batches(self, steps, model):
        for _ in steps:
            unused = [example for example in self.examples if example.row not in self.used]
            margins = [np.ptp(scores) for scores in model.scores(unused)]
            batch = [unused[place] for place in np.argsort(margins)[:4]]
            self.used += [example.row for example in batch]
            yield share_of(batch, model)

    def state_dict(self):
        return {"used": self.used}

    def load_state_dict(self, state):
        self.used = state["used"]


def test_it_sees_each_update_and_survives_a_resume(saved_model, tmp_path):
    def train(name, **more):
        given = {"model": saved_model(), "train": plain.rows(24), "holdout": 0, "epochs": 1, **plain.SGD}
        plan = plan_finetune(FinetuneSettings(**given | more, out=tmp_path / name))
        run(replace(plan, source=(source := LeastSure(plan.train))))
        return source.used

    calm = train("calm")
    assert train("run", stop_after=2) == calm[:8]
    assert train("run", resume=True) == calm and len(set(calm)) == 24
    torch.testing.assert_close(plain.weights(tmp_path / "run"), plain.weights(tmp_path / "calm"), rtol=0, atol=0)
    unmoved = train("unmoved", lr=0)
    assert unmoved[:4] == calm[:4] and unmoved[4:8] != calm[4:8]
