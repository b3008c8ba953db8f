"""Small programs that call real libraries as their manuals show, on seeded inputs whose sizes vary as in use.

benchmark_programs.py runs them in an environment that has the libraries. Each worker prints one line of JSON.
"""

import argparse
import json
import multiprocessing
import os
import random
import re
import subprocess
import sys
import sysconfig
import time
from collections.abc import Callable, Sequence
from importlib.metadata import distribution
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np

Program = tuple[Callable[[Any], Any], Sequence[Any]]  # what gives one item's text or array, and the items

KOKORO_VOICE = "af_heart.bin"  # a made-up one makes the model chaotic
WORDS = re.findall(r"\b[a-z]{2,12}\b", " ".join(topics.values()))


def text(fewest: int, most: int) -> str:
    start = random.randrange(len(WORDS) - most)
    return " ".join(WORDS[start : start + random.randint(fewest, most)]).capitalize() + "."


def page() -> Any:
    from PIL import Image, ImageDraw, ImageFont

    image = Image.new("RGB", (random.randrange(800, 1300), random.randrange(700, 1100)), "white")
    for top in range(30, image.height - 50, 55):
        font = ImageFont.load_default(random.randint(20, 28))
        ImageDraw.Draw(image).text((30, top), text(2, 7), "black", font)
    return np.asarray(image)


def picture() -> Any:
    from PIL import Image

    colours = np.frombuffer(random.randbytes(16 * 16 * 3), np.uint8).reshape(16, 16, 3)
    return np.asarray(Image.fromarray(colours).resize((random.randrange(320, 800), random.randrange(320, 800))))


def piper(models: Path) -> Program:
    """Its noise is set to 0, which takes as long, so that two runs can be compared."""
    from piper import PiperVoice, SynthesisConfig

    voice = PiperVoice.load(next(models.rglob("en_US-ljspeech-medium.onnx")))
    config = SynthesisConfig(noise_scale=0, noise_w_scale=0)

    def speak(sentence: str) -> Any:
        return np.concatenate([chunk.audio_float_array for chunk in voice.synthesize(sentence, config)])

    return speak, [text(5, 25) for _ in range(20)]


def kokoro(models: Path) -> Program:
    from kokoro_onnx import Kokoro

    voices = models / "voices.npz"
    np.savez(voices, heart=np.fromfile(models / KOKORO_VOICE, np.float32).reshape(-1, 1, 256))
    speaker = Kokoro(str(models / "Kokoro-82M-v1.0-ONNX/onnx/model.onnx"), str(voices))
    return lambda sentence: speaker.create(sentence, voice="heart", trim=False)[0], [text(5, 25) for _ in range(8)]


def rapidocr(models: Path) -> Program:
    from rapidocr_onnxruntime import RapidOCR

    reader = RapidOCR()
    return lambda image: "\n".join(line[1] for line in reader(image)[0]), [page() for _ in range(10)]


def nudenet(models: Path) -> Program:
    from nudenet import NudeDetector

    detector = NudeDetector()
    batches = [[picture() for _ in range(16)] for _ in range(12)]

    def detect(pictures: list[Any]) -> str:
        found = detector.detect_batch(pictures, batch_size=16)
        return str([[(each["class"], round(each["score"], 2)) for each in of_one] for of_one in found])

    return detect, batches


def magika(models: Path) -> Program:
    from magika import Magika

    identifier = Magika()
    files = random.choices(sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")), k=300)
    return lambda path: str(identifier.identify_path(path).output.label), files


def embedder(models: Path, file: str) -> Callable[[list[str]], Any]:
    from fastembed import TextEmbedding
    from fastembed.common.model_description import ModelSource, PoolingType

    name = "Xenova/all-MiniLM-L6-v2"
    TextEmbedding.add_custom_model(name, PoolingType.MEAN, True, ModelSource(hf=name), dim=384, model_file=file)
    model = TextEmbedding(name, specific_model_path=str(models / "all-MiniLM-L6-v2"))
    return lambda texts: np.array(list(model.embed(texts)))


def fastembed_bulk(models: Path) -> Program:
    return embedder(models, "onnx/model.onnx"), [[text(30, 120) for _ in range(64)] for _ in range(30)]


def fastembed_query(models: Path) -> Program:
    return embedder(models, "onnx/model.onnx"), [[text(3, 15)] for _ in range(400)]


def fastembed_int8(models: Path) -> Program:
    return embedder(models, "onnx/model_quantized.onnx"), [[text(10, 60) for _ in range(8)] for _ in range(50)]


def text_angle(models: Path) -> Program:
    """With no library, RapidOCR's smallest model. One core needs about a millisecond for it."""
    import onnxruntime

    package = Path(str(distribution("rapidocr-onnxruntime").locate_file("rapidocr_onnxruntime")))
    session = onnxruntime.InferenceSession(next(package.rglob("*_cls_*.onnx")))
    lines = np.random.default_rng(random.getrandbits(32)).random((200, 1, 3, 48, 192), np.float32)
    return lambda line: session.run(None, {"x": line})[0], list(lines)


def ddddocr(models: Path) -> Program:
    from ddddocr import DdddOcr
    from PIL import Image, ImageDraw, ImageFont

    def word_picture() -> Any:
        word = random.choice(WORDS)
        image = Image.new("RGB", (20 + 22 * len(word), 48), "white")
        ImageDraw.Draw(image).text((10, 4), word, "black", ImageFont.load_default(32))
        return image

    return DdddOcr(show_ad=False).classification, [word_picture() for _ in range(200)]


def rapid_layout(models: Path) -> Program:
    from rapid_layout import RapidLayout

    analyser = RapidLayout()
    return lambda image: " ".join(sorted(analyser(image).class_names)), [page() for _ in range(40)]


_FITTED = (piper, kokoro, rapidocr, nudenet, magika, fastembed_bulk, fastembed_query, fastembed_int8)
_HELD_OUT = (rapid_layout, ddddocr)  # no rule of `tune` was fitted to these
LIBRARIES = {each.__name__: each for each in (*_FITTED, *_HELD_OUT)}
PROGRAMS = {**LIBRARIES, "text_angle": text_angle}


def force_cuda() -> None:
    """Puts every session on CUDA with its default options, as a user who patched each library would."""
    import onnxruntime

    create = onnxruntime.InferenceSession.__init__

    def init(self: Any, path: Any, sess_options: Any = None, *_: Any, **__: Any) -> None:
        create(self, path, sess_options, ["CUDAExecutionProvider"])
        if self.get_providers()[0] != "CUDAExecutionProvider":
            raise RuntimeError("CUDA did not load")

    onnxruntime.preload_dlls()
    onnxruntime.set_default_logger_severity(3)
    onnxruntime.InferenceSession.__init__ = init


def gpu_megabytes() -> int:
    """Of this process. ONNX Runtime's arenas keep what the largest call needed."""
    query = ["nvidia-smi", "--query-compute-apps=pid,used_memory", "--format=csv,noheader,nounits"]
    used = dict(line.split(", ") for line in subprocess.check_output(query, text=True).splitlines())
    return round(int(used.get(str(os.getpid()), 0)) * 2**20 / 1e6)


def run(arguments: argparse.Namespace, start_together: Callable[[], object]) -> None:
    os.environ["HF_HUB_OFFLINE"] = "1"
    random.seed(arguments.seed)
    if arguments.force_cuda:
        force_cuda()
    work, items = PROGRAMS[arguments.program](arguments.models)
    seconds: list[float] = []
    results = []
    for item in items[: arguments.items]:
        start = time.perf_counter()
        result = work(item)
        seconds.append(time.perf_counter() - start)
        results.append(result)
        if len(seconds) == 1:
            start_together()
            wall, processor = time.perf_counter(), time.process_time()
        if arguments.rate:
            time.sleep(max(0.0, wall + len(seconds) / arguments.rate - time.perf_counter()))
    cores = (time.process_time() - processor) / (time.perf_counter() - wall)
    if arguments.results:
        np.savez(arguments.results, *results)
    started = time.perf_counter()
    megabytes = gpu_megabytes() if arguments.results else 0
    said = {"seconds": seconds, "cores": cores, "megabytes": megabytes, "asking": time.perf_counter() - started}
    os.write(1, f"{json.dumps(said)}\n".encode())  # in one piece, since workers share the stream


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", choices=PROGRAMS)
    parser.add_argument("models", type=Path)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--results", type=Path, help="an .npz file for each item's result")
    parser.add_argument("--force-cuda", action="store_true")
    parser.add_argument("--items", type=int, help="the most to work on")
    parser.add_argument("--rate", type=float, help="items a second")
    parser.add_argument("--workers", type=int, help="processes that each do all the work")
    arguments = parser.parse_args()
    if not arguments.workers:
        run(arguments, start_together=lambda: None)
        return
    barrier = multiprocessing.Barrier(arguments.workers, timeout=120)
    workers = [multiprocessing.Process(target=run, args=(arguments, barrier.wait)) for _ in range(arguments.workers)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    sys.exit(any(worker.exitcode for worker in workers))


if __name__ == "__main__":
    main()
