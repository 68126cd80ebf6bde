"""Filming a policy as it plays."""

import contextlib
import dataclasses
import inspect
import os
import subprocess
import tempfile
from collections.abc import Generator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium.envs.registration import EnvSpec, load_env_creator
from PIL import Image

from memtape.agent.policies import choose_policy
from memtape.analysis.plots.panel import ReadsPanel
from memtape.analysis.plots.reads import Enough, require_reads, shares_of
from memtape.errors import Error
from memtape.rollout.envs import Report
from memtape.rollout.make import find_source
from memtape.run.evaluate import evaluate, held_out
from memtape.settings.sections import Settings
from memtape.store.atomic import writing
from memtape.store.checkpoint import Checkpoint, read_checkpoint
from memtape.tape.segments import Reads

if TYPE_CHECKING:
    from memtape.run.run import Place, Run

#: A small picture, such as a grid with a pixel for each cell, is enlarged to about this.
_LEAST_PIXELS = 256
_USUAL_FPS = 30


def video(
    run: "Run | Place",
    out: "Place",
    *,
    episodes: int = 1,
    greedy: bool | None = None,
    reads: bool = False,
    env_args: dict[str, Any] | None = None,
    policy: str | None = None,
    fps: float | None = None,
    frames: int = 1000,
) -> Path:
    """Film a run's policy, and return the file's path. The environment has to render `rgb_array`.

    Args:
        run: a run, or its folder.
        out: a .gif file, or an .mp4 file, which needs the extra `video`.
        greedy: take the likeliest action; by default as `eval.greedy` says.
        reads: show beside each frame which earlier steps the memory read.
        env_args: laid over the run's and over `eval.env_args`.
        policy: whose reads to show, if the run has several.
        fps: frames a second; by default the environment's `render_fps`, or 30.
        frames: the film ends here if its episodes have not.
    """
    if isinstance(run, str | os.PathLike):
        saved, spare = read_checkpoint(run, unused=["ray_address"]), None
    else:
        saved, spare = run._checkpointer.checkpoint(), run._trainer.in_use.spare
    saved = dataclasses.replace(saved, settings=held_out(saved.settings, env_args))
    options: Any = {"reads": reads, "policy": policy, "fps": fps, "frames": frames}
    film(saved, Path(out), episodes, greedy=greedy, spare=spare, **options)
    return Path(out)


def film(
    saved: Checkpoint,
    out: Path,
    episodes: int,
    *,
    greedy: bool | None,
    forget: bool = False,
    **how: Any,
) -> tuple[int, bool]:
    """Write `out` whole, or not at all. Returns its frames, and whether the limit cut it short."""
    if out.suffix.lower() not in _WRITERS:
        raise Error(f"cannot write a video as {out.name}; end the name in .mp4 or .gif")
    if episodes < 1 or how["frames"] < 1 or not (how["fps"] is None or 0.1 <= how["fps"] <= 100):
        raise Error("a video has 1 or more episodes and frames, at 0.1 to 100 frames a second")
    if how["policy"] is not None and not how["reads"]:
        raise Error("the policy would be ignored, since it only chooses whose reads are shown")
    settings = saved.settings
    # One plain environment in this process can be asked for its pictures.
    rollout = dataclasses.replace(
        settings.rollout, envs=None, processes=0, native=False, restarts=0
    )
    settings = dataclasses.replace(settings, rollout=rollout, env_args=_rendering(settings))
    saved = dataclasses.replace(saved, settings=settings)
    how["policy"] = choose_policy(settings, how["policy"]) if how.pop("reads") else None
    with writing(out):
        out.resolve().parent.mkdir(parents=True, exist_ok=True)
        scratch = tempfile.TemporaryDirectory(prefix=".", dir=out.resolve().parent)
    with scratch, contextlib.closing(_Camera(saved, Path(scratch.name, out.name), **how)) as camera:
        hooks: Any = {"wrap": camera.wrap, "watcher": camera.watch}
        with contextlib.suppress(Enough):
            for seed in range(settings.seed, settings.seed + episodes):
                camera.begin()
                evaluate(saved, 1, greedy=greedy, forget=forget, seed=seed, **hooks)
                camera.flush()
        with writing(out):
            camera.finish()
            os.replace(camera.path, out)
    return camera.count, camera.cut


def _rendering(settings: Settings) -> dict[str, Any]:
    """The environment's arguments, with `render_mode` if it takes one."""
    source: Any = find_source(settings.env)
    maker: Any = source.entry_point if isinstance(source, EnvSpec) else source
    maker = load_env_creator(maker) if isinstance(maker, str) else maker
    takes = any(
        one.name == "render_mode" or one.kind is one.VAR_KEYWORD
        for one in inspect.signature(maker).parameters.values()
    )
    modes = getattr(maker, "metadata", None)
    if isinstance(modes, dict) and "rgb_array" not in (modes.get("render_modes") or ["rgb_array"]):
        raise _cannot_render(settings, f"its modes are {', '.join(modes['render_modes'])}")
    return settings.env_args | ({"render_mode": "rgb_array"} if takes else {})


def _cannot_render(settings: Settings, found: str) -> Error:
    return Error(
        f"{settings.env} cannot be filmed: {found}. It has to take render_mode='rgb_array', and "
        "its render() then has to return a uint8 array of height x width x 3"
    )


class _Camera:
    """Takes a picture before each step, and one after the last. It shows what `policy` read."""

    def __init__(
        self, saved: Checkpoint, path: Path, policy: Any, fps: Any, frames: int, spare: Any = None
    ) -> None:
        self._saved, self.path, self._fps, self._most = saved, path, fps, frames
        self._policy, self._spare = policy, spare
        self._writer: Any = None
        self.count, self.cut = 0, False

    def begin(self) -> None:
        #: Pictures that are not written yet, each with what the memory read on seeing it.
        self._shots: list[list[Any]] = []
        self._panel, self._followed = ReadsPanel(), None
        self._env: Any = None

    def wrap(self, env: Any) -> Any:
        """Gymnasium and PettingZoo's two forms have no wrapper in common, but all have these."""
        env = self._spare(env) if self._spare else env
        step, close = env.step, env.close

        def shoot() -> None:
            try:
                self._shots.append([np.array(env.render()), None])
            except NotImplementedError:
                self._shots.append([np.array(None), None])

        def filmed_step(action: Any) -> Any:
            if action is not None:  # An AEC agent that has ended is stepped without one.
                shoot()
            self._env = env
            return step(action)

        def filmed_close() -> None:
            env.step, env.close = step, close  # A user's function may give this one out again.
            try:
                if self._env is env:
                    shoot()
            finally:
                close()

        env.step, env.close = filmed_step, filmed_close
        return env

    def watch(self, policy: str, report: Report, reads: list[Reads]) -> None:
        self.flush(keep=1)
        if policy == self._policy:
            require_reads(self._saved, policy, reads)
            self._followed = report.waiting[0] if self._followed is None else self._followed
            for row in np.flatnonzero(report.waiting == self._followed):
                self._shots[-1][1] = shares_of(reads, row)

    def flush(self, keep: int = 0) -> None:
        while len(self._shots) > keep:
            self.cut = self.count == self._most
            if self.cut:
                raise Enough
            pixels, read = self._shots.pop(0)
            frame = self._picture(pixels)
            frame = self._panel.beside(frame, read) if self._policy else frame
            if self._writer is None:
                fps = self._fps or getattr(self._env, "metadata", {}).get("render_fps")
                write = _WRITERS[self.path.suffix.lower()]
                self._size = frame.size
                self._writer = write(self.path, self._size, fps or _USUAL_FPS)
                next(self._writer)
            self._writer.send(frame.resize(self._size))
            self.count += 1

    def _picture(self, pixels: Any) -> Image.Image:
        pixels = pixels[0] if pixels.ndim == 4 else pixels  # A vector environment's first.
        if pixels.dtype != np.uint8 or pixels.ndim < 2 or pixels.shape[2:] not in ((), (3,), (4,)):
            found = f"{pixels.dtype} of shape {pixels.shape}" if pixels.ndim else "no picture"
            raise _cannot_render(self._saved.settings, f"render() gave {found}")
        image = Image.fromarray(pixels).convert("RGB")
        scale = max(_LEAST_PIXELS // max(image.size), 1)
        return image.resize((image.width * scale, image.height * scale), Image.Resampling.NEAREST)

    def finish(self) -> None:
        with contextlib.suppress(StopIteration):
            self._writer.send(None)

    def close(self) -> None:
        if self._writer is not None:
            self._writer.close()


def _gif(path: Path, size: tuple[int, int], fps: float) -> Generator[None, Any, None]:
    frames = []
    while (frame := (yield)) is not None:
        frames.append(frame.quantize(method=Image.Quantize.FASTOCTREE))
    # Browsers slow down a frame that is shorter than 20 ms.
    duration = max(round(100 / fps) * 10, 20)
    frames[0].save(path, save_all=True, append_images=frames[1:], duration=duration, loop=0)


def _mp4(path: Path, size: tuple[int, int], fps: float) -> Generator[None, Any, None]:
    try:
        import imageio_ffmpeg
    except ImportError:
        fix = "pip install 'memtape[video]'; or use .gif"
        raise Error(f"MP4 needs the extra video: {fix}") from None
    even = size[0] + size[0] % 2, size[1] + size[1] % 2  # As H.264 requires.
    # imageio_ffmpeg's own writer would not say that ffmpeg has failed.
    given = f"-f rawvideo -pix_fmt rgb24 -s {even[0]}x{even[1]} -r {fps:.2f} -i -"
    wanted = "-vcodec libx264 -pix_fmt yuv420p -crf 15 -v error -y"
    words = [imageio_ffmpeg.get_ffmpeg_exe(), *given.split(), *wanted.split(), path.resolve()]
    with tempfile.TemporaryFile() as said:
        ffmpeg: Any = subprocess.Popen(words, stdin=subprocess.PIPE, stderr=said)
        try:
            with contextlib.suppress(BrokenPipeError), ffmpeg.stdin:
                while (frame := (yield)) is not None:
                    ffmpeg.stdin.write(frame.crop((0, 0, *even)).tobytes())
        finally:
            status = ffmpeg.wait()
        said.seek(0)
        if status or frame is not None:
            cause = said.read(500).decode(errors="replace").strip() or f"exit status {status}"
            raise Error(
                f"ffmpeg could not write {path.name} ({cause}). An earlier film is intact; free "
                "some space, or use .gif"
            )


#: Each is sent the frames, and then None.
_WRITERS = {".gif": _gif, ".mp4": _mp4}
