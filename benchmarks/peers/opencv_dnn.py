"""OpenCV 4's DNN module on YOLOv4-tiny's Darknet files: boxes alone."""

from functools import partial
from pathlib import Path

import cv2
import numpy as np
from worker import Jobs, serve_jobs


def make_jobs(directory: Path, thread_count: int) -> Jobs:
    cv2.setNumThreads(thread_count)
    model = cv2.dnn.DetectionModel(str(directory / "net.weights"), str(directory / "net.cfg"))
    model.setInputParams(1 / 255, (416, 416))
    return {
        f"{index} OpenCV DNN, YOLOv4-tiny, boxes alone": partial(model.detect, frame, 0.25, 0.5)
        for index, frame in enumerate(np.load(directory / "frames.npz")["frames"])
    }


if __name__ == "__main__":
    serve_jobs(make_jobs, "opencv-python-headless")
