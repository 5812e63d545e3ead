"""The few lines of torch that a user would write instead of a library. They validate nothing."""

import torch
from torch.nn.functional import cross_entropy


def count_confusions(predicted, target, class_count):
    return torch.bincount((target * class_count + predicted).flatten(), minlength=class_count**2).view(class_count, -1)


def compute_mean_iou(confusions):
    confusions = confusions.double()
    return (confusions.diag() / (confusions.sum(0) + confusions.sum(1) - confusions.diag())).nanmean()


def compute_mcc(confusions):
    confusions = confusions.double()
    total, actual, predicted = confusions.sum(), confusions.sum(1), confusions.sum(0)
    variances = (total**2 - actual @ actual) * (total**2 - predicted @ predicted)
    return (confusions.trace() * total - actual @ predicted) / variances.sqrt()


def evaluate_segmentation(batches):
    confusions = sum(count_confusions(logits.argmax(1), target, logits.shape[1]) for logits, target in batches)
    return {"iou": compute_mean_iou(confusions)}


def evaluate_language_model(batches):
    loss = correct_count = token_count = 0
    for logits, target in batches:
        loss += cross_entropy(logits, target, reduction="none").sum(dtype=torch.float32)
        correct_count += (logits.argmax(1) == target).sum()
        token_count += len(target)
    return {"log_loss": loss / token_count, "acc": correct_count / token_count}


def evaluate_top_k(batches):
    hits = sum((logits.topk(5).indices == target[:, None]).sum(0) for logits, target in batches)
    sample_count = sum(len(target) for _, target in batches)
    return {"top1": hits[0] / sample_count, "top5": hits.sum() / sample_count}


def evaluate_depth(batches):
    sums = 0
    for predicted, target in batches:
        target = target.float()
        error = predicted - target
        sums += torch.stack([error @ error, error.abs().sum(), target.sum(), target @ target]).double()
    squared_error, absolute_error, mean, mean_square = sums / sum(len(target) for _, target in batches)
    return {"rmse": squared_error.sqrt(), "mae": absolute_error, "r2": 1 - squared_error / (mean_square - mean**2)}


def compute_ranking_metrics(scores, is_positive):
    """Return exact, tie-aware AUROC, AUPRC and FPR at 95% recall along the last axis, averaged over the other."""
    keys, order = (-scores).contiguous().sort()
    is_positive = is_positive.gather(-1, order)
    tie_starts, tie_ends = torch.searchsorted(keys, keys), torch.searchsorted(keys, keys, right=True)
    tp = is_positive.cumsum(-1).gather(-1, tie_ends - 1)
    positives = tp[..., -1].double()
    negatives = scores.shape[-1] - positives
    outranked = ((tie_starts + tie_ends) * is_positive).sum(-1) / (2 * positives) - positives / 2
    index = torch.searchsorted(tp, (0.95 * positives).ceil().long()[..., None])
    return {
        "auroc": (1 - outranked / negatives).mean(),
        "auprc": ((tp * is_positive / tie_ends).sum(-1) / positives).mean(),
        "fpr_at_recall": ((tie_ends.gather(-1, index) - tp.gather(-1, index))[..., 0] / negatives).mean(),
    }


def evaluate_ranking(batches):
    scores, target = map(torch.cat, zip(*batches))
    return compute_ranking_metrics(scores, target.bool())


def evaluate_default_set(task, batches):
    """Takes logits in a multiclass task, and otherwise probabilities."""
    scores, target = map(torch.cat, zip(*batches))
    if task == "multiclass":
        classes = torch.arange(scores.shape[1], device=scores.device)
        confusions = count_confusions(scores.argmax(1), target, len(classes))
        f1 = 2 * confusions.diag() / (confusions.sum(0) + confusions.sum(1))
        scores, target = scores.softmax(1, dtype=torch.float32), target[:, None] == classes
    else:
        predicted, target = scores > 0.5, target.bool()
        tp, predicted_positives, positives = (predicted & target).sum(0), predicted.sum(0), target.sum(0)
        f1 = 2 * tp / (predicted_positives + positives)
        tp, fp, fn = tp.sum(), (predicted_positives - tp).sum(), (positives - tp).sum()
        confusions = torch.stack([target.numel() - tp - fp - fn, fp, fn, tp]).view(2, 2)
    values = {"acc": confusions.diag().sum() / confusions.sum(), "f1": f1.mean(), "mcc": compute_mcc(confusions)}
    return values | compute_ranking_metrics(scores.t(), target.t())
