"""`Evidence`: what a diagnosis starts from."""

from __future__ import annotations

from typing import NamedTuple

from tf_hooks.core.api.faults import Spike
from tf_hooks.core.api.state import Values
from tf_hooks.core.api.values import Nest


class Scene(NamedTuple):
    """A refused batch, as a bundle holds it."""

    step: int
    symptoms: tuple[str, ...]
    #: Each replica's number and its share of the batch, in the order of the rows.
    replicas: tuple[int, ...]
    shares: list[Nest]
    spikes: tuple[Spike, ...] = ()
    #: For a spike: the shares of an earlier batch that was applied, if one was at hand.
    earlier: tuple[Nest, ...] = ()


class Evidence(NamedTuple):
    """All that a replay needs beside the model."""

    scene: Scene
    #: For each share, the values that were its replica's own: statistics and seeds.
    own_values: list[Values]
