"""Frames from a video file, a camera or a stream, by OpenCV."""

import os
import re
import threading
import time
from collections.abc import Generator
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from edgesod.data.images import Pixels
from edgesod.errors import InputError

VIDEO_SUFFIXES = (".mp4", ".mov", ".m4v", ".avi", ".mkv", ".webm", ".mts", ".ts", ".mpg", ".mpeg")
#: Some containers only estimate their length, so a file counts as cut short if it has under this share of its frames.
COMPLETE = 0.9
TIMEOUT_MS = 10_000
_CAMERA, _STREAM = re.compile(r"(?:camera:|/dev/video)(\d{1,3})"), re.compile(r"(rtsps?|rtmp|udp|tcp|https?)://.+")

os.environ.setdefault("OPENCV_FFMPEG_LOGLEVEL", "-8")  # a bad file is reported once, in our own message


class Shot(NamedTuple):
    #: Counted from 0, with any dropped frames.
    number: int
    seconds: float
    bgr: Pixels

    @property
    def rgb(self) -> Pixels:
        return np.asarray(cv2.cvtColor(self.bgr, cv2.COLOR_BGR2RGB))


def live_name(source: object) -> str | None:
    """What to call a camera or stream; None for anything else. An address may hold a password, so it is not shown."""
    if camera := _CAMERA.fullmatch(str(source)):
        return f"camera{int(camera[1])}"
    return "stream" if _STREAM.fullmatch(str(source)) else None


class Video:
    """Iterating gives every frame. `problem` then says whether the source ended early."""

    def __init__(self, source: Path | str) -> None:
        self.name, self.problem = str(source) if isinstance(source, Path) else f"the {live_name(source)}", ""
        if isinstance(source, Path):
            self._capture = cv2.VideoCapture(str(source.absolute()), cv2.CAP_FFMPEG)
        elif camera := _CAMERA.fullmatch(source):
            self._capture = cv2.VideoCapture(int(camera[1]))
        else:
            patience = [cv2.CAP_PROP_OPEN_TIMEOUT_MSEC, TIMEOUT_MS, cv2.CAP_PROP_READ_TIMEOUT_MSEC, TIMEOUT_MS]
            self._capture = cv2.VideoCapture(source, cv2.CAP_FFMPEG, patience)
        self.is_file = isinstance(source, Path)
        if not self._capture.isOpened():
            reason = "it is damaged, or is not a video" if self.is_file else "it is absent, busy or not permitted"
            raise InputError(f"Cannot read {self.name}: {reason}.")
        self.length = max(0, int(self._capture.get(cv2.CAP_PROP_FRAME_COUNT))) if self.is_file else 0

    def __iter__(self) -> Generator[Shot, None, None]:
        count, began = 0, time.monotonic()
        try:
            while (frame := self._capture.read())[0]:
                seconds = self._capture.get(cv2.CAP_PROP_POS_MSEC) / 1000 if self.is_file else time.monotonic() - began
                yield Shot(count, round(seconds, 3), np.asarray(frame[1]))
                count += 1
        finally:
            self._capture.release()
        if not self.is_file:
            self.problem = f"Lost {self.name} after {count} frames."
        elif count < max(1, COMPLETE * self.length):
            self.problem = f"{self.name} is damaged or cut short: only {count} of its {self.length} frames can be read."


class Newest:
    """Iterating gives the newest frame each time. Those that nobody asked for in time are counted in `dropped`.

    A file is played at its own speed.
    """

    def __init__(self, video: Video) -> None:
        self._video, self._changed = video, threading.Condition()
        self._shot: Shot | None = None
        self._ended, self.dropped = False, 0

    def _read(self) -> None:
        began = time.monotonic()
        try:
            for shot in self._video:
                with self._changed:
                    due = shot.seconds - (time.monotonic() - began) if self._video.is_file else 0
                    if self._changed.wait_for(lambda: self._ended, due):
                        break
                    self.dropped += self._shot is not None
                    self._shot = shot
                    self._changed.notify_all()
        finally:
            self._end()

    def _end(self) -> None:
        with self._changed:
            self._ended = True
            self._changed.notify_all()

    def __iter__(self) -> Generator[Shot, None, None]:
        (reader := threading.Thread(target=self._read, daemon=True)).start()
        try:
            while True:
                with self._changed:
                    self._changed.wait_for(lambda: self._shot is not None or self._ended)
                    shot, self._shot = self._shot, None
                if shot is None:
                    return
                yield shot
        finally:
            self._end()
            reader.join(TIMEOUT_MS / 1000)
