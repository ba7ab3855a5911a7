"""A `Finetuner`: four hooks, with your own optimizer and metric, for a model that tells a sequence's direction."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

import truestep


def walks(count):
    rising = torch.randint(2, (count,))
    return TensorDataset((torch.randn(count, 20) + rising[:, None] - 0.5).cumsum(1), rising)


class Direction(truestep.Finetuner):
    def train_valid_test_datasets_provider(self):
        torch.manual_seed(0)
        return walks(600), walks(100), walks(100), None

    def model_optimizer_lr_scheduler_provider(self):
        model = nn.Sequential(nn.Linear(20, 32), nn.GELU(), nn.Dropout(0.1), nn.Linear(32, 2))
        return model, lambda parameters: torch.optim.RMSprop(parameters, 3e-3), None

    def run_forward_step(self, batch, model):
        inputs, labels = batch
        return F.cross_entropy(model(inputs), labels)

    def metrics_provider(self, model, loader):
        right = torch.cat([model(inputs).argmax(1) == labels for inputs, labels in loader])
        return {"accuracy": self.gather(right).float().mean()}


result = Direction(epochs=4, metric="accuracy").train()
print(f"accuracy {result.details['test']['accuracy']:.2f}")
