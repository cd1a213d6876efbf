"""`smalti serve` for the benchmarks. SMALTI_COMMAND names a binary to run in place of the package's command."""

import json
import os
import subprocess
import sys
import urllib.request

COMMAND = [os.environ["SMALTI_COMMAND"]] if "SMALTI_COMMAND" in os.environ else [sys.executable, "-m", "smalti"]


class Server:
    """It listens on loopback until the end of a `with`."""

    def __init__(self, folder, *flags):
        arguments = [*COMMAND, "serve", *map(str, [folder, "--port", 0, *flags])]
        self.process = subprocess.Popen(arguments, stdout=subprocess.PIPE, text=True)
        line = self.process.stdout.readline()
        if not line.startswith("listening on"):
            raise SystemExit("the server did not start")
        self.url = line.split()[-1]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.terminate()
        self.process.wait()

    def _read(self, route, body=None):
        return urllib.request.build_opener(urllib.request.ProxyHandler({})).open(self.url + route, body).read()

    def complete(self, **fields):
        return json.loads(self._read("/v1/completions", json.dumps({"temperature": 0} | fields).encode()))["choices"]

    def tokens(self, prompts, count):
        choices = self.complete(prompt=prompts, max_tokens=count, ignore_eos=True, return_token_ids=True)
        return [choice["token_ids"] for choice in choices]

    def metric(self, name):
        lines = self._read("/metrics").decode().splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith(f"smalti_{name}"))

    def bench(self, *flags):
        """The figures of `smalti bench serve` at each concurrency."""
        arguments = [*COMMAND, "bench", "serve", "--url", self.url, "--json", *map(str, flags)]
        return [json.loads(line) for line in subprocess.check_output(arguments, text=True).splitlines()]
