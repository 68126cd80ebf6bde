"""A script that waits until its input closes, and then ends a local Ray's processes.

When the process that started Ray is killed, Ray's agents stay behind, trying to report that.
The arguments are Ray's scratch home and the ids of its processes.
"""

import contextlib
import shutil
import sys

import psutil


def main(home: str, *ids: str) -> None:
    processes = []
    for number in ids:
        with contextlib.suppress(psutil.Error):
            processes.append(psutil.Process(int(number)))
    sys.stdin.read()
    for process in processes:
        with contextlib.suppress(psutil.Error):  # It spares a process that has reused an id.
            process.kill()
    shutil.rmtree(home, ignore_errors=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
