"""The SQLite file in which `carq review` keeps a result's replies, jobs, doubts and done flag."""

import json
from pathlib import Path
from typing import Any, Literal

import msgspec

from carq_cli.storage.databases import open_database
from carq_cli.storage.files import wrap_read_errors, wrap_write_errors

VERSION = 1
_SCHEMA = f"""
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS documents (collection TEXT, id TEXT, json TEXT, UNIQUE (collection, id));
PRAGMA user_version = {VERSION};
COMMIT;
"""
Collection = Literal["replies", "jobs", "properties"]
type DocumentKey = tuple[Collection, str]


class ReviewStore:
    """JSON documents by collection and id, in the file `path`, which the first write creates."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def read_document[T](self, key: DocumentKey, schema: type[T]) -> T | None:
        """Return the document at `key` as `schema`, or None if there is none."""
        documents = self._select_documents("collection = ? AND id = ?", key, schema)
        return documents[0] if documents else None

    def read_collection[T](self, collection: Collection, schema: type[T]) -> list[T]:
        """Return the documents of `collection` as `schema`, in the order of their writing."""
        return self._select_documents("collection = ? ORDER BY rowid", (collection,), schema)

    def write_documents(self, documents: dict[DocumentKey, Any]) -> None:
        """Write `documents` in one transaction. A value of None deletes its key."""
        with wrap_write_errors(self.path):
            self.path.parent.mkdir(parents=True, exist_ok=True)
        with open_database(self.path, VERSION) as (connection, version):
            if not version:
                connection.executescript(_SCHEMA)
            with connection:
                for key, value in documents.items():
                    connection.execute("DELETE FROM documents WHERE collection = ? AND id = ?", key)
                    if value is not None:
                        # Unlike msgspec, json encodes a file name that is not valid UTF-8.
                        text = json.dumps(msgspec.to_builtins(value))
                        connection.execute("INSERT INTO documents VALUES (?, ?, ?)", (*key, text))

    def _select_documents[T](self, condition: str, values: tuple, schema: type[T]) -> list[T]:
        """Return the documents that meet the SQL `condition` with its `values`, as `schema`."""
        if not self.path.exists():
            return []
        with (
            open_database(self.path, VERSION) as (connection, version),
            wrap_read_errors(self.path),
        ):
            query = f"SELECT json FROM documents WHERE {condition}"
            rows = connection.execute(query, values).fetchall() if version else []
            return [msgspec.convert(json.loads(text), schema) for (text,) in rows]
