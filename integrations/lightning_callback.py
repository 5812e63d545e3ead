"""A LightningModule whose metrics are logged, reset and checkpointed by one callback, and monitored by two others.

It runs as it is with ``devices=2``.
"""

import lightning
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.loggers import TensorBoardLogger
from sklearn.datasets import load_digits
from torch.utils.data import DataLoader, TensorDataset

import trackmetrics as tm
from trackmetrics.frameworks.lightning import MetricsCallback


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.network = torch.nn.Linear(64, 10)
        self.train_metrics = tm.multiclass_metrics(10, mode="stream")
        self.val_metrics = tm.multiclass_metrics(10)

    def configure_callbacks(self):
        return MetricsCallback(train=self.train_metrics, val=self.val_metrics)

    def training_step(self, batch):
        logits = self.network(batch[0])
        self.train_metrics.update(logits, batch[1])
        return torch.nn.functional.cross_entropy(logits, batch[1])

    def validation_step(self, batch):
        self.val_metrics.update(self.network(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.02)


torch.manual_seed(0)
images, labels = map(torch.tensor, load_digits(return_X_y=True))
images = images.float() / 16
model, best = Classifier(), ModelCheckpoint(monitor="val/f1/epoch", mode="max")
trainer = lightning.Trainer(
    max_epochs=2,
    devices=1,
    log_every_n_steps=5,
    logger=TensorBoardLogger("runs/tensorboard", name="lightning"),
    callbacks=[best, EarlyStopping("val/f1/epoch", mode="max")],
)
trainer.fit(
    model,
    DataLoader(TensorDataset(images[:1400], labels[:1400]), batch_size=100, shuffle=True),
    DataLoader(TensorDataset(images[1400:], labels[1400:]), batch_size=100),
)
trainer.print(f"{model.val_metrics.avg:.4f}\nBest F1 {best.best_model_score:.4f}, in {best.best_model_path}")
