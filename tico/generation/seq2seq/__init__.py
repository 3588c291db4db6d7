"""Encoder-decoders, on the paged cache and the scheduler of the causal models.

A sequence's first pages hold the keys and values that each decoder layer makes of the encoder's result, and its later
pages hold the decoder's own. Cross-attention is then paged attention from the source's last position.
"""
