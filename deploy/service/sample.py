"""What `tune` runs: the service's own code on `requests.jsonl`, which has a usual request on each line."""

import json

from app import run

with open("requests.jsonl") as requests:
    for line in requests:
        run(json.loads(line))
