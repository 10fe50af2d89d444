"""The prompts on which a model is calibrated, and the others on which the result is measured."""

from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import TypeVar

from specserve.bench.prompts import Prompt, read_prompts, spread_evenly
from specserve.runtime.api.errors import InvalidRequest
from specserve.runtime.text.tokenizer import Tokenizer

from ...models.chat import ChatPlan
from ...models.plan import ModelPlan

Part = TypeVar("Part", str, list[int])

# The model answers each prompt itself. int8 gains little from more tokens, and most of its build goes on running them.
_ANSWER_TOKENS = {"int8": 32, "int4": 64}
_CALIBRATION, _HELD_OUT = (Path(__file__).with_name(f"{name}_prompts.jsonl") for name in ("calibration", "held_out"))
_PROMPT_TOKENS, _LONGEST_PROMPT = 128, 1024  # for each of a file's prompts, and for one when the file has few
_LONGEST_MESSAGE = 2**14  # characters
_DAY = datetime(2026, 1, 1)  # Some templates write the date, which would give each day its own engine.


@dataclass(frozen=True)
class Texts:
    calibration: list[list[int]]
    held_out: list[list[int]]
    end_ids: list[int]
    answer_tokens: int


def texts_for(model: ModelPlan, chat: ChatPlan) -> Texts:
    """The prompts as the server would tokenize them. The built-in ones make up for any that the recipe's file lacks."""
    own = read_prompts(Path(model.spec.calibration)) if model.spec.calibration else []
    own = list({prompt.text: prompt for prompt in own}.values())  # A repeat could land in both sets.
    tokenizer = Tokenizer(chat.folder, chat.settings, chat.sources, now=lambda: _DAY)
    context = model.checkpoint.context_length or 2 * _LONGEST_PROMPT
    answer, sets = min(_ANSWER_TOKENS[model.quantization], max(1, context // 2)), []
    for built_in in map(read_prompts, (_CALIBRATION, _HELD_OUT)):
        chosen = spread_evenly(own, len(built_in))
        taken = set(map(id, chosen))
        own = [prompt for prompt in own if id(prompt) not in taken]
        most = min(_PROMPT_TOKENS * len(built_in) // max(len(chosen), 1), _LONGEST_PROMPT, max(1, context - answer))
        prompts = chosen + spread_evenly(built_in, len(built_in) - len(chosen))
        # A draft that shares the target's tokenizer may lack some tokens, and gets 0 for those when it serves too.
        size = model.checkpoint.vocab_size
        sets.append([[t if t < size else 0 for t in _ends(_encoded(tokenizer, each), most)] for each in prompts])
    return Texts(sets[0], sets[1], chat.end_ids, answer)


def _encoded(tokenizer: Tokenizer, prompt: Prompt) -> list[int]:
    messages = [each | {"content": _ends(each["content"], _LONGEST_MESSAGE)} for each in prompt.messages]
    try:
        return tokenizer.encode(messages, 2**20)
    except InvalidRequest:  # The model has no chat template, or that refuses these messages.
        return tokenizer.backend.encode(_ends(prompt.text, _LONGEST_MESSAGE)).ids or [0]


def _ends(whole: Part, most: int) -> Part:
    """Without its middle if it is too long, so that a prompt still starts and ends as the template has it."""
    return whole if len(whole) <= most else whole[: most // 2] + whole[most // 2 - most :]
