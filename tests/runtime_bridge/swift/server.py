"""Apple's real Core AI runtime, for the Swift module in CoreAI/: a line of JSON for each request, and for its reply."""

import asyncio
import base64
import functools
import json
import sys
from pathlib import Path

import numpy as np
from coreai.authoring import AIModelAsset
from coreai.runtime import AIModel, NDArray

models = {}


@functools.cache
def function_of(model, name):
    return models[model].load_function(name)


def received(arrays):
    def values(each):
        return np.frombuffer(bytearray(base64.b64decode(each["data"])), each["dtype"]).reshape(each["shape"])

    return {each["name"]: NDArray(values(each)) for each in arrays}


def described(name, array):
    return {"name": name, "dtype": array.dtype, "shape": [-1 if size is None else size for size in array.shape]}


def sent(arrays):
    return [described(name, x) | {"data": base64.b64encode(x.numpy().tobytes()).decode()} for name, x in arrays.items()]


async def load(model):
    if model.endswith(".aimodelc"):
        models[model] = await AIModel.load(Path(model))
    else:
        async with AIModelAsset.load(Path(model)).executable() as models[model]:
            pass
    return {}


async def describe(model, function):
    if function not in models[model].function_names:
        return {}
    found = function_of(model, function).desc
    return {
        "inputs": [described(name, found.input_descriptor(name)) for name in found.input_names],
        "states": [described(name, found.state_descriptor(name)) for name in found.state_names],
        "outputs": [described(name, found.output_descriptor(name)) for name in found.output_names],
    }


async def run(model, function, inputs, states):
    states = received(states)
    outputs = await function_of(model, function)(received(inputs), states)
    return {"states": sent(states), "outputs": sent(outputs)}


async def serve():
    for line in sys.stdin:
        request = json.loads(line)
        try:
            reply = await {"load": load, "describe": describe, "run": run}[request.pop("verb")](**request)
        except Exception as error:
            reply = {"error": repr(error)}
        print(json.dumps(reply), flush=True)


asyncio.run(serve())
