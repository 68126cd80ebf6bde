"""Metrics as TensorBoard events."""

import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.proto.summary_pb2 import Summary
from tensorboardX.record_writer import RecordWriter


class Events:
    """One file. It writes on the calling thread, so a full disk is an error and not a hang."""

    def __init__(self, folder: Path, first_step: int) -> None:
        folder.mkdir(exist_ok=True)
        # TensorBoard reads files in the order of their names.
        name = "events.out.tfevents.{}.{:09}".format(*divmod(time.time_ns(), 10**9))
        self._writer = RecordWriter(str(folder.resolve() / name))
        self._write(file_version="brain.Event:2")
        # This has TensorBoard drop what a stopped run wrote after its last checkpoint.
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
