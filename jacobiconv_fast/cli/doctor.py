"""`jacobiconv doctor`."""

import platform
from importlib import metadata

import typer

from jacobiconv_fast import __version__
from jacobiconv_fast._compat.pyg import get_required_patches
from jacobiconv_fast.cli.options import JsonOption
from jacobiconv_fast.cli.output import create_table, print_json, print_text


def doctor(as_json: JsonOption = False) -> None:
    """Check each back end against the reference, time it, or say why it is missing."""
    import torch

    from jacobiconv_fast._native import cpu_library
    from jacobiconv_fast.backends import BACKENDS
    from jacobiconv_fast.cli import diagnosis

    reports = {name: diagnosis.check_backend(name) for name in BACKENDS if name != "reference"}
    is_ok = reports["cpu"].agrees and all(r.agrees or r.missing for r in reports.values())
    machine = {
        "jacobiconv_fast": __version__,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        **{name: _get_version(name) for name in ("torch_geometric", "triton", "numpy", "scipy")},
        "instruction_set": cpu_library.instruction_set,
        "threads": torch.get_num_threads(),
    }
    patches = get_required_patches()
    if as_json:
        backends = {name: report._asdict() for name, report in reports.items()}
        print_json({**machine, "pyg_patches": patches, "ok": is_ok, "backends": backends})
        raise typer.Exit(0 if is_ok else 1)
    print_text(
        ", ".join(f"{key} {value or 'absent'}" for key, value in machine.items()),
        "\nA startup hook (jacobiconv_fast.start or .pth) patches PyG where it cannot run on the"
        f" installed Python and PyTorch. Patched calls: {', '.join(patches) or 'none'}.",
    )
    table = create_table("back end", "device", "agrees", "error", "time", "reference", "speed-up")
    for name, report in reports.items():
        if report.missing:
            table.add_row(name, "missing", style="dim")
            continue
        times = [f"{1e3 * time:.3g} ms" for time in (report.seconds, report.reference_seconds)]
        cells = [report.device, "yes" if report.agrees else "NO", f"{report.error:.1e}", *times]
        speedup = f"{report.reference_seconds / report.seconds:.1f}×"
        table.add_row(name, *cells, speedup, style=None if report.agrees else "red")
    print_text(table)
    for name, report in reports.items():
        if report.missing:
            print_text(f"{name} is missing: {report.missing}")
    print_text(diagnosis.DESCRIPTION)
    raise typer.Exit(0 if is_ok else 1)


def _get_version(name: str) -> str | None:
    return next((package.version for package in metadata.distributions(name=name)), None)
