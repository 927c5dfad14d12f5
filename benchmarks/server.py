"""Compares `maskrt serve` with in-process inference, with 16 clients and at ten times capacity.

    python benchmarks/server.py IMAGES [--model MODEL] [--seconds N] [OPTIONS OF SERVE]

The clients run on this machine, and their time counts against the server.
"""

import argparse
import asyncio
import statistics
import subprocess
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import cycle
from pathlib import Path

import aiohttp
import numpy as np
from prometheus_client.parser import text_string_to_metric_families
from timing import describe_machine

import maskrt

CLIENT_COUNT = 16


@contextmanager
def start_server(model: str, options: list[str]) -> Iterator[str]:
    command = [sys.executable, "-m", "maskrt", "serve", "-m", model, "--port", "0", *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process.stdout.readline().split()[-1]
        finally:
            process.terminate()
            process.communicate()


def measure_in_process(model: maskrt.Model, images: list[bytes], thread_count: int) -> float:
    start = time.perf_counter()
    with ThreadPoolExecutor(thread_count) as pool:
        list(pool.map(model, images))
    return len(images) / (time.perf_counter() - start)


async def post_image(session: aiohttp.ClientSession, image: bytes) -> int:
    async with session.post("/segment", data=image) as response:
        await response.read()
        return response.status


async def measure_closed_loop(url: str, images: list[bytes], client_count: int) -> float:
    """Return images per second when each client waits for a response before its next request."""
    remaining = iter(images)

    async def run_client() -> None:
        for image in remaining:
            assert await post_image(session, image) == 200

    async with aiohttp.ClientSession(url) as session:
        start = time.perf_counter()
        await asyncio.gather(*(run_client() for _ in range(client_count)))
        return len(images) / (time.perf_counter() - start)


async def measure_overload(url: str, images: list[bytes], rate: float, seconds: float) -> None:
    """Send requests in an open loop at `rate`, and time each from its scheduled start."""

    async def time_request(image: bytes, scheduled_time: float) -> tuple[int, float, float]:
        return (
            await post_image(session, image),
            scheduled_time - start,
            1000 * (time.perf_counter() - scheduled_time),
        )

    async with aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0)) as session:
        start = time.perf_counter()
        tasks = []
        for offset, image in zip(np.arange(0, seconds, 1 / rate), cycle(images)):
            await asyncio.sleep(start + offset - time.perf_counter())
            tasks.append(asyncio.create_task(time_request(image, start + offset)))
        status, scheduled_time, ms = np.array(await asyncio.gather(*tasks)).T
        elapsed = time.perf_counter() - start
    print(f"{rate:.0f} requests per second for {seconds:g} s: {dict(Counter(map(int, status)))}")
    print(f"  served {(status == 200).sum() / elapsed:.1f} images per second")
    for name, selected in {
        "accepted": status == 200,
        "accepted, first half": (status == 200) & (scheduled_time < seconds / 2),
        "accepted, second half": (status == 200) & (scheduled_time >= seconds / 2),
        "rejected": status == 503,
    }.items():
        print(
            "  {}: p50 {:.1f} ms, p99 {:.1f} ms".format(
                name, *np.percentile(ms[selected], [50, 99])
            )
        )


async def report_metrics(url: str) -> None:
    async with aiohttp.ClientSession(url) as session, session.get("/metrics") as response:
        families = text_string_to_metric_families(await response.text())
    totals: dict[str, float] = defaultdict(float)
    for sample in (sample for family in families for sample in family.samples):
        totals[sample.name] += sample.value
    batch = totals["maskrt_batch_size_sum"] / totals["maskrt_batch_size_count"]
    print(
        f"  mean batch {batch:.1f}; memory {totals['process_resident_memory_bytes'] / 1e6:.0f} MB"
    )


def main() -> None:
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("images", type=Path)
    parser.add_argument("--model", default="usd-yolov4-tiny")
    parser.add_argument("--count", type=int, default=128, help="Images per round.")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=20, help="Duration of the overload test.")
    args, options = parser.parse_known_args()
    images = [path.read_bytes() for path in sorted(args.images.glob("*.jpg"))[: args.count]]
    print(describe_machine("onnxruntime", "fastapi", "uvicorn"))

    model = maskrt.load(args.model)
    model(images[:4])
    with start_server(args.model, options) as url:
        jobs = {
            "in process, 1 thread": lambda: measure_in_process(model, images, 1),
            "in process, 3 threads": lambda: measure_in_process(model, images, 3),
            "server, 1 client": lambda: asyncio.run(measure_closed_loop(url, images, 1)),
            "server, 16 clients": lambda: asyncio.run(
                measure_closed_loop(url, images, CLIENT_COUNT)
            ),
        }
        rounds = [[job() for job in jobs.values()] for _ in range(args.rounds)]
        rates = [statistics.median(column) for column in zip(*rounds, strict=True)]
        for name, rate in zip(jobs, rates, strict=True):
            print(f"{name}: {rate:.1f} images per second, {rate / max(rates[:2]):.0%}")
        asyncio.run(report_metrics(url))
        if args.seconds:
            asyncio.run(measure_overload(url, images, 10 * rates[-1], args.seconds))
            asyncio.run(report_metrics(url))


if __name__ == "__main__":
    main()
