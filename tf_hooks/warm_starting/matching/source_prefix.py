"""The part of a source that `prefix` selects."""

from __future__ import annotations

from tf_hooks.warm_starting.sources.source import Source

#: For each variable, the tensors that could be its own. More than one is an ambiguity.
Candidates = dict[str, list[str]]
#: For each variable, its tensor.
Pairs = dict[str, str]


class Portion:
    """A prefix is the start of names. Where the file's names lack it, it is a path of layers or of attributes.

    Attributes:
        source: The whole source.
        prefix: The prefix, or the empty string for all of the source.
        paths: For each weight under the prefix, the rest of its name.
        key: In Keras 3's formats, the place of the layer that the prefix means.
        node: In an object-based checkpoint, the object that the prefix means, if any.
    """

    def __init__(self, source: Source, prefix: str | None) -> None:
        self.source = source
        self.prefix = prefix or ""
        path = self.prefix.strip("/")
        self.key = source.layer_keys.get(path, path)
        self.node = source.graph.at(path) if source.graph else None
        self.paths = {name: self.rest_of(name) for name in source.weights if name.startswith(self.prefix)}
        if not self.paths:
            self.paths = {name: name for name in self._held_by_an_object() if source.tensors[name].is_weight}

    def _held_by_an_object(self) -> list[str]:
        if self.source.graph is not None and self.node is not None:
            return self.source.graph.tensors_under(self.node)
        return [name for name, key in self.source.keys.items() if key.startswith(f"{self.key}/")]

    def rest_of(self, name: str) -> str:
        """Returns a name without the prefix and the separator after it."""
        return name.removeprefix(self.prefix).lstrip("/.") if self.prefix else name

    def find(self, name: str) -> str | None:
        """Returns the tensor of exactly this name, which may or may not have the prefix before it."""
        if not self.prefix:
            return self.source.find(name)
        spellings = [self.prefix + separator + name for separator in ("", "/", ".")]
        if name.startswith(self.prefix) or self.source.find(name) in self.paths:
            spellings.append(name)
        return next(filter(None, map(self.source.find, spellings)), None)
