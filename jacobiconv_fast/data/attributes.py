"""Reads the attributes of a `Data`, and rejects a split or edge attributes under other keys."""

import json
import re
from collections.abc import Mapping, Sized
from typing import Any

from torch import Tensor
from torch_geometric.data import Data

MASKS = ("train_mask", "val_mask", "test_mask")
KNOWN_KEYS = ("x", "edge_index", "edge_weight", "y", "num_nodes", *MASKS)
_LOADER_KEYS = ("n_id", "e_id", "input_id", "batch", "ptr", "num_sampled_edges")  # added by PyG

_SPLIT_WORD = re.compile(
    "(idx|is)?(train(ing)?|val(id(ation)?)?|test(ing)?|dev|holdout|split|fold|mask|role)"
    "(mask|idx|index|indices|id|set|node)?s?"
)
_EDGE_WORD = re.compile(r"e?(weight|attr)s?|edge\w*|adj(acency)?")

Shape = tuple[int, ...]


def check_data(data: Data, uses_split: bool) -> None:
    """Raise unless `data` is one graph, all of whose edge attributes and splits would be used."""
    if not isinstance(data, Data):
        raise TypeError(
            f"data must be one torch_geometric.data.Data, not {type(data).__name__}; take"
            " dataset[0], join graphs with Batch.from_data_list, or read a file with load_data"
        )
    shapes = {key: _get_shape(value) for key, value in data if key not in ("adj_t", "schema")}
    check_keys(shapes, "the data", uses_split)


def read_node_attribute(data: Data, key: str, num_nodes: int) -> Tensor:
    """An attribute of shape `[N]` or `[N, columns]`, as a matrix on the CPU."""
    values = data.get(key)
    if not isinstance(values, Tensor):
        raise ValueError(f"the data has no {key}, which must be a tensor with a row for each node")
    if values.dim() not in (1, 2) or len(values) != num_nodes or not values.numel():
        raise ValueError(f"{key} has shape {list(values.shape)}, but there are {num_nodes} nodes")
    return values.detach().cpu().to_dense().reshape(num_nodes, -1)


def read_schema(data: Data) -> dict[str, Any] | None:
    """A copy of `schema`, in which a reader describes the source's columns and class names."""
    if (schema := data.get("schema")) is None:
        return None
    if not isinstance(schema, dict):
        raise TypeError(f"schema must be a dict, not {type(schema).__name__}; rename or remove it")
    try:
        copy: dict[str, Any] = json.loads(json.dumps(schema, allow_nan=False))
    except (TypeError, ValueError) as error:
        raise TypeError(f"schema must be JSON-serializable: {error}") from None
    return copy


def check_keys(shapes: Mapping[str, Shape], source: str, uses_split: bool) -> None:
    """Raise if an array's name or shape suggests a split or an edge attribute that is not read."""
    node_counts = {shapes[key][0] for key in ("x", "y") if shapes.get(key)}
    edge_counts = set(shapes.get("edge_index", ())[1:]) - node_counts
    has_split = all(key in shapes for key in MASKS)
    split_keys, edge_keys = [], []
    for key, shape in shapes.items():
        if key in KNOWN_KEYS or key in _LOADER_KEYS or not shape:
            continue
        words = [word.lower() for word in re.findall("[A-Z]?[a-z]+|[A-Z]+(?![a-z])", key)]
        if any(map(_SPLIT_WORD.fullmatch, words)) and "edge" not in words:
            split_keys.append(key)
        elif any(map(_EDGE_WORD.fullmatch, words)) or shape[0] in edge_counts:
            is_node_attribute = "node" in words and "weight" not in key.lower()
            edge_keys += [] if is_node_attribute else [key]
    if edge_keys:
        raise ValueError(
            f"{source} has {', '.join(edge_keys)}, which would be ignored: the graph is read from"
            " edge_index and edge_weight, one number for each edge; rename or remove it"
        )
    if split_keys and uses_split and not has_split:
        raise ValueError(
            f"{source} has {', '.join(split_keys)}, which would be ignored: a split is read from"
            f" {', '.join(MASKS)}, each true or false for every node; convert or remove it"
        )


def _get_shape(value: Any) -> Shape:
    if hasattr(value, "shape"):
        return tuple(value.shape)
    return (len(value),) if isinstance(value, Sized) and not isinstance(value, str) else ()
