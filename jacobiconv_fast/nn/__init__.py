"""The layers.

Unless its signature differs, a layer is called as `layer(x, edge_index, edge_weight=None)`. `x` is
`[..., N, C]`, and `edge_weight` is `[E]`. `edge_index` is a `[2, E]` edge list, a sparse matrix
whose rows are the targets, or the `Graph` from the layer's `prepare`. A class that is described as
PyG's is a subclass of PyG's class of that name, and takes its arguments.
"""

from jacobiconv_fast.nn.arma_conv import ARMAConv
from jacobiconv_fast.nn.cheb_conv import ChebConv
from jacobiconv_fast.nn.dropout_linear import DropoutLinear
from jacobiconv_fast.nn.full_coef import FullCoefConv
from jacobiconv_fast.nn.gcn_conv import GCN2Conv, GCNConv
from jacobiconv_fast.nn.jacobi import JacobiConv, JacobiProp
from jacobiconv_fast.nn.label_propagation import CorrectAndSmooth, LabelPropagation
from jacobiconv_fast.nn.learnt_bases import FavardProp, OptBasisProp
from jacobiconv_fast.nn.learnt_filters import BernProp, ChebIIProp, GPRProp
from jacobiconv_fast.nn.light_gcn import LightGCN
from jacobiconv_fast.nn.mixhop_conv import MixHopConv
from jacobiconv_fast.nn.powers import APPNP, LGConv, SGConv, SSGConv, TAGConv
from jacobiconv_fast.nn.swap import accelerate

__all__ = [
    "APPNP",
    "ARMAConv",
    "BernProp",
    "ChebConv",
    "ChebIIProp",
    "CorrectAndSmooth",
    "DropoutLinear",
    "FavardProp",
    "FullCoefConv",
    "GCN2Conv",
    "GCNConv",
    "GPRProp",
    "JacobiConv",
    "JacobiProp",
    "LGConv",
    "LabelPropagation",
    "LightGCN",
    "MixHopConv",
    "OptBasisProp",
    "SGConv",
    "SSGConv",
    "TAGConv",
    "accelerate",
]
