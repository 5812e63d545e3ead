"""Shows a container without logging it: as an HTML table, and as figures."""

import base64
import html
import math

lazy from matplotlib.figure import Figure

from trackmetrics.containers.node import Node, report_invalid_batches
from trackmetrics.containers.reading import ProgressFormatter, get_view
from trackmetrics.functional.html_tables import format_html_table
from trackmetrics.functional.results import convert_to_public
from trackmetrics.records import Plot
from trackmetrics.reporting.figures import create_epoch_figures
lazy from trackmetrics.sinks import drawing


class FigureSet(dict[str, "Figure"]):
    """Matplotlib figures by name. A notebook shows them all."""

    def _repr_html_(self) -> str | None:
        images = {name: base64.b64encode(drawing.encode_png(figure)).decode() for name, figure in self.items()}
        tags = [f'<img alt="{html.escape(name)}" src="data:image/png;base64,{data}">' for name, data in images.items()]
        return "".join(tags) or None


def create_figure_set(root: Node) -> FigureSet:
    """Collective: draw the plots that `epoch_end` would log."""
    with root.lock():
        report_invalid_batches(nodes := root.drain_and_synchronize("plot()", False))
        views = {path: get_view(node, "avg") for path, node in nodes.items()}
    return FigureSet(
        (record.key, drawing.create_figure(record))
        for path, node in nodes.items()
        for record in create_epoch_figures("/".join(path), node.plan, views[path], node.class_names)
        if isinstance(record, Plot)
    )


def format_container_html(root: Node, class_name: str) -> str:
    """Return a table of `val` and `avg` from what this rank knows, without a collective."""
    last_values, averages = ProgressFormatter().read_values(root)
    rows = (
        ["/".join(path) or "value", *map(convert_to_public, (last_values.get(path, math.nan), average))]
        for path, average in averages.items()
    )
    rank_count = root.ranks.get_world_size()
    scope = f", as known to rank {root.ranks.get_rank()} of {rank_count}" if rank_count > 1 else ""
    return format_html_table(["metric", "val", "avg"], rows, class_name + scope)
