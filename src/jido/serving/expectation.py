"""What `jido recommend` expects of the model that a server on this machine runs."""

import logging
import os
from contextlib import suppress
from typing import Any

from jido.errors import JidoError
from jido.recommend.served import expect_one_user
from jido.recommend.subject import Subject, read_subject
from jido.schema.load import LoadSettings, ServerFacts, SpeedExpectation
from jido.schema.machine import Scan

_SAME_SIZE = 0.1

log = logging.getLogger("jido")


def _subject(model: str) -> Subject | None:
    """From this machine's files alone. A server here has its model's config in the hub's cache."""
    if os.path.exists(os.path.expanduser(model)):
        return read_subject(model)
    import huggingface_hub

    with suppress(ValueError):
        config = huggingface_hub.try_to_load_from_cache(model.partition(":")[0], "config.json")
        if isinstance(config, str):
            return Subject(model, read_subject(config).geometry)
    return None


def expectation(
    asked: LoadSettings, server: ServerFacts, served: dict[str, Any], context: int, found: Scan
) -> SpeedExpectation | None:
    """`served` is the server's own entry for the model. llama-server gives its size there."""
    if not (asked.model and server.is_local):
        return None
    try:
        if (subject := _subject(asked.model)) is None:
            return None
        meta = served.get("meta")
        counts = {k: v for k, v in meta.items() if type(v) is int} if isinstance(meta, dict) else {}
        parameters = counts.get("n_params") or subject.geometry.parameters
        if abs(parameters / subject.geometry.parameters - 1) > _SAME_SIZE:
            raise JidoError(f"the server's model has {parameters:,} parameters, so it is another.")
        return expect_one_user(subject, found, server.engine, counts.get("size"), context)
    except JidoError as error:
        log.warning("the speed is not held against an estimate for --model: %s", error)
        return None
