"""The packages' public names, and the import rules of ``docs/architecture.md``."""

import ast
import os
import re
import subprocess
import sys
from collections import defaultdict
from graphlib import TopologicalSorter
from pathlib import Path

import pytest
from huggingface_hub import constants, hf_hub_download

import captioning
import relgraph
from captioning.config import TASKS
from relgraph.devices import CPU
from relgraph.locating.config import LocatorConfig
from relgraph.regions.backbone import photo_dtype
from relgraph.regions.config import OWL_VIT, SIGLIP
from relgraph.relations.config import RelationConfig
from relgraph.runs.settings import load_task_config, shipped_configs

ROOT = Path(__file__).parent.parent
PACKAGES = ("relgraph", "captioning")
# These top-level files use their package's folders, so each counts as a folder of its own.
ABOVE = {
    *(("relgraph", name) for name in ("pipeline", "extraction", "evaluation", "graph_job")),
    *(("relgraph", name) for name in ("selection", "sharing", "text")),
    ("relgraph", "from_boxes"),
    *(("captioning", name) for name in ("captioner", "caption_job")),
}


@pytest.mark.parametrize(
    "package", [relgraph, relgraph.nn, relgraph.training, captioning, captioning.nn]
)
def test_every_public_name_exists(package):
    assert all(getattr(package, name) is not None for name in package.__all__)
    assert not hasattr(package, "nothing")


@pytest.mark.slow
def test_help_and_score_import_no_pytorch(tmp_path):
    (tmp_path / "results.json").write_text('[{"image_id": "a.jpg", "caption": "a dog"}]')
    (tmp_path / "references.csv").write_text("image,caption\na.jpg,a dog\n")
    code = """
import contextlib, sys, captioning.cli, relgraph.cli
for program in (relgraph.cli, captioning.cli):
    for command in program.command_line().commands:
        with contextlib.suppress(SystemExit):
            program.main([command, "--help"])
sys.argv[1:] = ["score", "results.json", "--references", "references.csv"]
assert captioning.cli.main() == 0
assert "torch" not in sys.modules
"""
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True)
    assert "--xe.epochs" in printed and "CIDEr-D" in printed


@pytest.mark.slow
def test_what_pyg_has_not_imported_loads_on_first_use():
    code = """
import builtins, gc, sys
from relgraph.cli.console import quick_imports
plain = builtins.__import__
with quick_imports():
    import torch, torch_geometric as pyg
assert builtins.__import__ is plain and gc.isenabled()
assert not {"torch._dynamo", "torch_geometric.datasets", "transformers"} & set(sys.modules)
assert not pyg.is_torch_instance(1, torch.nn.ReLU)  # it looks in the compiler, which then loads
assert pyg.is_torch_instance(torch.compile(torch.nn.ReLU(), backend="eager"), torch.nn.ReLU)
assert "torch_geometric.datasets" not in sys.modules
assert pyg.datasets.KarateClub()[0].num_nodes == 34
"""
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.slow
@pytest.mark.hub
def test_the_default_commands_import_nothing_heavy_and_leave_no_temporary_file(tmp_path):
    if photo_dtype("auto", CPU, SIGLIP).is_floating_point:
        pytest.skip("this processor runs the networks through transformers")
    try:
        for name in (OWL_VIT, SIGLIP):
            hf_hub_download(name, "config.json")
    except Exception as error:
        pytest.skip(f"the default models cannot be downloaded: {type(error).__name__}")

    def imported(program, command, temporary):
        (temporary := tmp_path / temporary).mkdir()
        code = f"import sys, {program}.cli; assert not {program}.cli.main(); print(*sys.modules)"
        arguments = [command, ROOT / "captioning" / "demo.jpg", "--overwrite", "--device", "cpu"]
        places = {"TMPDIR": str(temporary), "XDG_CACHE_HOME": str(tmp_path / "cache")}
        places["HF_HUB_CACHE"] = constants.HF_HUB_CACHE
        printed = subprocess.check_output(
            [sys.executable, "-c", code, *arguments], cwd=tmp_path, env=os.environ | places
        )
        return set(printed.decode().split())

    heavy = {"accelerate", "networkx", "onnx", "scipy", "sympy", "torch._dynamo", "torchvision"}
    heavy |= {"transformers", "matplotlib.pyplot", "relgraph.training.loop"}
    assert "transformers" in imported("relgraph", "graph", "first")  # to prepare the networks
    assert not imported("relgraph", "graph", "a") & {*heavy, "captioning", "h5py"}
    assert not imported("captioning", "caption", "b") & {*heavy, "matplotlib"}
    assert not list(tmp_path.glob("[ab]/*"))


@pytest.fixture(scope="module")
def trees():
    """The syntax tree of each module of the packages and ``tools/``, by its path's parts."""
    files = (file for top in (*PACKAGES, "tools") for file in (ROOT / top).rglob("*.py"))
    return {
        file.relative_to(ROOT).with_suffix("").parts: ast.parse(file.read_text("utf-8"))
        for file in files
    }


def imports(tree):
    """Yield the parts of each name that is imported, also inside functions, and its local name."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), f"{ast.unparse(node)} is relative"
            for alias in node.names:
                dotted = f"{getattr(node, 'module', '')}.{alias.name}".strip(".")
                yield tuple(dotted.split(".")), alias.asname or alias.name


def folder_of(parts):
    while parts not in ABOVE and not ROOT.joinpath(*parts, "__init__.py").is_file():
        parts = parts[:-1]
    return parts


@pytest.mark.parametrize("depth", [None, 2], ids=["each folder", "with its subfolders"])
def test_no_folders_import_each_other(trees, depth):
    needs = defaultdict(set)
    for module, tree in trees.items():
        if module[0] in PACKAGES and module[1:] != ("__init__",):
            folder = folder_of(module)[:depth]
            used = (parts for parts, _ in imports(tree) if parts[0] in PACKAGES)
            needs[folder] |= {folder_of(parts)[:depth] for parts in used} - {folder}
    assert not needs["relgraph",]
    TopologicalSorter(needs).prepare()  # raises an error that lists the cycle


def test_relgraph_never_imports_captioning_and_neither_imports_the_tools(trees):
    tools = {module[1] for module in trees if module[0] == "tools"} | {"tools"}
    forbidden = {"relgraph": {"captioning", *tools}, "captioning": tools, "tools": set()}
    for module, tree in trees.items():
        assert not {parts[0] for parts, _ in imports(tree)} & forbidden[module[0]], module


def private_uses(tree, ours):
    """Yield the underscored names that a module imports from ``ours``, or reads from an import."""
    imported = {local: parts for parts, local in imports(tree) if parts[0] in ours}
    dotted = [parts for parts, _ in imports(tree) if parts[0] in ours]
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) in imported:
            dotted.append((*imported[ast.unparse(node.value)], node.attr))
    for parts in dotted:
        if any(re.fullmatch(r"_(?!_|asdict$|replace$|fields$|make$).*", part) for part in parts):
            yield ".".join(parts)


def test_no_module_uses_anothers_underscored_names(trees):
    ours = {*PACKAGES, *(module[1] for module in trees if module[0] == "tools")}
    sample = ast.parse("from relgraph.a import _b, c, __version__; import torch; c._d; torch._C")
    assert list(private_uses(sample, ours)) == ["relgraph.a._b", "relgraph.a.c._d"]
    found = {module: list(private_uses(tree, ours)) for module, tree in trees.items()}
    assert not {module: names for module, names in found.items() if names}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("package", "tasks"), [("relgraph", [RelationConfig, LocatorConfig]), ("captioning", TASKS)]
)
def test_shipped_configs_load(package, tasks):
    configs = [load_task_config(tasks, path) for path in shipped_configs(package).values()]
    assert len(configs) >= 2
    assert {type(config) for config in configs} == set(tasks)
