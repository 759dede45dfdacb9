import click

from jido.cli.options import CASE_FAILED, examples


@click.command(epilog=examples("jido info --check"))
@click.option("--json", "as_json", is_flag=True, help="Print the scan as JSON.")
@click.option("--check", is_flag=True, help="Have each backend compute on each of its devices.")
@click.option("--record", metavar="DIR", help="Save all that was read, to report a detection bug.")
@click.option("--replay", metavar="DIR", help="Describe a recorded machine, not this one.")
def info(as_json: bool, check: bool, record: str | None, replay: str | None) -> int:
    """Show the hardware, backends, compilers and vendor tools."""
    from jido.cli.output import tell
    from jido.cli.report import print_document
    from jido.hardware.scan import scan
    from jido.report.documents.scan import document

    if check and replay:
        raise click.UsageError("--check needs the machine itself, not a --replay.")
    found = scan(record=record, replay=replay)
    passed = True
    if check:
        from jido.kernels.availability import check_backends

        passed = check_backends(found)
    if as_json:
        click.echo(found.model_dump_json(indent=2).encode())
    else:
        print_document(document(found))
    if record:
        tell(f"Recorded in {record}, without host names or serial numbers.")
    return 0 if passed else CASE_FAILED
