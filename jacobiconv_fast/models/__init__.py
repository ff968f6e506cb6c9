"""Each architecture, as a `torch.nn.Module`. To add one, subclass `Model` and list it here."""

from jacobiconv_fast.models import baselines, jacobi, learnt_bases
from jacobiconv_fast.models.base import Model, ModelSettings, Sizes

MODELS: dict[str, type[Model]] = {
    "jacobiconv": jacobi.JacobiNet,
    "monomial": jacobi.OtherBasisNet,
    "chebyshev": jacobi.OtherBasisNet,
    "bernstein": jacobi.OtherBasisNet,
    "jacobi": jacobi.NoPcdNet,  # Table 3 lists this model under two names.
    "no-pcd": jacobi.NoPcdNet,
    "unifilter": jacobi.JacobiNet,
    "nl": jacobi.NonLinearNet,
    "nl-res": jacobi.ResidualNet,
    "fullcoef": jacobi.FullCoefNet,
    "random": jacobi.RandomEmbeddingNet,
    "learnable": jacobi.EmbeddingNet,
    "gcn": baselines.GCN,
    "sgc": baselines.SGC,
    "appnp": baselines.APPNPNet,
    "chebynet": baselines.ChebyNet,
    "gprgnn": baselines.GPRGNN,
    "bernnet": baselines.BernNet,
    "favard": learnt_bases.FavardNet,
    "optbasis": learnt_bases.OptBasisNet,
}


def get_model_class(name: str) -> type[Model]:
    if name not in MODELS:
        raise ValueError(f"model must be one of {', '.join(MODELS)}, not {name!r}")
    return MODELS[name]


def create_model(settings: ModelSettings, sizes: Sizes) -> Model:
    """The architecture that `settings` names, in float32 and with uninitialized weights."""
    return get_model_class(settings.model)(settings.fill_dropout(), sizes).float()
