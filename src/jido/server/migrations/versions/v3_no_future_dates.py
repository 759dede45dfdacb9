"""File each run that is dated after its upload under the time of its upload."""

from alembic import op

revision = "3"
down_revision = "2"


def upgrade() -> None:
    op.execute("UPDATE runs SET created_at = received_at WHERE created_at > received_at")
