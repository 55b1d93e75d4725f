"""Apple's real Core AI runtime, for the Swift module in CoreAI/."""

import asyncio
import functools
from pathlib import Path

import numpy as np
from coreai.authoring import AIModelAsset
from coreai.runtime import AIModel, NDArray
from serving import serve

models = {}
wait = asyncio.new_event_loop().run_until_complete


@functools.cache
def function_of(model, name):
    return models[model].load_function(name)


def received(arrays, buffers):
    return {
        each["name"]: NDArray(np.frombuffer(bytearray(data), each["dtype"]).reshape(each["shape"]))
        for each, data in zip(arrays, buffers, strict=True)
    }


def described(name, array):
    return {"name": name, "dtype": array.dtype, "shape": [-1 if size is None else size for size in array.shape]}


async def opened(path):
    if path.endswith(".aimodelc"):
        return await AIModel.load(Path(path))
    async with AIModelAsset.load(Path(path)).executable() as model:
        return model


def load(model):
    models[model] = wait(opened(model))
    return [{}]


def describe(model, function):
    if function not in models[model].function_names:
        return [{}]
    found = function_of(model, function).desc
    arrays = {
        "inputs": [described(name, found.input_descriptor(name)) for name in found.input_names],
        "states": [described(name, found.state_descriptor(name)) for name in found.state_names],
        "outputs": [described(name, found.output_descriptor(name)) for name in found.output_names],
    }
    return [arrays]


def run(*buffers, model, function, inputs, states):
    inputs, states = received(inputs, buffers[: len(inputs)]), received(states, buffers[len(inputs) :])

    async def call():
        return await function_of(model, function)(inputs, states)

    results = {"states": states, "outputs": wait(call())}
    arrays = {kind: [described(*each) for each in found.items()] for kind, found in results.items()}
    return [arrays, *(array.numpy().tobytes() for found in results.values() for array in found.values())]


serve(load, describe, run)
