"""import-linter's contract compares siblings. This also finds a circle through a package's own `__init__`."""

from graphlib import TopologicalSorter

import grimp


def test_no_modules_import_each_other():
    graph = grimp.build_graph("fp4tune", cache_dir=None)
    modules = graph.modules - {"fp4tune"}  # which loads the public names on first use
    assert len(modules) > 100
    TopologicalSorter({each: graph.find_modules_directly_imported_by(each) - {each} for each in modules}).prepare()
