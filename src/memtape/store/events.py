"""Metrics as TensorBoard events."""

import os
import re
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError
from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.proto.summary_pb2 import Summary
from tensorboardX.record_writer import RecordWriter


class Events:
    """One file. It writes on the calling thread, so a full disk is an error and not a hang."""

    def __init__(self, folder: Path, first_step: int) -> None:
        folder.mkdir(exist_ok=True)
        # TensorBoard reads files in the order of their names.
        name = "events.out.tfevents.{}.{:09}".format(*divmod(time.time_ns(), 10**9))
        self.path = folder.resolve() / name
        self._writer = RecordWriter(str(self.path))
        self._write(file_version="brain.Event:2")
        # A TensorBoard that is running then drops what a stopped run wrote from this step on.
        self._write(step=first_step, session_log=SessionLog(status=SessionLog.START))

    def add(self, row: Mapping[str, Any]) -> None:
        numbers = {k: v for k, v in row.items() if isinstance(v, int | float) and k != "steps"}
        values = [Summary.Value(tag=key, simple_value=value) for key, value in numbers.items()]
        self._write(step=row["steps"], summary=Summary(value=values))

    def _write(self, **fields: Any) -> None:
        self._writer.write(Event(wall_time=time.time(), **fields).SerializeToString())
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()


def drop_events_after(folder: Path, iteration: int) -> list[int]:
    """Cut later iterations from the files that `Events` wrote, and give the step of each cut.

    A marker alone would not do, since TensorBoard's default loader overlooks it.
    """
    steps = []
    for path in folder.glob("events.out.tfevents.*"):
        if not re.fullmatch(r"[a-z.]+\d+\.\d{9}", path.name):
            continue
        data, start = path.read_bytes(), 0
        while start < len(data):
            # A record is a length of 8 bytes, a checksum of 4, the event, and its checksum.
            end = start + 12 + int.from_bytes(data[start : start + 8], "little")
            try:
                event = Event.FromString(data[start + 12 : end])
            except DecodeError:
                break
            values = event.summary.value
            if any(v.tag == "iteration" and v.simple_value > iteration for v in values):
                os.truncate(path, start)
                steps.append(event.step)
                break
            start = end + 4
    return steps
