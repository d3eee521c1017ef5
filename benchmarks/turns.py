"""Lets systems that each live in processes of their own take turns at a benchmark."""

import json
import socket
import statistics
import subprocess
import sys

_MARK, _READY = "result: ", "ready\n"


class Contestant:
    """Runs a script once for each list of arguments. It must pass its work to `answer_turns`."""

    def __init__(self, *commands):
        self._processes = [
            subprocess.Popen(list(map(str, own)), stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
            for own in commands
        ]

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for process in self._processes:
            process.stdin.close()
        for process in self._processes:
            process.wait()

    def wait_until_ready(self):
        """Waits for the end of the setup, which would disturb another contestant's turn."""
        for process in self._processes:
            next(line for line in process.stdout if line == _READY)

    def take_turn(self):
        """Has every process do its work once, and returns the first one's result."""
        for process in self._processes:
            print(file=process.stdin, flush=True)
        lines = [next(line for line in own.stdout if line.startswith(_MARK)) for own in self._processes]
        return json.loads(lines[0].removeprefix(_MARK))


def answer_turns(work):
    print(_READY, end="", flush=True)
    for _ in sys.stdin:
        print(_MARK + json.dumps(work()), flush=True)


def spread(ratios):
    """Returns the median of several runs' ratios, with their range."""
    return f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"127.0.0.1:{probe.getsockname()[1]}"
