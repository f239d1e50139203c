"""`jaxformer plan`: will this run fit on that TPU slice?"""

from typing import Annotated, Any

import typer

from jaxformer.cli.common import Config, Json, Overrides, Plugins, console, print_json, start


def command(
    config: Config,
    tpu: Annotated[
        str,
        typer.Option("--tpu", metavar="SLICE", help="A v4, v5e, v5p or v6e slice, as in v5e-256."),
    ],
    overrides: Overrides = None,
    plugins: Plugins = None,
    as_json: Json = False,
) -> None:
    """Compile the train step for a TPU slice, without a TPU, data or a network."""
    from jaxformer.config.slices import find_slice, use_offline_compiler

    target = find_slice(tpu)
    use_offline_compiler(target)
    start(plugins)
    from jaxformer.api.resolve import without_data
    from jaxformer.planning.tpu_plan import plan

    found = plan(*without_data(config, overrides or ()), target)
    if as_json:
        print_json(found)
    else:
        console().print(_table(found))


def _table(found: dict[str, Any]) -> Any:
    from rich.table import Table

    mesh = " × ".join(f"{name} {size}" for name, size in found["mesh"].items())
    collectives = [
        f"{kind} × {each['count']}, the largest {_size(each['largest_bytes'])}"
        for kind, each in (found["collectives"] or {}).items()
    ]
    replicated = [
        f"{each['name']}: {each['copies']} copies of {_size(each['bytes_per_device'])}"
        for each in found["replicated"]
    ]
    if len(replicated) > 5:
        replicated[4:] = [f"and {len(replicated) - 4} more, which --json lists"]
    unknown = "unknown until it fits" if found["collectives"] is None else "none"
    rows = {
        "Slice": f"{found['tpu']}: {found['topology']} chips, as {mesh}",
        "Parameters": f"{found['parameters']:,}",
        "Memory per chip": f"{_size(found['bytes_per_device'])} of "
        f"{_size(found['capacity_bytes'])}: {'fits' if found['fits'] else 'does not fit'}\n"
        f"{_size(found['state_bytes_per_device'])} of it is weights and optimizer state",
        "Attention": f"{found['attention_kernel']} ({found['attention_reason']})",
        "Step": f"{found['tokens_per_step']:,} tokens, {found['flops_per_step']:.3g} FLOPs",
        "Collectives": "\n".join(collectives) or unknown,
        "Replicated": "\n".join(replicated) or "no large weight",
        "To make it fit": "\n".join(found["suggestions"]),
    }
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold", no_wrap=True)
    table.add_column(overflow="fold")
    for label, text in rows.items():
        if text:
            table.add_row(label, text)
    return table


def _size(count: int) -> str:
    for power, unit in ((30, "GiB"), (20, "MiB"), (10, "KiB")):
        if count >= 2**power:
            return f"{count / 2**power:,.2f} {unit}"
    return f"{count} bytes"
