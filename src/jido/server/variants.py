"""Keep apart the CPUs that share a name, a host or the fingerprint of jido 0.1.0.

No hash can do it, since old results state less about their CPU than new ones. So the variants
under each name are numbered as they arrive, and the first keeps its plain name and its links.
"""

from collections.abc import Iterable

import sqlalchemy as sa

from jido.schema.machine import ID_LENGTH, Machine, key_of
from jido.server.database import upsert
from jido.server.tables import variants


def _narrowed(known: Machine, joining: Machine) -> Machine:
    """All that either states, so that what agrees with a variant agrees with all its members."""
    both = (joining if joining.cpu.family and not known.cpu.family else known).model_copy(deep=True)
    levels = {cache.name for cache in known.cpu.caches}
    both.cpu.caches = known.cpu.caches + [c for c in joining.cpu.caches if c.name not in levels]
    return both


def _number(connection: sa.Connection, name: str, outline: Machine) -> int:
    named, stated = variants.c.name == name, {"outline": outline.model_dump_json()}
    while True:
        rows = connection.execute(sa.select(variants).where(named).order_by("number")).all()
        for row in rows:
            known = Machine.model_validate_json(row.outline)
            if known.same_hardware(outline):
                if (both := _narrowed(known, outline)) != known:
                    own = sa.update(variants).where(named, variants.c.number == row.number)
                    connection.execute(own.values(outline=both.model_dump_json()))
                return int(row.number)
        # Another upload may take this number first, so look again.
        insert = upsert(connection, variants).values(name=name, number=len(rows) + 1, **stated)
        connection.execute(insert.on_conflict_do_nothing())


def file(
    connection: sa.Connection, machine: Machine, models: Iterable[str]
) -> tuple[dict[str, str], dict[str, str]]:
    """A run's `hardware` and `machine` columns, and the leaderboard of each of its models."""
    outline, oldest, keys = machine.outline(), machine.fingerprints[-1], {}
    for column, parts in (("hardware", [oldest]), ("machine", [oldest, machine.host_id])):
        number = _number(connection, key_of(*parts), outline)
        keys[column] = key_of(*parts) if number == 1 else key_of(*parts, number)
    keys["machine"] = machine.id + keys["machine"][ID_LENGTH:]  # So that its id finds any variant.
    labels = {model: model for model in models}
    for model in labels:
        if model.startswith(f"{machine.cpu.model} ("):
            number = _number(connection, key_of(model), Machine(fingerprint="", cpu=outline.cpu))
            labels[model] = model if number == 1 else f"{model}, variant {number}"
    return keys, labels
