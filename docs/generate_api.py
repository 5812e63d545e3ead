"""Writes api.md from the signatures and docstrings of the public names. ``make docs`` runs this."""

import annotationlib
import importlib
import inspect
import re
import textwrap
from pathlib import Path

import trackmetrics
from trackmetrics.containers.base import Container
from trackmetrics.containers.group import ContainerGroup
from trackmetrics.sinks.base import TrackerSink

BASE_CLASSES = [Container, ContainerGroup]  # They are not exported, but public classes inherit their methods.
INTERNAL_NAMES = {"add_terms", "TimestampedReport"}
PAGE_PATH = Path(__file__).with_name("api.md")
MODULE_NAMES = [
    "trackmetrics",
    "trackmetrics.functional",
    "trackmetrics.sinks",
    "trackmetrics.records",
    "trackmetrics.frameworks.lightning",
    "trackmetrics.frameworks.huggingface",
    "trackmetrics.frameworks.accelerate",
    "trackmetrics.frameworks.ultralytics",
]
INTRODUCTION = """# API reference

`make docs` generates this page from the docstrings. In the examples, `tensor` is `torch.tensor`, and the names of
`trackmetrics` and `trackmetrics.functional` are imported. A call marked as collective must be made on every rank.
"""


def format_docstring(docstring):
    """Convert Google-style sections to lists, and doctests to code blocks."""
    blocks = []
    for block in docstring.split("\n\n"):
        heading, _, body = block.partition("\n")
        if block.startswith(">>>"):
            block = f"```pycon\n{block}\n```"
        elif heading in ("Args:", "Attributes:", "Raises:", "Returns:"):
            items = re.split(r"\n(?=\S)", textwrap.dedent(body))
            items = [re.sub(r"^([\w*, ]+):", r"`\1`:", " ".join(item.split())) for item in items]
            block = f"{heading}\n\n" + "\n".join(f"- {item}" for item in items)
        blocks.append(block if block.startswith("```") else block.replace("``", "`"))
    return "\n\n".join(blocks)


def format_signature(name, value):
    """Return the parameters with their defaults. Annotations are left to the editor."""
    signature = inspect.signature(value, annotation_format=annotationlib.Format.STRING)
    parameters = dict(signature.parameters)
    # The signature of a descriptor has its options, but not the metric that it wraps.
    if inspect.isclass(value) and "__signature__" in vars(value):
        _, *declared = inspect.signature(value.__init__).parameters.values()
        if leading := {one.name: one for one in declared if one.kind is one.POSITIONAL_OR_KEYWORD}:
            options = {key: one.replace(kind=one.KEYWORD_ONLY) for key, one in parameters.items()}
            parameters = leading | options | leading
    parameters = [one.replace(annotation=one.empty) for key, one in parameters.items() if key != "self"]
    return name + re.sub(r"=\([^()]{60,}\)", "=(...)", str(inspect.Signature(parameters)))


def is_own(value):
    return getattr(value, "__module__", "").startswith("trackmetrics")


def get_docstring(value):
    """Return the docstring that `value` itself has, and not an inherited one."""
    return inspect.cleandoc(value.__doc__ or "")


class Reference:
    """Each object is described once, and later names refer to it."""

    def __init__(self):
        self.blocks, self._first_names = [INTRODUCTION.strip()], {}

    def add_module(self, module):
        self.blocks += [f"## {module.__name__}", format_docstring(get_docstring(module))]
        for base in BASE_CLASSES if module is trackmetrics else ():
            self._add_object(base.__name__, base)
        names = getattr(module, "__all__", None) or [
            name
            for name, value in vars(module).items()
            if not name.startswith("_") and callable(value) and value.__module__ == module.__name__
        ]
        for name in sorted(names, key=lambda name: (name.lower(), name)):
            if name not in INTERNAL_NAMES and not inspect.ismodule(value := getattr(module, name)):
                self._add_object(name, value)

    def _add_object(self, name, value):
        if id(value) in self._first_names:
            if (first_name := self._first_names[id(value)]) != name:
                self.blocks += [f"### {name}", f"The same as `{first_name}`."]
            return
        self._first_names[id(value)] = name
        is_enumeration = hasattr(value, "__members__")
        has_signature = inspect.isfunction(value) or (
            inspect.isclass(value)
            and value not in BASE_CLASSES
            and not is_enumeration
            and not issubclass(value, BaseException | dict)
        )
        self.blocks.append(f"### {name}")
        if has_signature:
            self.blocks.append(f"`{format_signature(name, value)}`")
        bases = [base for base in getattr(value, "__bases__", ()) if is_own(base) and not issubclass(base, TrackerSink)]
        if all(base.__doc__ != value.__doc__ for base in bases):
            self.blocks.append(format_docstring(get_docstring(value)))
        if bases:
            self.blocks.append(f"Extends {' and '.join(f'`{base.__name__}`' for base in bases)}.")
        if is_enumeration:
            self.blocks.append("Members: " + ", ".join(f"`{member}`" for member in value.__members__) + ".")
        elif inspect.isclass(value) and not issubclass(value, TrackerSink):  # Only delivery calls its methods.
            self._add_members(value)

    def _add_members(self, cls):
        for name, member in vars(cls).items():
            function = getattr(member, "fget", None) or getattr(member, "__func__", member)
            if not name.startswith("_") and inspect.isfunction(function) and function.__doc__:
                label = name if isinstance(member, property) else format_signature(name, getattr(cls, name))
                self.blocks += [f"#### `{cls.__name__}.{label}`", format_docstring(get_docstring(function))]


def generate_page():
    reference = Reference()
    for name in MODULE_NAMES:
        reference.add_module(importlib.import_module(name))
    return "\n\n".join(filter(None, reference.blocks)) + "\n"


if __name__ == "__main__":
    PAGE_PATH.write_text(generate_page())
