"""import-linter's contract compares siblings. This also finds a circle through a package's own `__init__`."""

import tomllib
from graphlib import TopologicalSorter
from pathlib import Path

import grimp


def test_no_modules_import_each_other():
    graph = grimp.build_graph("fp4tune", cache_dir=None)
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())
    (contract,) = (each for each in project["tool"]["importlinter"]["contracts"] if each["type"] == "acyclic_siblings")
    for importer, imported in (each.split(" -> ") for each in contract.get("ignored_imports", ())):
        graph.remove_import(importer=importer, imported=imported)
    modules = graph.modules - {"fp4tune"}  # which loads the public names on first use
    assert len(modules) > 100
    TopologicalSorter({each: graph.find_modules_directly_imported_by(each) - {each} for each in modules}).prepare()
