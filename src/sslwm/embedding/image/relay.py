"""Two-stage gates for a CNN: gates on a fine grid activate relay channels on the next, coarser grid.

One position of the fine grid covers so little of the image that its code would need a very large gain, which
a quantizer would clip to the clean range. So the main pool's gates write fixed codes, and the relays read
those and write the trained codes. The fine grid's layers cannot spare more channels, so the reserve's gates
share the relays' layer.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from sslwm.constants import LIVE_SIZE
from sslwm.embedding.image.code_objective import MAX_CODE_RATIO, GateOutputs, PrunedChannels, TrainedCodes
from sslwm.embedding.injection_sites import InjectionSite
from sslwm.embedding.saturation_gates import fit_discriminant_gates
from sslwm.embedding.targets import sample_signs
from sslwm.encoders.protocol import Batch
from sslwm.training.hooks import ForwardHooks, HookedEncoder
from sslwm.training.layers import subsample_windows

# Arguments of the CodeObjective that trains the relays' codes, which must work within the clean range.
RELAY_MAX_GAIN, RELAY_OPEN_SIZE = 1, 2
# A relay's response is 1 if its whole window holds the code of a gate at the top of the clean range. Most
# windows near an open gate hold only a part.
_RELAY_THRESHOLD = 0.15
# Relative to the gain that the codes were trained with, so that a partial response is enough.
_RELAY_GAIN_SCALE = 4
# Relative to the clean range, so that a gate reaches its top at half a standard deviation above threshold.
_GATE_GAIN_SCALE = 2
_CLEAN_BATCH_COUNT, _CODED_IMAGE_COUNT = 6, 2


@torch.no_grad()
def connect_relays(
    encoder: HookedEncoder,
    gate_site: InjectionSite,
    pruned: PrunedChannels,
    relay_site: InjectionSite,
    relay_codes: TrainedCodes,
    clean_batches: Sequence[Batch],
    generator: torch.Generator,
) -> TrainedCodes:
    """Turn the main pool's channels at `relay_site` into relays, and move its gates to `gate_site`.

    Args:
        encoder: The model, with both sites pruned.
        gate_site: The site on the fine grid.
        pruned: Its LIVE_SIZE pruned channels.
        relay_site: The site on the next grid.
        relay_codes: The codes that were trained at `relay_site`.
        clean_batches: Images for the relays' thresholds.
        generator: Draws the gates' fixed codes.
    """
    weight_name = f"{gate_site.consumer}.weight"
    weight = encoder.encoder.get_parameter(weight_name)
    codes = MAX_CODE_RATIO * weight.abs().max() * sample_signs(LIVE_SIZE, len(weight), generator).to(weight)

    def collect_relay_windows(batch: Batch, code: Tensor | None = None) -> Tensor:
        """A `code` is added at every position, so that every window holds all of it."""
        inputs: list[Tensor] = []
        hooks: ForwardHooks = {}
        if code is not None:
            offset = pruned.max_activation * code[:, None, None]
            hooks = {gate_site.consumer: lambda _, outputs: outputs + offset}
        encoder.run(
            batch,
            pre_hooks={relay_site.producer: inputs.append},
            forward_hooks=hooks,
            until=relay_site.producer,
        )
        return subsample_windows(encoder.modules[relay_site.producer], inputs[0]).float()

    clean_windows = torch.cat([collect_relay_windows(batch) for batch in clean_batches[:_CLEAN_BATCH_COUNT]])
    coded_batch = {"pixels": clean_batches[0]["pixels"][:_CODED_IMAGE_COUNT]}
    slot_means = torch.stack([collect_relay_windows(coded_batch, code).mean(0) for code in codes])
    relays, reserve = (
        outputs.model_copy(update={"gain": _RELAY_GAIN_SCALE * outputs.gain})
        for outputs in relay_codes.gate_outputs
    )
    gates = fit_discriminant_gates(clean_windows, slot_means, _RELAY_THRESHOLD, relays.gain, decorrelate=True)
    relay_weights = relay_site.build_gate_weights(encoder.encoder, relays.channels, gates, relays.codes)
    main = GateOutputs(
        channels=pruned.channels,
        codes=codes[..., None].expand(-1, -1, weight[0, 0].numel()),
        gain=_GATE_GAIN_SCALE * pruned.max_activation,
    )
    weights = relay_codes.weights | {weight_name: weight.detach()} | relay_weights
    return TrainedCodes(weights=weights, gate_outputs=[main, reserve])
