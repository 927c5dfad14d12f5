"""Compares the results and throughput of eight threads on one model with those of one thread.

python benchmarks/eight_threads.py IMAGES [--model MODEL]
"""

import argparse
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path

import maskrt
from maskrt.media.file_discovery import find_images
from maskrt.media.images import read_image

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("images", type=Path)
parser.add_argument("--model", default="usd-yolov4-tiny")
parser.add_argument("--count", type=int, default=100)
arguments = parser.parse_args()

model = maskrt.load(arguments.model)
images = [read_image(path) for path, _ in islice(find_images([arguments.images]), arguments.count)]
model(images[0]).records()
results = []
for thread_count in (1, 8):
    start = time.perf_counter()
    with ThreadPoolExecutor(thread_count) as pool:
        results.append(list(pool.map(lambda image: model(image).records(), images)))
    print(f"Threads: {thread_count}. {len(images) / (time.perf_counter() - start):.1f} images/s")
identical_count = sum(serial == concurrent for serial, concurrent in zip(*results, strict=True))
print(
    f"Identical: {identical_count} of {len(images)} images, "
    f"with {sum(map(len, results[0]))} instances"
)
