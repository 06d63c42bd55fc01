"""Starts each server under test, with a config that does the same job as the others'."""

import os
import shutil
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

ROOT: Path = Path(__file__).resolve().parent.parent
WAKEGATE: str = os.environ.get("WAKEGATE", str(ROOT / "target/release/wakegate"))
TRAEFIK: str = shutil.which("traefik") or str(ROOT / "target/peers/bin/traefik")
SERVER_CORE: int = 0
LOAD_CORE: int = 1
PORT, TLS_PORT, H2C_PORT, ADMIN, UPSTREAM, UPSTREAM_H2C, ECHO, REDIS = range(28100, 28108)
NGINX_TEMP: str = " ".join(
    f"{kind}_temp_path {kind};" for kind in ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
)


@dataclass(frozen=True)
class Job:
    """What a server is set up to do."""

    rate: int = 1_000_000
    """Requests a second for each client, which is also the burst."""
    key: str = "address"
    """`address`, `forwarded` (a trusted X-Forwarded-For) or `header` (X-Api-Key)."""
    upstream: int = UPSTREAM
    pacing: bool = False
    log: bool = False
    redis: bool = False
    tunnels: bool = False
    alike: bool = False
    """The peers too count a client's requests in flight, and send the headers that wakegate always does."""


FLOODED: Job = Job(rate=20, key="forwarded", pacing=True)


@dataclass(frozen=True)
class Running:
    pid: int

    def pids(self) -> list[int]:
        children = Path(f"/proc/{self.pid}/task/{self.pid}/children").read_text().split()
        return [self.pid, *map(int, children)]

    def cpu_seconds(self) -> float:
        """From the clock that `clock_getcpuclockid` would name, which counts threads that have ended too."""
        return sum(time.clock_gettime(~pid << 3 | 2) for pid in self.pids())

    def cpu_for_each(self, client: Callable[[], int]) -> float:
        """The seconds for each of the exchanges that `client` makes and counts."""
        before = self.cpu_seconds()
        exchanges = client()
        return (self.cpu_seconds() - before) / exchanges

    def bytes_resident(self) -> int:
        texts = (Path(f"/proc/{pid}/status").read_text() for pid in self.pids())
        return sum(int(text.split("RssAnon:")[1].split()[0]) for text in texts) * 1024


@contextmanager
def started(command: list[str], port: int, core: int) -> Iterator[Running]:
    with open(f"{port}.log", "w") as log:
        process = subprocess.Popen(["taskset", "-c", str(core), *command], stdout=log, stderr=log)
    try:
        while not accepts(port):
            if process.poll() is not None:
                raise RuntimeError(f"{command[0]} exited:\n{Path(f'{port}.log').read_text()}")
            time.sleep(0.02)
        time.sleep(1 if command[0] == TRAEFIK else 0.1)
        yield Running(process.pid)
    finally:
        process.send_signal(signal.SIGTERM)
        process.wait()
        Path("access.log").unlink(missing_ok=True)


def accepts(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def wakegate(job: Job) -> list[str]:
    per_minute = job.rate * 60
    rule = f"[[rule]]\nname = 'key'\nrate = '{job.rate}/s'\nkey = 'header:X-Api-Key'"
    Path("wakegate.toml").write_text(f"""
listen = ['127.0.0.1:{PORT}', '127.0.0.1:{H2C_PORT}']
workers = 1
via = {str(job.alike).lower()}
{"access_log = 'access.log'" if job.log else ""}
[limits]
rate_per_min = {0 if job.key == "header" else per_minute}
burst = {job.rate}
max_in_flight = 100000
[clients]
trusted_proxies = {"'127.0.0.1'" if job.key == "forwarded" else "[]"}
max_connections = 0
pace_floods = {str(job.pacing).lower()}
[tls]
listen = '127.0.0.1:{TLS_PORT}'
certificates = [{{ cert = 'cert.pem', key = 'key.pem' }}]
[[function]]
name = 'app'
routes = '/'
upstream = 'http://127.0.0.1:{job.upstream}'
protocol = '{"http2" if job.upstream == UPSTREAM_H2C else "http1"}'
{rule if job.key == "header" else ""}
{f"[store]{chr(10)}url = 'redis://127.0.0.1:{REDIS}'{chr(10)}on_failure = 'refuse'" if job.redis else ""}
""")
    return [WAKEGATE, "serve", "--config", "wakegate.toml"]


def nginx(job: Job) -> list[str]:
    upgrade = "Upgrade $http_upgrade; proxy_set_header Connection upgrade" if job.tunnels else "Connection ''"
    proxy = (
        "grpc_pass grpc://app;"
        if job.upstream == UPSTREAM_H2C
        else f"""proxy_pass http://app; proxy_http_version 1.1; proxy_set_header {upgrade};
        proxy_set_header X-Forwarded-For $remote_addr;
        proxy_request_buffering off; proxy_max_temp_file_size 0; proxy_buffers 8 32k;"""
    )
    headers = {"Host": "$http_host", "X-Forwarded-Proto": "$scheme", "X-Forwarded-Host": "$http_host"}
    headers |= {"X-Request-Id": "$request_id", "Via": "'1.1 nginx'"}
    alike = "limit_conn open 25000;" + "".join(f"proxy_set_header {name} {value};" for name, value in headers.items())
    real_ip = "set_real_ip_from 127.0.0.1; real_ip_header X-Forwarded-For;"
    return nginx_with("nginx", f"""
access_log {"access.log combined buffer=64k" if job.log else "off"};
{real_ip if job.key == "forwarded" else ""}
limit_req_zone ${"http_x_api_key" if job.key == "header" else "binary_remote_addr"} zone=all:64m rate={job.rate}r/s;
limit_req_status 429;
limit_conn_zone $binary_remote_addr zone=open:1m;
upstream app {{ server 127.0.0.1:{job.upstream}; keepalive 1024; keepalive_requests 1000000000; }}
server {{
    listen 127.0.0.1:{PORT} backlog=4096;
    listen 127.0.0.1:{H2C_PORT} http2;
    listen 127.0.0.1:{TLS_PORT} ssl http2;
    ssl_certificate cert.pem; ssl_certificate_key key.pem; ssl_protocols TLSv1.3;
    location / {{ limit_req zone=all burst={job.rate} nodelay; {proxy} {alike if job.alike else ""} }}
}}""")


def upstream() -> list[str]:
    """Another nginx, which answers at once. `/large` is 1 MiB."""
    Path("large").write_bytes(os.urandom(1 << 20))
    return nginx_with("upstream", f"""
access_log off; sendfile on;
server {{
    listen 127.0.0.1:{UPSTREAM} backlog=16384;
    location / {{ return 200 'hello, world'; }}
    location = /large {{ root .; }}
}}""")


def grpc_upstream() -> list[str]:
    """Another HAProxy, which reads each message before it answers."""
    Path("grpc.cfg").write_text(f"""
global
    nbthread 1
frontend grpc
    mode http
    timeout client 75s
    bind 127.0.0.1:{UPSTREAM_H2C} proto h2
    option http-buffer-request
    http-request return status 200 content-type application/grpc hdr grpc-status 0
""")
    return ["haproxy", "-db", "-f", "grpc.cfg"]


def nginx_with(name: str, http: str) -> list[str]:
    Path(f"{name}.conf").write_text(f"""
daemon off; pid {name}.pid; worker_processes 1; error_log stderr crit;
events {{ worker_connections 19000; }}
http {{ {NGINX_TEMP} keepalive_requests 1000000000; client_max_body_size 10m; {http} }}
""")
    return ["nginx", "-p", ".", "-e", "stderr", "-c", f"{name}.conf"]


def haproxy(job: Job) -> list[str]:
    by_header = job.key == "header"
    alike = """http-request deny deny_status 429 if { sc_conn_cur(0) gt 25000 }
    http-request set-header X-Forwarded-Proto http
    http-request set-header X-Forwarded-Host %[req.hdr(host)]
    http-request set-header X-Request-Id %[uuid]
    http-request add-header Via '1.1 haproxy'"""
    Path("haproxy.cfg").write_text(f"""
global
    nbthread 1
    maxconn 9500
defaults
    mode http
    timeout connect 5s
    timeout client 75s
    timeout server 75s
    http-reuse always
frontend front
    bind 127.0.0.1:{PORT} backlog 4096
    bind 127.0.0.1:{H2C_PORT} proto h2
    bind 127.0.0.1:{TLS_PORT} ssl crt both.pem alpn h2,http/1.1
    {f"log stdout format raw daemon{chr(10)}    option httplog" if job.log else ""}
    stick-table type {"string" if by_header else "ip"} size 1m expire 10s store http_req_rate(1s){",conn_cur" if job.alike else ""}
    {"http-request set-src hdr(x-forwarded-for)" if job.key == "forwarded" else ""}
    http-request track-sc0 {"hdr(x-api-key)" if by_header else "src"}
    http-request return status 429 content-type text/plain string "slow down" if {{ sc_http_req_rate(0) gt {job.rate} }}
    option forwardfor
    {alike if job.alike else ""}
    default_backend app
backend app
    server app 127.0.0.1:{job.upstream} {"proto h2" if job.upstream == UPSTREAM_H2C else ""}
""")
    return ["haproxy", "-db", "-f", "haproxy.cfg"]


def traefik(job: Job) -> list[str]:
    store = f"redis = {{ endpoints = ['127.0.0.1:{REDIS}'], poolSize = 64 }}" if job.redis else ""
    Path("routes.toml").write_text(f"""
[http.routers.app]
rule = 'PathPrefix(`/`)'
service = 'app'
middlewares = ['limit']
[http.middlewares.limit.rateLimit]
average = {job.rate}
burst = {job.rate}
{store}
[[http.services.app.loadBalancer.servers]]
url = 'http://127.0.0.1:{job.upstream}'
""")
    return [
        TRAEFIK,
        "--global.checkNewVersion=false",
        "--global.sendAnonymousUsage=false",
        f"--entryPoints.web.address=127.0.0.1:{PORT}",
        "--providers.file.filename=routes.toml",
    ]


def redis() -> list[str]:
    return ["redis-server", "--bind", "127.0.0.1", "--port", str(REDIS), "--save", ""]


def make_certificate() -> None:
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=localhost"
    subprocess.run(
        ["openssl", *request.split(), "-keyout", "key.pem", "-out", "cert.pem"], check=True, capture_output=True
    )
    Path("both.pem").write_text(Path("cert.pem").read_text() + Path("key.pem").read_text())
