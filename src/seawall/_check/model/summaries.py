"""What each function leads to, through any number of other functions.

A fact, such as "this call leaves the process", starts in the function that holds it and is handed up to each caller
in turn. Each function is visited once for each fact that it keeps, so the cost is in step with the size of the code.
"""

import ast
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Generic, NamedTuple, TypeVar

from seawall._check.model.calls import CallGraph
from seawall._check.model.scopes import LexicalScope, scope_of

Fact = TypeVar("Fact", bound=Hashable)


class Chain(NamedTuple):
    """The way from a function down to a fact."""

    site: ast.AST
    """The call or decorator in the function at which the way starts."""
    rest: "Chain | None" = None
    hops: int = 1

    def calls(self) -> Iterator[ast.Call]:
        link: Chain | None = self
        while link:
            if isinstance(link.site, ast.Call):
                yield link.site
            link = link.rest


class Summary(Generic[Fact]):
    """Each function keeps its `most` nearest facts. A fact stops at a call for which `passes` is false."""

    def __init__(
        self,
        graph: CallGraph,
        facts: Iterable[tuple[ast.AST, Fact]],
        most: int,
        passes: Callable[[ast.Call], bool] = lambda call: True,
    ) -> None:
        self._graph = graph
        self._known: dict[LexicalScope, dict[Fact, Chain]] = {}
        layer = [(scope_of(site), fact, Chain(site)) for site, fact in facts]
        while layer:
            above = []
            for function, fact, chain in layer:
                known = self._known.setdefault(function, {})
                if fact in known or len(known) >= most:
                    continue
                known[fact] = chain
                sites = [(call, scope_of(call)) for call in graph.callers.get(function, ()) if passes(call)]
                for site, caller in (*sites, *graph.wrapped_by.get(function, ())):
                    above.append((caller, fact, Chain(site, chain, chain.hops + 1)))
            layer = above

    def of(self, function: LexicalScope) -> dict[Fact, Chain]:
        return self._known.get(function, {})

    def through(self, call: ast.Call) -> list[tuple[Fact, Chain]]:
        """The facts of the functions that this call runs."""
        return [pair for function in self._graph.runs.get(call, ()) for pair in self.of(function).items()]
