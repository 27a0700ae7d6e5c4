"""The agent of `benchmarks.agents`. It imports little, so that a thousand of it fit on a small machine."""

import http.client
import json
import random
from typing import Any
from urllib.parse import urlsplit

CALLS, TURNS, WORDS = 6, 20, 173  # so that its later calls, of about 47 messages, average 8,000 tokens
VOCABULARY = "the of and to in is that for it as with was on be by at this have from or one had not but what"
FUNCTION = {"name": "look", "parameters": {"type": "object", "properties": {"path": {"type": "string"}}}}
TOOLS = {
    "chat/completions": {"type": "function", "function": FUNCTION},
    "responses": {"type": "function"} | FUNCTION,
    "messages": {"name": "look", "input_schema": FUNCTION["parameters"]},
}


def agent(task: Any) -> int:
    rng, route, url = random.Random(task.api_key), task.prompt, urlsplit(task.base_url)

    def turn(role: str) -> dict[str, str]:
        return {"role": role, "content": " ".join(rng.choices(VOCABULARY.split(), k=WORDS))}

    messages = [turn("assistant" if i % 2 else "user") for i in range(2 * TURNS + 1)]
    connection = http.client.HTTPConnection(url.netloc)
    for _ in range(CALLS):
        body = {"input" if route == "responses" else "messages": messages, "tools": [TOOLS[route]]}
        connection.request("POST", f"/v1/{route}", json.dumps(body), {"x-api-key": task.api_key})
        reply = json.load(connection.getresponse())
        if route == "chat/completions":
            text = reply["choices"][0]["message"]["content"]
        else:
            text = (reply["output"][0] if route == "responses" else reply)["content"][0]["text"]
        messages += [{"role": "assistant", "content": text}, turn("user")]
    return rng.randrange(2)
