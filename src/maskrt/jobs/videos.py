"""A job's videos, cameras and streams."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Any

from maskrt.core.errors import MaskrtError
from maskrt.core.threads import defer_signals
from maskrt.jobs.identity import UNHASHED, hash_file, make_fingerprint
from maskrt.jobs.job import Job
from maskrt.jobs.result_file import LIVE_OWNER
from maskrt.jobs.store import Writer
from maskrt.jobs.video_progress import VideoProgress
from maskrt.media.file_discovery import Listing
from maskrt.media.outputs.images import FRAMES_SUFFIX, IMAGE_SUFFIXES, VIDEO_SUFFIX, encode_outputs
from maskrt.media.outputs.results import make_result_line
from maskrt.media.video.encoder import VideoEncoder
from maskrt.media.video.frames import DecodedFrame
from maskrt.media.video.sources import Source
from maskrt.media.visualization import draw_instances
from maskrt.runtime.model import Model
from maskrt.runtime.stream_scheduler import FrameResult, StreamOptions, schedule_streams


def segment_videos(
    job: Job,
    inputs: Listing,
    streams: Sequence[Source],
    model: Model,
    options: StreamOptions,
) -> bool:
    """Return False if interrupted before the end of a recording. Live sources end that way."""
    outputs: dict[Source, _VideoOutput] = {}
    unopened_count = len(streams) + inputs.count_files(videos=True)
    progress = VideoProgress(unopened_count)

    def generate_sources() -> Iterator[Source]:
        nonlocal unopened_count
        for source in streams:
            outputs[source] = _VideoOutput(job, source, Path(source.stem), job.kinds, UNHASHED)
            unopened_count -= 1
            yield source
        for path, name in inputs.list_files(videos=True):
            if output := _plan_file(job, path, name):
                outputs[output.source] = output
                yield output.source
            else:
                progress.end_source(Source.from_file(path))
            unopened_count -= 1

    def is_only_live() -> bool:
        return not unopened_count and all(output.live for output in outputs.values())

    committed = False
    # A live source's lines are added to those of earlier runs, so its track IDs must not repeat.
    last_track_ids = dict(job.store.results.last_live_track_ids)
    events = schedule_streams(model, generate_sources(), options, last_track_ids)
    with closing(progress), closing(events):
        try:
            for event in events:
                with defer_signals():
                    if isinstance(event, FrameResult):
                        outputs[event.source].add_frame(event)
                        progress.add_frame(event.source, event.frame)
                    else:
                        outputs.pop(event.source).close(event.error)
                        progress.end_source(event.source)
                    if streams and not committed and is_only_live():  # the job may never end
                        job.store.commit()
                        committed = True
        except KeyboardInterrupt:
            return is_only_live()
        finally:
            with defer_signals(), ExitStack() as stack:
                for output in outputs.values():
                    stack.callback(output.close)
    return True


def _plan_file(job: Job, path: Path, name: Path) -> _VideoOutput | None:
    """Return None if `path` is up to date or unreadable."""
    try:
        content_hash = hash_file(path)
    except MaskrtError as error:
        job.report_failure(str(path), error)
        return None
    if (kinds := job.select_kinds(path, job.video_recipe_hash, content_hash)) is None:
        return None
    return _VideoOutput(job, Source.from_file(path), name.with_name(name.stem), kinds, content_hash)


class _VideoOutput:
    """One source's lines, overlay video and per-frame files."""

    def __init__(
        self, job: Job, source: Source, name: Path, kinds: Sequence[str], content_hash: str
    ) -> None:
        self.source = source
        self.live = False
        self._job = job
        self._name = name
        self._fingerprint = make_fingerprint(job.video_recipe_hash, content_hash)
        self._has_overlay = "overlay" in kinds
        self._frame_kinds = [kind for kind in kinds if kind != "overlay"]
        self._stem = ""
        self._line_count = 0
        self._dropped_count = 0
        self._complete = self._failed = False
        self._writer: Writer | None = None
        self._encoder: VideoEncoder | None = None

    def add_frame(self, event: FrameResult) -> None:
        try:
            self._write_frame(event)
        except MemoryError:  # the frame is skipped, so the results are incomplete
            if not self._failed:
                cause = f"out of memory at frame {event.frame.index}"
                self._report_failure(f"cannot segment {self.source.name}: {cause}")

    def close(self, error: Exception | None = None) -> None:
        self._close_overlay()
        is_replaced = self._writer is not None
        if self._writer and self._writer.staged and not self._complete:
            is_replaced = self._job.store.accept_incomplete(self.source.name)
        if error:
            self._job.report_failure(self.source.name, error, is_replaced)

    def _write_frame(self, event: FrameResult) -> None:
        job = self._job
        frame = event.frame
        instances = event.instances
        extras: dict[str, Any] = {"frame": frame.index, "time": round(frame.time, 6)}
        if self._writer is None:
            self._writer = self._open_outputs(frame)
        if not self._line_count and not self.live:  # `fingerprint` may never be written
            extras["identity"] = self._fingerprint
        files = {}
        if self._frame_kinds:
            prefix = f"{self._stem}{FRAMES_SUFFIX}/{frame.index:06d}"
            names = {kind: prefix + IMAGE_SUFFIXES[kind] for kind in self._frame_kinds}
            files = encode_outputs(frame.pixels, instances, names)
            extras |= names
        if frame.arrived is not None:
            extras |= {"arrived": round(frame.arrived, 3), "dropped": event.dropped}
        if self._encoder:
            extras["overlay"] = self._stem + VIDEO_SUFFIX
        if frame.last:  # `fingerprint` marks the results complete, so the overlay must be too
            self._add_overlay_frame(event)
            self._close_overlay()
            if not self._failed:
                extras["fingerprint"] = self._fingerprint
        line = make_result_line(self.source.name, instances, extras, job.mask_format)
        job.write_result(self._writer, line, files)
        self._complete = "fingerprint" in extras
        self._add_overlay_frame(event)
        self._line_count += 1
        job.frame_count += 1
        job.dropped_count += event.dropped - self._dropped_count
        self._dropped_count = event.dropped

    def _open_outputs(self, first_frame: DecodedFrame) -> Writer:
        # A live source cannot be read again, so each run adds to the results of earlier runs.
        self.live = first_frame.live
        store = self._job.store
        owner = LIVE_OWNER if self.live else self.source.name
        suffixes = [VIDEO_SUFFIX] * self._has_overlay + [FRAMES_SUFFIX] * bool(self._frame_kinds)
        self._stem = store.reserve_stem(owner, self._name, suffixes)
        writer = store.open_writer(owner)
        if self._has_overlay:
            try:
                self._encoder = VideoEncoder(
                    writer.directory / (self._stem + VIDEO_SUFFIX), first_frame
                )
            except MaskrtError as error:
                self._abandon_overlay(error)
        return writer

    def _add_overlay_frame(self, event: FrameResult) -> None:
        if self._encoder:
            try:
                draw_instances(event.frame.pixels, event.instances)
                self._encoder.add_frame(event.frame)
            except (MaskrtError, MemoryError) as error:
                self._abandon_overlay(error)

    def _close_overlay(self) -> None:
        encoder, self._encoder = self._encoder, None
        if encoder:
            try:
                encoder.close()
            except (MaskrtError, MemoryError) as error:
                self._abandon_overlay(error)

    def _abandon_overlay(self, error: Exception) -> None:
        """The remaining frames are written without an overlay."""
        encoder, self._encoder = self._encoder, None
        if encoder:
            with suppress(MaskrtError, MemoryError):
                encoder.close()
        cause = "out of memory" if isinstance(error, MemoryError) else error
        self._report_failure(
            f"no overlay for {self.source.name}: {cause}; pass --no-overlays to skip it"
        )

    def _report_failure(self, message: str) -> None:
        self._job.report_failure(self.source.name, message, is_replaced=True)
        self._failed = True
