"""A mixture of experts, as the configs of the many families that have one describe it."""

from collections.abc import Iterator
from dataclasses import dataclass

from ..errors import Finding
from .checkpoint import Checkpoint
from .model_plan import ModelPlan


@dataclass(frozen=True)
class Experts:
    count: int
    per_token: int
    width: int
    shared_width: int  # of the experts that every token passes through
    layers: int  # the others have an ordinary MLP

    def share_touched(self, rows: float) -> float:
        """The share of the experts that a pass of so many tokens reads, if the router spreads them evenly."""
        return float(1 - (1 - self.per_token / self.count) ** rows)


def experts_of(checkpoint: Checkpoint) -> Experts | None:
    get = checkpoint.setting
    count = get("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts") or 0
    width = get("moe_intermediate_size", "intermediate_size")
    if count < 2 or not width:
        return None
    step, dense = get("decoder_sparse_step", "interleave_moe_layer_step") or 1, get("first_k_dense_replace") or 0
    sparse = {layer for layer in range(dense, get("num_hidden_layers") or 0) if (layer + 1) % step == 0}
    return Experts(
        count=count,
        per_token=min(get("num_experts_per_tok", "experts_per_token", "moe_topk", "moe_k") or count, count),
        width=width,
        shared_width=get("shared_expert_intermediate_size", "shared_intermediate_size")
        or width * (get("n_shared_experts", "num_shared_experts") or 0),
        layers=len(sparse - set(checkpoint.text_config.get("mlp_only_layers") or ())),
    )


def check_expert_parallel(model: ModelPlan, ranks: int) -> Iterator[Finding]:
    groups, experts = model.spec.expert_parallel, experts_of(model.checkpoint)
    said = f"{model.role}.expert_parallel is {groups}"
    if groups > 1 and not experts:
        yield Finding("error", f"{said}, but {model.checkpoint.name} has no experts.", "Remove it.")
    elif experts and (ranks % groups or experts.count % groups):
        dividing = [str(count) for count in range(1, ranks + 1) if not (ranks % count or experts.count % count)]
        yield Finding(
            "error",
            f"{said}, which must divide both the {ranks} GPUs of tensor_parallel and the {experts.count} experts.",
            f"Use one of {', '.join(dividing)}, or change tensor_parallel.",
        )
