"""Expected metric values in float64, from scikit-learn, SciPy or the definition."""

import math
import warnings
from functools import cached_property, partial

import numpy as np
import sklearn
from scipy import special, stats
from sklearn import metrics as sk


def compute_log_odds(logits):
    """Return one-vs-rest log-odds. Sorting the other classes makes ties independent of the class order."""
    logits = logits.clip(-1e37, 1e37)
    columns = []
    for column in range(logits.shape[1]):
        others = np.sort(np.delete(logits, column, 1), 1)
        columns.append(logits[:, column] - others[:, -1] - np.log(np.exp(others - others[:, -1:]).sum(1)))
    return np.stack(columns, 1)


def compute_auroc(truth, scores, sample_weight):
    return sk.roc_auc_score(truth, scores, sample_weight=sample_weight) if 0 < truth.sum() < len(truth) else math.nan


def compute_auprc(truth, scores, sample_weight):
    return sk.average_precision_score(truth, scores, sample_weight=sample_weight) if truth.any() else math.nan


def compute_fpr_at_recall(truth, scores, sample_weight, recall_level=0.95, pos_label=1):
    if not 0 < truth.sum() < len(truth):
        return math.nan
    fpr, tpr, _ = sk.roc_curve(truth == pos_label, scores, sample_weight=sample_weight, drop_intermediate=False)
    return fpr[np.argmax(tpr >= recall_level)]


def compute_constrained_maximum(constrained_index, truth, scores, sample_weight, level):
    """Return the highest of precision and recall where the other, at `constrained_index`, reaches `level`."""
    if not truth.any():
        return math.nan
    curve = np.array(sk.precision_recall_curve(truth, scores, sample_weight=sample_weight)[:2])[:, :-1]
    return curve[1 - constrained_index, curve[constrained_index] >= level].max(initial=0)


def compute_specificity(truth, predicted, sample_weight):
    return sk.recall_score(~truth, ~predicted, sample_weight=sample_weight, zero_division=0)


def compute_pearson(truth, predicted, sample_weight):
    if (sample_weight == 1).all():
        return stats.pearsonr(truth, predicted)[0]
    covariance = np.cov(truth, predicted, aweights=sample_weight, ddof=0)
    return covariance[0, 1] / np.sqrt(covariance[0, 0] * covariance[1, 1])


def compute_weighted_ranks(values, weights):
    """Return the weight below each value plus half the weight tied with it: the mid-rank among repeated rows."""
    _, indices = np.unique(values, return_inverse=True)
    tied_weights = np.bincount(indices, weights)
    return (tied_weights.cumsum() - tied_weights / 2)[indices]


def compute_spearman(truth, predicted, sample_weight):
    if (sample_weight == 1).all():
        return stats.spearmanr(truth, predicted)[0]
    return compute_pearson(*(compute_weighted_ranks(side, sample_weight) for side in (truth, predicted)), sample_weight)


def average_defined(values, weights, average):
    """Average the `values` that are not NaN, with `weights` if `average` is "weighted"."""
    values, weights = np.array(values, float), np.array(weights, float)
    if average is None:
        return values
    defined = ~np.isnan(values)
    if not defined.any():
        return math.nan
    is_weighted = average == "weighted" and weights[defined].any()
    return np.average(values[defined], weights=weights[defined] if is_weighted else None)


RANKING_FUNCTIONS = {
    "auroc": compute_auroc,
    "auprc": compute_auprc,
    "fpr_at_recall": compute_fpr_at_recall,
    "recall_at_precision": partial(compute_constrained_maximum, 0),
    "precision_at_recall": partial(compute_constrained_maximum, 1),
}
DECISION_FUNCTIONS = {
    "acc": sk.accuracy_score,
    "hamming_loss": sk.hamming_loss,
    "precision": sk.precision_score,
    "recall": sk.recall_score,
    "f1": sk.f1_score,
    "dice": sk.f1_score,
    "kappa": sk.cohen_kappa_score,
    "fbeta": sk.fbeta_score,
    "jaccard": sk.jaccard_score,
    "iou": sk.jaccard_score,
    "specificity": compute_specificity,
    "balanced_accuracy": sk.balanced_accuracy_score,
    "mcc": sk.matthews_corrcoef,
}
REGRESSION_FUNCTIONS = {
    "mse": sk.mean_squared_error,
    "rmse": sk.root_mean_squared_error,
    "mae": sk.mean_absolute_error,
    "r2": sk.r2_score,
    "pearson": compute_pearson,
    "spearman": compute_spearman,
}


class Oracle:
    """Metrics of `scores` of shape (n,) or (n, columns). `sample_weight` has shape (n,) or that of `targets`."""

    def __init__(self, task, scores, targets, sample_weight=None, ignore_index=-100):
        self.task, self.is_multiclass = task, task == "multiclass"
        self.dtype = np.float64 if scores.element_size() == 8 else np.float32
        sample_count = len(scores)
        scores, targets = scores.double().numpy().reshape(sample_count, -1), targets.double().numpy()
        weights = np.ones(sample_count) if sample_weight is None else sample_weight.double().numpy()
        weights = np.broadcast_to(weights.reshape(sample_count, -1), scores.shape)
        labelled = ~np.isnan(targets) if task == "regression" else targets != ignore_index
        valid = labelled.reshape(sample_count, -1) & (weights > 0)
        rows = valid.any(1)
        self.scores, self.targets, self.weights, self.valid = scores[rows], targets[rows], weights[rows], valid[rows]
        self.columns = range(scores.shape[1])
        self.ignored_class = ignore_index if self.is_multiclass else None
        self.truth = self.targets[:, None] == self.columns if self.is_multiclass else self.targets == 1
        self.truth = self.truth.reshape(self.scores.shape)
        self.from_logits = ((self.scores < 0) | (self.scores > 1))[self.valid].any()

    @cached_property
    def probabilities(self):
        if not self.from_logits:
            return self.scores
        return special.softmax(self.scores.clip(-1e30, 1e30), 1) if self.is_multiclass else special.expit(self.scores)

    @cached_property
    def ranking_keys(self):
        if self.is_multiclass and self.from_logits:
            return compute_log_odds(self.scores)
        return self.scores.clip(-1e308, 1e308)

    def compute_metric(self, key, **options):
        """Return the value of the metric whose result key is `key`, under a descriptor's `options`."""
        for option in ("task", "num_classes", "num_labels", "num_outputs"):
            options.pop(option, None)
        with warnings.catch_warnings(), sklearn.config_context(skip_parameter_validation=True):
            warnings.simplefilter("ignore")
            if key in RANKING_FUNCTIONS:
                return self._average_columns(RANKING_FUNCTIONS[key], self.ranking_keys, **options)
            if key in DECISION_FUNCTIONS:
                return self._compute_decision_metric(key, **options)
            if key in REGRESSION_FUNCTIONS:
                return self._compute_regression_metric(key, **options)
            return getattr(self, f"_compute_{key}")(**options)

    def compute_table(self, specs):
        return {name: self.compute_metric(spec.key, **spec.options) for name, spec in specs.items()}

    def _average_columns(self, function, values, average="macro", classes=None, absent_classes=(), **options):
        def compute_pooled(columns):
            valid = self.valid[:, columns]
            truth, predicted, weights = (array[:, columns][valid] for array in (self.truth, values, self.weights))
            return function(truth, predicted, sample_weight=weights, **options)

        selected = list(classes or self.columns)
        included = [column for column in selected if column != self.ignored_class and self.valid[:, column].any()]
        if average == "micro" or self.task == "binary":
            return compute_pooled(included)
        column_values = [
            compute_pooled([column])
            if column in included and (average is None or column not in absent_classes)
            else math.nan
            for column in selected
        ]
        return average_defined(column_values, (self.truth * self.weights)[:, selected].sum(0), average)

    def _convert_threshold(self, probability):
        """Return `probability` on the scale of the scores, rounded to their dtype."""
        return np.asarray(special.logit(probability) if self.from_logits else probability, self.dtype).astype(float)

    def _compute_decision_metric(self, key, threshold=0.5, k=1, **options):
        function = DECISION_FUNCTIONS[key]
        is_pooled = key in ("acc", "hamming_loss", "mcc", "kappa") and "average" not in options
        options |= {"average": "micro"} if is_pooled else {}
        if not self.is_multiclass:
            return self._average_columns(function, self.scores > self._convert_threshold(threshold), **options)
        top_classes = np.argsort(-self.scores, 1, kind="stable")[:, :k]
        predicted = np.where((top_classes == self.targets[:, None]).any(1), self.targets, top_classes[:, 0])
        if "classes" not in options and (is_pooled or key == "balanced_accuracy"):
            kappa_options = {"labels": self.columns, "weights": options.get("weights")} if key == "kappa" else {}
            return function(self.targets, predicted, sample_weight=self.weights[:, 0], **kappa_options)
        if key in ("acc", "hamming_loss", "balanced_accuracy"):
            function = sk.recall_score
        present = self.targets if key == "balanced_accuracy" else np.append(self.targets, predicted)
        absent = set(self.columns) - set(present.tolist())
        value = self._average_columns(function, predicted[:, None] == self.columns, absent_classes=absent, **options)
        return 1 - value if key == "hamming_loss" else value

    def _compute_binned_auprc(self, threshold=100, **options):
        edges = np.arange(1, threshold) / (threshold - 1) if isinstance(threshold, int) else threshold[1:]
        if self.is_multiclass and self.from_logits:
            bin_indices = np.searchsorted(edges, self.probabilities, "right")
        else:
            bin_indices = np.searchsorted([self._convert_threshold(edge) for edge in edges], self.scores, "right")
        return self._average_columns(compute_auprc, bin_indices, **options)

    def _compute_exact_match(self, threshold=0.5):
        matches = (((self.scores > self._convert_threshold(threshold)) == self.truth) | ~self.valid).all(1)
        return np.average(matches, weights=self.weights[:, 0])

    def _compute_log_loss(self):
        weights = self.weights[:, 0] if self.is_multiclass else self.weights[self.valid]
        if self.is_multiclass and self.from_logits:
            return -np.average(special.log_softmax(self.scores.clip(-math.inf, 1e30), 1)[self.truth], weights=weights)
        if self.from_logits:
            margins = np.where(self.truth, self.scores, -self.scores)[self.valid]
            return -np.average(special.log_expit(margins), weights=weights)
        if self.is_multiclass:
            return sk.log_loss(self.targets, self.scores, sample_weight=weights, labels=self.columns)
        return sk.log_loss(self.truth[self.valid], self.scores[self.valid], sample_weight=weights, labels=[False, True])

    def _compute_perplexity(self):
        return np.exp(self._compute_log_loss())

    def _compute_normalized_entropy(self):
        weights = self.weights * self.valid
        positives, totals = (self.truth * weights).sum(0), weights.sum(0)
        if self.is_multiclass:
            return self._compute_log_loss() / stats.entropy(positives)
        entropies = stats.entropy([positives, totals - positives])
        return self._compute_log_loss() / np.average(entropies[totals > 0], weights=totals[totals > 0])

    def _compute_brier(self):
        if self.is_multiclass:
            weights = self.weights[:, 0]
            return sk.brier_score_loss(self.targets, self.probabilities, sample_weight=weights, labels=self.columns)
        truth, probabilities, weights = (array[self.valid] for array in (self.truth, self.probabilities, self.weights))
        return sk.brier_score_loss(truth, probabilities, sample_weight=weights)

    def _compute_ece(self, bins=15):
        confidence, correct, weights = (array[self.valid] for array in (self.probabilities, self.truth, self.weights))
        if self.is_multiclass:
            confidence, correct = self.probabilities.max(1), self.scores.argmax(1) == self.targets
            weights = self.weights[:, 0]
        edges = (np.arange(1, bins) / bins).astype(np.float64 if self.from_logits else self.dtype)
        bin_indices = np.searchsorted(edges, confidence, "right")
        return abs(np.bincount(bin_indices, weights * (correct - confidence))).sum() / weights.sum()

    def _compute_regression_metric(self, key, multioutput="uniform_average"):
        values, variations = [], []
        for column, valid in enumerate(self.valid.T):
            arrays = self.targets.reshape(self.scores.shape), self.scores, self.weights
            truth, predicted, weights = (array[valid, column] for array in arrays)
            values.append(
                REGRESSION_FUNCTIONS[key](truth, predicted, sample_weight=weights) if len(truth) else math.nan
            )
            variations.append(weights @ (truth - weights @ truth / weights.sum()) ** 2)
        average = {"uniform_average": "macro", "variance_weighted": "weighted", "raw_values": None}[multioutput]
        return average_defined(values, variations, average)


def compute_expected_defaults(task, scores, targets, sample_weight=None):
    """Return the expected values of the default metrics of `task`."""
    keys = "pearson spearman r2 mse rmse" if task == "regression" else "auroc auprc acc f1 mcc"
    oracle = Oracle(task, scores, targets, sample_weight)
    return {key: float(oracle.compute_metric(key)) for key in keys.split()}
