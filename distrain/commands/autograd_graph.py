"""Draws the graph that backward will walk."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import graphviz
import torch


def write_graph(loss: torch.Tensor, parameters: Mapping[str, torch.Tensor], path: Path) -> None:
    """As DOT, or as SVG if the path ends so. Parameters are the blue boxes."""
    names = {id(parameter): name for name, parameter in parameters.items()}
    # The limits keep dot's layout of a deep model to seconds.
    graph = graphviz.Digraph(
        graph_attr={"nslimit": "1", "mclimit": "0.1", "splines": "line"}, node_attr={"shape": "box"}
    )
    numbers: dict[Any, str] = {loss.grad_fn: "0"}
    waiting: list[Any] = [loss.grad_fn]
    while waiting:
        node = waiting.pop()
        if (parameter := getattr(node, "variable", None)) is not None:
            label = f"{names.get(id(parameter), 'input')} {tuple(parameter.shape)}"
            graph.node(numbers[node], graphviz.escape(label), style="filled", fillcolor="lightblue")
        else:
            graph.node(numbers[node], type(node).__name__)
        for source in (source for source, _ in node.next_functions if source is not None):
            if source not in numbers:
                numbers[source] = str(len(numbers))
                waiting.append(source)
            graph.edge(numbers[source], numbers[node])
    path.write_bytes(graph.pipe(format="svg") if path.suffix.lower() == ".svg" else graph.source.encode())
