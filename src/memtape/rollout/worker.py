"""A subprocess that serves a `Host` over its standard streams, until they close."""

import os
import pickle
import sys
import traceback
from typing import Any

import cloudpickle

from memtape.rollout.host import Host


def main() -> None:
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    # What environments read or print must not touch the protocol.
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    host: Any = None
    try:
        sys.path[:] = pickle.load(requests)
        while True:
            method, args = pickle.load(requests)
            try:
                if method == "open":
                    host = Host(*cloudpickle.loads(args[0]))
                    reply = cloudpickle.dumps((None, None))
                else:
                    reply = cloudpickle.dumps((getattr(host, method)(*args), None))
            except Exception as error:
                reply = pickle.dumps((str(error), traceback.format_exc()))
            replies.write(reply)
            replies.flush()
    except (EOFError, BrokenPipeError):
        pass
    finally:
        if host is not None:
            host.close()


if __name__ == "__main__":
    main()
