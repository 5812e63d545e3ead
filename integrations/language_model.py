"""Trains a small byte-level language model on two domains, with padding and gradient accumulation.

``train/text/loss/window`` is the loss of each optimizer step, over all tokens of its micro-batches.
"""

import calendar

import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence

import trackmetrics as tm
from trackmetrics import functional as F

STEP_COUNT, ACCUMULATION_COUNT, BATCH_SIZE, VOCABULARY_SIZE = 30, 4, 8, 128
LOG_DIRECTORY = "runs/language-model"


def generate_batch(size):
    """Return padded input tokens, the next tokens with -100 as padding, and the domain of each row."""
    domains, sequences = [], []
    for is_date, left, right in torch.randint(1, 13, (size, 3)).tolist():
        domains.append("dates" if is_date % 2 else "sums")
        text = f"{left} {calendar.month_name[right]}." if is_date % 2 else f"{left}+{right}={left + right}"
        sequences.append(torch.tensor(list(f"\n{text}".encode())))
    inputs = pad_sequence([tokens[:-1] for tokens in sequences], batch_first=True)
    return inputs, pad_sequence([tokens[1:] for tokens in sequences], batch_first=True, padding_value=-100), domains


class LanguageModel(nn.Module):
    def __init__(self, width=32):
        super().__init__()
        self.embedding, self.head = nn.Embedding(VOCABULARY_SIZE, width), nn.Linear(width, VOCABULARY_SIZE)
        self.recurrence = nn.GRU(width, width, batch_first=True)

    def forward(self, tokens):
        return self.head(self.recurrence(self.embedding(tokens))[0])


def create_text_metrics():
    return tm.multiclass_metrics(VOCABULARY_SIZE, F.perplexity(), loss=F.log_loss(), mode="stream", from_logits=True)


torch.manual_seed(0)
model = LanguageModel()
optimizer = torch.optim.Adam(model.parameters(), lr=0.03)
train = tm.MultiTaskMetrics(text=create_text_metrics(), tokens=tm.SumMeter(), tokens_per_second=tm.ThroughputMeter())
train.tokens_per_second.start()
for step in range(STEP_COUNT):
    batches = [generate_batch(BATCH_SIZE) for _ in range(ACCUMULATION_COUNT)]
    token_counts = [(targets != -100).sum() for _, targets, _ in batches]
    optimizer.zero_grad()
    for (inputs, targets, domains), token_count in zip(batches, token_counts):
        logits = model(inputs)
        loss = nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="sum")
        (loss / sum(token_counts)).backward()
        text = {"input": logits, "target": targets, "groups": domains}
        train.update(text=text, tokens=token_count, tokens_per_second=token_count)
    optimizer.step()
    train.log_to(LOG_DIRECTORY, phase="train", step=step, views=["window", "avg"], epoch_end=step == STEP_COUNT - 1)

validation = create_text_metrics()
inputs, targets, domains = generate_batch(200)
validation.update(model(inputs), targets, groups=domains)
validation.log_to(LOG_DIRECTORY, phase="val", step=STEP_COUNT - 1, epoch_end=True, figures=False)
print(f"{train.avg.tokens:,.0f} tokens, {train.avg.tokens_per_second:,.0f} per second")
for domain, result in validation.by_group.items():
    print(f"{domain}\t{result:.3f}")
