"""Has Alembic write migrations from changing models, and run them up and down."""

import contextlib
import sys
import tempfile
from pathlib import Path

import sqlalchemy as sa
from alembic import command
from alembic.config import Config

ENVIRONMENT = """
from alembic import context

given = context.config.attributes
with given["engine"].connect() as connection:
    context.configure(connection=connection, target_metadata=given["models"])
    with context.begin_transaction():
        context.run_migrations()
"""


def models(version: int) -> sa.MetaData:
    metadata = sa.MetaData(
        naming_convention={
            "uq": "uq_%(table_name)s_%(column_0_name)s",
            "fk": "fk_%(table_name)s_%(column_0_name)s",
        }
    )
    author = sa.Table(
        "author",
        metadata,
        sa.Column("id", sa.Integer, primary_key=True),
        sa.Column("mail", sa.String(40 if version < 3 else 80), unique=True),
    )
    if version >= 2:
        book = sa.Table(
            "book",
            metadata,
            sa.Column("id", sa.Integer, primary_key=True),
            sa.Column("author_id", sa.ForeignKey("author.id", ondelete="CASCADE")),
            sa.Column("isbn", sa.String(13)),
        )
    if version >= 3:
        author.append_column(sa.Column("active", sa.Boolean, server_default="1"))
        book.append_constraint(sa.UniqueConstraint("isbn"))
    return metadata


def run(engine: sa.Engine, sql: str) -> None:
    try:
        with engine.begin() as connection:
            result = connection.exec_driver_sql(sql)
            print(sql, result.all() if result.returns_rows else result.rowcount)
    except sa.exc.IntegrityError as error:
        print(sql, error.orig)


def main(port: int, folder: Path) -> None:
    engine = sa.create_engine(f"mysql+mysqldb://app:app@127.0.0.1:{port}/commerce")
    config = Config(folder / "alembic.ini", stdout=sys.stderr)
    config.set_main_option("script_location", str(folder / "migrations"))
    config.attributes["engine"] = engine
    with contextlib.redirect_stdout(sys.stderr):
        command.init(config, str(folder / "migrations"))
    (folder / "migrations/env.py").write_text(ENVIRONMENT)

    def write(version: int) -> None:
        config.attributes["models"] = models(version)
        with contextlib.redirect_stdout(sys.stderr):
            command.revision(config, autogenerate=True, rev_id=f"v{version}")

    def upgrade() -> None:
        command.upgrade(config, "head")
        with contextlib.redirect_stdout(sys.stderr):
            command.check(config)
        run(engine, "select * from alembic_version")

    write(1)
    upgrade()
    run(engine, "insert into author (mail) values ('a'), ('b'), ('c'), ('d')")
    run(engine, "insert into author values (6, 'A')")
    write(2)
    upgrade()
    run(engine, "insert into book values (1, 4, 'x'), (4, 1, 'x'), (6, 2, 'y')")
    run(engine, "insert into book values (7, 9, 'z')")
    write(3)
    try:
        command.upgrade(config, "head")
    except sa.exc.IntegrityError as error:
        print(error.orig)
    # MySQL has kept the steps before the one that failed.
    run(engine, "alter table author drop active")
    run(engine, "delete from author where mail = 'd'")
    upgrade()
    run(engine, "insert into book values (1, 3, 'Y')")
    run(
        engine,
        "select * from author a left join book on author_id = a.id order by a.id",
    )
    command.downgrade(config, "base")
    run(engine, "show tables")
    print("done")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(int(sys.argv[1]), Path(name))
