"""The lines of a write-ahead log, version 1: a report with its sequence number, and with its images inline."""

import base64
import copy
import json
import re

from trackmetrics.formats.json_fields import encode_json, get_field
from trackmetrics.formats.report import decode_report, encode_figure, encode_report
from trackmetrics.records import Image, TimestampedReport

VERSION = 1
_PREFIX = re.compile(rb'\{"version":%d,"sequence":(\d+),"time":(\d+),' % VERSION)


def encode_line(report: TimestampedReport) -> bytes:
    figures = [
        encode_figure(figure, base64.b64encode(figure.png).decode() if isinstance(figure, Image) else None)
        for figure in report.figures
    ]
    fields = {"version": VERSION, "sequence": report.sequence, **encode_report(report, figures)}
    if report.model_id:
        fields["model_id"] = report.model_id
    return encode_json(fields).encode() + b"\n"


def decode_line(line: bytes) -> TimestampedReport:
    fields = json.loads(line)
    if get_field(fields, "version", int) != VERSION:
        raise ValueError(f"the line has version {fields['version']}, and this release reads {VERSION}")
    sequence, model_id = get_field(fields, "sequence", int), get_field(fields, "model_id", str, None)
    return copy.replace(decode_report(fields, base64.b64decode), sequence=sequence, model_id=model_id)


def decode_prefix(line: bytes) -> tuple[int, int]:
    """Return ``(sequence, time)`` without parsing the rest of the line, or zeros if the line is damaged."""
    match = _PREFIX.match(line)
    return (int(match[1]), int(match[2])) if match else (0, 0)
