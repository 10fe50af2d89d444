"""The target's chat template, with the recipe's `chat` applied, and what may be wrong with it."""

from collections.abc import Iterator
from difflib import get_close_matches
from functools import cached_property

from jinja2 import TemplateSyntaxError

from specserve.runtime.api.manifest import ChatSettings
from specserve.runtime.text.chat.conversation import ChatFormat
from specserve.runtime.text.chat.template import ChatTemplate
from specserve.runtime.text.formats import CHANNELS
from specserve.runtime.text.tokenizer_files import read_chat_templates, read_special_tokens

from ..errors import Finding
from ..recipe.chat import Chat
from .checkpoint import Checkpoint


class ChatPlan:
    def __init__(self, target: Checkpoint, section: Chat) -> None:
        self.target, self.section = target, section
        self.settings = ChatSettings(section.template_kwargs, section.tool_format, section.reasoning_format)
        self.folder = target.tokenizer.files["tokenizer.json"].parent
        self.sources = {"default": section.template} if section.template else read_chat_templates(self.folder)
        self.special_tokens = read_special_tokens(self.folder)

    @cached_property
    def fault(self) -> str | None:
        """The reason why a template does not compile, or None if they all do."""
        try:
            for source in self.sources.values():
                ChatTemplate(source, self.special_tokens)
        except TemplateSyntaxError as error:
            return f"{str(error).rstrip('.')} (line {error.lineno})"
        except (SyntaxError, RecursionError) as error:  # Jinja compiles to Python, which has its own limits.
            return str(error)
        return None

    @cached_property
    def format(self) -> ChatFormat | None:
        """The chat format that the server will use, or None if there is no usable template."""
        if not self.sources or self.fault:
            return None
        return ChatFormat(self.sources, self.special_tokens, self.target.tokenizer.backend, self.settings)

    @cached_property
    def end_ids(self) -> list[int]:
        """The end tokens that the server will use, which include any that the template adds."""
        named = self.target.end_ids
        return self.format.end_ids(named, self.target.vocab_size) if self.format else named

    @property
    def format_names(self) -> dict[str, str | None]:
        found = {"tool_format": self.format.calls, "reasoning_format": self.format.reasoning} if self.format else {}
        return {key: each.name if each else None for key, each in found.items()}


def check_chat(chat: ChatPlan) -> Iterator[Finding]:
    target = chat.target
    name = "chat.template" if chat.section.template else f"The chat template of {target.name}"
    if not chat.sources and chat.settings != ChatSettings():
        yield Finding("error", f"`chat` is set, but {target.name} has no chat template.", "Name one as chat.template.")
    elif not chat.sources:
        yield Finding("note", f"{target.name} has no chat template, so it will take raw text only.")
    elif chat.fault:
        yield Finding("error", f"{name} does not compile: {chat.fault}.", "Mend it.")
    if chat.format is None:
        return
    if chat.format.calls is None and chat.section.tool_format == "auto" and chat.format.shows_tools:
        yield Finding(
            "note",
            f"{name} takes tools, but in a format that is not known, so requests with tools will be refused.",
            "If it is one of the known formats after all, name it as chat.tool_format.",
        )
    if CHANNELS in (names := set(chat.format_names.values())) and names - {CHANNELS, None}:
        yield Finding(
            "error",
            "Tool calls are {tool_format} and reasoning is {reasoning_format}, but gpt-oss's channels mix with no "
            "other format.".format(**chat.format_names),
            "Make chat.tool_format and chat.reasoning_format agree, or set one to none.",
        )
    for variable in chat.settings.template_kwargs:
        if variable not in chat.format.variables:
            nearest = get_close_matches(variable.lower(), chat.format.variables, 1, cutoff=0)
            yield Finding(
                "error",
                f"chat.template_kwargs sets {variable!r}, which the template never reads.",
                f"Remove it, or mend its spelling: the nearest name is {nearest[0]!r}." if nearest else "Remove it.",
            )
    for token in sorted(set(chat.end_ids) - set(target.end_ids)):
        yield Finding(
            "note",
            f"{name} ends an answer with {target.tokenizer.tokens[token]!r} (id {token}), so that is an end token too.",
        )
