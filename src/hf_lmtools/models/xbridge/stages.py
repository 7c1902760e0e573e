"""The paper's three training stages: what each one trains, and on which losses."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Stage:
    encoder_side: bool
    """Trains the encoder mapping, on the LLM's cross-entropy."""
    decoder_side: bool
    """Trains the decoder mapping and the cross-attention, on the decoder's cross-entropy and the transport loss."""


STAGES = {
    1: Stage(encoder_side=True, decoder_side=True),
    2: Stage(encoder_side=True, decoder_side=False),
    3: Stage(encoder_side=False, decoder_side=True),
}
