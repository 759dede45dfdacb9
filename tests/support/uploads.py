"""Stored uploads, and the parts of their documents."""

import gzip
import json
import uuid

from tests.support.rigs import DATA


def uploaded(name):
    document = json.loads(gzip.decompress((DATA / f"uploads/{name}.json.gz").read_bytes()))
    return {**document, "run_id": uuid.uuid4().hex, "created_at": "2025-06-01T00:00:00Z"}


def at(document, path):
    for key in path:
        document = document[key]
    return document
