"""An Accelerate loop that logs to its trackers and counts the padded last batch once.

Run it with ``python``, or on several processes with ``accelerate launch``.
"""

import time

import torch
from accelerate import Accelerator
from sklearn.datasets import load_digits
from torch.utils.data import DataLoader, TensorDataset

import trackmetrics as tm
from trackmetrics.frameworks.accelerate import unpadded

accelerator = Accelerator(log_with="tensorboard", project_dir="runs/tensorboard")
accelerator.init_trackers(time.strftime("accelerate-%Y%m%d-%H%M%S"))
torch.manual_seed(0)
images, labels = map(torch.tensor, load_digits(return_X_y=True))
images = images.float() / 16
model = torch.nn.Linear(64, 10)
model, optimizer, train_loader, valid_loader = accelerator.prepare(
    model,
    torch.optim.Adam(model.parameters(), lr=0.02),
    DataLoader(TensorDataset(images[:1400], labels[:1400]), batch_size=64, shuffle=True),
    DataLoader(TensorDataset(images[1400:], labels[1400:]), batch_size=64),
)

train, valid = tm.multiclass_metrics(10, mode="stream"), tm.multiclass_metrics(10)
step = 0
for _ in range(2):
    train.reset(), valid.reset()
    for x, y in train_loader:
        logits = model(x)
        optimizer.zero_grad()
        accelerator.backward(torch.nn.functional.cross_entropy(logits, y))
        optimizer.step()
        step += 1
        train.update(*unpadded(accelerator, logits, y))
        train.log_to(accelerator.trackers, step=step, phase="train")
    train.log_to(accelerator.trackers, step=step, phase="train", epoch_end=True, figures=False)
    with torch.no_grad():
        for x, y in valid_loader:
            valid.update(*unpadded(accelerator, model(x), y))
    valid.log_to(accelerator.trackers, step=step, phase="val", epoch_end=True)

accelerator.print(f"{valid.avg:.4f}, over {valid.count} images")
accelerator.save_model(model, "runs/accelerate")
accelerator.end_training()
