"""The prepared operator: the forms that a graph comes in, its normalisation, and its reuse."""

from jacobiconv_fast.graph.cache import clear_cache
from jacobiconv_fast.graph.convention import Convention
from jacobiconv_fast.graph.graph import Graph
from jacobiconv_fast.graph.matrix import Matrix, SparsityPattern

__all__ = ["Convention", "Graph", "Matrix", "SparsityPattern", "clear_cache"]
