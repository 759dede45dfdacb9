import pytest

from tests.support.serving import serving_cleanly


@pytest.fixture(scope="module")
def server(new_database, tmp_path_factory):
    with serving_cleanly(
        new_database(), tmp_path_factory.mktemp("log"), "--rate-limit=0"
    ) as served:
        yield served
