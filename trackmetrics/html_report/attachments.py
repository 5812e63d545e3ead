"""Reads the figures, tables and summary that a directory holds for one epoch."""

import json
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from trackmetrics.formats import directory as directory_format
from trackmetrics.formats.json_fields import JsonObject, get_field, get_strings
from trackmetrics.formats.ledger import DamagedLine, Entry, SearchFilter
from trackmetrics.formats.report import decode_figure, decode_numbers
from trackmetrics.records import Number, Table
from trackmetrics.sinks.rendering import render_png


@dataclass
class Attachments:
    """`images` holds PNG data by key."""

    summary: dict[str, Number] = field(default_factory=dict)
    images: dict[str, bytes] = field(default_factory=dict)
    tables: dict[str, Table] = field(default_factory=dict)


def read_attachments(directory: Path, closing_entries: Sequence[Entry], with_figures: bool) -> Attachments:
    """Return what was logged with `closing_entries`. Damaged parts are left out with a warning."""
    attachments = Attachments()
    for file, fields in _iterate_reports(directory, closing_entries):
        read_image = partial(directory_format.read_image, file.parent)
        try:
            attachments.summary |= decode_numbers(fields, "summary")
            for figure in get_field(fields, "figures", list) if with_figures else ():
                if (image_name := get_field(figure, "file", str, None)) and (file.parent / image_name).exists():
                    attachments.images[get_field(figure, "key", str)] = read_image(image_name)
                elif isinstance(record := decode_figure(figure, read_image), Table):
                    attachments.tables[record.key] = record
                else:  # The process that logged it has not drawn it yet, or was killed before it could.
                    attachments.images[record.key] = render_png(record)
        except ValueError as error:
            warnings.warn(f"{file}: figures are left out: {error}", RuntimeWarning, stacklevel=2)
    return attachments


def _iterate_reports(directory: Path, entries: Sequence[Entry]) -> Iterator[tuple[Path, JsonObject]]:
    """Yield the reports at the steps of `entries`, except those of earlier attempts, which precede them."""
    positions = {(entry.phase, entry.epoch, entry.step) for entry in entries}
    entry_ids = {entry.id for entry in entries}

    def match_report(fields: JsonObject) -> tuple[JsonObject, bool] | None:
        phase, epoch = get_field(fields, "phase", str, None), get_field(fields, "epoch", int, None)
        if (phase, epoch, get_field(fields, "step", int)) not in positions:
            return None
        logged_ids = (get_field(json.loads(text), "id", int) for text in get_strings(fields, "ledger"))
        return fields, not entry_ids.isdisjoint(logged_ids)

    search = SearchFilter(((b'"step": ', *(b'"step":%d,' % step for _, _, step in positions)),))
    has_started = False
    for file in directory_format.find_record_files(directory):
        for _, match in directory_format.read_lines(file, match_report, search):
            if match and not isinstance(match, DamagedLine) and (has_started := has_started or match[1]):
                yield file, match[0]
