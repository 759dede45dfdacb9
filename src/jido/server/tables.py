"""The database's tables as they are today. Each change needs a file in `migrations/versions`."""

import sqlalchemy as sa

metadata = sa.MetaData()

keys = sa.Table(
    "keys",
    metadata,
    sa.Column("id", sa.Integer, primary_key=True),
    sa.Column("digest", sa.String(64), nullable=False, unique=True),
    sa.Column("team", sa.Text, nullable=False),
    sa.Column("name", sa.Text),
    sa.Column("rate_limit", sa.Integer),
    sa.Column("created_at", sa.DateTime, nullable=False),
    sa.Column("revoked_at", sa.DateTime),
)

sessions = sa.Table(
    "sessions",
    metadata,
    sa.Column("digest", sa.String(64), primary_key=True),
    sa.Column("key", sa.ForeignKey("keys.id"), nullable=False),
    sa.Column("expires_at", sa.DateTime, nullable=False),
)

windows = sa.Table(
    "rate_windows",
    metadata,
    sa.Column("caller", sa.String(80), primary_key=True),
    sa.Column("began_s", sa.Double, nullable=False),
    sa.Column("requests", sa.Integer, nullable=False),
)

runs = sa.Table(
    "runs",
    metadata,
    sa.Column("id", sa.Integer, primary_key=True),
    sa.Column("team", sa.Text, nullable=False),
    sa.Column("run_id", sa.String(128), nullable=False),
    sa.Column("published", sa.Boolean, nullable=False),
    sa.Column("format", sa.String(16), nullable=False),
    sa.Column("kind", sa.String(16), nullable=False),
    sa.Column("created_at", sa.DateTime, nullable=False),
    sa.Column("received_at", sa.DateTime, nullable=False),
    sa.Column("stored_at", sa.DateTime, nullable=False),
    sa.Column("fingerprint", sa.Text, nullable=False),
    sa.Column("machine", sa.String(24), nullable=False),
    sa.Column("cpu_model", sa.Text),
    sa.Column("gpu_model", sa.Text),
    sa.Column("gpu_count", sa.Integer, nullable=False),
    sa.Column("grade", sa.String(16)),
    sa.Column("ornn_i", sa.Double),
    sa.Column("ornn_t", sa.Double),
    sa.Column("health", sa.String(16)),
    sa.Column("verdict", sa.String(16), nullable=False),
    sa.Column("hardware", sa.String(24)),
    sa.Column("measured", sa.Text),
    sa.Index("runs_by_id", "run_id", "team", unique=True),
    # An id is a team's own until it is published. Then it must name one run for everybody.
    sa.Index(
        "runs_published",
        "run_id",
        unique=True,
        sqlite_where=sa.text("published"),
        postgresql_where=sa.text("published"),
    ),
    sa.Index("runs_by_date", "created_at", "id"),
    sa.Index("runs_by_machine", "machine", "created_at"),
    sa.Index("runs_by_fingerprint", "fingerprint"),
    sa.Index("runs_by_hardware", "hardware"),
)

variants = sa.Table(
    "variants",
    metadata,
    sa.Column("name", sa.String(24), primary_key=True),
    sa.Column("number", sa.Integer, primary_key=True, autoincrement=False),
    sa.Column("outline", sa.Text, nullable=False),
)

# Apart, so that a list reads only small rows.
documents = sa.Table(
    "documents",
    metadata,
    sa.Column("run", sa.ForeignKey("runs.id"), primary_key=True),
    sa.Column("audit", sa.Text, nullable=False),
    sa.Column("body_zlib", sa.LargeBinary, nullable=False),
)

# `packed` holds the same as `by_name`, in the form that a percentile can read 10,000 of at once.
figures = sa.Table(
    "figures",
    metadata,
    sa.Column("run", sa.ForeignKey("runs.id"), primary_key=True),
    sa.Column("model", sa.Text, primary_key=True),
    sa.Column("by_name", sa.Text, nullable=False),
    sa.Column("packed", sa.LargeBinary, nullable=False),
    sa.Index("figures_by_model", "model"),
)
