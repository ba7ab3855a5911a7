"""Keep your own loop: a small image model with two losses, in bf16, eight images at a time."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

import truestep


def pictures(count):
    """Noise with one bright line, which is horizontal (0) or vertical (1)."""
    images, labels, places = torch.randn(count, 1, 12, 12) / 3, torch.randint(2, (count,)), torch.randint(12, (count,))
    for image, label, place in zip(images, labels, places, strict=True):
        image[0].select(int(label), int(place)).add_(1)
    return TensorDataset(images, labels)


def losses(model, batch):
    images, labels = batch
    logits = model(images)
    return {"class": F.cross_entropy(logits, labels), "size": 1e-3 * logits.float().square().mean()}


torch.manual_seed(0)
model = nn.Sequential(nn.Conv2d(1, 8, 3), nn.ReLU(), nn.AdaptiveMaxPool2d(1), nn.Flatten(), nn.Linear(8, 2))
engine = truestep.Engine(model, torch.optim.AdamW(model.parameters(), 0.02), precision="bf16", micro_batch_size=8)
loader = engine.loader(pictures(500), batch_size=32)

for epoch in range(3):
    for batch in loader:
        result = engine.step(batch, losses)
    print(f"epoch {epoch + 1}: loss {result.losses['class']:.3f}")

print(f"accuracy {truestep.evaluate_model(model, pictures(200))['accuracy']:.2f}")
