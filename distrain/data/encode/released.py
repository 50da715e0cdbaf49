"""How the first release read a record.

A run that it started must still resume. Comparing the two readings tells whether that run's rows have changed, and
this one stands in for a record that is refused today.
"""

from distrain.data.encode.messages import Chat, function_of
from distrain.data.encode.template import ChatTemplate, shared_start
from distrain.data.encode.turns import Answer, Turn, TurnRenderer
from distrain.data.encode.values import from_json_text
from distrain.data.read.fields import MASKS, MESSAGE_SWITCHES, FieldNames, fold

NEW_FIELDS = (*MASKS, "functions", "chat_template_kwargs", "reasoning_content")


class ReleasedNames(FieldNames):
    """The fields that the first release read. It refused no other."""

    is_released = True

    def ignores(self, field: str) -> bool:
        return True

    def skips(self, field: str) -> bool:
        holder, _, key = fold(field).rpartition(".")
        if holder:
            return key in MESSAGE_SWITCHES and key != "weight"
        return key in NEW_FIELDS and key not in self.format_fields


class ReleasedTemplate(ChatTemplate):
    """A template of which no reasoning format or next-turn stop token is known."""

    reasoning = None

    def next_turn_opener(self, is_call: bool) -> str:
        return ""


class ReleasedRenderer(TurnRenderer):
    """Hands the messages to the template as they are stored, and trusts what it renders."""

    def prepare(self, chat: Chat) -> dict[int, Answer]:
        template = self.template
        said = {
            at: Answer(message, "", "") for at, message in enumerate(chat.messages) if message["role"] == "assistant"
        }
        for message, _, _ in said.values():
            message["content"] = message["content"].removesuffix(template.stop or template.tokenizer.eos_token or "")
            for function in map(function_of, message.get("tool_calls", ())):
                if "arguments" in function and not template.prints_text_arguments:
                    function["arguments"] = from_json_text(function["arguments"])
        return said

    def turn(self, chat: Chat, at: int, said: Answer) -> Turn:
        template = self.template
        prompt = template.render(chat.messages[:at], chat.tools, prompt=True)
        for history, tools in ((chat.messages[:at], chat.tools), (template.question, None)):
            start, whole = (
                template.render(history, tools, prompt=True),
                template.render([*history, said.message], tools),
            )
            if whole.startswith(start):
                return Turn(prompt, *template.split_at_stop(whole[len(start) :]))
        prefill, content = start[len(shared_start(start, template.header)) :], said.message["content"]
        answer = content.removeprefix(prefill if content.startswith(prefill) else prefill.strip())
        return Turn(prompt, *template.split_at_stop(answer + template.closing))

    def check_prompt(self, chat: Chat, at: int, prompt: str) -> None:
        pass

    def check_answer(self, chat: Chat, at: int, said: Answer, written: str) -> None:
        pass
