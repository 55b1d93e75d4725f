"""Serve functions to PythonProcess.swift. A message is a count of parts, and then each part's length and bytes."""

import json
import sys


def read_count():
    return int.from_bytes(sys.stdin.buffer.read(8), "little")


def write_count(count):
    sys.stdout.buffer.write(count.to_bytes(8, "little"))


def serve(*functions):
    """A function takes the request's buffers and then its arguments, and returns a result and then any buffers."""
    by_name = {function.__name__: function for function in functions}
    while count := read_count():
        header, *buffers = (sys.stdin.buffer.read(read_count()) for _ in range(count))
        request = json.loads(header)
        try:
            result, *buffers = by_name[request.pop("verb")](*buffers, **request)
            parts = [b"", json.dumps(result).encode(), *buffers]
        except Exception as error:
            parts = [repr(error).encode()]
        write_count(len(parts))
        for part in parts:
            write_count(len(part))
            sys.stdout.buffer.write(part)
        sys.stdout.buffer.flush()
