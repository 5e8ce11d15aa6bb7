"""One tool conversation, as a body of each of the three APIs."""

import json

APIS = {"chat": "/v1/chat/completions", "responses": "/v1/responses", "messages": "/v1/messages"}
READ_PAGE = {
    "name": "read_page",
    "description": "Returns one page of the manual",
    "parameters": {"type": "object", "properties": {"page": {"type": "integer"}}, "required": ["page"]},
}


class ToolLoop:
    def __init__(self, system, question="Go on.", functions=(READ_PAGE,)):
        self.system, self.question, self.functions = system, question, functions
        self.steps = []

    def add(self, name, arguments, result, reasoning="", remark=""):
        self.steps.append((f"call_{len(self.steps)}", name, arguments, result, reasoning, remark))

    def body(self, api):
        return getattr(self, f"_{api}")()

    def _chat(self):
        messages = [{"role": "system", "content": self.system}, {"role": "user", "content": self.question}]
        for call_id, name, arguments, result, reasoning, remark in self.steps:
            call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}
            said = {"content": remark or None, "reasoning_content": reasoning or None, "tool_calls": [call]}
            messages += [{"role": "assistant", **said}, {"role": "tool", "tool_call_id": call_id, "content": result}]
        return {"messages": messages, "tools": [{"type": "function", "function": each} for each in self.functions]}

    def _responses(self):
        items = [{"role": "user", "content": [{"type": "input_text", "text": self.question}]}]
        for call_id, name, arguments, result, reasoning, remark in self.steps:
            if reasoning:
                items.append(
                    {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": reasoning}]}
                )
            if remark:
                items.append(
                    {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": remark}]}
                )
            items.append(
                {"type": "function_call", "call_id": call_id, "name": name, "arguments": json.dumps(arguments)}
            )
            items.append({"type": "function_call_output", "call_id": call_id, "output": result})
        tools = [{"strict": False, **dict(reversed(each.items())), "type": "function"} for each in self.functions]
        return {"instructions": self.system, "input": items, "tools": tools}

    def _messages(self):
        messages = [{"role": "user", "content": self.question}]
        for call_id, name, arguments, result, reasoning, remark in self.steps:
            blocks = [{"type": "thinking", "thinking": reasoning, "signature": "x"}] if reasoning else []
            blocks += [{"type": "text", "text": remark}] if remark else []
            blocks.append({"type": "tool_use", "id": call_id, "name": name, "input": arguments})
            answer = {"type": "tool_result", "tool_use_id": call_id, "content": [{"type": "text", "text": result}]}
            messages += [{"role": "assistant", "content": blocks}, {"role": "user", "content": [answer]}]
        tools = [
            {key.replace("parameters", "input_schema"): value for key, value in each.items()} for each in self.functions
        ]
        system = [{"type": "text", "text": self.system, "cache_control": {"type": "ephemeral"}}]
        return {"system": system, "messages": messages, "tools": tools}
