"""Measures the CPU time that a wake pass check and a token check add to a proxied request.

One gateway serves a function without a check and one function for each check. Short batches
alternate between them in random order, so that a change in the machine's speed affects all alike.
"""

import http.client
import random
import secrets
import statistics
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import load
from servers import PORT, SERVER_CORE, UPSTREAM, WAKEGATE, started

ROUND_COUNT: int = 100
BATCH_REQUEST_COUNT: int = 4000
TOKEN_COUNT: int = 1000
BOOTSTRAP_SAMPLE_COUNT: int = 2000

FUNCTION_CONFIG: str = f"""
upstream = 'http://127.0.0.1:{UPSTREAM}'
start = ['true']
stop = ['true']
"""
CONFIG: str = f"""
listen = '127.0.0.1:{PORT}'
workers = 1
limits.rate_per_min = 60000000
[[function]]
name = 'none'
routes = 'none.test'
{FUNCTION_CONFIG}
[[function]]
name = 'pass'
routes = 'pass.test'
wake_on = 'browser'
{FUNCTION_CONFIG}
[[function]]
name = 'auth'
routes = 'auth.test'
{FUNCTION_CONFIG}
[[rule]]
name = 'tokens'
match = {{ host = 'auth.test' }}
auth = {{ tokens_file = 'tokens.txt' }}
"""


def fetch_pass_cookie(host: str) -> str:
    """Returns the `name=value` of a wake pass for `host`, obtained as the waiting page does."""
    connection = http.client.HTTPConnection("127.0.0.1", PORT)
    headers = {"Host": host, "Content-Type": "application/x-www-form-urlencoded"}
    connection.request("POST", "/", "wakegate_pass=install", headers)
    return connection.getresponse().headers["Set-Cookie"].split(";")[0]


def send_batch(host: str, cookie: str, token: str) -> int:
    """Sends a browser's requests with `cookie` and `token` to `host`, and returns their count."""
    headers = [header for header in load.BROWSER if not header.startswith("-HCookie")]
    headers.append(f"-HCookie: session={'a' * 200}; {cookie}")
    headers += [f"-HAuthorization: Bearer {token}", f"-H:authority: {host}"]
    output = load.run(["h2load", "--h1", f"-n{BATCH_REQUEST_COUNT}", "-c32", *headers, load.URL])
    if load.number(r"(\d+) 2xx", output) != BATCH_REQUEST_COUNT:
        raise RuntimeError(output)
    return BATCH_REQUEST_COUNT


def format_overhead(ratios: list[float]) -> str:
    """Formats the median of `ratios`, with its 95% bootstrap interval, as a change in percent."""
    resamples = (random.choices(ratios, k=len(ratios)) for _ in range(BOOTSTRAP_SAMPLE_COUNT))
    quantiles = statistics.quantiles(map(statistics.median, resamples), n=40)
    return f"{statistics.median(ratios) - 1:+.1%} ({quantiles[0] - 1:+.1%} to {quantiles[-1] - 1:+.1%})"


def measure_credentials() -> Iterator[tuple[str, str]]:
    """Yields the table row of each check."""
    tokens = [secrets.token_hex(24) for _ in range(TOKEN_COUNT)]
    Path("tokens.txt").write_text("\n".join(tokens))
    Path("credentials.toml").write_text(CONFIG)
    with started([WAKEGATE, "serve", "--config", "credentials.toml"], PORT, SERVER_CORE) as server:
        pass_cookie = fetch_pass_cookie("pass.test")
        # The same length under another name, so that all requests have the same size.
        other_cookie = "x" + pass_cookie[1:]
        cookies = {"none.test": other_cookie, "pass.test": pass_cookie, "auth.test": other_cookie}
        cpu_seconds: dict[str, list[float]] = {host: [] for host in cookies}
        for _ in range(ROUND_COUNT):
            token = random.choice(tokens)
            for host in random.sample(list(cookies), len(cookies)):
                batch = partial(send_batch, host, cookies[host], token)
                cpu_seconds[host].append(server.cpu_for_each(batch))
    for host, check_name in [("pass.test", "a wake pass"), ("auth.test", f"one of {TOKEN_COUNT:,} tokens")]:
        pairs = zip(cpu_seconds[host], cpu_seconds["none.test"], strict=True)
        ratios = [checked / unchecked for checked, unchecked in pairs]
        yield f"CPU per request with {check_name} to check, over none", format_overhead(ratios)
