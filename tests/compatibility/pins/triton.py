"""The public model's tensors and parameters, and the metrics, as a live server gives them."""

from prometheus_client.parser import text_string_to_metric_families
from tritonclient.grpc import InferenceServerClient

from specserve import Client
from support.commands import http


def describe_model(server, secret):
    headers = {"triton-grpc-protocol-specserve-secret": secret}
    with InferenceServerClient(server.url) as triton:
        metadata = triton.get_model_metadata("tiny", headers=headers)
        config = triton.get_model_config("tiny", headers=headers).config
    optional = {tensor.name: tensor.optional for tensor in config.input}
    return {
        "decoupled": config.model_transaction_policy.decoupled,
        **{f"input {t.name}": _tensor(t) | {"optional": optional[t.name]} for t in metadata.inputs},
        **{f"output {t.name}": _tensor(t) for t in metadata.outputs},
        **{f"parameter {name}": config.parameters[name].string_value for name in sorted(config.parameters)},
    }


def describe_metrics(server, secret):
    """Some series exist only after a request has drafted, so this makes one."""
    with Client(server.url, secret=secret) as client:
        list(client.stream("Once upon a time", max_tokens=24, end_id=-1, draft_tokens=3))
    pins = {}
    for family in text_string_to_metric_families(http(server.address("metrics"), "metrics")[1]):
        for sample in family.samples if family.name.startswith("specserve_") else ():
            pin = pins.setdefault(sample.name, {"type": family.type, "labels": [], "outcomes": []})
            pin["labels"] = sorted({*pin["labels"], *sample.labels})
            pin["outcomes"] = sorted({*pin["outcomes"], *filter(None, [sample.labels.get("outcome")])})
    return dict(sorted(pins.items()))


def _tensor(tensor):
    return {"type": tensor.datatype, "shape": list(tensor.shape)}
