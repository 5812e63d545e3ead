"""A binary classifier's score histograms and its PR and ROC curves, epoch by epoch, in TensorBoard.

tensorboard --logdir runs/tensorboard
"""

import time

import torch
from sklearn.datasets import load_breast_cancer
from torch.utils.tensorboard import SummaryWriter

import trackmetrics as tm

torch.manual_seed(0)
features, labels = (torch.tensor(array).float() for array in load_breast_cancer(return_X_y=True))
features = (features - features[:400].mean(0)) / features[:400].std(0)
model = torch.nn.Linear(30, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.2)

valid = tm.binary_metrics(from_logits=True, class_names=["malignant", "benign"])
with SummaryWriter(time.strftime("runs/tensorboard/tumours-%Y%m%d-%H%M%S")) as writer:
    for epoch in range(3):
        optimizer.zero_grad()
        torch.nn.functional.binary_cross_entropy_with_logits(model(features[:400])[:, 0], labels[:400]).backward()
        optimizer.step()
        valid.reset().update(model(features[400:])[:, 0], labels[400:])
        valid.log_to(writer, step=epoch, phase="val", epoch_end=True)

print(f"{valid.avg:.4f}")
