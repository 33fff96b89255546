"""Conversations: lists of messages, each with a role and a content."""

from typing import Any

from nomac.errors import NomacError

type Chat = list[dict[str, Any]]

# ShareGPT's layout has `from` and `value`, and its own names for the roles.
_ROLES = {"human": "user", "gpt": "assistant"}


def is_chat(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(map(_is_message, value))


def _is_message(item: Any) -> bool:
    return isinstance(item, dict) and ("role" in item or item.keys() >= {"from", "value"})


def as_chat(value: Chat | str, role: str) -> Chat:
    """Messages in the form that chat templates take. A plain text is one message of `role`."""
    if isinstance(value, str):
        return [{"role": role, "content": value}]
    messages = []
    for item in value:
        # Parquet gives each message the keys of all, and templates test for a key's presence.
        message = {key: field for key, field in item.items() if field is not None}
        speaker = str(message.get("role", message.get("from")))
        content = _words(message.get("content", message.get("value", message.get("text", ""))))
        if not content and not message.keys() & {"content", "value", "tool_calls"} and len(message) > 1:
            raise NomacError(f"has a message with the keys {list(message)[:12]}, and no 'content'.")
        messages.append(message | {"role": _ROLES.get(speaker, speaker), "content": content})
    return messages


def _words(content: Any) -> str:
    """A content is a text, or a list of parts."""
    match content:
        case list(parts):
            return "\n".join(map(_words, parts))
        case {"text": str(text)}:
            return text
        case dict():
            raise NomacError("has a message with a part that is not text. Pass such data as batches from Python.")
    return str(content)


def written_out(chat: Chat, tokenizer: Any) -> str:
    """The conversation as the model's chat template writes it, or else a message a line."""
    if not getattr(tokenizer, "chat_template", None):
        return "\n".join(message["content"] for message in chat)
    try:
        return tokenizer.apply_chat_template(chat, tokenize=False)
    except Exception as error:  # A template is a program, and can fail in any way.
        opening = chat[0]["content"][:60]
        reason = " ".join(str(error).split())
        raise NomacError(f"The model's chat template refuses the conversation {opening!r}: {reason}") from None
