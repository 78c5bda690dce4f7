"""No module imports itself by way of others. The contracts in `pyproject.toml` only keep whole packages apart."""

from graphlib import TopologicalSorter

import grimp


def test_the_modules_form_no_cycle():
    # The graph includes imports that are inside functions or behind TYPE_CHECKING.
    graph = grimp.build_graph("seawall", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    in_order = list(TopologicalSorter(imports).static_order())  # a CycleError names the modules
    assert in_order.index("seawall._calls.attempt") < in_order.index("seawall._calls.executor")
