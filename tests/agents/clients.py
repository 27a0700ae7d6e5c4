"""One tool loop on each official client, as its own manual would write it. A row's label picks the client."""

import json

import agents
import anthropic
import openai

SCHEMA = {"type": "object", "properties": {"x": {"type": "integer"}}, "required": ["x"]}


def f(x: int) -> str:
    return str(2 * x)


async def chat(task, streamed):
    client, messages = openai.AsyncOpenAI(), [{"role": "user", "content": task.prompt}]
    tools = [{"type": "function", "function": {"name": "f", "parameters": SCHEMA, "strict": True}}]
    for _ in range(2):
        if streamed:
            async with client.chat.completions.stream(model=task.model, messages=messages, tools=tools) as s:
                reply = await s.get_final_completion()
        else:
            reply = await client.chat.completions.create(model=task.model, messages=messages, tools=tools)
        messages.append(message := reply.choices[0].message)
        if not message.tool_calls:
            break
        for call in message.tool_calls:
            result = f(**json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    return message.content


async def messages(task, streamed):
    client, history = anthropic.AsyncAnthropic(), [{"role": "user", "content": task.prompt}]
    fields = {"model": task.model, "max_tokens": 4096, "tools": [{"name": "f", "input_schema": SCHEMA}]}
    for _ in range(2):
        if streamed:
            async with client.messages.stream(messages=history, **fields) as stream:
                reply = await stream.get_final_message()
        else:
            reply = await client.messages.create(messages=history, **fields)
        if reply.stop_reason != "tool_use":
            break
        calls = [block for block in reply.content if block.type == "tool_use"]
        results = [{"type": "tool_result", "tool_use_id": x.id, "content": f(**x.input)} for x in calls]
        history += [{"role": "assistant", "content": reply.content}, {"role": "user", "content": results}]
    return "".join(block.text for block in reply.content if block.type == "text")


async def framework(task, streamed):
    agent = agents.Agent(name="doubler", model=task.model, tools=[agents.function_tool(f)])
    if not streamed:
        return (await agents.Runner.run(agent, task.prompt)).final_output
    result = agents.Runner.run_streamed(agent, task.prompt)
    async for _ in result.stream_events():
        pass
    return result.final_output


CLIENTS = [(client, streamed) for client in (chat, messages, framework) for streamed in (False, True)]


async def agent(task):
    client, streamed = CLIENTS[task.label]
    try:
        answer = await client(task, streamed)
    except (TypeError, agents.AgentsException, openai.LengthFinishReasonError):  # the model's own fault
        return 0
    return int(answer) / 10 if answer in ("2", "4", "6", "8") else 0
