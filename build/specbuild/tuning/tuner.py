"""A run of `tune`: answer the prompts once, replay every candidate, price the rounds, and judge."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from statistics import fmean

from specserve import InvalidRequest
from specserve.bench.prompts import Prompt, with_later_turns
from specserve.cli.progress import say, track
from specserve.machine.gpu_catalog import Gpu, gpu_named
from specserve.machine.nvml import visible_gpus
from specserve.runtime.api.options import MAX_DRAFT_TOKENS, Options
from specserve.runtime.api.tokens import TokenRequest
from specserve.runtime.backends import BACKENDS
from specserve.runtime.engine.runner import Runner
from specserve.runtime.engine.sampling import noise_for
from specserve.runtime.speculation.drafters.coupling import Coupling
from specserve.runtime.text.bridge.pair import Bridge
from specserve.runtime.text.chat.messages import Message
from specserve.runtime.text.tokenizer import Tokenizer

from ..errors import RecipeError
from ..models.heads import HeadPlan
from ..models.plan import Plan, make_plan
from ..models.sizes import sizes_of
from ..recipe import Recipe
from ..recipe.advice import head_advice, suits_a_head
from ..store.cache import Cache
from . import models
from .advice import untried, why_it_fails
from .costs import Costs, EngineCosts, estimated_costs, given_step
from .models import candidate_plans
from .prediction import Figures, Workload, acceptance_of, best_speedup, predict, verdict, with_trees
from .replay import replay_chains, replay_lookup, replay_trees
from .timing import measured_costs
from .traces import Answer, answer, trace_bridged, trace_head, trace_model

FORMAT, VERSION = "specserve-tune", 1
LOOKUP = "prompt lookup"

USUAL_LONGEST = 10  # draft length
_USUAL_CONTEXT = 500  # tokens, where there are no prompts to tell
_LEFT_TO_ENGINES = 1.5  # At this speed-up, as on a slow GPU, a small target is not sent to a head.

CostTable = dict[str | None, list[Costs]]  # by draft; None is prompt lookup


@dataclass(frozen=True)
class GivenCosts:
    target_ms: float
    draft_ms: Sequence[float]  # one for all candidates, or one for each
    verify_ms: float = 0.0  # for each drafted token

    def table(self, names: Sequence[str], heads: Mapping[str, HeadPlan] | None = None) -> CostTable:
        if names and len(self.draft_ms) not in (1, len(names)):
            raise RecipeError(
                f"There are {len(names)} drafts, so give one draft cost, or one for each: {', '.join(names)}."
            )
        target = given_step(self.target_ms / 1000, self.verify_ms / 1000)
        each_row = self.verify_ms / self.target_ms  # A further row is taken to cost a draft the same share of a step.
        steps = [given_step(ms / 1000, each_row * ms / 1000) for ms in self.draft_ms]
        drafts = dict(zip(names, steps * len(names), strict=False))
        table: CostTable = {name: [Costs(target, step)] for name, step in drafts.items()}
        for name, head in (heads or {}).items():
            if block := head.block_tokens:  # Its given step is that of a whole block.
                table[name] = [Costs(target, given_step(drafts[name]()), block_tokens=block)]
        return {None: [Costs(target, None)], **table}


@dataclass(frozen=True)
class Settings:
    lengths: Sequence[int]  # With none, they go up to the usual longest, or to the largest block of a head.
    options: Options = field(default_factory=Options)
    raw: bool = False
    engine: str | None = None
    given: GivenCosts | None = None


class Tuner:
    def __init__(self, recipe: Recipe, drafts: Sequence[str], settings: Settings, cache: Cache | None = None) -> None:
        """`drafts` are candidates beside the recipe's own."""
        self._cache = cache or Cache()
        self._settings = settings
        self._backend = BACKENDS[recipe.backend]
        self._plan = make_plan(recipe, self._cache)
        self._pairs = candidate_plans(recipe, self._plan, drafts, self._cache)
        blocks = [head.block_tokens or 0 for head in self._heads.values()]
        self._lengths = settings.lengths or range(1, min(max([USUAL_LONGEST, *blocks]), MAX_DRAFT_TOKENS) + 1)

    def from_acceptance(self, acceptance: float) -> Figures:
        """Needs no weights and runs nothing."""
        if not self._pairs:
            raise RecipeError("--acceptance is a draft model's, and the recipe has none. Add one, or pass --draft.")
        described, costs = self._costs_in_advance(engine=None, context=_USUAL_CONTEXT)
        assert costs
        return self._advised(assumed_report(acceptance, self._lengths, described, costs, self._adapts), costs)

    def from_prompts(self, prompts: Sequence[Prompt]) -> Figures:
        self._pairs = models.replayable(self._plan, self._pairs)
        engine = self._settings.engine or models.choose_engine([self._first_plan, *self._pairs.values()])
        self._check_engine(engine)
        requests = self._requests(prompts)
        context = fmean(len(request.prompt) + request.max_tokens / 2 for request in requests)
        described, costs = self._costs_in_advance(engine, context)
        with self._cache.leasing():
            plan = models.on_engine(self._first_plan, engine, self._cache)
            taps = [tap for head in self._heads.values() if (shape := head.computed_shape) for tap in shape.taps]
            target = models.load(plan, plan.target, self._cache, taps)
            if any(prompt.later_turns for prompt in prompts):
                requests = self._requests(prompts := with_later_turns(prompts, partial(self._reply, target)))
            answers = [answer(target, request) for request in track(requests, f"Running the target on {engine}")]
            drafts = {name: self._load(plan, engine, target) for name, plan in self._pairs.items()}
        costs = costs or measured_costs(target, drafts, answers, max(self._lengths))
        knows_load = described["source"] != "given"
        lookup = self._lookup(target, answers, costs[None], knows_load)
        rows, with_lookup = [], self._plan.recipe.speculation.prompt_lookup
        for name, draft in drafts.items():
            bridge = models.bridge_of(self._pairs[name], self._tokenizer)
            own = [self._for_draft(made, prompts, bridge) for made in answers] if bridge else answers
            rows.append(self._draft(name, target, draft, bridge, own, costs[name], knows_load))
            if engine == self._plan.recipe.backend and target.max_branches > 1:
                say(f"Replaying trees with {name}.")
                replays = replay_trees(target, draft, own, costs[name][0], max(self._lengths), with_lookup, bridge)
                rows[-1] = with_trees(rows[-1], replays, costs[name], lookup["speedup"] if with_lookup else 1)
        options = self._settings.options
        settings = {
            "target": self._plan.target.checkpoint.name,
            "backend": self._plan.recipe.backend,
            "engine": engine,
            "prompts": len(answers),
            "tokens": sum(len(made.tokens) for made in answers),
            **{name: getattr(options, name) for name in ("max_tokens", "temperature", "top_k", "top_p")},
        }
        return self._advised(_report(settings, described, rows, lookup, self._adapts, costs), costs)

    def _advised(self, report: Figures, costs: CostTable) -> Figures:
        """Add what else would make this target faster."""
        recipe, advice = self._plan.recipe, list(report["advice"])
        parameters = sizes_of(self._plan.target.checkpoint).parameters
        best = max((row["speedup"] for row in report["drafts"]), default=1)
        if suits_a_head(recipe.backend, parameters) and best < _LEFT_TO_ENGINES:
            advice.append(head_advice(recipe.target.model))
        elif not report["verdict"]["pays"]:
            advice += untried(self._plan, [self._plan, *self._pairs.values()], report)
        if isinstance(engines := costs[report["verdict"]["best_draft"]][0], EngineCosts):
            advice += engines.limits(recipe.limits.max_batch_size)
        return report | {"advice": advice}

    @property
    def _heads(self) -> dict[str, HeadPlan]:
        return {name: plan.head for name, plan in self._pairs.items() if plan.head}

    @property
    def _adapts(self) -> bool:
        return self._backend.plans_rounds

    @property
    def _first_plan(self) -> Plan:
        """The recipe's, unless it has no draft that can run here."""
        return next(iter(self._pairs.values()), self._plan)

    def _check_engine(self, engine: str) -> None:
        for name, head in self._heads.items():
            if head.method not in BACKENDS[engine].draft_methods:
                raise RecipeError(f"--engine is {engine}, which cannot run the head {name}. Leave it out.")

    def _requests(self, prompts: Sequence[Prompt]) -> list[TokenRequest]:
        requests, refusal = [], None
        for seed, prompt in enumerate(prompts):
            try:
                requests.append(self._request(prompt, seed))
            except InvalidRequest as error:
                say(f"Skipping prompt {seed + 1}: {(refusal := error)}")
        if not requests:
            raise RecipeError(f"The target can take none of the prompts: {refusal}")
        return requests

    def _request(self, prompt: Prompt, seed: int) -> TokenRequest:
        target, options = self._plan.target, self._settings.options
        ids = self._tokenizer.encode(self._sent(prompt), target.max_seq_len - 1)
        most = min(options.max_tokens, target.max_seq_len - len(ids))
        return TokenRequest(ids, options, most, frozenset(self._plan.chat.end_ids), seed)

    def _sent(self, prompt: Prompt) -> str | list[Message]:
        return prompt.text if self._settings.raw or not self._plan.chat.sources else prompt.messages

    def _for_draft(self, made: Answer, prompts: Sequence[Prompt], bridge: Bridge) -> Answer:
        request = made.request  # Its seed is its prompt's number.
        ids = bridge.prompt(self._sent(prompts[request.seed]), request.options, request.prompt)
        return replace(made, request=replace(request, draft_prompt=ids))

    def _reply(self, target: Runner, prompt: Prompt) -> str:
        try:
            request = self._request(prompt, seed=0)
        except InvalidRequest:  # The turns that follow hold this one, so they are skipped with it.
            return ""
        return str(self._tokenizer.backend.decode(answer(target, request).tokens))

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        chat = self._plan.chat
        return Tokenizer(chat.folder, chat.settings, chat.sources)

    def _load(self, plan: Plan, engine: str, target: Runner) -> Runner:
        plan = models.on_engine(plan, engine, self._cache)
        if plan.draft:
            return models.load(plan, plan.draft, self._cache)
        return models.load_plans_head(plan, target, self._cache)

    def _draft(
        self,
        name: str,
        target: Runner,
        draft: Runner,
        bridge: Bridge | None,
        answers: list[Answer],
        costs: list[Costs],
        knows_load: bool,
    ) -> Figures:
        longest, shares_noise = max(self._lengths), self._backend.in_process
        coupling = Coupling(noise_for) if shares_noise else None
        traces = [
            trace_head(draft, target, made, longest, shares_noise)
            if draft.is_head
            else trace_bridged(draft, bridge, made, longest, coupling)
            if bridge
            else trace_model(draft, made, shares_noise)
            for made in track(answers, f"Replaying {name}")
        ]
        workloads = {n: Workload.replayed(replay_chains(target, answers, traces, n)) for n in self._lengths}
        acceptance = acceptance_of((trace.offered, trace.right) for trace in traces)
        method = self._heads[name].method if name in self._heads else "model"
        return {"name": name, "method": method, "acceptance": acceptance, **predict(workloads, costs, knows_load)}

    def _lookup(self, target: Runner, answers: list[Answer], costs: list[Costs], knows_load: bool) -> Figures:
        planned = costs[0] if self._adapts else None
        workloads = {n: Workload.replayed(replay_lookup(target, answers, n, planned)) for n in self._lengths}
        acceptance = acceptance_of((each.drafted, each.accepted) for each in replay_lookup(target, answers, 1, None))
        return {"name": LOOKUP, "method": "lookup", "acceptance": acceptance, **predict(workloads, costs, knows_load)}

    def _costs_in_advance(self, engine: str | None, context: float) -> tuple[Figures, CostTable | None]:
        """Where the costs come from, and the costs themselves unless they are to be measured."""
        if given := self._settings.given:
            return {"source": "given"}, given.table(list(self._pairs), self._heads)
        recipe = self._plan.recipe
        is_here = not recipe.gpu or (
            self._backend.device != "cpu" and gpu_named(recipe.gpu) in [gpu_named(g.name) for g in visible_gpus()]
        )
        if is_here and engine == recipe.backend:
            return {"source": "measured"}, None
        gpu = self._gpu()
        pairs = [(None, None), *((name, plan.draft or self._heads[name]) for name, plan in self._pairs.items())]
        costs = {name: estimated_costs(self._plan, draft, gpu, context) for name, draft in pairs}
        return {"source": "estimated", "gpu": gpu.name}, costs

    def _gpu(self) -> Gpu:
        gpu = gpu_named(self._plan.recipe.gpu or next((gpu.name for gpu in visible_gpus()), ""))
        if gpu is None:
            raise RecipeError(
                f"The costs of the {self._plan.recipe.backend} backend cannot be measured in this run. "
                "Name a GPU to estimate them for, as in --gpu H100, or give --target-ms and --draft-ms."
            )
        return gpu


def assumed_report(
    acceptance: float, lengths: Sequence[int], described: Figures, costs: CostTable, adapts: bool
) -> Figures:
    rows = []
    for name, variants in costs.items():
        if name:
            most = variants[0].block_tokens or max(lengths)
            workloads = {length: Workload.assumed(acceptance, min(length, most)) for length in lengths}
            figures = predict(workloads, variants, described["source"] != "given")
            rows.append({"name": name, "acceptance": acceptance, **figures})
    return _report({"acceptance": acceptance}, described, rows, None, adapts, costs)


def _report(
    settings: Figures, described: Figures, drafts: list[Figures], lookup: Figures | None, adapts: bool, costs: CostTable
) -> Figures:
    judged = verdict(drafts, lookup, adapts)
    best = None if judged["pays"] else max(drafts, key=best_speedup, default=None)
    return {
        "format": FORMAT,
        "version": VERSION,
        "settings": settings,
        "costs": described,
        "drafts": drafts,
        "lookup": lookup,
        "verdict": judged,
        "advice": [why_it_fails(best, costs[best["name"]][0])] if best else [],
    }
