import io
import json

import openpyxl
import pyarrow as pa

from shardrun.errors import ItemError
from shardrun.inputs.tables import Table, TableOptions, plan_table, read_piece


class Metered(io.BytesIO):
    """Counts what a remote file would charge for."""

    reads = fetched = 0

    def read(self, size=-1):
        data = super().read(size)
        self.reads += 1
        self.fetched += len(data)
        return data


def plan(data, name="t.csv", rows=2, **options):
    return plan_table(io.BytesIO(as_bytes(data)), name, rows, TableOptions(**options))


def read(data, name="t.csv", rows=2, **options):
    """Read every piece as a worker would: from its own record, with a file of its own."""
    table, found = plan(data, name, rows, **options), []
    for index, piece in enumerate(table.pieces):
        sent = Table.from_record(json.loads(json.dumps(table.only(index).to_record())))
        numbered = list(read_piece(io.BytesIO(as_bytes(data)), name, sent, 0))
        assert len(numbered) == piece.rows == min(rows, table.rows - piece.first_row)
        found += numbered
    assert [number for number, _ in found] == list(range(table.rows))
    return [value for _, value in found]


def as_bytes(data):
    return data.encode() if isinstance(data, str) else data


def error_of(value):
    assert isinstance(value, ItemError)
    return str(value)


def workbook_of(rows, edit=lambda sheet: None):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    edit(book.active)
    book.save(file := io.BytesIO())
    return file.getvalue()


def arrow_of(batches, form="file", **options):
    """Write a table, or a list of batches."""
    batches = batches if isinstance(batches, list) else batches.to_batches()
    new = pa.ipc.new_file if form == "file" else pa.ipc.new_stream
    with new(file := io.BytesIO(), batches[0].schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
        for batch in batches:
            writer.write_batch(batch)
    return file.getvalue()
