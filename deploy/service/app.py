"""Serves `model.onnx`. It knows nothing of GPUs, or of imprint-setup."""

import numpy
import onnxruntime
from fastapi import FastAPI

TYPES = {"tensor(float)": numpy.float32, "tensor(int64)": numpy.int64}

api = FastAPI()
session = onnxruntime.InferenceSession("model.onnx")


@api.post("/run")
def run(inputs: dict[str, list]) -> list:
    """Takes each input by its name, and gives the first output."""
    feeds = {each.name: numpy.array(inputs[each.name], TYPES[each.type]) for each in session.get_inputs()}
    return session.run(None, feeds)[0].tolist()
