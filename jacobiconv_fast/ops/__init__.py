"""The operators, with their derivatives, written once for all back ends.

Importing this package registers them under `torch.ops.jacobiconv_fast`, as loading an exported
model requires.
"""

from jacobiconv_fast.ops import dispatch, dropout, filters, linear, pagerank, products

__all__ = ["dispatch", "dropout", "filters", "linear", "pagerank", "products"]
