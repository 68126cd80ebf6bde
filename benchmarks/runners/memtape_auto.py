"""Trains `mt.Auto` of whichever version is imported, and prints its score as JSON."""

import json
import sys
import time
import warnings

import memtape as mt

if __name__ == "__main__":
    settings, steps, episodes = json.loads(sys.argv[1])
    warnings.simplefilter("ignore", mt.Diagnostic)
    with mt.Auto(**settings) as run:
        began = time.process_time()
        trained = run.train(steps).steps
        seconds = round(time.process_time() - began)
        greedy = round(run.evaluate(episodes, greedy=True).mean_return, 4)
    print(json.dumps({"trained": trained, "seconds": seconds, "greedy": greedy}))
