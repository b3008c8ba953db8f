"""What `tune` runs: the server as the image starts it, and the usual requests that `requests.jsonl` has."""

import http.client
import socket
import subprocess
import sys

with socket.create_server(("127.0.0.1", 0)) as listener, open("requests.jsonl", "rb") as requests:
    command = [sys.executable, "-m", "uvicorn", "--fd", str(listener.fileno()), "--no-access-log", "app:api"]
    with subprocess.Popen(command, pass_fds=[listener.fileno()]) as server:
        client = http.client.HTTPConnection(*listener.getsockname(), timeout=120)
        listener.close()  # so that a request fails at once if the server has
        try:
            for line in requests:
                client.request("POST", "/run", line, {"Content-Type": "application/json"})
                response = client.getresponse()
                body = response.read()
                if response.status != 200:
                    sys.exit(f"The service answered {response.status}: {body!r}")
        finally:
            server.terminate()
