"""What `check` lets through to vLLM, given to vLLM's own validation."""

from typing import Annotated, Literal, get_args, get_origin

from specbuild.backends.vllm.engine_args import ALLOWED, ALLOWED_FOR_DRAFTER
from specserve.runtime.backends.delegation import merged
from support.current_models import write_current
from support.vllm import build_for_vllm, needs_vllm
from support.vllm_engines import case, run_cases

pytestmark = needs_vllm

EXAMPLES = {
    "gpu_memory_utilization": [0.5],
    "watermark": [0.1],
    "custom_ops": [["none", "+rms_norm"]],
    "attention_backend": ["FLASHINFER"],
    "all2all_backend": ["deepep_low_latency"],
    **dict.fromkeys(("moe_backend", "linear_backend", "sparse_indexer_topk_backend"), ("auto",)),
}


def values_of(name, kind):
    if name in EXAMPLES:
        return EXAMPLES[name]
    if get_origin(kind) is Literal:
        return get_args(kind)
    return [True, False] if kind is bool else [3.0 if get_origin(kind) is Annotated and float in get_args(kind) else 3]


def test_every_allowed_argument_and_each_of_its_listed_values_is_vllms(tmp_path, tiny_target, tiny_draft):
    lookup, drafted = (
        case(build_for_vllm(tmp_path / name, tiny_target, draft)) for name, draft in (("a", None), ("b", tiny_draft))
    )
    cases = {}
    for base, table in ((lookup, ALLOWED | ALLOWED_FOR_DRAFTER["lookup"]), (drafted, ALLOWED_FOR_DRAFTER["model"])):
        for key, kind in table.items():
            *section, name = key.split(".")
            for value in values_of(name, kind):
                more = {section[0]: {name: value}} if section else {name: value}
                cases[f"{key}={value}"] = base | {"arguments": merged(base["arguments"], more)}
    cases["wrong"] = lookup | {"arguments": lookup["arguments"] | {"gpu_memory_utilization": 7}}
    failed = {name: result["error"] for name, result in run_cases(cases).items() if "error" in result}
    assert list(failed) == ["wrong"], failed


def test_a_draft_takes_whole_turns_of_several_mtp_layers(tmp_path):
    write_current(tmp_path / "model", "qwen3.5", mtp_num_hidden_layers=2)
    built = case(build_for_vllm(tmp_path, tmp_path / "model", {"method": "mtp"}))
    assert built["arguments"]["speculative_config"]["num_speculative_tokens"] == 2
    assert "error" not in run_cases({"two": built})["two"]
