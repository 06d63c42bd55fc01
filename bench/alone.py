"""What has no peer to stand beside: wakes, reloads, large configs and replay."""

import http.client
import json
import os
import random
import re
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import credentials
import load
import servers
from servers import ADMIN, PORT, SERVER_CORE, UPSTREAM, WAKEGATE, Job, started

Figure = tuple[str, str]

# It boots for a while, and answers with the time at which it began to listen.
FUNCTION: str = """
import os, socket, sys, time
time.sleep(float(sys.argv[1]))
server = socket.create_server(("127.0.0.1", int(os.environ["PORT"])))
since = b"%020d" % time.monotonic_ns()
while True:
    client = server.accept()[0]
    if client.recv(4096):
        client.sendall(b"HTTP/1.1 200 OK\\r\\nContent-Length: 20\\r\\n\\r\\n" + since)
    client.close()
"""


def large_config(functions: int, rules: int, networks: int) -> str:
    """Whatever the sizes, a request for `/api/v1/r0` on `f0.test` matches one rule."""
    cidrs, others = ([f"{first}.{n // 128}.{n % 128 * 2}.0/24" for n in range(networks)] for first in [10, 11])
    text = [f"listen = '127.0.0.1:{PORT}'\nworkers = 1\nlimits.rate_per_min = 60000000"]
    text.append(f"clients.trusted_proxies = {[*cidrs, '127.0.0.1']}\nclients.exempt = {cidrs}")
    for n in range(functions):
        backend = "command = ['true']" if n else f"upstream = 'http://127.0.0.1:{UPSTREAM}'"
        text.append(f"[[function]]\nname = 'f{n}'\nroutes = 'f{n}.test/api'\n{backend}")
    for n in range(rules):
        kinds = [f"path = '/api/v1/r{n}'", f"user_agent = 'robot-{n}'", f"clients = {others[n::rules]}"]
        text.append(f"[[rule]]\nname = 'r{n}'\nmatch = {{ {kinds[n % 3]} }}\nrate = '900000/s'")
    return "\n".join(text)


def serve(config: str) -> list[str]:
    Path("alone.toml").write_text(config)
    return [WAKEGATE, "serve", "--config", "alone.toml"]


def scale() -> Iterator[Figure]:
    headers = ["-HHost: f0.test", load.BROWSER[0], "-HX-Forwarded-For: 192.0.2.1"]

    def cpu(functions: int, rules: int, networks: int) -> float:
        with started(serve(large_config(functions, rules, networks)), PORT, SERVER_CORE) as server:
            return server.cpu_for_each(lambda: load.wrk(*headers, url=f"{load.URL}/api/v1/r0"))

    for sizes in [(1000, 100, 10_000), (10_000, 1000, 30_000)]:
        ratios = [cpu(*sizes) / cpu(1, 1, 1) for _ in range(9)]
        name = "CPU a request with {:,} functions, {:,} rules and {:,} CIDRs, over one of each".format(*sizes)
        yield name, f"{statistics.median(ratios) - 1:+.0%}"


def admin() -> Iterator[Figure]:
    for functions in [10, 1000]:
        config = f"admin.listen = '127.0.0.1:{ADMIN}'\n{large_config(functions, 10, 10)}"
        with started(serve(config), PORT, SERVER_CORE) as server:
            before, readings = server.cpu_seconds(), 200
            pages = [f"http://127.0.0.1:{ADMIN}/{page}" for page in ["metrics", "status.json"]] * readings
            subprocess.run(["curl", "--fail", "--fail-early", "-s", *pages], check=True, stdout=subprocess.DEVNULL)
            each = (server.cpu_seconds() - before) / readings
        yield f"CPU to read `/metrics` and `/status.json`, with {functions:,} functions", f"{each * 1000:.2f} ms"


def pacing() -> Iterator[Figure]:
    for kind, options in [("a flood", []), ("a flood of new connections", [load.CLOSE])]:
        with started(servers.wakegate(servers.FLOODED), PORT, SERVER_CORE):
            shares = [load.good_requests(*options) / load.good_requests(flood=False) for _ in range(7)]
        yield f"Good requests in {kind}, over those just after it", f"{statistics.median(shares):.0%}"


def store() -> Iterator[Figure]:
    def used() -> float:
        info = load.run(["redis-cli", "-p", str(servers.REDIS), "info", "cpu"])
        return sum(map(float, re.findall(r"used_cpu_(?:sys|user):(\S+)", info)))

    with started(servers.wakegate(Job(redis=True)), PORT, SERVER_CORE):
        before = used()
        takes = load.wrk(seconds=6)
        yield "Takes for each second of Redis's CPU", f"{takes / (used() - before):,.0f}"


def wake() -> Iterator[Figure]:
    for boot, turns in [(0.1, 15), (3.0, 5)]:
        command = json.dumps([sys.executable, "-Sc", FUNCTION, str(boot)])
        function = f"[[function]]\nname = 'app'\nroutes = '/'\ncommand = {command}\nidle_timeout = '50ms'"
        delays: list[float] = []
        with started(serve(f"listen = '127.0.0.1:{PORT}'\n{function}"), PORT, SERVER_CORE):
            for _ in range(turns):
                since = int(load.expect(200, http.client.HTTPConnection("127.0.0.1", PORT)))
                delays.append((time.monotonic_ns() - since) / 1e6)
                time.sleep(0.5)
        yield (
            f"From a function listening to its first answer, after a {boot:g} s boot",
            f"{statistics.median(delays):.1f} ms (worst {max(delays):.1f})",
        )


def fleet() -> Iterator[Figure]:
    with started(serve(large_config(1000, 100, 10_000)), PORT, SERVER_CORE) as server:
        time.sleep(1)
        before = server.cpu_seconds()
        time.sleep(10)
        yield "CPU of 1,000 sleeping functions", f"{(server.cpu_seconds() - before) / 10:.4%} of a core"
        before = server.cpu_seconds()
        for count in range(1, 6):
            os.kill(server.pid, signal.SIGHUP)
            while Path(f"{PORT}.log").read_text().count("reloaded") < count:
                time.sleep(0.01)
        yield "CPU of a reload of that config", f"{(server.cpu_seconds() - before) / 5 * 1000:.0f} ms"


def replay() -> Iterator[Figure]:
    chance = random.Random(1)
    agent = "Mozilla/5.0 (X11; Linux x86_64) AppleWebKit/537.36 (KHTML, like Gecko) Chrome/140.0 Safari/537.36"
    Path("replay.toml").write_text("[[function]]\nname = 'app'\ncommand = ['true']\nidle_timeout = '1s'")
    for lines in [1_000_000, 10_000_000]:
        with open("replay.log", "w") as log:
            for second in range(lines // 20):
                when = time.strftime("%d/%b/%Y:%H:%M:%S +0000", time.gmtime(1_700_000_000 + second + chance.randrange(9)))
                for _ in range(20):
                    n = chance.getrandbits(17)
                    client = f"10.{n >> 16}.{n >> 8 & 255}.{n & 255}"
                    log.write(f'{client} - - [{when}] "GET /posts/{n}?page=2 HTTP/1.1" 200 512 "-" "{agent}"\n')
        cores = f"{SERVER_CORE},{servers.LOAD_CORE}"
        command = ["taskset", "-c", cores, "time", "-f%M", WAKEGATE, "replay", "-c", "replay.toml", "--json", "replay.log"]
        times: list[float] = []
        for _ in range(3):
            began = time.monotonic()
            done = subprocess.run(command, check=True, capture_output=True)
            times.append(time.monotonic() - began)
            if json.loads(done.stdout)["requests"] != lines:
                raise RuntimeError("lines were skipped")
        speed = lines / statistics.median(times) / 1e6
        yield (
            f"`replay` of {lines:,} combined lines from 131,072 clients, on two cores",
            f"{speed:.1f} million lines a second, in {int(done.stderr) / 1024:.0f} MiB",
        )
    os.remove("replay.log")


MEASURES: list[Callable[[], Iterator[Figure]]] = [pacing, store, wake, fleet, scale, admin, replay, credentials.measure_credentials]
