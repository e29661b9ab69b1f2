"""Each package imports only from those below it, and no modules import each other."""

import ast
from graphlib import TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

ROOT = Path(__file__).parents[2] / "python"
# From the bottom up. The packages of one level must not import each other.
LEVELS = [
    {"progress"},
    {"runtime"},
    {"ops"},
    {"gguf", "compat"},
    {"transformers"},
    {"vllm", "bench"},
    {"cli"},
    {"__main__"},
]
LEVEL_OF = {name: level for level, names in enumerate(LEVELS) for name in names}
# The top package's entry points import the model layer on first use, since the ops need only PyTorch.
ENTRY_POINTS = {"ferrule", "ferrule.models", "ferrule.migrate"}
PATHS = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (ROOT / "ferrule").rglob("*.py")
}


def import_statements(node, with_lazy):
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.Import | ast.ImportFrom):
            yield child
        elif with_lazy or not isinstance(child, ast.FunctionDef):
            yield from import_statements(child, with_lazy)


def imports_of(module):
    path = PATHS[module]
    package = module if path.name == "__init__.py" else module.rpartition(".")[0]
    for node in import_statements(ast.parse(path.read_text()), with_lazy=module not in ENTRY_POINTS):
        for alias in node.names:
            if isinstance(node, ast.Import):
                yield alias.name
            else:
                source = resolve_name("." * node.level + (node.module or ""), package)
                yield f"{source}.{alias.name}" if f"{source}.{alias.name}" in PATHS else source


IMPORTS = {module: set(imports_of(module)) for module in PATHS}
OWN_IMPORTS = {module: {name for name in names if name.split(".")[0] == "ferrule"} for module, names in IMPORTS.items()}


def level_of(module):
    """The entry points stand on `gguf` and what is below it."""
    return LEVEL_OF["gguf"] + 0.5 if module in ENTRY_POINTS else LEVEL_OF[module.split(".")[1]]


def is_allowed(module, imported):
    is_inside = module.split(".")[:2] == imported.split(".")[:2] or {module, imported} <= ENTRY_POINTS
    return is_inside or level_of(imported) < level_of(module)


def test_no_modules_import_each_other():
    TopologicalSorter(OWN_IMPORTS).prepare()


def test_no_package_imports_upward():
    assert not [
        (module, name) for module, names in OWN_IMPORTS.items() for name in names if not is_allowed(module, name)
    ]


def test_the_gguf_package_knows_no_model():
    for module, path in PATHS.items():
        if module.startswith("ferrule.gguf"):
            assert "nn.Module" not in path.read_text(), module
            # A file's tokenizer is a subclass of Transformers'.
            if not module.startswith("ferrule.gguf.tokenizer"):
                assert not [name for name in IMPORTS[module] if name.split(".")[0] == "transformers"], module
