"""train.py, with each request that an engine finished, and its reply, noted in the file $WITNESSED."""

import json
import os
import runpy

from slimerl.engine.dispatcher import Dispatcher

generate = Dispatcher.generate


async def noted(self, request, *more, **options):
    reply = await generate(self, request, *more, **options)
    with open(os.environ["WITNESSED"], "a") as file:
        file.write(json.dumps([request["input_ids"], reply["output_ids"]], default=list) + "\n")
    return reply


if __name__ == "__main__":
    Dispatcher.generate = noted
    runpy.run_path("train.py", run_name="__main__")
