"""A pytest fixture that reaches the Service `postgres` in the current context: pytest test_postgres.py"""

from collections.abc import Iterator

import psycopg
import pytest

import forward


@pytest.fixture(scope="session")
def database_url() -> Iterator[str]:
    postgres = forward.Target.service("postgres", port=5432)
    # psycopg's cancel() keeps the GIL while it waits on the port, so a child process must serve that.
    with forward.sync.connect() as cluster, cluster.forward_tcp(postgres, timeout=120, process=True) as local:
        yield f"postgresql://postgres@{local.host}:{local.port}/postgres"  # PGPASSWORD gives a password


def test_database_answers(database_url: str) -> None:
    with psycopg.connect(database_url) as connection:
        assert connection.execute("select 6 * 7").fetchone() == (42,)


def test_query_can_be_cancelled(database_url: str) -> None:
    with psycopg.connect(database_url, autocommit=True) as connection:
        connection.add_notice_handler(lambda _: connection.cancel())  # once the query is known to run
        with pytest.raises(psycopg.errors.QueryCanceled):
            connection.execute("do $$ begin raise notice 'started'; perform pg_sleep(60); end $$")
