"""Runs the gateway and its peers in turns, and prints the tables of docs/performance.md.

Arguments choose cases by a part of their names. `bench/run` installs what this needs.
"""

import os
import resource
import statistics
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass

import alone
import load
import plot
import servers
from servers import ECHO, FLOODED, LOAD_CORE, PORT, REDIS, SERVER_CORE, TLS_PORT, UPSTREAM, Job, Running, started

TURNS: int = int(os.environ.get("TURNS", 9))
SERVERS: dict[str, Callable[[Job], list[str]]] = {
    "wakegate": servers.wakegate,
    "nginx": servers.nginx,
    "HAProxy": servers.haproxy,
    "Traefik": servers.traefik,
}
Measure = Callable[[Running], float]


@dataclass(frozen=True)
class Case:
    name: str
    unit: str
    job: Job
    measure: Measure
    peers: tuple[str, ...] = ("nginx", "HAProxy")


def cpu(client: Callable[[], int]) -> Measure:
    return lambda server: server.cpu_for_each(client) * 1e6


def idle_memory(server: Running) -> float:
    load.idle_connections(100)
    before = server.bytes_resident()
    connections = load.idle_connections(9000)
    return (server.bytes_resident() - before) / len(connections) / 1000


CPU, RATE = "µs of CPU", "a second"
ALL = ("nginx", "HAProxy", "Traefik")
CASES: list[Case] = [
    Case("Proxied request", CPU, Job(), cpu(load.wrk), ALL),
    Case("A browser's request, peers doing the same work", CPU, Job(alike=True), cpu(lambda: load.wrk(*load.BROWSER))),
    Case("Refusal, pacing off", CPU, Job(rate=1), cpu(lambda: load.wrk(refused=True)), ALL),
    Case("Good requests, no flood", RATE, FLOODED, lambda _: load.good_requests(flood=False)),
    Case("Good requests in a flood", RATE, FLOODED, lambda _: load.good_requests()),
    Case("Good requests in a flood of new connections", RATE, FLOODED, lambda _: load.good_requests(load.CLOSE)),
    Case("Request on a new connection", CPU, Job(), cpu(lambda: load.wrk(load.CLOSE))),
    Case("Request on one of 4,000 connections", CPU, Job(), cpu(lambda: load.wrk(connections=4000, seconds=8))),
    Case("Request keyed by a header", CPU, Job(key="header"), cpu(lambda: load.wrk(load.rotating("X-Api-Key", "key-%d-%d", 60)))),
    Case("Request with the access log on", CPU, Job(log=True), cpu(load.wrk)),
    Case("Request over TLS", CPU, Job(), cpu(lambda: load.wrk(url=f"https://127.0.0.1:{TLS_PORT}"))),
    Case("TLS handshake and a request", CPU, Job(), cpu(load.handshakes)),
    Case("HTTP/2 request", CPU, Job(), cpu(load.h2load)),
    Case("gRPC call", CPU, Job(upstream=servers.UPSTREAM_H2C), cpu(load.grpc)),
    Case("WebSocket message and its echo", CPU, Job(upstream=ECHO, tunnels=True), cpu(load.websocket_messages)),
    Case("1 MiB response", CPU, Job(), cpu(lambda: load.wrk(url=f"{load.URL}/large", connections=16))),
    Case("Each of 9,000 idle connections", "kB", Job(), idle_memory, ALL),
    Case("Admitted through Redis", RATE, Job(redis=True), lambda _: load.wrk() / load.SECONDS, ("Traefik",)),
    Case("Refused through Redis", RATE, Job(redis=True, rate=1), lambda _: load.wrk(refused=True) / load.SECONDS, ("Traefik",)),
]


def medians(case: Case) -> dict[str, float]:
    turns: dict[str, list[float]] = {name: [] for name in ["wakegate", *case.peers]}
    for _ in range(TURNS):
        for name, figures in turns.items():
            with started(SERVERS[name](case.job), PORT, SERVER_CORE) as server:
                figures.append(case.measure(server))
    return {name: statistics.median(figures) for name, figures in turns.items()}


def compare(cases: list[Case]) -> None:
    print(f"| case | unit | {' | '.join(SERVERS)} | against the best peer |\n|---|---|{'--:|' * 5}")
    ratios: dict[str, float] = {}
    for case in cases:
        figures = medians(case)
        ours, peers = figures["wakegate"], [figures[peer] for peer in case.peers]
        ratios[case.name] = ours / max(peers) if case.unit == RATE else min(peers) / ours
        digits = 0 if case.unit == RATE else 2 if ours < 100 else 0
        cells = [f"{figures[name]:,.{digits}f}" if name in figures else "" for name in SERVERS]
        print(f"| {case.name} | {case.unit} | {' | '.join(cells)} | {ratios[case.name]:.2f}x |", flush=True)
    (servers.ROOT / "target/performance.svg").write_text(plot.bars(ratios))


def main(wanted: list[str]) -> None:
    def chosen(name: str) -> bool:
        return not wanted or any(part.lower() in name.lower() for part in wanted)

    os.sched_setaffinity(0, {LOAD_CORE})
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    with tempfile.TemporaryDirectory() as folder:
        # nginx's workers run as nobody.
        os.chmod(folder, 0o755)
        os.chdir(folder)
        servers.make_certificate()
        with (
            started(servers.upstream(), UPSTREAM, LOAD_CORE),
            started(servers.grpc_upstream(), servers.UPSTREAM_H2C, LOAD_CORE),
            started(servers.redis(), REDIS, LOAD_CORE),
            started([sys.executable, load.__file__], ECHO, LOAD_CORE),
        ):
            compare([case for case in CASES if chosen(case.name)])
            print("\n| wakegate alone | |\n|---|--:|")
            for measure in alone.MEASURES:
                for name, figure in measure() if chosen(measure.__name__) else []:
                    print(f"| {name} | {figure} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
