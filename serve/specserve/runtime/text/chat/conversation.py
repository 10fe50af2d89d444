"""From messages, tools and a request's chat options to the text of a prompt."""

import json
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime
from difflib import get_close_matches
from itertools import chain, islice, takewhile
from typing import Any

import tokenizers

from ...api.errors import InvalidRequest, UnsupportedOption, brief
from ...api.manifest import ChatSettings
from ...api.options import Options
from ...api.results import ModelInfo
from ..controls import ControlTokens, Escaper, token_ids
from ..formats import CHANNELS, RESERVED_VARIABLES, Stage, reasoning_format, tool_format
from .capabilities import (
    Capabilities,
    find_capabilities,
    fitted,
    simpler_versions,
    with_content_fitted,
    with_schema_requested,
    with_tools_described,
    without_system_role,
)
from .messages import Message, check_values, text_of
from .template import Budget, ChatTemplate, Clock, TemplateRefusal
from .tools import ToolUse

# A request may spell this many control tokens even where the context is shorter, since a template may leave text out.
MIN_SPELLED = 2**16

_USUAL_ROLES = ("system", "user", "assistant", "tool")
_THINKING_SWITCHES = ("enable_thinking", "thinking")
_MOST_COMPARED = 64  # At most this many of a request's unused variables are checked for typos.
_CHANNEL_EFFORTS = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}  # gpt-oss has only three.


@dataclass(frozen=True)
class _Template:
    jinja: ChatTemplate
    capabilities: Capabilities

    def render(self, messages: list[Message], variables: dict[str, Any], budget: Budget) -> str:
        """If the template refuses the conversation, try simpler versions of it."""

        def render(version: list[Message]) -> str:
            turns = [with_content_fitted(message, self.capabilities) for message in version]
            return self.jinja.render(turns, variables, budget)

        shown = self.capabilities.text_roles | self.capabilities.part_roles
        if "user" in shown and "system" not in shown:  # Some such templates silently skip a system message.
            messages = without_system_role(messages)
        try:
            return render(messages)
        except TemplateRefusal:
            if variables.get("tools"):  # Some templates fail on a function without these two keys.
                usual = {"description": "", "parameters": {"type": "object", "properties": {}}}
                variables = variables | {"tools": [t | {"function": usual | t["function"]} for t in variables["tools"]]}
            elif self.capabilities.needs_tools:
                variables = variables | {"tools": []}
            for version in chain([messages], simpler_versions(messages)):
                with suppress(TemplateRefusal):
                    return render(version)
            raise


class ChatFormat:
    """A model's chat templates, with the formats of its reasoning and its tool calls."""

    def __init__(
        self,
        sources: Mapping[str, str],
        special_tokens: dict[str, str],
        backend: tokenizers.Tokenizer,
        settings: ChatSettings,
        now: Clock = datetime.now,
    ) -> None:
        self._defaults, self._backend = settings.template_kwargs, backend
        templates = {name: ChatTemplate(source, special_tokens, now) for name, source in sources.items()}
        self._templates = {
            name: _Template(each, find_capabilities(each, self._defaults)) for name, each in templates.items()
        }
        # The variables that a recipe or a request can set to some effect.
        self.variables = {name for each in templates.values() for name in each.variables} - set(RESERVED_VARIABLES)
        evidence = "\n".join(f"{each.jinja.source}\n{each.capabilities.sample}" for each in self._templates.values())
        self.calls = tool_format(settings.tool_format, evidence)
        has_think_token = backend.token_to_id("<think>") in backend.get_added_tokens_decoder()
        self.reasoning = reasoning_format(settings.reasoning_format, evidence + "<think>" * has_think_token)
        self.shows_tools = any(each.capabilities.shows_tools for each in self._templates.values())
        self.markers = [marker for each in (self.calls, self.reasoning) if each for marker in each.markers]
        self.controls = ControlTokens(backend, "\n".join([evidence, *self.markers]))
        if self.calls:
            self.calls = replace(self.calls, has_plain_markers=self.calls.markers[0] not in self.controls.ids)

    def end_ids(self, named: Collection[int], vocab_size: int) -> list[int]:
        """The checkpoint's `named` end tokens, and the token that closes an answer's turn, which many fail to name."""
        found = set(named)
        for template in self._templates.values():
            # A template may close the last turn differently from an earlier one, or leave it open.
            last, earlier = (self._after_answer(template, is_last) for is_last in (True, False))
            for closer in (last or earlier)[:1]:
                leads_to_an_end = earlier[:1] == [closer] and not set(earlier).isdisjoint(named)
                if closer < vocab_size and not (leads_to_an_end or self._backend.id_to_token(closer) in self.markers):
                    found.add(closer)
        return sorted(found)

    def _after_answer(self, template: _Template, is_last: bool) -> list[int]:
        """The added tokens that the template writes right after an assistant's text."""
        turns = [("user", "A"), ("assistant", "ANSWER"), ("user", "B")][: 2 if is_last else 3]
        messages = [{"role": role, "content": text} for role, text in turns]
        try:
            text = template.render(messages, {**self._defaults, "add_generation_prompt": not is_last}, Budget())
        except InvalidRequest:
            return []
        added = {token for token, each in self._backend.get_added_tokens_decoder().items() if each.content.strip()}
        after = text.rpartition("ANSWER")[2].lstrip() if "ANSWER" in text else ""
        return list(takewhile(added.__contains__, token_ids(self._backend, after)))

    def describe(self, info: ModelInfo) -> ModelInfo:
        calls, reasoning = self.calls, self.reasoning
        return replace(
            info, tool_format=calls.name if calls else None, reasoning_format=reasoning.name if reasoning else None
        )

    def render(
        self, messages: list[Message], options: Options, tools: ToolUse, max_tokens: int, max_characters: int
    ) -> tuple[str, Stage]:
        """Return text for `controls.encode`. The limits only bound the work, so the text may still be too long."""
        escaper = Escaper(self.controls, max(max_tokens, MIN_SPELLED))
        template = self._templates["tool_use" if tools.shown and "tool_use" in self._templates else "default"]
        variables = self._variables(options, template.jinja.source, escaper)
        ends_with_result = messages[-1]["role"] == "tool"
        messages = fitted([self._escaped(message, escaper) for message in messages], template.capabilities, self.calls)
        if tools.shown:
            if self.calls is None:
                raise UnsupportedOption(
                    "tools is set, but this model's format for tool calls is not known. "
                    "Name it as chat.tool_format in the recipe, or leave tools out.",
                    param="tools",
                )
            if template.capabilities.shows_tools:
                variables["tools"] = escaper.escape(tools.shown, "tools")
            else:
                messages = with_tools_described(messages, escaper.escape(tools.shown, "tools"), self.calls)
                if ends_with_result and options.json_schema and not tools.required:
                    messages = with_schema_requested(messages, escaper.escape(options.json_schema, "json_schema"))
        budget = Budget(max_characters + escaper.added)
        self._check_roles(template, messages, variables, budget)
        if options.continue_final_message:
            text = self._continued(template, messages, variables, budget)
            return text, self.stage_after(text_of(messages[-1]))
        text = template.render(messages, variables, budget)
        reasoning = self.reasoning
        if not reasoning or reasoning.name == CHANNELS or not text.rstrip().endswith(reasoning.markers[:2]):
            return text, "start"
        if text.rstrip().endswith(reasoning.closer):
            return text, "answer"
        if options.reasoning_effort == "none":  # The template has no switch, and has opened the reasoning itself.
            return f"{text}\n{reasoning.closer}\n\n", "answer"
        return text, "reasoning"

    def stage_after(self, said: str, stage: Stage = "start") -> Stage:
        """The stage that an answer reaches if it continues from `stage` with this text."""
        if not said or not self.reasoning:
            return "answer" if said else stage
        is_open = stage == "reasoning" or (stage == "start" and said.lstrip().startswith(self.reasoning.opener))
        return "reasoning" if is_open and self.reasoning.closer not in said else "answer"

    def _escaped(self, message: Message, escaper: Escaper) -> Message:
        # A client may replay an answer with its reasoning still in it, and templates look for the tags to drop it.
        is_own = message["role"] == "assistant" and self.reasoning and self.reasoning.name != CHANNELS
        keep = self.reasoning.markers if self.reasoning and is_own else ()
        content = escaper.escape(message["content"], "messages", keep)
        if isinstance(content, list):  # A template may join the parts with nothing between them.
            content = [part | {"text": escaper.seal(part["text"])} for part in content]
        escaped: Message = escaper.escape(message | {"content": None}, "messages")
        return escaped | {"content": content}

    def _variables(self, options: Options, source: str, escaper: Escaper) -> dict[str, Any]:
        given = json.loads(options.chat_template_kwargs or "{}")
        check_values(given, "chat_template_kwargs")
        for name in given.keys() & set(RESERVED_VARIABLES):
            raise InvalidRequest(
                f"chat_template_kwargs sets {name}, which the request itself decides. Leave it out.",
                param="chat_template_kwargs",
            )
        self._check_spelling(given)
        opens_turn = options.add_generation_prompt is not False and not options.continue_final_message
        effort = self._effort_variables(options.reasoning_effort, source) if options.reasoning_effort else {}
        given = escaper.escape(given, "chat_template_kwargs")
        return {**self._defaults, **effort, **given, "add_generation_prompt": opens_turn}

    def _check_roles(self, template: _Template, messages: list[Message], variables: Any, budget: Budget) -> None:
        """Many templates silently skip a message whose role they do not know."""
        places = {each["role"]: index for index, each in enumerate(messages) if each["role"] not in _USUAL_ROLES}
        if not places:
            return
        tags = {index: f"{self.controls.mark[::-1]}-{index}-" for index in places.values()}
        tagged = [each | {"content": tags[index]} if index in tags else each for index, each in enumerate(messages)]
        shown = set(re.findall(rf"{self.controls.mark[::-1]}-\d+-", template.render(tagged, variables, budget)))
        for role in (role for role, index in places.items() if tags[index] not in shown):
            raise InvalidRequest(
                f"messages has the role {brief(role)}, which the chat template would leave out. "
                f"Use one of {', '.join(_USUAL_ROLES)}.",
                param="messages",
            )

    def _check_spelling(self, given: Mapping[str, Any]) -> None:
        """Apps send the same variables to every model, so an unused one is refused only if it looks like a typo."""
        unread = (name for name in given if name not in self.variables and name not in _THINKING_SWITCHES)
        for name in islice(unread, _MOST_COMPARED):
            if near := get_close_matches(name[:100].lower(), self.variables - given.keys(), 1, 0.8):
                raise InvalidRequest(
                    f"chat_template_kwargs sets {brief(name)}, which the template never reads. "
                    f"Did you mean {near[0]!r}?",
                    param="chat_template_kwargs",
                )

    def _effort_variables(self, effort: str, source: str) -> dict[str, Any]:
        has_channels = self.reasoning and self.reasoning.name == CHANNELS
        values: dict[str, Any] = dict.fromkeys(_THINKING_SWITCHES, effort != "none")
        values["reasoning_effort"] = _CHANNEL_EFFORTS.get(effort, effort) if has_channels else effort
        # A name within quotes or after a dot is a message's key, and not a variable.
        used = {name: value for name, value in values.items() if re.search(rf"(?<![\w.'\"]){name}\b", source)}
        if not used and effort != "none":
            raise UnsupportedOption(
                f"reasoning_effort is {effort!r}, but the chat template has no such setting. Leave it out.",
                param="reasoning_effort",
            )
        return used

    def _continued(self, template: _Template, messages: list[Message], variables: Any, budget: Budget) -> str:
        """Cut the prompt where the last message's text ends. A space after the tag shows if the template trims it."""
        tag = self.controls.mark[::-1]
        last = messages[-1] | {"content": f"{text_of(messages[-1])}{tag} "}
        text, found, rest = template.render([*messages[:-1], last], variables, budget).rpartition(tag)
        if not found:
            raise InvalidRequest(
                "continue_final_message is set, but the chat template leaves the last message's text out. "
                "End with a message that has only text.",
                param="continue_final_message",
            )
        return text if rest.startswith(" ") else text.rstrip()
