"""What a worker is told of a reference's call. pipeline/runner/worker.py describes the protocol."""

import json

from gemmrepro.references.call import ReferenceCall


def request_fields(call: ReferenceCall) -> dict[str, object]:
    fields: dict[str, object] = {
        "tensors": call.tensor_names,
        "keywords": [slot.name for slot in call.arguments if slot.keyword],
        "options": json.dumps(call.options),
        "outputs": json.dumps(call.output_forms()),
        "out_dtype": call.out_dtype,
        "out.shape": call.out_shape,
    }
    if call.gradients:
        fields["upstream"] = json.dumps(call.upstream_places())
    for name in call.tensor_names:
        storage, field = call.storage_of(name), call.field_prefix + name
        fields |= {f"{field}.dtype": call.format_of(name), f"{field}.shape": call.shape_of(name)}
        fields |= {f"{field}.strides": storage.steps, f"{field}.offset": storage.offset}
    return fields
