"""The LLM API's config classes, with the fields and the validators of the release that the machine has.

"1.2.1+older-names" spells the draft's path as early builds did, "+no-switch" cannot make a draft model sample, and
"+greedy-heads" cannot sample in one engine. A release from 2.0 on has lost the n-gram drafter.
"""

from importlib.metadata import version
from types import SimpleNamespace

from .contract import CONTRACT

RELEASE = version("tensorrt_llm")
NEWER = not RELEASE.startswith("1.2")
_FIELDS = CONTRACT["speculation"]["later" if NEWER else "1.2"]
_ONE_ENGINE = ("Eagle", "Eagle3", "MTP", "DFlash", "DSpark", "SA", *["DraftTarget"] * NEWER)


def require(condition, complaint):
    if not condition:
        raise ValueError(complaint)


def settings(name, fields=None, base=object):
    """A class that takes these keywords and no others. What is not given is None."""
    fields = fields or CONTRACT["llm_api"][name]

    def initialize(self, **keywords):
        unknown = set(keywords) - set(fields)
        require(not unknown, f"{name}: extra inputs are not permitted: {sorted(unknown)}")
        vars(self).update(dict.fromkeys(fields) | keywords, given=keywords)
        getattr(self, "validate", tuple)()

    return type(name, (base,), {"__init__": initialize, "model_fields": dict.fromkeys(fields)})


class _Decoding:
    @property
    def kind(self):
        return type(self).__name__.removesuffix("DecodingConfig")

    @property
    def path(self):
        return self.given.get("speculative_model") or self.given.get("speculative_model_dir")

    @property
    def one_engine(self):
        return self.kind in _ONE_ENGINE and self.given.get("eagle3_one_model") is not False

    @property
    def spec_dec_mode(self):
        return SimpleNamespace(**{"support_dynamic_draft_len": lambda: self.one_engine} if NEWER else {})

    def validate(self):
        if self.kind == "MTP":
            self._settle_mtp_length()
        require((self.max_draft_len or 0) > 0, "max_draft_len must be > 0")
        if not (NEWER and self.kind == "MTP"):  # which takes an assistant's
            needs_path = self.kind in ("DraftTarget", "Eagle", "Eagle3", "DFlash", "DSpark")
            require(bool(self.path) == needs_path, "speculative_model is missing, or not wanted")
        require(self.max_concurrency is None or self.max_concurrency > 0, "max_concurrency must be > 0")
        if self.draft_len_schedule is not None:
            self._check_schedule(self.draft_len_schedule)
        for name, kind in (("eagle3_layers_to_capture", (set, list)), ("target_layer_ids", list)):
            ids = self.given.get(name, [])
            require(isinstance(ids, kind) and all(type(each) is int for each in ids), f"{name} must hold integers")
        enhancer = self.given.get("sa_config")
        require(enhancer is None or isinstance(enhancer, CLASSES["SAEnhancerConfig"]), "sa_config has the wrong type")
        require(self.given.get("max_matching_ngram_size") != 0, "max_matching_ngram_size must not be 0")

    def draft_length(self, requests):
        """How many tokens a step drafts while so many requests run."""
        if self.one_engine and not NEWER:
            return self.max_draft_len  # It takes both settings, and only a separate drafter reads them.
        if self.max_concurrency and requests > self.max_concurrency:
            return 0
        schedule = sorted((self.draft_len_schedule or {}).items())
        if schedule and self.one_engine:
            return next((length for most, length in schedule if requests <= most), 0)
        return next((length for least, length in reversed(schedule) if requests >= least), self.max_draft_len)

    def _settle_mtp_length(self):
        if not NEWER:  # whatever max_draft_len says
            self.max_draft_len = self.num_nextn_predict_layers or 1
        elif self.max_draft_len is None:
            self.max_draft_len = self.num_nextn_predict_layers

    def _check_schedule(self, schedule):
        require(min(schedule) >= 1, "draft_len_schedule: a batch size must be >= 1")
        require(all(0 <= each <= self.max_draft_len for each in schedule.values()), "draft_len_schedule: bad length")
        require(NEWER or 1 in schedule, "draft_len_schedule must include batch_size=1")
        require(schedule[min(schedule)] == self.max_draft_len, "draft_len_schedule must start at max_draft_len")
        require(not (NEWER and self.max_concurrency), "max_concurrency and draft_len_schedule are mutually exclusive")


def _classes():
    common = list(_FIELDS["every class"])
    if "older-names" in RELEASE:
        common[common.index("speculative_model")] = "speculative_model_dir"
    if "greedy-heads" in RELEASE:
        common.remove("allow_advanced_sampling")
    made = {name: settings(name, common + own, _Decoding) for name, own in _FIELDS.items() if name != "every class"}
    if NEWER:
        made["SAEnhancerConfig"] = settings("SAEnhancerConfig")
    elif "no-switch" not in RELEASE:
        _Decoding._allow_greedy_draft_tokens = True  # private, so no constructor takes it
    if RELEASE.startswith("2."):
        del made["NGramDecodingConfig"]
    return made


CLASSES = _classes()
