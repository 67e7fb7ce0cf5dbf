"""Walk nests of containers that hold tensors, to move them to a device or to store them."""

from collections.abc import Callable
from dataclasses import fields, is_dataclass, replace
from typing import Any

import torch


def map_leaves(function: Callable[[Any], Any], tree: Any, is_leaf: Callable[[Any], bool]) -> Any:
    """Copy a nest of dicts, lists, tuples and dataclasses, with `function` applied to its leaves.

    Whatever is neither a leaf nor such a container is kept as it is.
    """

    def walk(node: Any) -> Any:
        if is_leaf(node):
            return function(node)
        if isinstance(node, dict):
            return {key: walk(value) for key, value in node.items()}
        if isinstance(node, list | tuple):
            rebuild = getattr(node, "_make", type(node))
            return rebuild(map(walk, node))
        if is_dataclass(node) and not isinstance(node, type):
            return replace(node, **{f.name: walk(getattr(node, f.name)) for f in fields(node)})
        return node

    return walk(tree)


def to_device[Tree](tree: Tree, device: torch.device, *, copy: bool = False) -> Tree:
    """Move every tensor in `tree`. With `copy`, no tensor stays a view of a larger one."""
    return map_leaves(lambda tensor: tensor.to(device, copy=copy), tree, torch.is_tensor)
