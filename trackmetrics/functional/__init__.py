"""Metric descriptors, and one-shot functions.

A descriptor names a metric and its options, and holds no data. Those with a task in their name are for that task, and
the others take it from their container or from `task`, `num_classes` or `num_labels`. All take these options:

- `name`: the key in results and logs.
- `ignore_index`, `from_logits`: as on the container, with which they must agree.
- `average`, `classes`, `threshold`, `k`, where they apply. `average` and `threshold` default to the container's.
"""

from trackmetrics.functional.calibration import *  # noqa: F403
from trackmetrics.functional.classification import *  # noqa: F403
from trackmetrics.functional.counting import *  # noqa: F403
from trackmetrics.functional.descriptor import MetricFunc as MetricFunc
from trackmetrics.functional.ranking import *  # noqa: F403
from trackmetrics.functional.regression import *  # noqa: F403
from trackmetrics.functional.state import MetricState as MetricState
