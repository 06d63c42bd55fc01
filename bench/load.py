"""The clients. Each gives the number of exchanges that it made, and fails on a wrong answer."""

import base64
import hashlib
import http.client
import re
import selectors
import socket
import ssl
import subprocess
import time
from pathlib import Path

from servers import ECHO, H2C_PORT, PORT, TLS_PORT

SECONDS: int = 2
URL: str = f"http://127.0.0.1:{PORT}"
KEY: bytes = base64.b64encode(bytes(16))
UPGRADE: bytes = b"\r\nConnection: upgrade\r\nUpgrade: websocket\r\n\r\n"
CLOSE: str = "-HConnection: close"
BROWSER: list[str] = [
    "-HUser-Agent: Mozilla/5.0 (X11; Linux x86_64; rv:140.0) Gecko/20100101 Firefox/140.0",
    "-HAccept: text/html,application/xhtml+xml,application/xml;q=0.9,*/*;q=0.8",
    "-HAccept-Language: en-GB,en;q=0.5",
    "-HAccept-Encoding: gzip, deflate, br, zstd",
    "-HReferer: https://shop.example.com/basket",
    f"-HCookie: session={'a' * 200}",
    "-HSec-Fetch-Dest: document",
    "-HSec-Fetch-Mode: navigate",
    "-HSec-Fetch-Site: same-origin",
]
# A masked WebSocket frame of 100 bytes.
MESSAGE: bytes = bytes([0x82, 0x80 | 100, 0, 0, 0, 0]) + bytes(100)


def wrk_command(*options: str, url: str = URL, connections: int = 64, seconds: int = SECONDS) -> list[str]:
    return ["wrk", "-t1", f"-c{connections}", f"-d{seconds}s", "--timeout=20s", *options, url]


def wrk(*options: str, url: str = URL, connections: int = 64, refused: bool = False, seconds: int = SECONDS) -> int:
    if refused and {status() for _ in range(5)} - {200} != {429}:
        raise RuntimeError("the refusal is not a 429")
    output = run(wrk_command(*options, url=url, connections=connections, seconds=seconds))
    requests, errors = number(r"(\d+) requests in", output), number(r"or 3xx responses: (\d+)", output)
    if "Socket errors" in output or (errors < requests * 0.99 if refused else errors > 0):
        raise RuntimeError(output)
    return requests


def good_requests(*flood_options: str, flood: bool = True) -> float:
    """The rate of 50,000 clients within their limits on 32 connections, while one floods on 256."""
    good = rotating("X-Forwarded-For", "10.0.%d.%d", 50_000)
    command = wrk_command("-HX-Forwarded-For: 192.0.2.1", *flood_options, connections=256, seconds=SECONDS + 1)
    with subprocess.Popen(command if flood else ["true"], stdout=subprocess.DEVNULL):
        time.sleep(0.5)
        return wrk(good, connections=32) / SECONDS


def rotating(header: str, template: str, count: int) -> str:
    """A wrk option that gives `header` each of `count` values in turn."""
    Path("rotate.lua").write_text(f"""
local all, at = {{}}, 0
function init()
  for n = 1, {count} do
    all[n] = wrk.format(nil, nil, {{ ["{header}"] = string.format("{template}", math.floor(n / 256), n % 256) }})
  end
end
function request() at = at % {count} + 1 return all[at] end
""")
    return "--script=rotate.lua"


def h2load(*options: str, requests: int = 100_000) -> int:
    output = run(["h2load", f"-n{requests}", "-c8", "-m16", *options, f"http://127.0.0.1:{H2C_PORT}/"])
    if number(r"(\d+) 2xx", output) != requests:
        raise RuntimeError(output)
    return requests


def grpc() -> int:
    Path("message").write_bytes(bytes([0, 0, 0, 0, 100]) + bytes(100))
    return h2load("-dmessage", "-Hcontent-type: application/grpc", "-Hte: trailers", requests=50_000)


def handshakes(count: int = 1000) -> int:
    """A full TLS 1.3 handshake, and one request."""
    context = ssl.create_default_context(cafile="cert.pem")
    context.check_hostname = False
    for _ in range(count):
        connection = http.client.HTTPSConnection("127.0.0.1", TLS_PORT, context=context)
        expect(200, connection)
        connection.close()
    return count


def idle_connections(count: int) -> list[http.client.HTTPConnection]:
    connections = [http.client.HTTPConnection("127.0.0.1", PORT) for _ in range(count)]
    for connection in connections:
        expect(200, connection)
    return connections


def websocket_messages(tunnels: int = 64) -> int:
    """Each is sent, and comes back."""
    sockets = [socket.create_connection(("127.0.0.1", PORT)) for _ in range(tunnels)]
    for tunnel in sockets:
        tunnel.sendall(b"GET / HTTP/1.1\r\nHost: a\r\nSec-WebSocket-Key: " + KEY + UPGRADE)
        if not tunnel.recv(4096).startswith(b"HTTP/1.1 101"):
            raise RuntimeError("there was no upgrade")
    messages, end = 0, time.monotonic() + SECONDS
    while time.monotonic() < end:
        for tunnel in sockets:
            tunnel.sendall(MESSAGE)
        if any(tunnel.recv(len(MESSAGE), socket.MSG_WAITALL) != MESSAGE for tunnel in sockets):
            raise RuntimeError("a message was changed")
        messages += tunnels
    for tunnel in sockets:
        tunnel.close()
    return messages


def status() -> int:
    connection = http.client.HTTPConnection("127.0.0.1", PORT)
    connection.request("GET", "/")
    return connection.getresponse().status


def expect(wanted: int, connection: http.client.HTTPConnection) -> bytes:
    connection.request("GET", "/")
    response = connection.getresponse()
    if response.status != wanted:
        raise RuntimeError(f"the answer was {response.status}")
    return response.read()


def run(command: list[str]) -> str:
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def number(pattern: str, text: str) -> int:
    found = re.search(pattern, text)
    return int(found[1]) if found else 0


def echo() -> None:
    """The other end of the tunnels."""
    listener, selector = socket.create_server(("127.0.0.1", ECHO)), selectors.DefaultSelector()
    selector.register(listener, selectors.EVENT_READ, listener)
    accept = base64.b64encode(hashlib.sha1(KEY + b"258EAFA5-E914-47DA-95CA-C5AB0DC85B11").digest())
    switch = b"HTTP/1.1 101 Switching Protocols\r\nSec-WebSocket-Accept: " + accept + UPGRADE
    while True:
        for key, _ in selector.select():
            if key.data is listener:
                tunnel = listener.accept()[0]
                selector.register(tunnel, selectors.EVENT_READ, tunnel)
            elif data := key.data.recv(4096):
                key.data.sendall(switch if data.startswith(b"GET") else data)
            else:
                selector.unregister(key.data)
                key.data.close()


if __name__ == "__main__":
    echo()
