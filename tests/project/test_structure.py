"""Static rules for the package: the direction of imports, who assigns attributes, and who inspects array types."""

import ast
import graphlib
import subprocess
import sys
from pathlib import Path

import pytest

import trackmetrics

PACKAGE_DIRECTORY = Path(trackmetrics.__file__).parent
LAYERS = [
    "backends",
    "inputs",
    "statistics",
    "functional",
    "inference",
    "state",
    "records",
    "distributed",
    "formats",
    "delivery",
    "sinks",
    "history",
    "reporting",
    "analysis",
    "html_report",
    "containers",
    "experiment",
    "frameworks",
    "cli",
    "__main__",
    "__init__",
]
ALLOWED_IMPORTS = {"records": set(), "delivery": {"records", "formats"}, "sinks": {"records", "formats", "delivery"}}
# Variables that hold third-party objects, by module, where the attribute's name does not show it.
THIRD_PARTY_OWNERS = {
    "frameworks/padding": {"duplicate", "self._batch_sampler"},
    "distributed/connection": {"options"},
    "functional/classification": {"evaluate"},
    "functional/results": {"tensor"},
    "functional/wrapped": {"part"},
    "sinks/registry": {"owner"},
}
ARRAY_TYPES = {"np.ndarray", "np.generic", "numpy.ndarray", "ndarray", "torch.Tensor", "Tensor"}


def parse_modules():
    """Return each file's syntax tree by its path in the package, such as ``inputs/batch``."""
    files = sorted(PACKAGE_DIRECTORY.rglob("*.py"))
    return {
        file.relative_to(PACKAGE_DIRECTORY).with_suffix("").as_posix(): ast.parse(file.read_text()) for file in files
    }


MODULES = parse_modules()


def find_imported_modules(tree):
    """Yield the package's modules that `tree` imports, also lazily, in functions or under ``TYPE_CHECKING``."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), f"relative import: {ast.unparse(node)}"
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for root, *parts in (f"{prefix}{alias.name}".split(".") for alias in node.names):
                if root == "trackmetrics":
                    candidates = [parts, [*parts, "__init__"], parts[:-1], [*parts[:-1], "__init__"]]
                    yield next(name for name in map("/".join, candidates) if name in MODULES)


def get_layer(module):
    return module.partition("/")[0]


def test_files_have_no_import_cycle():
    graph = {module: set(find_imported_modules(tree)) for module, tree in MODULES.items()}
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        pytest.fail(f"import cycle: {' <- '.join(error.args[1])}")


def test_layers_import_only_lower_layers():
    violations = []
    for module, tree in MODULES.items():
        layer = get_layer(module)
        allowed = ALLOWED_IMPORTS.get(layer, set(LAYERS[: LAYERS.index(layer)])) | {layer}
        violations += [f"{module} -> {name}" for name in find_imported_modules(tree) if get_layer(name) not in allowed]
    assert not violations, "\n".join(violations)


def find_attribute_assignments(tree):
    """Yield ``(node, owner, attribute)`` for assignments and deletions. `attribute` is None if it is computed."""
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(value=owner, attr=attribute, ctx=ast.Store() | ast.Del()):
                yield node, owner, attribute
            case ast.Call(func=ast.Name("setattr") | ast.Attribute(attr="__setattr__"), args=[owner, name, _]):
                yield node, owner, getattr(name, "value", None) if isinstance(name, ast.Constant) else None
            case ast.Subscript(value=ast.Call(func=ast.Name("vars"), args=[owner]), ctx=ast.Store()):
                yield node, owner, None
            case ast.Attribute(value=ast.Call(func=ast.Name("vars"), args=[owner]), attr="update"):
                yield node, owner, None


def is_own_instance(owner):
    return isinstance(owner, ast.Name) and owner.id in ("self", "cls")


def find_declared_attributes(tree):
    """Return the attributes that the classes in `tree` declare, in their bodies or on ``self``."""
    names = {attribute for _, owner, attribute in find_attribute_assignments(tree) if is_own_instance(owner)}
    for class_node in (node for node in ast.walk(tree) if isinstance(node, ast.ClassDef)):
        for statement in class_node.body:
            for target in getattr(statement, "targets", [getattr(statement, "target", None)]):
                names |= {target.id} if isinstance(target, ast.Name) else set()
    return names - {None}


def test_no_module_assigns_attributes_of_another():
    """An attribute that no class of the package declares belongs to a third-party object."""
    declared = {module: find_declared_attributes(tree) for module, tree in MODULES.items()}
    package_attributes = set().union(*declared.values())
    violations = []
    for module, tree in MODULES.items():
        imported_names = {alias.asname or alias.name for alias in ast.walk(tree) if isinstance(alias, ast.alias)}
        for node, owner, attribute in find_attribute_assignments(tree):
            if ast.unparse(owner) in THIRD_PARTY_OWNERS.get(module, ()):
                continue
            is_foreign = attribute is None or attribute in package_attributes - declared[module]
            if not is_own_instance(owner) and (is_foreign or ast.unparse(owner) in imported_names):
                violations.append(f"{module}.py:{node.lineno}: {ast.unparse(node)}")
    assert not violations, "\n".join(violations)


def find_array_type_checks(tree):
    for node in ast.walk(tree):
        match node:
            case ast.Call(func=ast.Name("isinstance"), args=[_, types]) | ast.MatchClass(cls=types):
                pass
            case ast.Compare():
                types = ast.Tuple([side for side in (node.left, *node.comparators) if not isinstance(side, ast.Call)])
            case ast.Call(func=ast.Attribute(attr="is_tensor")):
                types = ast.Name("Tensor")
            case _:
                continue
        if any(ast.unparse(part) in ARRAY_TYPES for part in ast.walk(types) if isinstance(part, ast.expr)):
            yield node


def test_only_backends_and_input_conversion_check_array_types():
    violations = [
        f"{module}.py:{node.lineno}: {ast.unparse(node)}"
        for module, tree in MODULES.items()
        if get_layer(module) != "backends" and module != "inputs/conversion"
        for node in find_array_type_checks(tree)
    ]
    assert not violations, "\n".join(violations)


def test_import_and_update_load_no_tracker_or_plotting_library():
    program = """
import sys, trackmetrics as tm
metrics = tm.binary_metrics()
metrics.update([0.9], [1])
metrics.log_to(None, epoch_end=True)
print(*sys.modules)
"""
    loaded = set(subprocess.check_output([sys.executable, "-c", program], text=True, timeout=120).split())
    assert "trackmetrics" in loaded
    assert not loaded & {"wandb", "mlflow", "tensorboard", "matplotlib", "torchmetrics", "lightning", "transformers"}
    assert "pandas" not in loaded
