"""`collect --openai`: a job's records as the output lines of OpenAI's Batch API."""

import hashlib
import os
from collections.abc import Iterable, Iterator

from shardrun.formats.piece_file import Line


def batch_lines(records: Iterable[Line]) -> Iterator[Line]:
    """Failed requests are in the same file, with `error` in place of `response`."""
    for record in records:
        name = hashlib.sha256(os.fsencode(f"{record['item']}\0{record.get('row')}")).hexdigest()[:32]
        line = {"id": f"batch_req_{name}", "custom_id": record.get("custom_id"), "response": None, "error": None}
        match record:
            case {"error": str(message)}:
                yield line | {"error": {"code": "request_failed", "message": message}}
            case {"custom_id": _, "result": {"response": body}}:
                yield line | {"response": {"status_code": 200, "request_id": f"req_{name}", "body": body}}
            case _:
                yield line | {"error": {"code": "invalid_request", "message": "This row is not a batch request."}}
