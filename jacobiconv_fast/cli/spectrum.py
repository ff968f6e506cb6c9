"""`jacobiconv spectrum`."""

import io
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

import jacobiconv_fast as jf
from jacobiconv_fast.cli.names import name_outputs
from jacobiconv_fast.cli.options import DataArgument, DataOptions, OverwriteOption, RunOptions
from jacobiconv_fast.cli.output import create_table, print_json, print_text

if TYPE_CHECKING:
    from jacobiconv_fast.training.spectrum import Spectrum

_BAND_COUNT = 8  # of λ, in the printed tables
_SAVED_HELP = "Show the filters of a model from `train --save`."
_K_HELP = "The degree; by default the model's, or 10."
_UNIVERSALITY_HELP = "Count missing frequencies and multiple eigenvalues, on up to 10,000 nodes."
_PLOT_HELP = "Write bases.png, and for a model responses.png."


def spectrum(
    *,
    source: DataArgument,
    data_options: DataOptions,
    saved: Annotated[Path | None, Option(metavar="DIR", help=_SAVED_HELP)] = None,
    K: Annotated[int | None, Option("-K", min=0, help=_K_HELP)] = None,
    moments: Annotated[int, Option(min=1, help="More give a sharper density.")] = 32,
    universality: Annotated[bool, Option("--universality", help=_UNIVERSALITY_HELP)] = False,
    plot: Annotated[Path | None, Option(metavar="DIR", help=_PLOT_HELP)] = None,
    overwrite: OverwriteOption = False,
    options: RunOptions,
) -> None:
    """Show a signal's density, how well each basis is conditioned for it, and learnt filters."""
    from jacobiconv_fast.training.spectrum import analyze_spectrum

    classifier = None if saved is None else jf.training.load_model(saved)
    names = ["bases.png", "responses.png"] if classifier else ["bases.png"]
    paths = [] if plot is None else [plot / name for name in names]
    for path in paths:
        from jacobiconv_fast.spectral import plots  # Without Matplotlib, fail before the analysis.

        jf.training.files.check_destination(path, overwrite)
    if classifier is None:
        data = data_options.load_data(source)
    else:
        data = data_options.load_for_model(source, classifier)
    with options.use_backend():
        result = analyze_spectrum(data, classifier, K, moments, universality, options.device)
    if paths:
        figures = [plots.plot_bases(list(result.named_bases.values()), result.K, result.density)]
        if classifier is not None:
            response = classifier.frequency_response
            figures.append(plots.plot_responses(response, result.density, name_outputs(classifier)))
        for path, figure in zip(paths, figures, strict=True):
            figure.savefig(image := io.BytesIO(), format="png")
            jf.training.files.write_atomically(path, image.getvalue())
    signal, title = "noise", "White noise in place of features"
    if classifier is not None:
        signal, title = "model", f"The signal that {saved} filters"
    elif "x" in data:
        signal, title = "features", "The features"
    if options.as_json:
        print_json({"signal": signal, **_convert_to_json(result, classifier)})
        return
    print_text(f"{title}, on {source} ({result.num_nodes:,} nodes)")
    _print_result(result, classifier)
    for path in paths:
        print_text(f"Wrote {path}")


def _convert_to_json(result: "Spectrum", classifier: "jf.training.Classifier | None") -> Any:
    lam, density = result.density
    report = {
        "K": result.K,
        "is_estimate": result.is_estimate,
        "lam": lam.tolist(),
        "density": density.T.tolist(),
        "a": result.best and result.best.a,
        "b": result.best and result.best.b,
        "condition": {name: values.tolist() for name, values in result.conditions.items()},
    }
    if classifier is not None:
        response = classifier.frequency_response(lam).T.tolist()
        report |= {"classes": name_outputs(classifier), "response": response}
    if (counts := result.universality) is not None:
        report["universality"] = counts._asdict() | {"multiple_share": counts.multiple_share}
    return report


def _print_result(result: "Spectrum", classifier: "jf.training.Classifier | None") -> None:
    if result.is_estimate:
        print_text("These are estimates, from the features hashed into fewer columns.")
    energy = result.density.density.sum(1).view(_BAND_COUNT, -1).sum(1)
    bounds = [2 * index / _BAND_COUNT for index in range(_BAND_COUNT + 1)]
    table = create_table("λ", "energy")
    for index, fraction in enumerate((energy / energy.sum()).nan_to_num()):
        table.add_row(f"{bounds[index]:.2f} to {bounds[index + 1]:.2f}", f"{fraction:.1%}")
    print_text(table)

    suffix = "" if classifier is None else ", geometric mean of the classes"
    table = create_table("basis", f"condition number at K = {result.K}{suffix}")
    for name, values in result.conditions.items():
        table.add_row(name, f"{values.log().mean().exp():.3g}")
    print_text(table)
    if result.best is None:
        print_text(f"The signal has {result.K} frequencies or fewer; lower K.")
    else:
        print_text(f"The best Jacobi basis has a = {result.best.a:g}, b = {result.best.b:g}.")

    if classifier is not None:
        table = create_table("gain of class at λ", *(f"{lam:g}" for lam in bounds[::2]))
        gains = classifier.frequency_response(energy.new_tensor(bounds[::2])).T
        for label, row in zip(name_outputs(classifier), gains, strict=True):
            table.add_row(str(label), *(f"{gain:.3g}" for gain in row))
        print_text(table)
    if (counts := result.universality) is not None:
        print_text(
            f"The input misses {counts.missing:,} frequencies. Of {counts.distinct:,} distinct"
            f" eigenvalues, {counts.multiple:,} ({counts.multiple_share:.2%}) are multiple."
        )
