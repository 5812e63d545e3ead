"""A tiny BERT that tags padded sequences, evaluated batch by batch, with figures in the Trainer's TensorBoard run."""

import torch
from transformers import BertConfig, BertForTokenClassification, Trainer, TrainingArguments

import trackmetrics as tm
from trackmetrics.frameworks.huggingface import attach

# A token's tag is its id modulo 3. Padding has the id 0 and the label -100.
torch.manual_seed(0)
present = torch.arange(12) < torch.randint(4, 13, (301, 1))
tokens = torch.randint(1, 200, (301, 12)) * present
tags = torch.where(present, tokens % 3, -100)
rows = [{"input_ids": i, "attention_mask": m, "labels": t} for i, m, t in zip(tokens, present.long(), tags)]

config = BertConfig(
    vocab_size=200, hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=32, num_labels=3
)
arguments = TrainingArguments(
    "runs/huggingface",
    num_train_epochs=2,
    learning_rate=0.002,
    per_device_train_batch_size=16,
    eval_strategy="epoch",
    save_strategy="epoch",
    metric_for_best_model="f1",
    batch_eval_metrics=True,
    report_to="tensorboard",
)
trainer = Trainer(BertForTokenClassification(config), arguments, train_dataset=rows[:240], eval_dataset=rows[240:])
metrics = tm.multiclass_metrics(3, class_dim=-1, class_names=["O", "PER", "LOC"])
attach(trainer, metrics)
trainer.train()
print(f"{metrics.avg:.4f}")
