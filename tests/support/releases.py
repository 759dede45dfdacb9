"""The files that releases wrote."""

import gzip
import json
import shutil
import sqlite3
import tarfile
from contextlib import closing

import pytest

from tests.support.rigs import DATA

RELEASED = DATA / "released-0.1.0"


FINISHED = ("run.json", "model.json", "qualify.json")


def text_of(name):
    packed = RELEASED / f"{name}.gz"
    data = (
        gzip.decompress(packed.read_bytes()) if packed.exists() else (RELEASED / name).read_bytes()
    )
    return data.decode()


def stored(name):
    return json.loads(text_of(name))


@pytest.fixture
def released(folder):
    for name in (*FINISHED, "interrupted.json", "interrupted.json.journal"):
        (folder / name).write_text(text_of(name), encoding="utf-8")
    shutil.copytree(RELEASED / "fleet", folder / "fleet")
    with tarfile.open(RELEASED / "recording.tar.gz") as recording:
        recording.extractall(folder, filter="data")
    return folder


def restored(location):
    """Fills an empty database with the release's, and returns that server's key and replies."""
    kind = "postgresql" if "://" in str(location) else "sqlite"
    dump = text_of(f"server-{kind}.sql")
    if kind == "sqlite":
        with closing(sqlite3.connect(location)) as connection:
            connection.executescript(dump)
    else:
        import psycopg

        with psycopg.connect(location) as connection:
            connection.execute(dump)
    return stored("server-replies.json")[kind]
